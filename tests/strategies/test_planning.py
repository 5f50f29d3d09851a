"""A pipeline is cut without changing any batch or draw."""

import copy
import itertools
import random
from contextlib import nullcontext, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_app.parallel.plan import Plan
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    on_ranks,
    plainly_trained,
    slow,
    stock_trainer,
    trainer_for,
    weights_of,
)

SHARDED = {"stages": 2, "shard_size": 2, "min_params": 1}


class NotesShapes(m.Base):
    def configure_optimizers(self):
        self.shapes = [tuple(parameter.shape) for parameter in self.parameters()]
        return super().configure_optimizers()


class OwnGenerator(Dataset):
    def __init__(self):
        self.generator, self.fetched = np.random.default_rng(0), []

    def __len__(self):
        return 17

    def __getitem__(self, index):
        self.fetched.append(index)
        return torch.tensor(self.generator.normal(size=6) + random.random(), dtype=torch.float32), index % 3


class CountsPasses:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 17

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(17), 17))


class Cycles:
    def __init__(self):
        self.order = itertools.cycle(range(13))

    def __len__(self):
        return 17

    def __iter__(self):
        return itertools.islice(self.order, 17)


def hidden_stream():
    """Nothing in the data set shows that a sample can be read only once."""
    unread = list(m.Base().dataset()) * 2
    take = unread.pop

    class Drains(IterableDataset):
        def __iter__(self):
            return (take(0) for _ in range(17))

    return DataLoader(Drains(), 8)


LOADERS = {
    "shuffled": lambda: DataLoader(m.Base().dataset(), 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "own generator": lambda: DataLoader(OwnGenerator(), 8, shuffle=True),
    "stateful sampler": lambda: DataLoader(m.Base().dataset(), 8, sampler=CountsPasses()),
    "hidden stream": hidden_stream,
    "generator": lambda: (batch for batch in m.Base().loader()),
    "cycle": lambda: DataLoader(m.Base().dataset(), 8, sampler=Cycles()),
    "workers": lambda: DataLoader(OwnGenerator(), 8, num_workers=1, persistent_workers=True),
}
RESEEDED = ("shuffled", "own generator", "workers")
"""They draw from generators that the strategies seed by position, so a stock Trainer gets other numbers."""


class Sees(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append(batch[0].flatten())

    def on_fit_start(self, trainer, module):
        self.seen.append(torch.tensor([random.random(), np.random.rand(), torch.rand(())]))


@on_ranks(1)
@pytest.mark.parametrize("kind", LOADERS)
def test_the_plan_disturbs_no_batch_or_draw(processes, kind):
    def run(make_trainer):
        L.seed_everything(5, verbose=False)
        module, sees, loader = NotesShapes(), Sees(), LOADERS[kind]()
        make_trainer(max_epochs=2, callbacks=[sees]).fit(module, loader)
        return torch.cat(sees.seen)

    found = run(partial(trainer_for, "pipeline", processes, {"schedule": "interleaved_1f1b", "whole_batch": False}))
    assert found.equal(run(partial(trainer_for, "ddp", processes)))
    if kind not in RESEEDED:
        assert found.equal(run(stock_trainer))


@on_ranks(2)
def test_the_optimizer_is_built_on_the_true_shapes(processes):
    module = NotesShapes()
    trainer_for("pipeline", processes, max_steps=1).fit(module, module.loader())
    assert module.shapes == [tuple(parameter.shape) for parameter in m.Base().parameters()]


@on_ranks(2)
def test_a_hook_may_still_change_the_first_batch(processes):
    class Curriculum(m.Base):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.tensors = m.Base().dataset().tensors

    module, stale = Curriculum(), m.Base().loader()
    stale.dataset.tensors = tuple(torch.zeros_like(tensor) for tensor in stale.dataset.tensors)
    trainer = trainer_for("pipeline", processes, max_epochs=3)
    trainer.fit(module, stale)
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base).state_dict())


@on_ranks(2)
@pytest.mark.parametrize(
    ("options", "timed"), [({"split_at": ["4"]}, False), ({"balance": "memory"}, False), ({}, True)]
)
def test_blocks_are_timed_only_where_their_times_decide(processes, options, timed):
    class Counted(nn.Linear):
        def forward(self, x):
            if (1 * self.bias).grad_fn and type(self.weight) is torch.Tensor:
                Path("timed").touch()
            return super().forward(x)

    module = m.Base()
    module.net[0] = Counted(6, 8)
    trainer = trainer_for("pipeline", processes, options, max_steps=1)
    with redirect_stdout(StringIO()) as text:
        trainer.fit(module, module.loader())
    if trainer.is_global_zero:
        assert (Path("timed").exists(), "Time" in text.getvalue()) == (timed, timed)


@on_ranks(1)
def test_an_error_in_a_streams_first_batch_is_not_lost(processes):
    def damaged():
        raise OSError("bad record")
        yield

    with pytest.raises(OSError, match="bad record"):
        trainer_for("pipeline", processes).validate(m.Base(), damaged())


class ReadsOptimizer(m.Base):
    """Its step cannot run before the optimizer exists, and Adagrad makes its state when it is built."""

    def training_step(self, batch, batch_idx):
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.1, initial_accumulator_value=0.1)


class AddsTeacher(m.Base):
    def on_fit_start(self):
        with self.trainer.strategy.whole_model() if self.trainer.num_devices > 2 else nullcontext():
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, batch):
        return super().loss(batch) + (self.teacher(batch[0]).mean() * 0 if hasattr(self, "teacher") else 0)


@pytest.mark.ranks
@pytest.mark.parametrize(("processes", "options"), [(2, {}), pytest.param(4, SHARDED, marks=pytest.mark.slow)])
@pytest.mark.parametrize("module_class", [*slow(ReadsOptimizer), AddsTeacher])
def test_a_step_that_set_up_cannot_foresee_is_planned_when_it_comes(processes, options, module_class):
    for epoch in (1, 2):
        module, trainer = module_class(), trainer_for("pipeline", processes, options, max_epochs=epoch)
        module.strict_loading = False
        trainer.fit(module, module.loader(), module.loader(), ckpt_path="first.ckpt" if epoch == 2 else None)
        trainer.save_checkpoint("first.ckpt")
    assert_same_weights(module.net.state_dict(), plainly_trained(module_class, 2).net.state_dict())


@on_ranks(2)
def test_a_plan_is_plain_data(processes):
    class Keeps(L.Callback):
        def on_train_end(self, trainer, module):
            self.plan = trainer.strategy.placed.plan

    module, keeps = m.Tied(), Keeps()
    trainer_for("pipeline", processes, {"shard_size": 1, "min_params": 1}, max_steps=1, callbacks=[keeps]).fit(
        module, module.loader()
    )
    assert eval(repr(keeps.plan), {"Plan": Plan, "Stage": type(keeps.plan.costs[0])}) == keeps.plan
    assert keeps.plan.holders["net.head.weight"] == {0, 1} and "net.layers.0.0" in keeps.plan.units
