"""Ranks that disagree, weights that are ruined and data that is empty stop the run with one message."""

import os
import random
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_app import UserError
from lightning_app.callbacks import LastCheckpoint
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.parallel.batch.fingerprints import fingerprint
from lightning_app.parallel.group import Group
from lightning_app.strategies.guards import checksums
from tests.strategies import modules as m
from tests.strategies.harness import each_layout, on_ranks, trainer_for

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def saving(layout, processes, strategy=None, **options):
    callbacks = [*options.pop("callbacks", []), LastCheckpoint(options.pop("every", None))]
    return trainer_for(
        layout, processes, strategy, max_epochs=3, enable_checkpointing=True, callbacks=callbacks, **options
    )


def last_step():
    Group.world().barrier()  # After an error, only the first rank waits for its write in the background.
    return read_checkpoint("checkpoints/last.ckpt")["global_step"]


class Nudge(L.Callback):
    """Changes the last rank's copy of the weights a little, after step 5 of an epoch that ends with step 6."""

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == 5 and trainer.global_rank == trainer.world_size - 1:
            for parameter in (parameter for parameter in module.parameters() if parameter.numel()):
                getattr(parameter, "_local_tensor", parameter).data.mul_(1.001)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("processes", "layout", "options"),
    [(2, "ddp", {}), (2, "fsdp", {"shard_size": 1}), (2, "pipeline", {"stages": 1}), (2, "pipeline", {})],
)
@pytest.mark.parametrize(("every", "stopped", "kept"), [(None, 6, 3), (1, 5, 4)], ids=["epoch", "save"])
def test_copies_of_a_weight_that_differ_stop_the_run(processes, layout, options, every, stopped, kept):
    module, trainer = m.Tied(), saving(layout, processes, options, callbacks=[Nudge()], every=every)
    message = f"After step {stopped} the ranks 0 and 1 hold different values of net.embedding.weight.*Likely causes"
    with pytest.raises(UserError, match=message):
        trainer.fit(module, module.loader())
    assert last_step() == kept


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_learning_rates_that_differ_stop_the_run(processes, layout):
    class Watches(m.Base):
        def on_validation_epoch_end(self):
            self.log("own", 9.0 - self.current_epoch * self.global_rank)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "own"}

    module = Watches()
    with pytest.raises(
        UserError, match=r"After step 6 .* \[0.05\] on rank 0 and \[0.1\] on rank 1.*differs between the ranks"
    ):
        trainer_for(layout, processes, max_epochs=3).fit(module, module.loader(), module.loader())


@on_ranks(2)
@pytest.mark.parametrize("epoch", [0, 2])
def test_stages_that_load_different_batches_stop_the_run(processes, epoch):
    class Shuffles(m.Base):
        def train_dataloader(self):
            self.samples = list(self.dataset())
            return DataLoader(self.samples, batch_size=17)

        def on_train_epoch_start(self):
            if self.current_epoch == epoch:
                random.Random(self.global_rank).shuffle(self.samples)

    trainer = trainer_for("pipeline", processes, max_epochs=3)
    with pytest.raises(UserError, match=f"different batches for epoch {epoch + 1}.*generator of its own"):
        trainer.fit(Shuffles())
    assert trainer.global_step == epoch


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("seeded", [True, False])
def test_random_draws_outside_steps_are_the_same_on_all_ranks(processes, layout, seeded):
    class Draws(m.Base):
        def draw(self, *args):
            draws.append((random.random(), np.random.rand(), torch.rand(()).item()))

        on_train_epoch_start = on_train_batch_start = on_after_backward = on_train_batch_end = draw
        on_validation_batch_start = on_validation_epoch_end = on_train_epoch_end = on_train_end = draw

        def setup(self, stage):
            self.draw()

        def loss(self, batch):
            torch.rand(len(batch[0]) + self.global_rank), random.sample(range(9), 1 + self.global_rank)
            return super().loss(batch)

    draws, module = [], Draws()
    os.environ.pop("PL_GLOBAL_SEED", None)
    L.seed_everything(3, verbose=False) if seeded else (random.seed(), np.random.seed(), torch.seed())
    trainer = trainer_for(layout, processes, max_epochs=2, num_sanity_val_steps=0)
    trainer.fit(module, DataLoader(list(module.dataset()), 8, shuffle=True), module.loader())
    assert draws == trainer.strategy.broadcast(draws, src=1)
    assert len(set(draws)) == len(draws) == 32


@on_ranks(1, 2)
@each_layout
@pytest.mark.parametrize("in_numpy", [False, True])
def test_each_call_has_its_own_dropout_unless_the_step_repeats_a_seed(processes, layout, in_numpy):
    class OwnDropout(nn.Dropout):
        def forward(self, x):
            return x * torch.tensor(np.random.rand(*x.shape) > self.p) if self.p else x

    class Twice(m.Base):
        def build(self):
            dropout = OwnDropout() if in_numpy else nn.Dropout()
            return nn.Sequential(nn.Linear(6, 64), dropout, nn.Linear(64, 64), nn.Linear(64, 3))

        def loss(self, batch):
            torch.manual_seed(1), np.random.seed(1)
            first, second = self(batch[0]), self(batch[0])
            torch.manual_seed(1), np.random.seed(1)
            assert torch.equal(first, self(batch[0])) and not torch.allclose(first, second)
            return (first * second).mean()

    trainer = trainer_for(layout, processes, max_steps=2)
    trainer.fit(module := Twice(), module.loader())
    assert trainer.global_step == 2


@on_ranks(2)
def test_predicting_twice_with_dropout_gives_two_draws_and_a_seed_repeats_them(processes):
    class Uncertain(m.Base):
        def predict_step(self, batch, batch_idx):
            return nn.functional.dropout(self(batch[0]))

    def twice():
        L.seed_everything(0, verbose=False)
        return [torch.cat(trainer.predict(module, module.loader())) for _ in range(2)]

    module, trainer = Uncertain(), trainer_for("ddp", processes)
    first, second = twice()
    assert not first.equal(second) and second.equal(twice()[1])


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("value", ["inf", "nan"])
def test_weights_that_are_not_finite_replace_no_checkpoint(processes, layout, value):
    class Ruined(m.Base):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 5 and self.net[0].bias.grad is not None:
                self.net[0].bias.grad.fill_(float(value))

    module = Ruined()
    with pytest.raises(UserError, match=r"not finite after step 6 \(net.0.bias"):
        saving(layout, processes).fit(module, module.loader())
    assert last_step() == 3


@on_ranks(2)
def test_weights_that_are_infinite_on_purpose_are_saved(processes):
    module = m.Base()
    module.net[0].bias.data[0] = -torch.inf
    saving("fsdp", processes).fit(module, module.loader())
    assert last_step() == 9


class Nothing(IterableDataset):
    def __iter__(self):
        return iter([])


@on_ranks(1, 2)
@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("fit", {"dataset": []}, "The training data set is empty"),
        ("fit", {"dataset": [], "shuffle": True}, "The training data set is empty"),
        ("fit", {"dataset": [0] * 3, "batch_size": 4, "drop_last": True}, "no batch from its 3 samples"),
        ("fit", {"dataset": Nothing()}, "The training data set gave no batch"),
        ("validate", {"dataset": []}, "The validation data set is empty"),
        ("predict", {"dataset": []}, "The prediction data set is empty"),
    ],
)
def test_an_empty_data_set_is_refused(processes, call, options, message):
    class Empty(m.Base):
        def train_dataloader(self):
            return DataLoader(**options)

        predict_dataloader = train_dataloader

    with pytest.raises(UserError, match=message):
        getattr(saving("ddp", processes), call)(Empty(), *[DataLoader(**options)] if call == "validate" else [])
    assert not Path("checkpoints").exists()


@on_ranks(1)
def test_a_generator_that_runs_dry_is_noticed(processes):
    module = m.Base()
    with redirect_stdout(StringIO()) as printed:
        trainer_for("ddp", processes, max_epochs=2).fit(module, (batch for batch in list(module.loader())))
    assert "Notice: the training data set gave no batch in epoch 2" in printed.getvalue()


@quick
@given(size=st.integers(1, 3000), seed=st.integers(0, 99), data=st.data())
def test_a_checksum_sees_a_change_of_one_weight_but_not_rounding(size, seed, data):
    weights = m.draw(size, seed=seed)
    changed, rounded = weights.clone(), torch.nextafter(weights, m.draw(size, seed=seed + 1))
    changed[data.draw(st.integers(0, size - 1))] += 0.01
    sums = checksums({"weights": weights, "changed": changed, "rounded": rounded})
    assert sums["weights"].matches(sums["rounded"]) and not sums["weights"].matches(sums["changed"])


@quick
@given(order=st.permutations(range(6)), kind=st.sampled_from([torch.bool, torch.bfloat16, torch.int64, torch.cfloat]))
def test_a_fingerprint_sees_the_order_of_samples_but_not_their_names_or_strides(order, kind):
    x = torch.eye(6).to(kind)
    same = fingerprint({"x": [x.T.contiguous().T], "id": "a"}) == fingerprint({"id": "b", "x": [x[list(order)]]})
    assert same == (list(order) == list(range(6)))


@on_ranks(2)
@pytest.mark.parametrize("whole_batch", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_a_replay_buffer_that_the_steps_fill_must_be_declared_if_it_differs_by_rank(processes, declared, whole_batch):
    class Replay(IterableDataset):
        differs_by_rank = declared

        def __iter__(self):
            return iter(memory[-4:])

    class Agent(m.Base):
        def loss(self, batch):
            memory.append((torch.randn(6), torch.tensor(0)))
            return super().loss(batch)

    memory, trainer = (
        list(m.Base().dataset()),
        trainer_for("ddp", processes, {"whole_batch": whole_batch}, max_epochs=2),
    )
    with nullcontext() if declared or whole_batch else pytest.raises(UserError, match="set differs_by_rank"):
        trainer.fit(Agent(), DataLoader(Replay(), 4))
    assert trainer.global_step == 1 + (declared or whole_batch)
