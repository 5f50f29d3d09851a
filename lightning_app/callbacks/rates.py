"""The learning rate and the throughput, for TensorBoard."""

import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.parallel.batch.shares import count_rows
from lightning_app.strategies import GlobalBatchStrategy


class RateMonitor(Callback):
    """Logs ``LearningRate/train`` and ``SamplesPerSecond/train`` every ``log_every_n_steps`` and at each epoch's end.

    It writes straight to the loggers, so that no rank waits for another.
    """

    def __init__(self) -> None:
        self._samples = 0
        self._since = time.perf_counter()
        self._rates: list[float] = []
        self._step = 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samples, self._since = 0, time.perf_counter()

    on_train_start = on_validation_end = on_train_epoch_start

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Read now: by the end of the batch the schedule has moved on to the next step's learning rate.
        self._rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.is_global_zero:
            return
        self._samples += _global_rows(trainer, batch)
        step, interval = trainer.global_step, trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step == self._step or not interval or (step % interval and not trainer.is_last_batch):
            return
        now = time.perf_counter()
        values = {f"LearningRate/train{f'_{i}' if i else ''}": float(rate) for i, rate in enumerate(self._rates)}
        values["SamplesPerSecond/train"] = self._samples / (now - self._since)
        for logger in trainer.loggers:
            logger.log_metrics(values, step=step - 1)
        self._samples, self._since = 0, now


def _global_rows(trainer: Trainer, batch: Any) -> int:
    if isinstance(trainer.strategy, GlobalBatchStrategy):
        return trainer.strategy.share.total
    return (count_rows(batch) or 0) * trainer.world_size
