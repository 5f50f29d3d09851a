"""Under whole_batch large outputs stay divided and a pipeline's stages overlap, with the result of a stock Trainer."""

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

from lightning_app.parallel.batch.rows import Rows, Scope
from lightning_app.parallel.pipeline.overlapped import Overlap
from tests.strategies.harness import meet, on_ranks, trainer_for, weights_of


class Job(L.LightningModule):
    steps = 0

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
        return LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, use_cache=False, **sizes))

    def data(self):
        return torch.randint(50, (21, 7)), torch.rand(21, 7) > 0.4

    def loss(self, ids, mask):
        return self.net(ids, labels=ids.masked_fill(~mask, -100)).loss


class Preference(Llama):
    def loss(self, ids, mask):
        each = self.net(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
        scores = (each * mask[:, 1:]).sum(-1)
        return -F.logsigmoid(scores - scores.roll(1)).mean()


class T5(Llama):
    def build(self):
        from transformers import T5Config, T5ForConditionalGeneration

        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 2}
        config = T5Config(vocab_size=50, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False, **sizes)
        return T5ForConditionalGeneration(config)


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


class Contrastive(Job):
    def build(self):
        return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))

    def loss(self, x, y):
        return F.cross_entropy(self.net(x) @ self.net(x.flip(1)).T, torch.arange(len(x)))


class Penalty(Contrastive):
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
    trainer = trainer_for(layout, processes, {"whole_batch": True, **options}, max_epochs=1)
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
@pytest.mark.parametrize("layout", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [Llama, Preference, T5, Dice])
def test_no_rank_gathers_the_logits(processes, layout, kind):
    gathered = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scope, "smallest", 100)
        patch.setattr(Rows, "_announce", lambda rows: gathered.append(rows.shape))
        patch.setattr(Scope, "add", lambda *args, add=Scope.add: gathered.append(None) or add(*args))
        fit_and_compare(kind, layout, processes)
    assert None in gathered and not [shape for shape in gathered if shape and (shape[-1] == 50 or len(shape) == 4)]


@on_ranks(2, 4)
@pytest.mark.parametrize("kind", [Llama, T5, Dice, Contrastive, Penalty, UnusedOutput])
def test_a_pipeline_divides_each_call_into_microbatches(processes, kind):
    outputs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scope, "smallest", 100)
        patch.setattr(Overlap, "run", lambda *args, run=Overlap.run: outputs.append(run(*args)) or outputs[-1])
        fit_and_compare(kind, "pipeline", processes, stages=2)
    assert len(outputs) >= 3 and all(outputs)


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("ddp", mix),
        ("ddp", average),
        *(("pipeline", one) for one in (mix, average, store_in_training, normalise_gradient)),
    ],
)
def test_a_call_is_not_divided_once_it_needs_all_samples(processes, layout, change):
    fit_and_compare(type("Late", (Late,), {"change": change}), layout, processes, is_silent=False)


@on_ranks(2)
@pytest.mark.parametrize("kind", [pytest.param(Compiled, marks=pytest.mark.slow), RetainsGradient])
def test_other_uses_of_a_divided_output(processes, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scope, "smallest", 0)
        fit_and_compare(kind, "ddp", processes)


class Waiting(nn.Linear):
    """The second stage finishes its first microbatch only once the first has begun another."""

    def forward(self, x):
        if torch.is_grad_enabled() and self.in_features == 6:
            Path("second" if Path("first").exists() else "first").touch()
        deadline = time.monotonic() + 20
        while torch.is_grad_enabled() and self.in_features == 5 and not Path("second").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return super().forward(x)


class Overlapping(Job):
    def build(self):
        return nn.Sequential(Waiting(6, 5), Waiting(5, 4))

    def loss(self, x, y):
        return self.net(x).square().mean().sqrt()


@on_ranks(2)
def test_two_stages_compute_at_once(processes):
    meet(processes)
    fit_and_compare(Overlapping, "pipeline", processes)
