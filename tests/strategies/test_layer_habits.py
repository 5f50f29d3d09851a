"""What models do with activations and state, under split, recomputed and compiled layers, beside a plain loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_app import UserError
from lightning_app.parallel.batch.rows import ShardScope
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, on_ranks, plainly_trained, trainer_for, weights_of

WIDTH, TOKENS = 8, 21
SPLIT, RECOMPUTED = {"tensor_parallel": 2}, {"activation_checkpointing": True}


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between, self.is_late = between, False
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.average = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.register_buffer("bank", torch.zeros(70_000))

    def forward(self, x, early_stop=False):
        return x + self.down(self.between(self, self.up(x))) * (1 + early_stop)


class Network(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.embedding, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.ModuleList(Block(between) for _ in range(2))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, early_stop=True)
        return self.head(x)


def job(between=lambda block, hidden: hidden.tanh(), on_logits=lambda logits: None):
    class Job(m.Base):
        calls = 0

        def build(self):
            return Network(between)

        def loader(self):
            return DataLoader(torch.randint(9, (16, 5), generator=torch.Generator().manual_seed(0)), 4)

        def loss(self, batch):
            self.calls += 1
            for block in self.net.blocks:
                block.is_late = self.calls > 2
            extra = on_logits(logits := self.net(batch))
            loss = F.cross_entropy(logits.flatten(0, 1), batch.flatten())
            return loss + extra(loss) if callable(extra) else loss

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    return Job


def train_and_compare(kind, layout, processes, options):
    module, trainer = kind(), trainer_for(layout, processes, options, max_epochs=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 0)
        patch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
        trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(kind, 1).state_dict())


def old_view_sees_a_write(logits):
    view = logits[..., 3:]
    logits.mul_(2)
    return lambda loss: view.mean()


def written_in_inference_mode(logits):
    with torch.inference_mode():
        copy = logits * 1
        copy[..., 10:] = 0
        factor = float(copy.exp().mean())
    return lambda loss: loss * factor


ON_LOGITS = {
    "hook": lambda logits: logits.register_hook(lambda gradient: gradient.roll(1, -1)),
    "data": lambda logits: logits.data.masked_fill_(torch.arange(TOKENS) > 12, -9),
    "view of a view": lambda logits: logits[:, 0][:, 12:].sub_(5),
    "one rank's classes masked": lambda logits: logits.add_(torch.zeros(TOKENS).masked_fill(UPPER, -torch.inf)),
    "gradient": lambda logits: lambda loss: torch.autograd.grad(loss, logits, create_graph=True)[0][..., 0].sum(),
    "old view": old_view_sees_a_write,
    "inference mode": written_in_inference_mode,
}
UPPER = torch.arange(TOKENS) > 8


@on_ranks(2)
@pytest.mark.parametrize("name", ON_LOGITS)
def test_split_logits_behave_as_whole_ones(processes, name):
    train_and_compare(job(on_logits=ON_LOGITS[name]), "ddp", processes, SPLIT)


@on_ranks(2)
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_split_layer_that_begins_to_mix_its_columns(processes, compiles):
    kind = job(lambda block, hidden: hidden.softmax(-1) if block.is_late else hidden.tanh())
    train_and_compare(kind, "ddp", processes, SPLIT | {"compile": compiles})


@torch.no_grad()
def update(block):
    block.bank.data.add_(1)
    block.average.add_(1)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_recomputation_updates_state_once_and_passes_all_keywords(processes, layout):
    def between(block, hidden):
        factor = block.bank[0] + block.average[0] + 1
        update(block)
        return (hidden * factor).tanh()

    train_and_compare(job(between), layout, processes, RECOMPUTED)


@on_ranks(1)
def test_recomputation_refuses_large_state_that_begins_to_change_late(processes):
    kind = job(lambda block, hidden: (block.is_late and update(block), hidden)[1])
    with pytest.raises(UserError, match="Block has begun to change its average"):
        train_and_compare(kind, "ddp", processes, RECOMPUTED)


@on_ranks(2)
def test_a_frozen_projection_in_a_split_and_recomputed_layer(processes):
    class Gated(Block):
        def __init__(self):
            super().__init__(None)
            self.gate = nn.Linear(WIDTH, 16).requires_grad_(False)

        def forward(self, x, early_stop):
            return x + self.down(self.up(x) * self.gate(x))

    class Job(job()):
        def build(self):
            network = super().build().requires_grad_(False)
            network.blocks = nn.ModuleList([Gated(), Gated()])
            return network

    train_and_compare(Job, "ddp", processes, SPLIT | RECOMPUTED)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_batch_norm_outside_any_block_sees_the_whole_batch_under_recomputation(processes, layout):
    class Job(m.Base):
        rows = 24

        def build(self):
            return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Linear(8, 3))

    train_and_compare(Job, layout, processes, RECOMPUTED)


class Scaled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "options"),
    [("ddp", {}), ("fsdp", {}), ("pipeline", {}), ("ddp", SPLIT), ("pipeline", RECOMPUTED)],
)
def test_a_spectral_norm_iterates_only_when_its_layer_is_called(processes, layout, options):
    class Job(job()):
        def build(self):
            network = super().build()
            network.head = Scaled(WIDTH, TOKENS)
            for layer in (network.embedding, network.head):
                vectors = nn.utils.parametrizations.spectral_norm(layer).parametrizations.weight[0]
                vectors._v.copy_(F.normalize(torch.randn_like(vectors._v), dim=0))  # So that each iteration shows.
            return network

    train_and_compare(Job, layout, processes, options)
