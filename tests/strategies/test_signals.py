"""A signal to the whole job, loader workers included, finishes the step and saves."""

import multiprocessing
import os
import signal
import subprocess
import time

import lightning as L
import pytest
from torch.utils.data import DataLoader, IterableDataset

from lightning_app.callbacks.last_checkpoint import Interrupted, LastCheckpoint
from lightning_app.checkpoints.reading import read_checkpoint
from tests.strategies import modules as m
from tests.strategies.harness import on_ranks, trainer_for


class Stream(IterableDataset):
    def __iter__(self):
        return iter(m.Base().dataset())


class Scheduler(L.Callback):
    """At step 2 another process signals this rank and its workers, as SLURM and systemd do."""

    def __init__(self, number):
        self.number, self.workers = number, []

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 1:
            self.workers = multiprocessing.active_children()
            victims = " ".join(str(process.pid) for process in (*self.workers, multiprocessing.current_process()))
            subprocess.run(f"kill -{self.number.value} {victims}", shell=True, check=True)
            time.sleep(0.2)


@on_ranks(2)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["TERM", "HUP"])
@pytest.mark.parametrize("stream", [False, True], ids=["indexed", "stream"])
def test_a_signal_that_also_reaches_the_workers_saves_first(processes, number, stream):
    module, scheduler = m.Base(), Scheduler(number)
    callbacks = [scheduler, LastCheckpoint()]
    trainer = trainer_for("ddp", processes, max_epochs=2, enable_checkpointing=True, callbacks=callbacks)
    with pytest.raises(Interrupted) as stop:
        trainer.fit(module, DataLoader(Stream() if stream else module.dataset(), batch_size=2, num_workers=1))
    assert (stop.value.code, read_checkpoint(stop.value.path)["global_step"]) == (128 + number, 2)
    assert scheduler.workers and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    for worker in scheduler.workers:  # They still obey their own rank.
        worker.terminate()
        worker.join(20)
        assert worker.exitcode == 0


@on_ranks(1)
def test_printing_to_a_closed_terminal_does_not_keep_a_run_from_saving(processes):
    class Closes(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            os.close(terminal)
            os.kill(os.getpid(), signal.SIGHUP)
            os.write(1, b"a progress bar")

    (terminal, line), output, module = os.openpty(), os.dup(1), m.Base()
    trainer = trainer_for(
        "ddp", processes, max_steps=1, enable_checkpointing=True, callbacks=[Closes(), LastCheckpoint()]
    )
    os.dup2(line, 1)
    try:
        trainer.fit(module, module.loader())
    finally:
        os.dup2(output, 1)
    assert read_checkpoint("checkpoints/last.ckpt")["global_step"] == 1


@on_ranks(1)
def test_a_program_that_a_worker_starts_can_be_terminated(processes):
    class Decodes(Stream):
        def __iter__(self):
            with subprocess.Popen(["sleep", "5"]) as decoder:
                decoder.terminate()
            assert decoder.returncode == -signal.SIGTERM
            return super().__iter__()

    trainer = trainer_for("ddp", processes, max_steps=1)
    trainer.fit(m.Base(), DataLoader(Decodes(), batch_size=2, num_workers=1))
    assert trainer.global_step == 1
