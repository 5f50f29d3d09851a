"""Large outputs stay divided and a pipeline's stages overlap, with the result of a stock Trainer."""

import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_app.errors import UserError
from lightning_app.parallel.batch.rows import Rows, ShardScope
from lightning_app.parallel.pipeline.overlapped import OverlappedCall
from lightning_app.parallel.pipeline.staged_calls import StagedCalls
from tests.corpus import late
from tests.corpus.case import Case, points
from tests.strategies.harness import on_ranks, slow, trainer_for, weights_of


class Job(L.LightningModule):
    steps, calls = 0, 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build()

    def data(self):
        return torch.randn(21, 6), torch.randint(4, (21,))

    def train_dataloader(self):
        torch.manual_seed(1)
        return DataLoader(TensorDataset(*self.data()), 8)

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return self.loss(*batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.01)


class Llama(Job):
    """The model returns its own loss."""

    def build(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 4}
        return LlamaForCausalLM(LlamaConfig(vocab_size=80, tie_word_embeddings=True, **sizes))

    def data(self):
        return torch.randint(80, (21, 7)), torch.rand(21, 7) > 0.4

    def loss(self, ids, mask):
        return self.net(ids, labels=ids.masked_fill(~mask, -100)).loss


class Preference(Llama):
    def loss(self, ids, mask):
        each = self.net(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
        scores = (each * mask[:, 1:]).sum(-1)
        return -F.logsigmoid(scores - scores.roll(1)).mean()


class T5(Llama):
    calls = 2

    def build(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 2}
        config = T5Config(vocab_size=80, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
        return T5ForConditionalGeneration(config)


class WideHead(Llama):
    """Only the last stage holds its head."""

    def build(self):
        network = super().build()
        network.lm_head.weight = nn.Parameter(network.lm_head.weight.detach().clone())
        return network


class ReadsItsCache(Llama):
    def loss(self, ids, mask):
        with torch.set_grad_enabled(len(ids) == 8):
            first = self.net(ids[:, :4])
        return (
            first.logits.square().mean()
            + self.net(ids[:, 4:], past_key_values=first.past_key_values).logits.square().mean()
        )


class OwnForward(Job):
    """Its layers hang on the module itself, and are defined in another order than they are called."""

    def build(self):
        self.head = nn.Linear(6, 4)
        return nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        for layer in self.net:
            x = layer(x).tanh()
        return self.head(x)

    def loss(self, x, y):
        return F.cross_entropy(self(x), y)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skipped = self.down(x).tanh()
        return self.head(torch.cat([skipped, self.up(self.middle(F.avg_pool2d(skipped, 2)).tanh())], 1))


class Dice(Job):
    build = UNet

    def data(self):
        return torch.randn(21, 1, 6, 6), F.one_hot(torch.randint(3, (21, 6, 6))).movedim(-1, 1).float()

    def loss(self, images, masks):
        chances = self.net(images).softmax(1)
        return 1 - (2 * (chances * masks).sum((0, 2, 3)) / (chances.sum((0, 2, 3)) + masks.sum((0, 2, 3)))).mean()


class NormalisedDice(Dice):
    def build(self):
        network = UNet()
        network.middle = nn.Sequential(network.middle, nn.BatchNorm2d(4))
        network.spare = nn.Linear(2, 2)
        return network


class Rings:
    """A batch of graphs, each a ring of nodes."""

    def __init__(self, samples):
        self.nodes, sizes = torch.cat(samples), list(map(len, samples))
        self.owner = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        self.neighbour, self.count = (
            torch.cat([own.roll(1) for own in torch.arange(sum(sizes)).split(sizes)]),
            len(sizes),
        )


class GraphNetwork(nn.ModuleList):
    def forward(self, rings):
        states = rings.nodes
        for layer in self:
            states = layer(states + states[rings.neighbour]).tanh()
        return states.new_zeros(rings.count, 8).index_add(0, rings.owner, states) / 10


class Graphs(Job):
    def build(self):
        return GraphNetwork(nn.Linear(8, 8) for _ in range(3))

    def train_dataloader(self):
        torch.manual_seed(1)
        samples = [torch.randn(20 + number, 8) for number in range(21)]
        return DataLoader(samples, 8, collate_fn=lambda samples: (Rings(samples),))

    def loss(self, rings):
        return F.cross_entropy(self.net(rings), torch.arange(rings.count))


class Contrastive(Job):
    calls = 2

    def build(self):
        return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))

    def loss(self, x, y):
        return F.cross_entropy(self.net(x) @ self.net(x.flip(1)).T, torch.arange(len(x)))


class Penalty(Contrastive):
    calls = 1

    def loss(self, x, y):
        output = self.net(x.requires_grad_())
        [slopes] = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return F.cross_entropy(output, y) + 10 * slopes.square().mean()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 20)

    def forward(self, x):
        return self.unused(x), self.second(self.first(x))


class UnusedOutput(Job):
    """Weight decay would move the layer behind it, if that got zeros in place of no gradient."""

    build = TwoHeads

    def loss(self, x, y):
        return F.cross_entropy(self.net(x)[1], y)


class Switching(nn.Sequential):
    def __init__(self, change):
        super().__init__(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 4))
        self.change, self.is_on, self.term = change, False, torch.zeros(())
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        hidden = self[1](self[0](x).tanh())
        return self[2](self.change(self, hidden) - self.mean)


def mix(net, hidden):
    return hidden + hidden.flip(0) if net.is_on else hidden


def average(net, hidden):
    if net.is_on:
        net.mean.lerp_(hidden.detach().mean(0), 0.5)
    return hidden


def store_in_training(net, hidden):
    if torch.is_grad_enabled():
        net.term = hidden.square().mean()
    return hidden


def normalise_gradient(net, hidden):
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient / gradient.norm())
    return hidden


class Late(Job):
    """The network's behaviour begins at the third step, which no trial is due at, or shows only with gradients."""

    change = None

    def build(self):
        return Switching(type(self).change)

    def loss(self, x, y):
        self.net.is_on = len(x) < 8
        return F.cross_entropy(self.net(x), y) + self.net.term


class Compiled(Contrastive):
    def loss(self, x, y):
        return torch.compile(lambda output: (output.sin() * output).sum(1), backend="aot_eager")(self.net(x)).mean()


class RetainsGradient(Contrastive):
    def loss(self, x, y):
        self.output = self.net(x)
        self.output.retain_grad()
        return F.cross_entropy(self.output, y)

    def on_after_backward(self):
        assert self.global_rank or self.output.grad.norm() > 0


def fit_and_compare(kind, layout, processes, is_silent=True, **options):
    job, plain = kind(), kind()
    trainer = trainer_for(layout, processes, options, max_epochs=1)
    with redirect_stdout(StringIO()) as said:
        trainer.fit(job)
    optimizer = plain.configure_optimizers()
    for batch in plain.train_dataloader():
        plain.loss(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(weights_of(trainer)), dict(plain.state_dict()), rtol=0, atol=1e-5)
    assert job.steps == 3 and not (is_silent and "Notice" in said.getvalue())


@on_ranks(2, 3)
@pytest.mark.parametrize("layout", ["ddp", *slow("fsdp"), "pipeline"])
@pytest.mark.parametrize("kind", [WideHead, *slow(Preference, T5), Dice])
def test_no_rank_gathers_the_logits(processes, layout, kind):
    gathered = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 100)
        patch.setattr(Rows, "_announce", lambda rows: gathered.append(rows.shape))
        patch.setattr(ShardScope, "add", lambda *args, add=ShardScope.add: gathered.append(None) or add(*args))
        fit_and_compare(kind, layout, processes)
    assert None in gathered and not [shape for shape in gathered if shape and (shape[-1] == 80 or shape[-1] == 6)]


@on_ranks(2, 4)
@pytest.mark.parametrize(
    "kind", [Llama, *slow(Preference, WideHead, T5, Penalty, UnusedOutput, OwnForward), Dice, Contrastive]
)
def test_a_pipeline_divides_each_call_into_microbatches(processes, kind):
    outputs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 100)
        patch.setattr(
            OverlappedCall, "run", lambda *args, run=OverlappedCall.run: outputs.append(run(*args)) or outputs[-1]
        )
        fit_and_compare(kind, "pipeline", processes, stages=2)
    assert len(outputs) == 3 * kind.calls


@on_ranks(2, 3)
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("kind", [NormalisedDice, Graphs])
def test_stages_that_cannot_overlap_divide_the_samples_of_a_light_network(processes, kind, recomputes):
    lent = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 100)
        patch.setattr(
            StagedCalls,
            "_on_lent_weights",
            lambda *args, run=StagedCalls._on_lent_weights: lent.append(args[1].name) or run(*args),
        )
        fit_and_compare(kind, "pipeline", processes, not recomputes, activation_checkpointing=recomputes)
    assert lent.count("net") == (0 if recomputes else 3)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("ddp", mix),
        ("ddp", average),
        ("ddp", normalise_gradient),
        *(("pipeline", one) for one in (mix, average, store_in_training, normalise_gradient)),
    ],
)
def test_a_call_is_not_divided_once_it_needs_all_samples(processes, layout, change):
    fit_and_compare(type("Late", (Late,), {"change": change}), layout, processes, is_silent=False)


@on_ranks(2)
@pytest.mark.parametrize("kind", [pytest.param(Compiled, marks=pytest.mark.slow), RetainsGradient])
def test_other_uses_of_a_divided_output(processes, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardScope, "smallest", 0)
        fit_and_compare(kind, "ddp", processes)


@on_ranks(2)
def test_a_cache_that_the_stages_have_filled_can_be_used(processes):
    fit_and_compare(ReadsItsCache, "pipeline", processes, is_silent=False)


class Counted(list):
    fetched = 0

    def __getitem__(self, index):
        self.fetched += 1
        return super().__getitem__(index)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("collate", [None, late.Graphs], ids=["tensors", "graphs"])
def test_a_rank_loads_and_computes_only_its_samples(processes, layout, collate):
    samples = Counted(late.chains()[:32] if collate else zip(*points(32), strict=True))
    module, rows, gathered = (late.BatchOfGraphs if collate else Case)(), [], []

    def note(layer, x, forward=nn.Linear.forward):
        rows.extend([len(x)] * ((1 * layer.bias).grad_fn is not None and layer.out_features == 4))
        return forward(layer, x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Linear, "forward", note)
        patch.setattr(ShardScope, "smallest", 100)
        patch.setattr(Rows, "_announce", lambda rows: gathered.append(rows.shape))
        patch.setattr(module, "train_dataloader", lambda: DataLoader(samples, 16, collate_fn=collate))
        trainer_for(layout, processes, max_epochs=1).fit(module)
    assert (samples.fetched, rows, gathered) == (16, [8, 8], [])


@on_ranks(2)
def test_a_switch_that_no_trial_can_see_stops_the_run(processes):
    module = Late()
    module.net.change = lambda net, hidden: hidden + hidden.flip(0) * (module.global_step > 4)
    with pytest.raises(UserError, match="now mixes the samples"):
        trainer_for("ddp", processes, max_epochs=9).fit(
            module, DataLoader(TensorDataset(*module.data()), 8, drop_last=True)
        )


class Waiting(nn.Linear):
    """The second stage finishes its first microbatch only once the first has begun another."""

    def forward(self, x):
        has_graph = (1 * self.bias).grad_fn is not None  # A trial has none.
        if has_graph and self.in_features == 6:
            Path("second" if Path("first").exists() else "first").touch()
        deadline = time.monotonic() + 20
        while has_graph and self.in_features == 5 and not Path("second").exists():
            if time.monotonic() > deadline:  # The strategy might catch an error, and go on in another way.
                Path("late").touch()
                break
            time.sleep(0.01)
        return super().forward(x)


class Overlapping(Job):
    def build(self):
        return nn.Sequential(Waiting(6, 5), Waiting(5, 4))

    def loss(self, x, y):
        return self.net(x).square().mean().sqrt()


@on_ranks(2)
def test_two_stages_compute_at_once(processes):
    fit_and_compare(Overlapping, "pipeline", processes, split_at=["net.1"])  # Timing the blocks would call them too.
    assert not Path("late").exists()
