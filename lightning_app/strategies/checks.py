"""Modules that a layout cannot serve, or serves with another result."""

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_app.errors import UserError

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def check_module(module: LightningModule, layout: str, splits_model: bool) -> None:
    for step in _STEPS:
        if is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True):
            raise UserError(f"{layout} divides each batch, so {step} must take a batch, not dataloader_iter.")
    if layout != "fsdp" and any(isinstance(p, DTensor) for p in module.parameters()):
        raise UserError(
            f"This module was sharded by an earlier fsdp run, and cannot move to {layout}. Build a fresh one, "
            "and give it that run's checkpoint or full_state_dict()."
        )
    if splits_model and any(p.is_meta or nn.parameter.is_lazy(p) for p in module.parameters()):
        raise UserError(
            f"{layout} needs initialised weights, and some are lazy or on the meta device. Build the model on "
            "the CPU with all its sizes given; it never goes to a GPU whole."
        )
    if splits_model and getattr(module.trainer.precision_plugin, "scaler", None):
        raise UserError(
            f"16-mixed scales the loss on each rank apart, which cannot work under {layout}. "
            "Use --trainer.precision bf16-mixed, which needs no scaling."
        )


def trains_batch_norm(module: nn.Module) -> bool:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return any(isinstance(layer, kinds) and layer.training for layer in module.modules())
