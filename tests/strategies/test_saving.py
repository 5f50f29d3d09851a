"""Finished work is never lost: not to an error after it, a signal in a validation, or a later run."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_app.callbacks import LastCheckpoint
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.strategies import requeuing, saving
from tests.strategies.harness import assert_same_weights, each_layout, on_ranks, stock_trainer, trainer_for
from tests.strategies.test_resumed_state import (
    Model,
    PlateauOnMetric,
    PlateauOnValidation,
    Stop,
    assert_ends_as,
    run,
    stock_fit,
)

LAST = Path("run/checkpoints/last.ckpt")


@on_ranks(1)
@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_train_epoch_end", "on_train_end"])
def test_an_error_after_the_last_batch_leaves_the_epoch_saved(processes, hook):
    def fail(trainer, *args):
        if trainer.global_step == 12:
            raise ConnectionError("the upload failed")

    failing = L.Callback()
    setattr(failing, hook, fail)
    with pytest.raises(ConnectionError):
        run(PlateauOnMetric(), "run", failing)
    assert read_checkpoint(LAST)["global_step"] == 12
    trainer, _ = run(PlateauOnMetric(), "run", max_epochs=4)
    expected = stock_trainer(max_epochs=4)
    expected.fit(PlateauOnMetric())
    assert_ends_as(trainer, expected)


class LongValidation(PlateauOnValidation):
    def val_dataloader(self):
        return DataLoader(self.dataset(), batch_size=2)


class SignalInValidation(L.Callback):
    """The last rank signals itself in the second of the eight batches of the validation after ``step``."""

    def __init__(self, step=None):
        self.step, self.batches, self.total = step, 0, 0

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches, self.total = batch_idx + 1, self.total + 1
        if (trainer.global_step, batch_idx, trainer.global_rank) == (self.step, 1, trainer.world_size - 1):
            os.kill(os.getpid(), signal.SIGTERM)


@on_ranks(2)
@each_layout
@pytest.mark.parametrize(
    ("step", "options"),
    [
        (8, {}),
        (7, {"val_check_interval": 3}),
        (3, {"val_check_interval": 3, "accumulate_grad_batches": 2}),
        (8, {"max_steps": 8}),
    ],
    ids=["epoch's end", "mid-epoch", "half-summed gradients", "last step"],
)
def test_a_signal_ends_a_validation_at_once_and_the_resumed_run_repeats_it(processes, layout, step, options):
    ours, callback = {"layout": layout, "processes": processes, **options}, SignalInValidation(step)
    with mock.patch.object(saving, "time") as clock:  # Each validation batch takes a minute.
        clock.monotonic = lambda: 60 * callback.total
        run(LongValidation(), "run", callback, **ours)
    assert (callback.batches, read_checkpoint(LAST)["global_step"]) == (2, step)
    expected = stock_trainer(max_epochs=3, **options)
    expected.fit(LongValidation())
    assert_ends_as(run(LongValidation(), "run", **ours)[0], expected)


@on_ranks(1)
def test_the_average_that_a_validation_swaps_in_is_not_trained_on(processes):
    run(LongValidation(), "run", WeightAveraging(), SignalInValidation(8))
    run(LongValidation(), "run", WeightAveraging(), max_epochs=3)
    expected = stock_trainer(max_epochs=4, callbacks=[WeightAveraging()])
    expected.fit(LongValidation())
    assert_ends_as(run(LongValidation(), "run", WeightAveraging(), max_epochs=4)[0], expected)


@on_ranks(1)
@pytest.mark.parametrize("source", [None, "early.ckpt"])
def test_a_later_state_in_the_same_folder_is_kept(processes, source):
    run(Model(), "run", max_epochs=1)[0].save_checkpoint("early.ckpt")
    run(Model(), "run")
    options = {"default_root_dir": "run", "enable_checkpointing": True, "callbacks": [LastCheckpoint()]}
    trainer_for("ddp", processes, max_steps=6, **options).fit(Model(), ckpt_path=source)
    steps = {path.name: read_checkpoint(path)["global_step"] for path in LAST.parent.iterdir()}
    assert steps == {"last.ckpt": 6, "last-v1.ckpt": 12}


@on_ranks(1)
@pytest.mark.parametrize("layout", ["ddp", None])
def test_save_last_of_a_model_checkpoint_is_served_by_one_resumable_file(processes, layout):
    class Notes(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step in (2, 6):
                trainer.strategy.writes.finish() if layout else None
                seen.append(read_checkpoint(LAST)["global_step"])

    seen, often = [], {"every_n_train_steps": 2, "save_top_k": 0, "save_weights_only": True}
    callbacks = [Notes(), other := ModelCheckpoint(LAST.parent, save_last=True, **often), LastCheckpoint()]
    options = {"default_root_dir": "run", "enable_checkpointing": True, "callbacks": callbacks, "max_steps": 7}
    (trainer_for(layout, processes, **options) if layout else stock_trainer(**options)).fit(Model())
    assert seen == [2, 6] and list(LAST.parent.iterdir()) == [LAST] and LAST.samefile(other.last_model_path)
    assert "optimizer_states" in read_checkpoint(LAST) and "_save_last_checkpoint" not in vars(other)


@on_ranks(1)
def test_a_save_after_an_error_leaves_the_last_checkpoint_resumable(processes):
    class Fails(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            assert trainer.global_step < 6

    other = ModelCheckpoint(LAST.parent, save_last=True, save_on_exception=True, save_weights_only=True)
    options = {"default_root_dir": "run", "enable_checkpointing": True, "callbacks": [Fails(), LastCheckpoint(), other]}
    with pytest.raises(AssertionError):
        trainer_for("ddp", processes, max_epochs=2, **options).fit(Model())
    assert "optimizer_states" in read_checkpoint(LAST)


@on_ranks(1)
def test_a_hook_that_prints_to_a_closed_pipe_does_not_end_the_run(processes):
    class Prints(L.Callback):
        def on_train_batch_end(self, *args):
            os.write(1, b"a line\n")

    (reader, writer), output = os.pipe(), os.dup(1)
    os.dup2(writer, 1)
    os.close(reader)
    try:
        trainer, _ = run(Model(), "run", Prints())
    finally:
        os.dup2(output, 1)
    assert trainer.global_step == 12


class Slurm(LightningEnvironment, SLURMEnvironment):
    """The test's own ranks, with SLURM's signal."""

    auto_requeue, requeue_signal = True, signal.SIGUSR1


class Requeue(Stop):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 in self.steps and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)


@on_ranks(2)
@pytest.mark.parametrize("has_last", [True, False])
def test_slurms_signal_saves_and_requeues_and_only_that_job_resumes(processes, has_last):
    def start(job, folder, *stops):
        os.environ.update(SLURM_JOB_ID=job, PATH=f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
        callbacks = [seen := Requeue(*stops), *[LastCheckpoint()] * (has_last and folder is not None)]
        options = {"callbacks": callbacks, "enable_checkpointing": len(callbacks) > 1, "plugins": Slurm()}
        trainer = trainer_for("fsdp", processes, max_epochs=3, default_root_dir="run", **options)
        with (
            suppress(saving.Interrupted),
            mock.patch.object(requeuing, "_fits_finished", 0),
            mock.patch.object(SLURMEnvironment, "detect", return_value=True),
        ):
            trainer.fit(Model())
        dist.barrier()
        return trainer, seen.events

    if os.environ["LOCAL_RANK"] == "0":
        Path("scontrol").write_text('#!/bin/sh\necho "$@" >> called\n')
        Path("scontrol").chmod(0o755)
    assert start("17", "run", 6)[0].global_step == 6
    assert Path("called").read_text() == "requeue 17\n"
    torch.save({"state_dict": {}}, "run/hpc_ckpt_1.ckpt")  # Lightning would start any job from this.
    assert start("18", None)[1][0] == "start 0"
    trainer, events = start("17", "run")
    assert events == ["end 1", "start 2", "end 2"]
    assert_same_weights(trainer.lightning_module.state_dict(), stock_fit(Model).lightning_module.state_dict())
    assert not list(Path("run").glob(".slurm*"))


@on_ranks(1)
def test_weights_that_a_hook_makes_after_training_are_kept_beside_the_last_step(processes):
    class Halves(L.Callback):
        def on_train_end(self, trainer, module):
            module.net[0].weight.data.mul_(0.5)

    trainer, _ = run(Model(), "run", Halves())
    assert_same_weights(read_weights(LAST), stock_fit(Model).lightning_module.state_dict())
    assert_same_weights(read_weights(LAST.with_name("final.ckpt")), trainer.lightning_module.state_dict(), tolerance=0)
