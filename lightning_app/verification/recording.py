"""The two runs of a verification: the layout's is recorded, and one plain process then follows the record."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_app.parallel.execution.executor import returned_loss
from lightning_app.parallel.trees import map_tensors
from lightning_app.strategies import GlobalBatchStrategy
from lightning_app.verification import comparing
from lightning_app.verification.dropout import NoDropout, zero_dropout_rates


@dataclass
class Step:
    """One global batch and what came of it. Under accumulation only some have gradients and new weights."""

    epoch: int
    batch: Any
    loss: float | None = None
    gradients: list[dict[str, Tensor]] = field(default_factory=list)
    weights: dict[str, Tensor] | None = None


class _Deterministic(Callback):
    """What both runs do to be comparable."""

    def __init__(self) -> None:
        self._during_batch = ExitStack()
        self._global_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        zero_dropout_rates(pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        zero_dropout_rates(pl_module)  # Again, for layers made in configure_model.
        for schedule in trainer.lr_scheduler_configs:
            schedule.strict = False  # There is no validation for a plateau schedule to watch.

    def begin_batch(self, trainer: Trainer) -> None:
        self._global_step = trainer.global_step
        self._during_batch.enter_context(NoDropout())

    def end_batch(self, trainer: Trainer) -> bool:
        """Return whether an optimizer has stepped."""
        self._during_batch.close()
        return trainer.global_step != self._global_step

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_batch.close()


class Recorder(_Deterministic):
    """Keeps the layout's batches, losses, gradients and weights, whole and on the CPU of rank 0."""

    def __init__(self, strategy: GlobalBatchStrategy) -> None:
        super().__init__()
        self.strategy = strategy
        self.start: dict[str, Any] = {}
        self.steps: list[Step] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.start = _copied(self.strategy.full_state_dict())

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.steps.append(Step(trainer.current_epoch, _copied(self.strategy.gather_rows(batch))))
        self.begin_batch(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        local = {name: parameter.grad for name, parameter in _stepped(pl_module, optimizer).items()}
        self.steps[-1].gradients.append(_dense(self.strategy.gather_named(local)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.end_batch(trainer):
            self.steps[-1].weights = _copied(self.strategy.full_state_dict())
        self.steps[-1].loss = self._global_loss(_loss_of(outputs))

    def _global_loss(self, loss: float | None) -> float | None:
        """The loss whose gradient the layout takes: the mean of the replicas', each scaled by its share."""
        strategy = self.strategy
        scale = strategy.feed.step.loss_scale
        parts = strategy.placed.mesh.replicas.all_gather_object(
            None if loss is None else loss * scale if scale else 0.0
        )
        known = [part for part in parts if part is not None]
        return sum(known) / len(parts) if known else None


class Follower(_Deterministic):
    """Compares a plain run with the record, and takes over each recorded value once it has been compared.

    So each comparison starts from equal numbers. Otherwise Adam would turn the rounding in a tiny gradient into a
    whole step, and correct runs would drift apart.
    """

    def __init__(self, record: Recorder, tolerance: float) -> None:
        super().__init__()
        self.tolerance = tolerance
        self.differences: list[comparing.Difference] = []
        self._weights = record.start
        self._steps = iter(record.steps)
        self._step = Step(0, None)
        self._gradients: Iterator[dict[str, Tensor]] = iter([])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.load_state_dict(self._weights)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step = next(self._steps)
        self._gradients = iter(self._step.gradients)
        self.begin_batch(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        parameters = _stepped(pl_module, optimizer)
        found = next(self._gradients, {})
        expected = _dense({name: parameter.grad for name, parameter in parameters.items()})
        if not all(gradient.isfinite().all() for gradient in expected.values()) and _has_scaler(trainer):
            return  # The loss scale was too high for this step, which the scaler now skips.
        self.differences += comparing.compare_gradients(self._global_step + 1, found, expected, self.tolerance)
        for name, parameter in parameters.items():
            if name in found and parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(found[name])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.end_batch(trainer)
        number, step, loss = self._global_step + 1, self._step, _loss_of(outputs)
        if loss is not None and step.loss is not None:
            self.differences.append(comparing.compare_losses(number, step.loss, loss))
        if step.weights is not None:
            expected = {
                name: value.detach().cpu() for name, value in pl_module.named_parameters() if name in step.weights
            }
            self.differences += comparing.compare_weights(number, step.weights, expected, self._weights, self.tolerance)
            self._weights = step.weights
            pl_module.load_state_dict(step.weights)


def _has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def _stepped(module: LightningModule, optimizer: Optimizer) -> dict[str, torch.nn.Parameter]:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return {name: parameter for name, parameter in module.named_parameters() if id(parameter) in own}


def _dense(gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: value.to_dense().to("cpu", copy=True) for name, value in gradients.items() if value is not None}


def _copied(nested: Any) -> Any:
    return map_tensors(torch.clone, nested)


def _loss_of(outputs: Any) -> float | None:
    loss = returned_loss(outputs)
    return float(loss.detach()) if isinstance(loss, Tensor) and loss.numel() == 1 else None
