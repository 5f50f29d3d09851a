"""A checkpoint callback's save returns once its tensors are copied."""

import errno
import threading
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_app import UserError
from lightning_app.callbacks import LastCheckpoint
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, each_kind, each_layout, on_ranks, plain_fit, trainer_for


class Long(m.Tied):
    def loader(self):
        return torch.utils.data.DataLoader(list(super().loader()) * 4, batch_size=None)


class Disk(L.Callback):
    """A write in the background waits until three more steps have run, and may then fail."""

    def __init__(self, patch, fails_at=None):
        self.saved_at, self.step, self.moved, self.fails_at = [], 0, threading.Condition(), fails_at
        patch.setattr(torch, "save", lambda *args, save=torch.save, **kwargs: self.wait() or save(*args, **kwargs))

    def wait(self):
        if threading.current_thread() is not threading.main_thread():
            with self.moved:
                assert self.moved.wait_for(lambda: self.step >= self.saved_at[-1] + 3, 20), "Training has stalled."
            if self.saved_at[-1] == self.fails_at:
                raise OSError(errno.ENOSPC, "No space left on device")

    def on_train_batch_start(self, trainer, *args):
        with self.moved:
            self.step = trainer.global_step + 1
            self.moved.notify_all()


def fit(layout, processes, sharded, saver, fails_at=None):
    with pytest.MonkeyPatch.context() as patch:
        disk, module = Disk(patch, fails_at), Long()
        options = {"max_epochs": 1, "default_root_dir": "run", "enable_checkpointing": True}
        trainer = trainer_for(layout, processes, {"sharded_checkpoints": sharded}, callbacks=[disk, saver], **options)
        submit = type(trainer.strategy).save_checkpoint

        def save(strategy, *args, **kwargs):
            strategy.writes.finish()  # So that an earlier write does not see this one's step.
            disk.saved_at.append(trainer.global_step)
            return submit(strategy, *args, **kwargs)

        patch.setattr(type(trainer.strategy), "save_checkpoint", save)
        trainer.fit(module, module.loader())


def after(steps):
    module = Long()
    plain_fit(module, [list(module.loader())[:steps]])
    return module.state_dict()


@on_ranks(2)
@each_layout
@each_kind
def test_training_goes_on_while_the_weights_of_the_saved_step_are_written(processes, layout, sharded):
    fit(layout, processes, sharded, ModelCheckpoint("kept", "{step}", every_n_train_steps=4, save_top_k=-1))
    for steps in (4, 8, 12):
        assert_same_weights(read_weights(f"kept/step={steps}.ckpt"), after(steps))


@on_ranks(2)
@each_kind
@pytest.mark.parametrize("is_ours", [True, False])
def test_a_failed_write_stops_the_run_and_leaves_the_earlier_checkpoint(processes, sharded, is_ours):
    saver = LastCheckpoint(4) if is_ours else ModelCheckpoint("run/checkpoints", "{step}", every_n_train_steps=4)
    with pytest.raises(UserError, match="could not be written: the disk is full"):
        fit("fsdp", processes, sharded, saver, fails_at=8)
    [path] = Path("run/checkpoints").glob("[!.]*.ckpt")
    assert read_checkpoint(path)["global_step"] == 4
    assert_same_weights(read_weights(path), after(4))


@on_ranks(2)
def test_a_save_of_the_users_own_is_there_when_it_returns(processes):
    class Saves(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.save_checkpoint("own.ckpt")
            assert read_checkpoint("own.ckpt")["global_step"] == trainer.global_step
            trainer.strategy.barrier()

    module, trainer = m.Base(), trainer_for("ddp", processes, max_epochs=1, callbacks=[Saves()])
    trainer.fit(module, module.loader())
    assert trainer.global_step == 3


@on_ranks(2)
def test_a_checkpoint_that_cannot_be_pickled_stops_all_ranks(processes):
    class Adds(L.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["function"] = lambda: None

    module, callbacks = m.Base(), [Adds(), LastCheckpoint()]
    trainer = trainer_for(
        "ddp", processes, {"timeout": 20}, max_epochs=1, callbacks=callbacks, enable_checkpointing=True
    )
    with pytest.raises(Exception, match=r"pickle.*lambda"):
        trainer.fit(module, module.loader())


@on_ranks(2)
def test_a_hook_at_an_epochs_start_reads_the_latest_checkpoint(processes):
    class Reads(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                seen.append(read_checkpoint(saver.best_model_path)["global_step"])

    module, seen, saver = m.Base(), [], ModelCheckpoint("checkpoints", "best")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", lambda *a, save=torch.save, **k: (time.sleep(0.1), save(*a, **k)))
        trainer = trainer_for("ddp", processes, max_epochs=3, callbacks=[Reads(), saver], enable_checkpointing=True)
        trainer.fit(module, module.loader())
    assert seen == [3, 6]
