"""The two runs of a verification: the layout's is recorded, and one plain process then follows the record."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from lightning_app.parallel.batch.fingerprints import fingerprint
from lightning_app.parallel.batch.seeds import get_random_state, has_drawn_since, set_random_state
from lightning_app.parallel.batch.shares import count_rows
from lightning_app.parallel.batch.step import returned_loss
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import map_tensors, tensors_in
from lightning_app.strategies import GlobalBatchStrategy, internals
from lightning_app.verification import comparing
from lightning_app.verification.dropout import NoDropout, zero_dropout_rates
from lightning_app.verification.rehearsal import MemoryLogger

Place = tuple[Any, ...]
"""A point that both runs pass: a hook, the epoch, and the numbers of the batch and its loader."""

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


@dataclass
class Batch:
    """One global batch of the layout and what came of it. Under accumulation only some have gradients."""

    shares: list[list[Tensor]] = field(default_factory=list)
    """The tensors that each replica has loaded."""
    loss: float | None = None
    gradients: list[dict[str, Tensor]] = field(default_factory=list)


class Run(Callback):
    """Stops at the same places in both runs. It is the first callback, so it acts before the user's hooks.

    The run ends one step after ``steps``. Epochs are no longer than ``steps``, so that one follows an epoch's end.
    """

    def __init__(self, steps: int, folder: str) -> None:
        self.logger = MemoryLogger(folder)
        self.steps = steps
        self.steps_done = 0
        self.counts = {"training batches": 0, "validation batches": 0, "batches in an epoch": 0}
        self.built: tuple[list[str], int] = [], 0
        """The names and the checksum of the weights, before any hook has run."""
        self.place: Place = ()
        self.patches = Patches()
        self._during_batch = ExitStack()
        self._has_stepped = True

    def at_draw(self, place: Place) -> None:
        """The user's code that runs next may draw random numbers."""

    def at_batch(self, module: LightningModule, batch: Any) -> None:
        """A training or validation batch has been loaded."""

    def at_weights(self, module: LightningModule) -> None:
        """A step and all the hooks that follow it have run, or training is about to begin."""

    def at_loss(self, loss: float | None) -> None:
        """A training batch is done."""

    def attach(self, trainer: Trainer, module: LightningModule) -> None:
        """Prepare for ``trainer.fit``. ``patches`` undoes it."""
        weights = {name: p for name, p in module.named_parameters() if not (p.is_meta or torch.nn.parameter.is_lazy(p))}
        self.built = list(weights), fingerprint(weights) if trainer.is_global_zero else 0
        self.patches.on_undo(self._during_batch.close)
        self.patches.set(trainer, "save_checkpoint", lambda *args, **kwargs: None)
        # The strategy's hook comes after those of the callbacks and the module.
        self.patches.wrap(trainer.strategy, "on_train_end", partial(self._finish, trainer))
        internals.wrap_loading(trainer, self.patches, self._build_loaders)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        zero_dropout_rates(pl_module)
        owners = filter(None, (pl_module, trainer.datamodule))  # type: ignore[attr-defined]
        for owner in owners:
            for name in (*TRANSFER_HOOKS, *("training_step", "validation_step") * (owner is pl_module)):
                if is_overridden(name, owner):
                    self.patches.wrap(owner, name, partial(self._call, name))
        self._reach(trainer, "setup")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reach(trainer, "fit start")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.counts["batches in an epoch"] = sum(sized_len(one) or 0 for one in internals.training_loaders(trainer))
        self._reach(trainer, "train start")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        zero_dropout_rates(pl_module)  # Again, for layers made in configure_model.
        self._note_last_metrics(trainer)
        self._reach(trainer, "epoch start")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._reach(trainer, "training batch", batch_idx)
        if self._has_stepped:
            self.at_weights(pl_module)
        self.logger.step = self.steps_done + 1
        self._begin_batch("training batches", pl_module, batch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._during_batch.close()
        loss = returned_loss(outputs)
        self.at_loss(float(loss.detach()) if isinstance(loss, Tensor) and loss.numel() == 1 else None)
        self._has_stepped = not internals.is_accumulating(trainer)
        self.steps_done += self._has_stepped
        trainer.should_stop |= self.steps_done > self.steps
        self._reach(trainer, "training batch end", batch_idx)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reach(trainer, "validation start")

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._reach(trainer, "validation batch", batch_idx, dataloader_idx)
        self._begin_batch("validation batches", pl_module, batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._during_batch.close()
        self._reach(trainer, "validation batch end", batch_idx, dataloader_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reach(trainer, "validation end")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reach(trainer, "epoch end")

    def _reach(self, trainer: Trainer, hook: str, *numbers: int) -> None:
        self.place = (hook, trainer.current_epoch, *numbers)
        self.at_draw(self.place)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.at_draw((name, *self.place))
        return method(*args, **kwargs)

    def _build_loaders(self, stage: str, build: Callable[[], None]) -> None:
        self.at_draw(("loaders", stage, *self.place))
        build()

    def _begin_batch(self, kind: str, module: LightningModule, batch: Any) -> None:
        self._during_batch.close()  # A hook may have skipped the rest of the last one.
        self.counts[kind] += 1
        self.at_batch(module, batch)
        self._during_batch.enter_context(NoDropout())

    def _note_last_metrics(self, trainer: Trainer) -> None:
        """For those that are logged with ``logger=False``."""
        self.logger.log_metrics(internals.last_metrics(trainer))

    def _finish(self, trainer: Trainer, on_train_end: Callable[[], None]) -> None:
        self._during_batch.close()
        self._note_last_metrics(trainer)
        self._reach(trainer, "train end")
        self.at_weights(trainer.lightning_module)
        on_train_end()


class Recorder(Run):
    """Keeps the layout's batches, losses, gradients and weights, whole and on the CPU of rank 0."""

    def __init__(self, strategy: GlobalBatchStrategy, steps: int, folder: str) -> None:
        super().__init__(steps, folder)
        self.strategy = strategy
        self.whole_batch = bool(getattr(strategy, "whole_batch", False))
        self.has_resized_shares = False
        """Whether a share has reached the step with more or fewer samples than were fetched for it."""
        self.random_states: dict[Place, tuple[Any, ...]] = {}
        self.batches: dict[Place, Batch] = {}
        self.weights: dict[Place, dict[str, Any]] = {}

    def at_draw(self, place: Place) -> None:
        self.random_states[place] = get_random_state()

    def at_batch(self, module: LightningModule, batch: Any) -> None:
        own = [tensor.detach().cpu().clone() for tensor in tensors_in(batch)]
        shares = [own]
        if not self.strategy.feed.step.is_whole:
            message = own, self.strategy.share.rows, count_rows(batch)
            replicas = self.strategy.placed.mesh.replicas.all_gather_object(message)
            shares = [tensors for tensors, _, _ in replicas]
            self.has_resized_shares |= any(rows not in (None, fetched) for _, fetched, rows in replicas)
        self.batches[self.place] = Batch(shares)

    def at_weights(self, module: LightningModule) -> None:
        self.weights[self.place] = map_tensors(torch.clone, self.strategy.full_state_dict())

    def at_loss(self, loss: float | None) -> None:
        """Keeps the loss whose gradient the layout takes: the mean of the replicas', each scaled by its share."""
        scale = self.strategy.feed.step.loss_scale
        own = None if loss is None else loss * scale if scale else 0.0
        parts = self.strategy.placed.mesh.replicas.all_gather_object(own)
        known = [part for part in parts if part is not None]
        self.batches[self.place].loss = sum(known) / len(parts) if known else None

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        with self.strategy.placed.as_placed():
            local = {name: parameter.grad for name, parameter in _stepped(pl_module, optimizer).items()}
        gradients = _dense(self.strategy.gather_named(local))
        self.batches.setdefault(self.place, Batch()).gradients.append(gradients)


class Follower(Run):
    """Compares a plain run with the record, and takes over the recorded gradients and weights.

    So each comparison starts from equal numbers. Otherwise Adam would turn the rounding in a tiny gradient into a
    whole step, and correct runs would drift apart. A tensor is compared just before it is taken over, so whatever a
    hook has done to it is seen.
    """

    def __init__(self, record: Recorder, tolerance: float, folder: str) -> None:
        super().__init__(record.steps, folder)
        self.record, self.tolerance = record, tolerance
        self.differences: list[comparing.Difference] = []
        self.training_batches: list[Any] = []
        self.has_other_samples = False
        self.step_draws = False
        """Whether a training step has drawn random numbers, although its dropout is off."""
        self._random_state = get_random_state()
        self._batch = Batch()
        self._gradients: Iterator[dict[str, Tensor]] = iter([])
        self._weights: dict[str, Tensor] | None = None

    def at_draw(self, place: Place) -> None:
        if place in self.record.random_states:
            set_random_state(self.record.random_states[place])
        self._random_state = get_random_state()

    def at_batch(self, module: LightningModule, batch: Any) -> None:
        self._batch = self.record.batches.get(self.place, Batch())
        self._gradients = iter(self._batch.gradients)
        copied = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch)
        self.has_other_samples |= comparing.hold_other_samples(self._batch.shares, tensors_in(copied))
        if module.trainer.training:
            self.training_batches.append(copied)

    def at_weights(self, module: LightningModule) -> None:
        found = self.record.weights.get(self.place)
        if found is None:  # The runs differ in length, which the counts show.
            return
        weights, buffers = (
            {name: value.detach() for name, value in named if name in found and not torch.nn.parameter.is_lazy(value)}
            for named in (module.named_parameters(), module.named_buffers())
        )
        step, before, tolerance = self.steps_done, self._weights or {}, self.tolerance
        if self._weights is not None:
            self.differences += comparing.compare_states("weight", step, found, _on_cpu(weights), before, tolerance)
            self.differences += comparing.compare_states("buffer", step, found, _on_cpu(buffers), before, tolerance)
        elif self.built == self.record.built:  # Then only hooks can have made the first weights differ.
            first = {name: weights[name] for name in self.built[0] if name in weights}
            self.differences += comparing.compare_states("weight", step, found, _on_cpu(first), before, tolerance)
        for name, value in (weights | buffers).items():
            # An expanded tensor, such as a row of positions, cannot be written to.
            if value.shape == found[name].shape and (value.is_sparse or 0 not in value.stride()):
                value.copy_(found[name])
        self._weights = found

    def at_loss(self, loss: float | None) -> None:
        self.step_draws |= has_drawn_since(self._random_state)
        if loss is not None and self._batch.loss is not None:
            self.differences.append(comparing.compare_losses(self.steps_done + 1, self._batch.loss, loss))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self._batch.shares:  # The layout has not had this batch.
            return
        parameters = _stepped(pl_module, optimizer)
        found = next(self._gradients, {})
        expected = _dense({name: parameter.grad for name, parameter in parameters.items()})
        if not all(gradient.isfinite().all() for gradient in expected.values()) and _has_scaler(trainer):
            return  # The loss scale was too high for this step, which the scaler now skips.
        self.differences += comparing.compare_gradients(self.steps_done + 1, found, expected, self.tolerance)
        for name, parameter in parameters.items():
            if name in found and parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(found[name])


def _has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def _stepped(module: LightningModule, optimizer: Optimizer) -> dict[str, torch.nn.Parameter]:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return {name: parameter for name, parameter in module.named_parameters() if id(parameter) in own}


def _dense(gradients: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: value.to_dense().to("cpu", copy=True) for name, value in gradients.items() if value is not None}


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}
