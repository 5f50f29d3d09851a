"""Ordinary code that a layout could change without a word gets the result of one process."""

from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.strategies import modules as m
from tests.strategies.harness import (
    LAYOUTS,
    assert_same_weights,
    on_ranks,
    stock_trainer,
    trainer_for,
    weights_of,
)


def notices_of(trainer, command, *arguments):
    with redirect_stdout(StringIO()) as text:
        getattr(trainer, command)(*arguments)
    return trainer.strategy.broadcast([line for line in text.getvalue().splitlines() if line.startswith("Notice:")])


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index], torch.rand(())


class TwoLoaders(m.Base):
    def training_step(self, batch, batch_idx):
        return self(m.draw(len(batch[0][0]), 6)).mean()

    def on_train_batch_start(self, batch, batch_idx):
        self.seen.append(batch)


def two_loaders_seen(layout, processes, loaders, whole_batch=True):
    L.seed_everything(0, verbose=False)
    module = TwoLoaders()
    module.seen = []
    trainer_for(layout, processes, {"whole_batch": whole_batch}, max_epochs=1).fit(module, loaders)
    return [[torch.cat([batch[loader][field] for batch in module.seen]) for loader in (0, 1)] for field in (0, 1)]


@on_ranks(2)
@pytest.mark.parametrize("generators", ["none", "one for both", "equal"])
def test_two_training_loaders_are_shuffled_and_augmented_independently(processes, generators):
    def loaders():
        first, second = (torch.Generator().manual_seed(1) for _ in range(2))
        pair = {"none": (None, None), "one for both": (first, first), "equal": (first, second)}[generators]
        return [DataLoader(Noisy(torch.arange(32)), 8, shuffle=True, generator=generator) for generator in pair]

    orders, noises = two_loaders_seen("pipeline", processes, loaders())
    assert [sorted(order.tolist()) for order in orders] == [list(range(32))] * 2
    assert orders[0].equal(orders[1]) == (generators == "equal")
    assert not (noises[0] == noises[1]).any()
    torch.testing.assert_close(two_loaders_seen("ddp", processes, loaders()), [orders, noises], rtol=0, atol=0)
    shares, _ = two_loaders_seen("ddp", processes, loaders(), whole_batch=False)
    for order, share in zip(orders, shares, strict=True):
        assert share.equal(order.view(4, 2, 4)[:, torch.distributed.get_rank()].flatten())


@on_ranks(2)
def test_a_random_collate_function_draws_other_numbers_on_each_replica(processes):
    def collate(samples):
        return default_collate(samples)[0], torch.rand(len(samples))

    loaders = [DataLoader(TensorDataset(torch.arange(16)), 8, collate_fn=collate) for _ in range(2)]
    _, noises = two_loaders_seen("ddp", processes, loaders, whole_batch=False)
    ranks = [None] * processes
    torch.distributed.all_gather_object(ranks, torch.cat(noises).tolist())
    assert len({*ranks[0], *ranks[1]}) == 32


class OwnBackward(m.Base):
    def backward(self, loss, *args, **kwargs):
        (0.1 * loss).backward()


class KeepsGradients(m.Base):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx % 2 == 0:
            optimizer.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize(("layout", "whole_batch"), [*((one, True) for one in LAYOUTS), ("pipeline", False)])
@pytest.mark.parametrize("kind", [OwnBackward, KeepsGradients])
def test_a_module_may_have_its_own_backward_and_zero_grad(processes, layout, whole_batch, kind):
    module, expected, trainer = (
        kind(),
        kind(),
        trainer_for(layout, processes, {"whole_batch": whole_batch}, max_epochs=1),
    )
    notices = notices_of(trainer, "fit", module, module.loader())
    optimizer = expected.configure_optimizers()
    for index, batch in enumerate(expected.loader()):
        loss = expected.loss(batch)
        expected.optimizer_zero_grad(0, index, optimizer)
        loss = 0.1 * loss if kind is OwnBackward else loss
        loss.backward()
        optimizer.step()
    assert_same_weights(weights_of(trainer), expected.state_dict())
    assert ["has its own method" in notice for notice in notices] == [True] * (not whole_batch)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
@pytest.mark.parametrize("samples", [33, 37])
def test_any_constant_batch_size_weighs_the_batches_alike(processes, layout, samples):
    class Logs(m.Base):
        rows, batch = samples, 32

        def validation_step(self, batch, batch_idx):
            loss = self.loss(batch)
            for size in (1, 4, 16, 32, 100):
                self.log(f"constant {size}", loss, batch_size=size)
            self.log("samples", loss, batch_size=len(batch[0]))
            self.log("tokens", loss, batch_size=7 * len(batch[0]))

    (expected,) = stock_trainer().validate(Logs(), Logs().loader(), verbose=False)
    for whole_batch in (True, False):
        (found,) = trainer_for(layout, processes, {"whole_batch": whole_batch}).validate(
            Logs(), Logs().loader(), verbose=False
        )
        assert found == pytest.approx(expected, abs=1e-6)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_a_step_may_return_anything(processes, layout):
    class Returns(m.Base):
        def predict_step(self, batch):
            y = self(batch[0])
            return SimpleNamespace(time_first=y.T[:, :, None], total=y.sum().item(), count=len(y))

    runs = (
        trainer.predict(Returns(), Returns().loader()) for trainer in (trainer_for(layout, processes), stock_trainer())
    )
    torch.testing.assert_close(*(list(map(vars, outputs)) for outputs in runs), rtol=1e-5, atol=1e-5)


@on_ranks(2)
def test_the_strategys_sum_counts_each_sample_once(processes):
    class Sums(m.Base):
        def on_validation_epoch_end(self):
            self.total = self.trainer.strategy.reduce(torch.ones(()), reduce_op="sum")

    trainer_for("ddp", processes).validate(module := Sums(), module.loader(), verbose=False)
    assert module.total == 1
