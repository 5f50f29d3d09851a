"""Ordinary code that a layout could change without a word: it gets the result of one process, or a notice."""

from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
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


def two_loaders_seen(layout, processes, loaders):
    L.seed_everything(0, verbose=False)
    module = TwoLoaders()
    module.seen = []
    trainer_for(layout, processes, {"check_division": False}, max_epochs=1).fit(module, loaders)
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
    shares, _ = two_loaders_seen("ddp", processes, loaders())
    for order, share in zip(orders, shares, strict=True):
        assert share.equal(order.view(4, 2, 4)[:, torch.distributed.get_rank()].flatten())


@on_ranks(2)
def test_a_random_collate_function_draws_other_numbers_on_each_replica(processes):
    def collate(samples):
        return default_collate(samples)[0], torch.rand(len(samples))

    loaders = [DataLoader(TensorDataset(torch.arange(16)), 8, collate_fn=collate) for _ in range(2)]
    _, noises = two_loaders_seen("ddp", processes, loaders)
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
@each_layout
@pytest.mark.parametrize("kind", [OwnBackward, KeepsGradients])
def test_a_module_may_have_its_own_backward_and_zero_grad(processes, layout, kind):
    module, expected, trainer = kind(), kind(), trainer_for(layout, processes, max_epochs=1)
    notices = notices_of(trainer, "fit", module, module.loader())
    optimizer = expected.configure_optimizers()
    for index, batch in enumerate(expected.loader()):
        loss = expected.loss(batch)
        expected.optimizer_zero_grad(0, index, optimizer)
        loss = 0.1 * loss if kind is OwnBackward else loss
        loss.backward()
        optimizer.step()
    assert_same_weights(weights_of(trainer), expected.state_dict())
    assert ["has its own method" in notice for notice in notices] == [True] * (layout == "pipeline")


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
@pytest.mark.parametrize(
    ("output", "doubt"),
    [
        (lambda y: {"scores": y, "classes": y.argmax(1).tolist(), "model": "mlp", "best": y.numpy()}, None),
        (lambda y: SimpleNamespace(scores=y.tolist()), "type SimpleNamespace"),
        (lambda y: y.T[:, :, None], "not to be in its first dimension"),
        (lambda y: (y, y.sum().item()), "one number for several samples"),
    ],
    ids=["samples", "object", "time first", "sum"],
)
def test_predictions_that_cannot_be_joined_get_a_notice(processes, layout, output, doubt):
    class Predicts(m.Base):
        def predict_step(self, batch):
            return output(self(batch[0]))

    notices = notices_of(trainer_for(layout, processes), "predict", Predicts(), Predicts().loader())
    assert [doubt in notice for notice in notices] == [True] * (doubt is not None)


@on_ranks(2)
@pytest.mark.parametrize(
    ("output", "is_mean"),
    [(lambda loss, y: {"loss": loss, "plain": loss.item(), "y": y}, True), (lambda loss, y: {"n": len(y)}, False)],
    ids=["means", "count"],
)
def test_a_pipeline_gives_a_batch_hook_the_whole_batchs_numbers_or_says_so(processes, output, is_mean):
    class Returns(m.Base):
        def validation_step(self, batch, batch_idx):
            return output(self.loss(batch), batch[1])

        def on_validation_batch_end(self, outputs, batch, batch_idx):
            self.outputs = outputs

    module, trainer = Returns(), trainer_for("pipeline", processes, limit_val_batches=1)
    notices = notices_of(trainer, "validate", module, module.loader())
    assert ["a number that it returns" in notice for notice in notices] == [True] * (not is_mean)
    if is_mean:
        expected = Returns().validation_step(next(iter(module.loader())), 0)
        torch.testing.assert_close(module.outputs, expected, rtol=1e-5, atol=1e-6)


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
    (found,) = trainer_for(layout, processes).validate(Logs(), Logs().loader(), verbose=False)
    assert found == pytest.approx(expected, abs=1e-6)


@on_ranks(2)
@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_sum_over_ranks_that_have_the_same_samples_gets_a_notice(processes, whole_batch):
    class Sums(m.Base):
        def on_validation_epoch_end(self):
            self.trainer.strategy.reduce(torch.ones(()), reduce_op="sum")

    trainer = trainer_for("ddp", processes, {"whole_batch": whole_batch})
    notices = notices_of(trainer, "validate", Sums(), Sums().loader())
    assert ["strategy.reduce" in notice for notice in notices] == [True] * whole_batch
