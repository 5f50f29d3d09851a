"""What every task shares: a network, its optimizer and schedule, and checkpoints that can rebuild it."""

import inspect
import math
import os
from typing import Any, Literal, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_app.checkpoints import pretrained as pretraining
from lightning_app.checkpoints import settings
from lightning_app.checkpoints.hyperparameters import LeftOut, without_left_out
from lightning_app.checkpoints.reading import KEY, read_checkpoint
from lightning_app.checkpoints.restoring import restore_module
from lightning_app.checkpoints.sizes import size_limits
from lightning_app.errors import UserError
from lightning_app.schedules import WarmupCosine
from lightning_app.strategies import internals
from lightning_app.tasks.fusing import fuse


class Task(LightningModule):
    """A network with an optimizer and a schedule. Subclasses add the steps."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        scheduler_interval: Literal["epoch", "step"] = "epoch",
        pretrained: str | None = None,
        allow_partial: bool = False,
        freeze: list[str] | None = None,
    ) -> None:
        """Wrap a network.

        Args:
            model: The network: any ``nn.Module``.
            optimizer: Builds the optimizer from the parameters (default: Adam). It is fused where it can be, unless
                ``fused`` or ``foreach`` is set.
            scheduler: Builds the learning-rate schedule from the optimizer.
            scheduler_interval: Whether the schedule advances after each epoch or after each optimizer step.
            pretrained: A state dict or checkpoint to take the network's first weights from.
            allow_partial: Accept pretrained weights that cover only a part of the network.
            freeze: Names of the network's layers or parameters to leave untrained.
        """
        super().__init__()
        # The arguments of this constructor and of the subclasses' that led to it, as save_hyperparameters finds them.
        frames = collect_init_args(inspect.currentframe(), [], classes=(Task,))  # type: ignore[arg-type]
        arguments = {name: value for frame in frames for name, value in frame.items()}
        self._settings = settings.describe_call(type(self), arguments | {"pretrained": None})
        self.model = model
        # Not a default argument, since the parser would carry Adam's weight decay of 0 over to a config's AdamW.
        self.build_optimizer = optimizer or torch.optim.Adam
        self.build_scheduler = scheduler
        self.scheduler_interval = scheduler_interval
        self.pretrained_info = pretraining.load_pretrained(model, pretrained, allow_partial) if pretrained else {}
        if freeze:
            pretraining.freeze(model, freeze)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def configure_optimizers(self) -> Any:
        try:
            optimizer = self.build_optimizer(self.parameters())
        except ValueError as error:
            raise UserError(f"The optimizer refused its settings: {error}") from error
        fuse(optimizer, self)
        if self.build_scheduler is None:
            return optimizer
        scheduler = self.build_scheduler(optimizer)
        if isinstance(scheduler, WarmupCosine) and scheduler.total is None:
            scheduler.total = length = self._schedule_length()
            if self.scheduler_interval == "step" and self.trainer.max_steps == -1 and self.trainer.max_epochs:
                scheduler.steps_per_epoch = length / self.trainer.max_epochs
        schedule: dict[str, Any] = {"scheduler": scheduler, "interval": self.scheduler_interval}
        if isinstance(scheduler, ReduceLROnPlateau):
            schedule["monitor"] = getattr(scheduler, "monitor", "Loss/val")
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _schedule_length(self) -> int:
        """How many times the schedule will advance."""
        trainer = self.trainer
        by_epoch = self.scheduler_interval == "epoch"
        if by_epoch and trainer.max_steps == -1:
            length: float = trainer.max_epochs or 0
        else:
            length = trainer.estimated_stepping_batches
        if by_epoch and trainer.max_steps != -1:
            if trainer.train_dataloader is None:
                trainer.fit_loop.setup_data()
            batches = trainer.num_training_batches
            length = length / math.ceil(batches / trainer.accumulate_grad_batches) if 0 < batches < math.inf else -1
        if not 0 <= length < math.inf:
            raise UserError(
                "WarmupCosine cannot tell how long this run is. Give the scheduler a total, or set "
                f"--trainer.max_{self.scheduler_interval}s."
            )
        return max(math.ceil(length), 1)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The command line has already stored its own settings, which are complete where ours may not be.
        entries = checkpoint.setdefault(KEY, {})
        entries["network"] = "model"
        if "settings" not in entries:
            names, left_out = internals.saved_arguments(self), list[LeftOut]()
            saved = {} if names is None else {self._settings["class_path"]: (type(self), names)}
            entries["settings"] = {"model": without_left_out(self._settings, saved, "model", left_out)}
            entries["settings"]["left_out"] = {one.name: one.owner for one in left_out if not one.is_default}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device = "cpu",
        strict: bool = True,
        weights_only: bool | None = True,
        **overrides: Any,
    ) -> Self:
        """Rebuild a task, with its weights, from a checkpoint file or folder.

        Args:
            checkpoint_path: The checkpoint.
            map_location: The device to put the task on.
            strict: Whether the checkpoint's weights must match the task's one for one.
            weights_only: With False, hyperparameters that are objects are built, which can run code from the file.
            overrides: Constructor arguments that replace the stored ones. Pass ``model=`` for a network that was
                made in Python and keeps no ``init_args``.
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only is not False)
        stored, overrides = settings.model_of(checkpoint, cls, overrides, checkpoint_path)
        if "pretrained" in stored["init_args"]:
            overrides.setdefault("pretrained", None)  # The checkpoint's weights would replace them.
        with size_limits(checkpoint_path):
            task = settings.build(stored, cls, overrides, checkpoint_path)
        restore_module(task, checkpoint, str(checkpoint_path), strict)
        return task.to(map_location)
