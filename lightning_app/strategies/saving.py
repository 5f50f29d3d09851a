"""When a run saves its last checkpoint, and where it stops after a signal."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint, StochasticWeightAveraging, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_app.errors import UserError
from lightning_app.parallel.group import Group
from lightning_app.parallel.patches import Patches
from lightning_app.strategies import internals, requeuing
from lightning_app.strategies.epoch_records import EpochRecords
from lightning_app.strategies.stopping import StopSignals
from lightning_app.strategies.writing import CheckpointWriter

SHORT_VALIDATION = 2.0
"""Seconds. A signal waits for a validation that takes less than this, or less than a save."""


class Interrupted(SystemExit):
    """A signal has stopped the run, and ``path`` holds it. The exit status is the shell's: 128 + the signal."""

    def __init__(self, path: Path, signal: int) -> None:
        super().__init__(128 + signal)
        self.path = path


class Saver(Protocol):
    def save(self, trainer: Trainer) -> Path: ...
    def is_due(self, trainer: Trainer) -> bool: ...
    def save_final(self, trainer: Trainer) -> None: ...


class SavePoints:
    """A run saves only where no gradient is half summed and no hook is half done.

    Those are the moments after an optimizer step, and after an epoch's end. In a validation the weights may be swapped
    for their average, so the run saves before it, and a signal then ends the validation without another save.
    """

    def __init__(
        self, trainer: Trainer, world: Group, signals: StopSignals, records: EpochRecords, writes: CheckpointWriter
    ) -> None:
        self.trainer, self.world, self.signals, self.records = trainer, world, signals, records
        self.writes = writes
        self.saver: Saver | None = None
        """``LastCheckpoint`` puts itself here."""
        self._path: Path | None = None
        self._saved_step: int | None = None
        self._save_seconds = 0.0
        self._validation_is_long = True
        self._step_before_batch = 0
        self._waits_for_epoch_end = False
        self._saves_on_exception = False

    def follow_callbacks(self, patches: Patches) -> None:
        def between_steps(check_time: Callable[..., None], *args: Any) -> None:
            if not self._is_accumulating:
                check_time(*args)

        def then_save(average: Callable[..., None], *args: Any) -> None:
            average(*args)
            if self.saver:  # A later callback may fail.
                self.saver.save_final(self.trainer)

        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Timer):
                patches.wrap(callback, "on_train_batch_end", between_steps)
            elif isinstance(callback, StochasticWeightAveraging) or hasattr(callback, "should_update"):
                patches.wrap(callback, "on_train_end", then_save)
            elif isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
                self._saves_on_exception = True

    def begin_batch(self) -> None:
        self._step_before_batch, self._waits_for_epoch_end = self.trainer.global_step, False

    def end_batch(self, as_usual: Callable[..., None], *args: Any) -> None:
        """Around what follows a training batch: any validation, and plateau schedulers."""
        trainer = self.trainer
        if internals.is_last_batch(trainer):  # Much can fail from here on, and the epoch's work is to outlive that.
            self._waits_for_epoch_end = not all(
                self.world.all_gather_checked("ending the last batch", self.records.is_complete())
            )
            self._save_ahead()
        as_usual(*args)
        if self._is_accumulating or internals.is_epoch_done(trainer):
            return
        if (self.saver and self.saver.is_due(trainer)) or self.signals.save_due or self.signals.signal:
            self._save()
        elif self._validation_is_long and internals.validates_before_next_step(trainer):
            self._save_ahead()
        if self.signals.signal:
            self._stop()

    def validate(self, as_usual: Callable[[], Any]) -> Any:
        trainer = self.trainer
        if trainer.sanity_checking:
            return as_usual()
        if not self._is_accumulating and (self._validation_is_long or self.signals.signal):
            if not self._is_saved:
                self._save_ahead()
            if self.signals.signal and self._loses_nothing:
                self._stop()
        began, result = time.monotonic(), as_usual()
        is_long = time.monotonic() - began > max(SHORT_VALIDATION, self._save_seconds)
        self._validation_is_long = any(self.world.all_gather_checked("ending a validation", is_long))
        return result

    def before_validation_batch(self) -> None:
        """A callback that saves on an exception would store the weights of the validation as those of training."""
        self.signals.exchange(self.world)
        if self.signals.signal and self._loses_nothing and not self._saves_on_exception:
            self._stop()

    def end_epoch(self, as_usual: Callable[[], None]) -> None:
        """An epoch that ``max_steps`` or ``max_time`` cuts short is saved before its end, which comes too early."""
        trainer = self.trainer
        is_cut_short = internals.is_cut_short(trainer)
        if is_cut_short:
            self._save()
        as_usual()
        self.signals.exchange(self.world)
        if not is_cut_short:
            self._save()
        if self.signals.signal and not internals.is_run_done(trainer):
            self._stop()

    @property
    def _is_saved(self) -> bool:
        return self._saved_step == self.trainer.global_step

    @property
    def _loses_nothing(self) -> bool:
        return self._is_saved or self.trainer.sanity_checking or not (self.saver or self.signals.requeues)

    @property
    def _is_accumulating(self) -> bool:
        """Under manual optimization, that is a batch without a step. The steps of a bare optimizer are not counted."""
        trainer = self.trainer
        if trainer.lightning_module.automatic_optimization:
            return internals.is_accumulating(trainer)
        return 0 < trainer.global_step == self._step_before_batch

    def _save_ahead(self) -> None:
        """A save that nobody has asked for must not end the run, as by a hook that reads the validation's results."""
        if self._waits_for_epoch_end:
            return
        try:
            self._save()
        except UserError:
            raise
        except Exception:  # If the cause remains, the save after the epoch's end reports it.
            self._waits_for_epoch_end = True

    def _save(self) -> None:
        began, trainer = time.monotonic(), self.trainer
        if self.saver and self.saver in trainer.callbacks:  # type: ignore[attr-defined]
            self._path = self.writes.in_background(self.saver.save, trainer)
        elif self.signals.requeues:
            self._path = requeuing.own_checkpoint(trainer.default_root_dir)
            trainer.save_checkpoint(str(self._path), weights_only=False)
        else:
            return
        self._saved_step, self._save_seconds = trainer.global_step, time.monotonic() - began
        self.signals.save_due = False

    def _stop(self) -> NoReturn:
        self.writes.finish()
        if self.signals.requeues:
            self.world.result_of(0, lambda: requeuing.requeue(self.trainer.default_root_dir, self._path))
        if self._path is None:
            raise SIGTERMException(128 + self.signals.signal)
        raise Interrupted(self._path, self.signals.signal)
