"""``last.ckpt``: the checkpoint from which a run goes on as if it had never stopped."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lightning_app.errors import UserError
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.stopping import StopSignals


class Interrupted(SystemExit):
    """A signal has stopped the run, and ``path`` holds it. The exit status is the shell's: 128 + the signal."""

    def __init__(self, path: Path, signal: int) -> None:
        super().__init__(128 + signal)
        self.path = path


class LastCheckpoint(Checkpoint):
    """Writes ``checkpoints/last.ckpt`` after each epoch, at the end, and on SIGTERM, SIGHUP or Ctrl-C.

    It saves when the next epoch or batch is about to start. Only then have validation, the best checkpoints and every
    scheduler seen the step before.

    Args:
        every_n_steps: Also save after every so many optimizer steps.
        every_n_minutes: Also save when so many minutes have passed since the last save.
    """

    def __init__(self, every_n_steps: int | None = None, every_n_minutes: float | None = None) -> None:
        for name, value in (("every_n_steps", every_n_steps), ("every_n_minutes", every_n_minutes)):
            if value is not None and value <= 0:
                raise UserError(f"The checkpoint option {name} must be above 0, not {value}.")
        self.every_n_steps, self.every_n_minutes = every_n_steps, every_n_minutes
        self.path = Path()
        self._saved_step, self._saved_at = 0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.path = Path(trainer.log_dir or trainer.default_root_dir) / "checkpoints" / "last.ckpt"
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if self.every_n_minutes and not _signals(trainer):
            raise UserError("every_n_minutes needs the ddp, fsdp or pipeline strategy. Use every_n_steps instead.")
        if isinstance(trainer.strategy, GlobalBatchStrategy):
            trainer.strategy.between_epochs.append(partial(self._between_epochs, trainer, trainer.strategy.signals))

    def _between_epochs(self, trainer: Trainer, signals: StopSignals) -> None:
        self._save(trainer)
        if signals.signal:
            raise Interrupted(self.path, signals.signal)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _signals(trainer):  # Lightning's own strategies resume best from here.
            self._save(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches:
            return  # Half-summed gradients are not in a checkpoint.
        due = self.every_n_steps is not None and trainer.global_step % self.every_n_steps == 0
        signals = _signals(trainer)
        if signals:
            due = due or signals.save_due or signals.signal != 0
        if due:
            self._save(trainer)
        if signals and signals.signal:
            raise Interrupted(self.path, signals.signal)
        if signals and self.every_n_minutes and time.monotonic() - self._saved_at >= 60 * self.every_n_minutes:
            signals.ask_for_save()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        if trainer.fast_dev_run or trainer.global_step == self._saved_step:  # type: ignore[attr-defined]
            return
        trainer.save_checkpoint(self.path, weights_only=False)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if signals := _signals(trainer):
            signals.save_due = False


def _signals(trainer: Trainer) -> StopSignals | None:
    return trainer.strategy.signals if isinstance(trainer.strategy, GlobalBatchStrategy) else None
