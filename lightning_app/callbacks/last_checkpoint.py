"""``last.ckpt``: the checkpoint from which a run goes on as if it had never stopped."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lightning_app.checkpoints.folder import is_checkpoint
from lightning_app.checkpoints.reading import step_of
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.locations import location, move, remove
from lightning_app.parallel.patches import Patches
from lightning_app.strategies import internals
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.saving import Interrupted as Interrupted

LAST, FINAL = "last.ckpt", "final.ckpt"


class LastCheckpoint(Checkpoint):
    """Writes ``checkpoints/last.ckpt`` around each epoch's end, before a long validation, and on a signal to stop.

    If hooks change the weights once training is over, as weight averaging does, those go into ``final.ckpt``.
    It takes over the ``save_last`` of a ``ModelCheckpoint`` that would write the same file.

    Args:
        every_n_steps: Also save after every so many optimizer steps.
        every_n_minutes: Also save when so many minutes have passed since the last save.
    """

    def __init__(self, every_n_steps: int | None = None, every_n_minutes: float | None = None) -> None:
        for name, value in (("every_n_steps", every_n_steps), ("every_n_minutes", every_n_minutes)):
            if value is not None and value <= 0:
                raise UserError(f"The checkpoint option {name} must be above 0, not {value}.")
        self.every_n_steps, self.every_n_minutes = every_n_steps, every_n_minutes
        self.dirpath: str | None = None
        self.path = Path()
        self._saved_step, self._saved_at = 0, 0.0
        self._has_saved = False
        self._saved_weights: Any = None
        self._patches = Patches()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = location(trainer.log_dir or trainer.default_root_dir) / "checkpoints" / LAST
        self.dirpath = str(self.path.parent)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at, self._has_saved = trainer.global_step, time.monotonic(), False
        if self.every_n_minutes and not _our_strategy(trainer):
            raise UserError("every_n_minutes needs the ddp, fsdp or pipeline strategy. Use every_n_steps instead.")
        if (strategy := _our_strategy(trainer)) and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            strategy.save_points.saver = self
        self._patches.undo()  # A run that has failed has had no teardown.
        for other in trainer.checkpoint_callbacks:
            if isinstance(other, ModelCheckpoint) and other.save_last and self._shares_file_with(other):
                other.last_model_path = str(self.path)
                internals.wrap_save_last(other, self._patches, self._save_soon)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.undo()

    def _shares_file_with(self, other: ModelCheckpoint) -> bool:
        name = other.CHECKPOINT_NAME_LAST + other.FILE_EXTENSION
        return (location(str(other.dirpath)) / name).resolve() == self.path.resolve()

    def _save_soon(self, as_usual: Callable[..., None], trainer: Trainer, metrics: Any) -> None:
        if self not in trainer.checkpoint_callbacks:
            return as_usual(trainer, metrics)
        if strategy := _our_strategy(trainer):
            strategy.signals.save_due = True
        self._save_under_lightning(trainer)

    def is_due(self, trainer: Trainer) -> bool:
        """Asked between optimizer steps. The ranks' clocks differ, so a save by time waits for them to agree."""
        minutes = (time.monotonic() - self._saved_at) / 60
        is_due = bool(
            self.every_n_steps and trainer.global_step // self.every_n_steps > self._saved_step // self.every_n_steps
        )
        if (strategy := _our_strategy(trainer)) and self.every_n_minutes and minutes >= self.every_n_minutes:
            strategy.signals.ask_for_save()
        return is_due

    def save(self, trainer: Trainer) -> Path:
        if not self._has_saved:
            tidy = partial(_keep_or_remove_earlier, self.path, self._saved_step, trainer.ckpt_path)
            trainer.strategy.broadcast(tidy() if trainer.is_global_zero else None)
        trainer.save_checkpoint(str(self.path), weights_only=False)
        self._saved_step, self._saved_at, self._has_saved = trainer.global_step, time.monotonic(), True
        if strategy := _our_strategy(trainer):
            self._saved_weights = strategy.fingerprint()
        return self.path

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_under_lightning(trainer)
        self.save_final(trainer)

    def save_final(self, trainer: Trainer) -> None:
        if (strategy := _our_strategy(trainer)) and self._has_saved and strategy.has_changed(self._saved_weights):
            trainer.save_checkpoint(str(self.path.with_name(FINAL)), weights_only=False)
            self._saved_weights = strategy.fingerprint()
            say(f"A hook has changed the weights after the last step. They are in {self.path.with_name(FINAL)}.")

    # Under Lightning's own strategies

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_under_lightning(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not _our_strategy(trainer) and not batch_idx % trainer.accumulate_grad_batches and self.is_due(trainer):
            self._save_under_lightning(trainer)

    def _save_under_lightning(self, trainer: Trainer) -> None:
        if not (_our_strategy(trainer) or trainer.fast_dev_run or trainer.global_step == self._saved_step):  # type: ignore[attr-defined]
            self.save(trainer)


def _our_strategy(trainer: Trainer) -> GlobalBatchStrategy | None:
    return trainer.strategy if isinstance(trainer.strategy, GlobalBatchStrategy) else None


def _keep_or_remove_earlier(last: Path, first_step: int, source: Any) -> None:
    """Before a run's first save. What an earlier run left is outdated if this one continues it, and is kept if not."""
    final = last.with_name(FINAL)
    if not is_checkpoint(last):
        return
    is_source = source is not None and location(source).resolve() == last.resolve()
    if is_source or step_of(last) == first_step:
        return remove(final)
    for path in filter(is_checkpoint, (last, final)):
        names = (path.with_name(f"{path.stem}-v{number}.ckpt") for number in itertools.count(1))
        move(path, kept := next(name for name in names if not name.exists()))
        say(f"This run does not continue {path}, which is kept as {kept.name}.")
