"""Progress for a terminal or a log file, at the cost of a few microseconds a step."""

import math
import sys
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from torch import Tensor
from tqdm import tqdm

from lightning_app.parallel.batch.step import returned_loss
from lightning_app.strategies import internals

_SECONDS_BETWEEN_LINES = 30


def format_number(value: float) -> str:
    """A count in full, and anything else to five digits."""
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.5g}"


class Progress(ProgressBar):
    """A line of metrics after each epoch. Within it, a bar on a terminal, and elsewhere a line now and then.

    Lightning's own bars read the logged metrics after each step, which makes the ranks wait for one another.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None
        self._label = self._ended = ""
        self._total: float = math.inf
        self._began = self._last_line = 0.0
        self._batches = 0
        self._metrics: dict[str, Any] = {}
        """Those of the epoch before. Lightning keeps them through an epoch that has no validation."""

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._enabled:
            tqdm.write(sep.join(map(str, args)), end=kwargs.get("end", "\n"))
            sys.stdout.flush()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_epoch(trainer)
        self._open(self._epoch_label(), self.total_train_batches)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._label:  # A run that resumes in mid-epoch does not start that epoch again.
            self._open(self._epoch_label(), self.total_train_batches)
        loss = returned_loss(outputs)  # Lightning has divided it by the number of accumulated batches.
        self._advance(batch_idx + 1, loss, trainer.accumulate_grad_batches)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The epoch's line has to wait, since the module's own hook comes later and may log."""
        self._ended = self._label and f"{self._label}  {time.monotonic() - self._began:.1f} s"
        self._close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._print_epoch(trainer)

    def _print_epoch(self, trainer: Trainer) -> None:
        earlier, self._metrics = self._metrics, dict(internals.last_metrics(trainer))
        new = {name: value for name, value in self._metrics.items() if value is not earlier.get(name)}
        shown = [f"{name} {format_number(float(value))}" for name, value in sorted(new.items())]
        if self._ended:
            self.print(self._ended, *(text for text in shown if not text.startswith("Samples/")), sep="  ")
        self._ended = ""

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.state.fn == "fit":
            return
        if batch_idx == 0:
            totals = trainer.num_predict_batches if trainer.predicting else trainer.num_test_batches
            totals = trainer.num_val_batches if trainer.validating else totals
            label = "Predicting" if trainer.predicting else "Evaluating"
            self._open(label, totals[dataloader_idx] if isinstance(totals, list) else totals)
        self._advance(batch_idx + 1)

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    on_predict_epoch_end = on_test_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()
        if self._ended:
            self._print_epoch(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def _epoch_label(self) -> str:
        epochs = self.trainer.max_epochs
        return f"Epoch {self.trainer.current_epoch + 1}" + (f"/{epochs}" if epochs and epochs > 0 else "")

    def _open(self, label: str, total: float) -> None:
        self._close()
        self._label, self._total = label, total
        self._began = self._last_line = time.monotonic()
        self._batches = 0
        if self._enabled and sys.stdout.isatty():
            known = total if math.isfinite(total) else None
            self._bar = tqdm(desc=label, total=known, unit="batch", leave=False, file=sys.stdout, mininterval=0.2)

    def _advance(self, done: int, loss: Any = None, factor: int = 1) -> None:
        self._batches += 1
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._enabled and (now := time.monotonic()) - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, parts = now, [f"batch {done}" + (f"/{self._total}" if math.isfinite(self._total) else "")]
            if isinstance(loss, Tensor) and loss.numel() == 1:
                parts.append(f"loss {format_number(float(loss) * factor)}")
            if math.isfinite(left := self._batches_left(done)):
                parts.append(f"{tqdm.format_interval(left * (now - self._began) / self._batches)} left")
            self.print(self._label, *parts, sep="  ")

    def _batches_left(self, done: int) -> float:
        """In training, those of the whole run."""
        trainer, left = self.trainer, self._total - done
        if not trainer.training:
            return left
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
        left += (epochs - trainer.current_epoch - 1) * self._total if epochs > trainer.current_epoch + 1 else 0
        steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        return min(left, steps * trainer.accumulate_grad_batches)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._label = None, ""
