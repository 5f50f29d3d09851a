"""How fast a run is, and what it needs, for TensorBoard."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_app.callbacks.utilisation import flops_per_token, peak_flops
from lightning_app.parallel.batch.shares import count_rows
from lightning_app.parallel.gradients import gradient_norm
from lightning_app.processes.machine import peak_resident_memory
from lightning_app.strategies import GlobalBatchStrategy


class RateMonitor(Callback):
    """Logs speed, memory, the learning rate and the gradient's norm every ``log_every_n_steps`` and at an epoch's end.

    It writes straight to the loggers, so that no rank waits for another. On a GPU it writes a step late, by which time
    the norm and the count of tokens have reached the host.
    """

    def __init__(self) -> None:
        self._samples, self._since, self._step = 0, time.perf_counter(), 0
        self._tokens: list[Tensor | float] = []
        self._rates: list[float] = []
        self._norms: list[Tensor] = []
        self._flops: float | None = None
        self._waiting: tuple[int, dict[str, float], dict[str, Tensor], Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._flops = flops_per_token(pl_module)  # While the model is still whole.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._samples, self._tokens, self._since = 0, [], time.perf_counter()

    on_train_start = on_validation_end = on_train_epoch_start

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Read now: by the end of the batch the schedule has moved on to the next step's learning rate.
        self._rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._step, self._norms = trainer.global_step, []

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """The norm is that before any clipping."""
        strategy = trainer.strategy
        if _is_logged(trainer, trainer.global_step + 1) and isinstance(strategy, GlobalBatchStrategy):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._norms.append(gradient_norm(strategy.placed, weights))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not trainer.is_global_zero:
            return
        self.on_train_epoch_end(trainer, pl_module)
        self._samples += (rows := _global_rows(trainer, batch))
        if (tokens := _tokens_per_sample(batch)) is not None:
            self._tokens.append(tokens * rows)
        if trainer.global_step != self._step and _is_logged(trainer, trainer.global_step):
            self._measure(trainer, pl_module)
            if pl_module.device.type == "cpu":
                self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waiting:
            (step, values, tensors, event), self._waiting = self._waiting, None
            if event:
                event.synchronize()
            for logger in trainer.loggers:
                logger.log_metrics(values | {name: float(value) for name, value in tensors.items()}, step=step)

    def _measure(self, trainer: Trainer, module: LightningModule) -> None:
        now, device = time.perf_counter(), module.device
        values: dict[str, Any] = {f"LearningRate/train{f'_{i}' if i else ''}": r for i, r in enumerate(self._rates)}
        values |= {f"GradientNorm/train{f'_{i}' if i else ''}": norm for i, norm in enumerate(self._norms)}
        values["SamplesPerSecond/train"] = self._samples / (now - self._since)
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_memory()
        values |= {"PeakMemory/train": peak / 1e9} if peak else {}
        if self._tokens:
            values["TokensPerSecond/train"] = tokens = sum(self._tokens) / (now - self._since)
            if self._flops and (most := peak_flops(device, str(trainer.precision))):
                values["MFU/train"] = tokens * (self._flops / (most * trainer.world_size))
        tensors = {n: v.detach().to("cpu", non_blocking=True) for n, v in values.items() if isinstance(v, Tensor)}
        event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
        numbers = {name: float(value) for name, value in values.items() if name not in tensors}
        self._waiting = trainer.global_step - 1, numbers, tensors, event
        self._samples, self._tokens, self._since = 0, [], now


def _is_logged(trainer: Trainer, step: int) -> bool:
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(interval) and (step % interval == 0 or trainer.is_last_batch)


def _global_rows(trainer: Trainer, batch: Any) -> int:
    if isinstance(trainer.strategy, GlobalBatchStrategy):
        return trainer.strategy.share.total
    return (count_rows(batch) or 0) * trainer.world_size


def _tokens_per_sample(batch: Any) -> Tensor | float | None:
    """For a batch with Hugging Face's names. Padding that a mask shows does not count."""
    ids, mask = (batch.get(name) if isinstance(batch, Mapping) else None for name in ("input_ids", "attention_mask"))
    if not (isinstance(ids, Tensor) and ids.ndim == 2):
        return None
    return (mask != 0).sum() / len(ids) if type(mask) is Tensor and mask.shape == ids.shape else ids.shape[1]
