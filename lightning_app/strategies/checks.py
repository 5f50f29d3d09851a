"""Modules and data that a layout cannot serve, or serves with another result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.strategies import internals

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_DATA = {"train": "training", "val": "validation", "validate": "validation", "test": "test", "predict": "prediction"}


def check_module(module: LightningModule, layout: str, splits_model: bool) -> None:
    for step in _STEPS:
        if is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True):
            raise UserError(f"{layout} divides each batch, so {step} must take a batch, not dataloader_iter.")
    if layout != "fsdp" and any(isinstance(p, DTensor) for p in module.parameters()):
        raise UserError(
            f"This module was left sharded by an fsdp run that did not finish, and cannot move to {layout}. "
            "Build a fresh one, and give it that run's checkpoint or full_state_dict()."
        )
    several = splits_model or module.trainer.world_size > 1
    if any(p.is_meta or (several and nn.parameter.is_lazy(p)) for p in module.parameters()):
        raise UserError(
            f"{layout} needs initialised weights, and some are lazy or on the meta device. Build the model on "
            "the CPU, and give all its sizes or call it once before the run."
        )
    if splits_model and getattr(module.trainer.precision_plugin, "scaler", None):
        raise UserError(
            f"16-mixed scales the loss on each rank apart, which cannot work under {layout}. "
            "Use --trainer.precision bf16-mixed, which needs no scaling."
        )


def trains_batch_norm(module: nn.Module) -> bool:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return any(isinstance(layer, kinds) and layer.training for layer in module.modules())


def returned_loss(output: Any) -> Any:
    """The loss in what a training step has returned, if there is one."""
    return output.get("loss") if isinstance(output, dict) else output


def is_constant(output: Any) -> bool:
    """Whether a training step's loss depends on no parameter."""
    loss = returned_loss(output)
    return isinstance(loss, Tensor) and loss.grad_fn is None


def has_transfer_hooks(trainer: Trainer) -> bool:
    owners = ((trainer.lightning_module, LightningModule), (trainer.datamodule, LightningDataModule))  # type: ignore[attr-defined]
    return any(
        name in vars(owner) or getattr(type(owner), name) is not getattr(base, name)
        for owner, base in owners
        if owner is not None
        for name in ("transfer_batch_to_device", "on_after_batch_transfer")
    )


def lengths_of(loader: Any) -> tuple[int | None, int | None]:
    """How many batches and samples a loader has, as far as it says."""
    return sized_len(loader), sized_len(getattr(loader, "dataset", None))


def may_differ_by_rank(loader: Any) -> bool:
    return getattr(getattr(loader, "dataset", loader), "differs_by_rank", False) is True


@contextmanager
def requiring_samples(trainer: Trainer, stage: str) -> Iterator[None]:
    """Around the building of a stage's loaders. Lightning would skip an empty stage and report success."""
    empty = f"The {_DATA[stage]} data set is empty. Check its path, and any filter or split that is applied to it."
    try:
        yield
    except ValueError as error:
        if "num_samples=0" in str(error):  # From a loader that is to shuffle nothing.
            raise UserError(empty) from error
        raise
    loaders = internals.training_loaders(trainer) if stage == "train" else internals.active_loaders(trainer)
    unfilled = [loader for loader in loaders if sized_len(loader) == 0]
    # An empty validation loader is a usual way to train without validation.
    if not unfilled or stage == "val" or (stage != "train" and len(unfilled) < len(loaders)):
        return
    if samples := lengths_of(unfilled[0])[1]:
        raise UserError(
            f"The {_DATA[stage]} loader makes no batch from its {samples} samples. Lower the batch size, or turn "
            "drop_last off."
        )
    raise UserError(empty)


def report_empty_epoch(trainer: Trainer) -> None:
    """For a loader of unknown length."""
    if trainer.should_stop:
        return
    if trainer.global_step == 0:
        raise UserError("The training data set gave no batch. Check its path, its filters and the batch size.")
    say(
        f"Notice: the training data set gave no batch in epoch {trainer.current_epoch + 1}. A generator can be read "
        "only once: return an iterable that starts again each time."
    )
