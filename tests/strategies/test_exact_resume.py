"""A run that is stopped and resumed is, bit for bit, the run that was never stopped."""

import errno
import math
import os
import random
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_app import UserError
from lightning_app.callbacks.last_checkpoint import Interrupted, LastCheckpoint
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.schedules import WarmupCosine
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_kind,
    each_layout,
    folder_first,
    on_ranks,
    slow,
    trainer_for,
    weights_of,
)

STEPS = 18  # 3 epochs of 6


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        noise = torch.randn(6) + random.random() + np.random.rand()
        return m.draw(6, seed=index) + 0.1 * noise, index % 3


class Noisy(m.Base):
    """Shuffling, augmentation and dropout, with a warm-up that is sized by the trainer."""

    def __init__(self, interval="step", dropout=0.2):
        self.interval, self.dropout = interval, dropout
        super().__init__()

    def build(self):
        layers = [nn.Linear(6, 8), nn.Dropout(self.dropout), nn.Linear(8, 8), nn.Dropout(self.dropout), nn.Linear(8, 3)]
        return nn.Sequential(*layers)

    def loader(self):
        return DataLoader(Augmented(), batch_size=4, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        warmup, total = (5, self.trainer.estimated_stepping_batches) if self.interval == "step" else (1, 3)
        schedule = WarmupCosine(optimizer, warmup=warmup, total=total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": self.interval}}


class Diary(L.Callback):
    """Notes each step's batch and rate, and has the last rank send itself a signal during one step."""

    def __init__(self, stop=None, number=signal.SIGTERM):
        self.stop, self.number, self.rates, self.batches = stop, number, {}, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch)

    def on_before_backward(self, trainer, module, loss):
        self.rates[trainer.global_step] = trainer.optimizers[0].param_groups[0]["lr"]
        if trainer.global_step + 1 == self.stop and trainer.global_rank == trainer.world_size - 1:
            self.stop = None
            os.kill(os.getpid(), self.number)


def saved_in(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


def run(layout, processes, folder, diary, module=None, strategy=None, every=None, **options):
    """Start or continue the run in ``folder``. Returns the trainer, or None if a signal stopped it."""
    module, last = module or Noisy(), Path(folder, "checkpoints/last.ckpt")
    resumed = last.exists()
    L.seed_everything(99 if resumed else 7, verbose=False)  # The checkpoint's seed counts.
    callbacks = [diary, ModelCheckpoint(monitor="val", filename="best-{step}"), every or LastCheckpoint()]
    strategy = {"balance": "memory", **(strategy or {})} if layout == "pipeline" else strategy
    options = {"max_epochs": 3, "default_root_dir": folder, "enable_checkpointing": True, **options}
    trainer = trainer_for(layout, processes, strategy, callbacks=callbacks, **options)
    try:
        trainer.fit(module, module.loader(), m.Base().loader(), ckpt_path=last if resumed else None)
    except Interrupted as interrupted:
        assert (interrupted.code, interrupted.path.resolve()) == (128 + diary.number, last.resolve())
        return None
    return trainer


def assert_identical_after(stops, layout, processes, interval="step", **options):
    whole, broken = Diary(), Diary()
    expected = run(layout, processes, "whole", whole, Noisy(interval), **options)
    for stop in stops:
        broken.stop, broken.number = stop, signal.SIGINT if stop % 2 else signal.SIGTERM
        assert run(layout, processes, "broken", broken, Noisy(interval), **options) is None
        assert read_checkpoint("broken/checkpoints/last.ckpt")["global_step"] == stop
    trainer = run(layout, processes, "broken", broken, Noisy(interval), **options)
    assert_same_weights(weights_of(trainer), weights_of(expected), tolerance=0)
    assert (trainer.global_step, broken.rates) == (expected.global_step, whole.rates)
    assert trainer.checkpoint_callback.best_model_score == expected.checkpoint_callback.best_model_score
    assert saved_in("broken") == saved_in("whole")


@pytest.mark.slow
@on_ranks(1, 2)
@pytest.mark.parametrize("layout", ["ddp", *slow("fsdp", "pipeline")])
def test_stopped_after_every_single_step(processes, layout):
    assert_identical_after(range(1, STEPS), layout, processes)


@pytest.mark.slow
@on_ranks(3)
@each_layout
def test_stopped_in_the_warm_up_and_in_mid_epoch_with_folder_checkpoints(processes, layout):
    assert_identical_after([4, 9, 12], layout, processes, strategy={"sharded_checkpoints": True})


@pytest.mark.slow
@on_ranks(4)
@folder_first
def test_a_pipeline_of_sharded_stages(processes, sharded):
    strategy = {"stages": 2, "shard_size": 2, "min_params": 1, "sharded_checkpoints": sharded}
    assert_identical_after([4, 12], "pipeline", processes, strategy=strategy)


@pytest.mark.slow
@on_ranks(2)
@each_layout
def test_with_accumulation_and_an_epoch_schedule_validated_every_second_epoch(processes, layout):
    options = {"accumulate_grad_batches": 4, "check_val_every_n_epoch": 2}
    assert_identical_after(range(1, 6), layout, processes, "epoch", **options)


@pytest.mark.slow
@on_ranks(1)
def test_with_validation_in_mid_epoch(processes):
    assert_identical_after(range(1, STEPS), "ddp", processes, val_check_interval=4)


@on_ranks(1)
@pytest.mark.parametrize("steps", [3, 6, 9])
def test_a_run_that_max_steps_ended_goes_on_where_it_was(processes, steps):
    expected = run("ddp", processes, "whole", Diary(), Noisy("epoch"))
    run("ddp", processes, "broken", Diary(), Noisy("epoch"), max_steps=steps)
    trainer = run("ddp", processes, "broken", Diary(), Noisy("epoch"))
    assert_same_weights(weights_of(trainer), weights_of(expected), tolerance=0)


@on_ranks(2)
def test_another_layout_goes_on_with_the_same_batches_and_rates(processes):
    whole, broken = Diary(), Diary()
    run("ddp", processes, "whole", whole, Noisy(dropout=0))
    for layout, broken.stop in (("fsdp", 4), ("pipeline", 9), ("ddp", None)):
        trainer = run(layout, processes, "broken", broken, Noisy(dropout=0))
    assert broken.rates == whole.rates
    expected = Noisy(dropout=0)
    optimizer = torch.optim.SGD(expected.parameters(), momentum=0.9)
    for step, batch in enumerate(whole.batches):
        height = (step + 1) / 5 if step < 5 else (1 + math.cos(math.pi * (step - 5) / (STEPS - 5))) / 2
        optimizer.param_groups[0]["lr"] = 0.1 * height
        optimizer.zero_grad()
        expected.loss(batch).backward()
        optimizer.step()
    assert_same_weights(weights_of(trainer), expected.state_dict())


@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_shuffled_and_augmented_batches_are_those_of_one_process(run_on_ranks, processes):
    def samples(processes):
        run("ddp", processes, f"run{processes}", diary := Diary())
        return torch.cat([x for x, _ in diary.batches])

    [alone] = run_on_ranks(partial(samples, 1), 1)
    assert all(found.equal(alone) for found in run_on_ranks(partial(samples, processes), processes))
    offsets = alone[:, None] - torch.stack([m.draw(6, seed=index) for index in range(22)])
    orders = offsets.std(2).argmin(1).view(3, 22).tolist()
    assert [sorted(order) for order in orders] == [list(range(22))] * 3 and len(set(map(tuple, orders))) == 3
    assert len(alone.unique(dim=0)) == 3 * 22


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("every", [{"every_n_steps": 2}, {"every_n_minutes": 1e-9}])
def test_periodic_checkpoints_are_exact_too(processes, every):
    class Crash(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 11:
                raise ZeroDivisionError

    expected = run("fsdp", processes, "whole", Diary())
    with pytest.raises(ZeroDivisionError):
        run("fsdp", processes, "broken", Crash(), every=LastCheckpoint(**every))
    assert read_checkpoint("broken/checkpoints/last.ckpt")["global_step"] in (9, 10)
    assert_same_weights(weights_of(run("fsdp", processes, "broken", Diary())), weights_of(expected), tolerance=0)


class Diverging(Noisy):
    def loss(self, batch):
        ruined = self.global_step == 8 and self.training and self.global_rank == 1
        return super().loss(batch) * (torch.nan if ruined else 1)


@on_ranks(2)
@each_layout
def test_a_loss_that_is_not_finite_on_one_rank_stops_all_and_keeps_the_good_checkpoint(processes, layout):
    with pytest.raises(UserError, match="The loss is not finite at step 9"):
        run(layout, processes, "run", Diary(), Diverging(), every=LastCheckpoint(every_n_steps=1))
    assert read_checkpoint("run/checkpoints/last.ckpt")["global_step"] == 8
    assert all(weight.isfinite().all() for weight in read_weights("run/checkpoints/last.ckpt").values())


@on_ranks(2)
@each_layout
@each_kind
def test_a_full_disk_is_named_and_keeps_the_last_good_checkpoint(processes, layout, sharded):
    options = {"strategy": {"sharded_checkpoints": sharded}, "limit_val_batches": 0}
    run(layout, processes, "run", Diary(stop=3), **options)
    before = {name: weight.clone() for name, weight in read_weights("run/checkpoints/last.ckpt").items()}
    # A disk that allocates late reports that it is full when the file is synced.
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(UserError, match=r"last\.ckpt could not be written: the disk is full"):
        run(layout, processes, "run", Diary(stop=5), **options)
    assert_same_weights(read_weights("run/checkpoints/last.ckpt"), before, tolerance=0)
    torch.distributed.barrier()
    assert saved_in("run") == ["last.ckpt"]
