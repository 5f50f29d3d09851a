"""A pipeline predicts what a new shape of input sends between stages, and a wrong prediction changes no result."""

from contextlib import redirect_stdout
from io import StringIO

import pytest
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from lightning_app.parallel.pipeline.routes import predict_sizes
from lightning_app.parallel.pipeline.tracing import Tracer
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, on_ranks, plain_fit, trainer_for, weights_of

LENGTHS = [5, 6, 7, 4, 11, 12, 9, 3]


@given(st.lists(st.integers(2, 500), min_size=3, max_size=6, unique=True), st.integers(1, 9), st.integers(-2, 9))
def test_sizes_that_follow_one_input_are_predicted(lengths, rows, offset):
    def outputs(length):
        return [rows, length + offset, rows * length, 64]

    *seen, new = lengths
    assert predict_sizes([(rows, n) for n in seen], list(map(outputs, seen)), (rows, new)) == outputs(new)


@pytest.mark.parametrize(
    ("inputs", "outputs", "new"),
    [
        ([(2, 5), (2, 6)], [[2, 5], [2, 6]], (3, 7)),  # The rows have never varied.
        ([(5, 5), (6, 6)], [[5], [6]], (7, 8)),  # Either input would explain it.
        ([(5,), (6,)], [[25], [36]], (7,)),
    ],
)
def test_doubtful_sizes_are_not_predicted(inputs, outputs, new):
    assert predict_sizes(inputs, outputs, new) is None


class Layer(nn.Linear):
    def __init__(self, longest=None):
        super().__init__(6, 6)
        self.longest = longest

    def forward(self, x):
        return super().forward(x[:, : self.longest]).tanh()


class Sequences(m.Base):
    def build(self):
        return nn.Sequential(Layer(), Layer(), Layer(), nn.Linear(6, 3))

    def loader(self):
        samples = [(m.draw(n, 6, seed=n + row), (m.labels(n) + row) % 4 - 1) for n in LENGTHS for row in range(4)]
        return DataLoader(samples, batch_size=4)

    def loss(self, batch):
        x, y = batch
        x = self.net(x)
        return F.cross_entropy(x.flatten(0, 1), y[:, : x.shape[1]].flatten(), ignore_index=-1)


class CropsInALayer(Sequences):
    def build(self):
        return nn.Sequential(Layer(longest=8), Layer(), Layer(), nn.Linear(6, 3))


class UsesOnlyTheShape(Sequences):
    """The cropped tensor never crosses the cut, but its length enters the loss."""

    def loss(self, batch):
        x, y = batch
        scale = self.net[0](x).shape[1]
        logits = self.net[3](self.net[2](self.net[1](x)))
        return F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=-1) * scale / 8

    build = CropsInALayer.build


class CropsInTheStep(Sequences):
    def loss(self, batch):
        x, y = batch
        return super().loss((x[:, :8], y[:, :8]))


class CropsOnlyTheLoss(Sequences):
    def loss(self, batch):
        x, y = batch
        return F.cross_entropy(self.net(x)[:, :8].flatten(0, 1), y[:, :8].flatten(), ignore_index=-1)


class SkipsALayerWhenLong(Sequences):
    def loss(self, batch):
        x, y = batch
        for layer in self.net[:: 3 if x.shape[1] > 8 else 1]:
            x = layer(x)
        return F.cross_entropy(x.flatten(0, 1), y.flatten(), ignore_index=-1)


def fit(module, processes, whole_batch=True, **options):
    strategy = {"stages": 2, "split_at": ["net.2"], "whole_batch": whole_batch}
    trainer = trainer_for("pipeline", processes, strategy, max_epochs=1, limit_val_batches=0, **options)
    trainer.fit(module, module.loader())
    return weights_of(trainer)


@on_ranks(2, 4)
@pytest.mark.parametrize(("whole_batch", "accumulate"), [(True, 1), (False, 2)])
@pytest.mark.parametrize(
    "module_class", [Sequences, CropsInALayer, UsesOnlyTheShape, CropsInTheStep, CropsOnlyTheLoss, SkipsALayerWhenLong]
)
def test_varying_lengths_train_as_in_one_process(processes, module_class, whole_batch, accumulate):
    expected = module_class()
    plain_fit(expected, [list(expected.loader())], accumulate=accumulate)
    with redirect_stdout(StringIO()) as printed:
        weights = fit(module_class(), processes, whole_batch, accumulate_grad_batches=accumulate)
    assert_same_weights(weights, expected.state_dict())
    assert "take turns" not in printed.getvalue()


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("processes", "options"),
    [(2, {"activation_checkpointing": True}), (4, {"shard_size": 2}), (4, {"shard_size": 2, "min_params": 1})],
)
def test_sharded_and_recomputed_stages_overlap(processes, options):
    module, expected = Sequences(), Sequences()
    trainer = trainer_for("pipeline", processes, {"stages": 2, **options}, max_epochs=1)
    with redirect_stdout(StringIO()) as printed:
        trainer.fit(module, module.loader(), module.loader())
    plain_fit(expected, [list(expected.loader())])
    assert_same_weights(weights_of(trainer), expected.state_dict())
    assert "Notice" not in printed.getvalue()


@on_ranks(2)
def test_only_the_first_two_lengths_are_traced(processes):
    module, traced = Sequences(), set()

    def note(tracer, *args, run=Tracer.run, **kwargs):
        traced.add(module.global_step)
        return run(tracer, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tracer, "run", note)
        fit(module, processes)
    assert traced == {0, 1}
