"""When a run saves its last checkpoint, and where it stops after a signal."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_app.parallel.group import Group
from lightning_app.strategies import internals, requeuing
from lightning_app.strategies.stopping import StopSignals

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


class SavePoints:
    """A run saves only where no gradient is half summed and no hook is half done.

    Those are the moments after an optimizer step, and after an epoch's end. In a validation the weights may be swapped
    for their average, so the run saves before it, and a signal then ends the validation without another save.
    """

    def __init__(self, trainer: Trainer, world: Group, signals: StopSignals) -> None:
        self.trainer, self.world, self.signals = trainer, world, signals
        self.saver: Saver | None = None
        """``LastCheckpoint`` puts itself here."""
        self._path: Path | None = None
        self._saved_step: int | None = None
        self._save_seconds = 0.0
        self._validation_is_long = True

    def end_batch(self, as_usual: Callable[..., None], *args: Any) -> None:
        """Around what follows a training batch: any validation, and plateau schedulers."""
        trainer = self.trainer
        if internals.is_last_batch(trainer):  # Much can fail from here on, and the epoch's work is to outlive that.
            self._save()
        as_usual(*args)
        if internals.is_accumulating(trainer) or internals.is_epoch_done(trainer):
            return
        validates_soon = self._validation_is_long and internals.validates_before_next_step(trainer)
        is_due = self.saver is not None and self.saver.is_due(trainer)
        if is_due or validates_soon or self.signals.save_due or self.signals.signal:
            self._save()
        if self.signals.signal:
            self._stop()

    def validate(self, as_usual: Callable[[], Any]) -> Any:
        trainer = self.trainer
        if trainer.sanity_checking:
            return as_usual()
        if not internals.is_accumulating(trainer) and (self._validation_is_long or self.signals.signal):
            if not self._is_saved:
                self._save()
            if self.signals.signal:
                self._stop()
        began, result = time.monotonic(), as_usual()
        is_long = time.monotonic() - began > max(SHORT_VALIDATION, self._save_seconds)
        self._validation_is_long = any(self.world.meet("ending a validation", is_long))
        return result

    def before_validation_batch(self) -> None:
        self.signals.exchange(self.world)
        has_nothing_to_save = self.trainer.sanity_checking or not (self.saver or self.signals.requeues)
        if self.signals.signal and (self._is_saved or has_nothing_to_save):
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

    def _save(self) -> None:
        began, trainer = time.monotonic(), self.trainer
        if self.saver and self.saver in trainer.callbacks:  # type: ignore[attr-defined]
            self._path = self.saver.save(trainer)
        elif self.signals.requeues:
            self._path = requeuing.own_checkpoint(trainer.default_root_dir)
            trainer.save_checkpoint(str(self._path), weights_only=False)
        else:
            return
        self._saved_step, self._save_seconds = trainer.global_step, time.monotonic() - began
        self.signals.save_due = False

    def _stop(self) -> NoReturn:
        if self.signals.requeues:
            self.world.result_of(0, lambda: requeuing.requeue(self.trainer.default_root_dir, self._path))
        if self._path is None:
            raise SIGTERMException(128 + self.signals.signal)
        raise Interrupted(self._path, self.signals.signal)
