"""Keeping a plan from leaving files that were computed from weights without values."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_app.errors import UserError
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import tensors_in
from lightning_app.planner.fake import FakeMode

_REMEDY = (
    "Under plan the weights have no values, so the file would be wrong, and a later fit might use it. Run fit once to "
    "make the file, for instance with --trainer.fast_dev_run true, or leave that code out while you plan."
)


def refuse_saving(fake: FakeMode, patches: Patches) -> None:
    def save(original: Callable[..., None], obj: Any, *args: Any, **kwargs: Any) -> None:
        tensors = list(obj.parameters()) if isinstance(obj, nn.Module) else tensors_in(obj)
        if any(map(fake.is_unknown, tensors)):
            raise UserError(f"The job calls torch.save on weights, or on something computed from them. {_REMEDY}")
        original(obj, *args, **kwargs)

    patches.wrap(torch, "save", save)


class EarlyCalls:
    """Watches for networks that run before the first step. ``prepare_data`` writes files, so it may run none."""

    def __init__(self, fake: FakeMode, module: LightningModule, data: Any, patches: Patches) -> None:
        self.fake, self.notes, self._is_preparing = fake, list[str](), False
        self.stop = register_module_forward_pre_hook(self._on_call).remove
        patches.on_undo(self.stop)
        for owner in (module, data):
            if isinstance(owner, LightningModule | LightningDataModule):
                patches.wrap(owner, "prepare_data", self._prepare_data)

    def _prepare_data(self, prepare: Callable[[], None]) -> None:
        self._is_preparing = True
        prepare()
        self._is_preparing = False

    def _on_call(self, layer: nn.Module, arguments: Any) -> None:
        if not self.notes and any(self.fake.is_unknown(p) for p in layer.parameters() if not nn.parameter.is_lazy(p)):
            if self._is_preparing:
                raise UserError(f"prepare_data runs a {type(layer).__name__}, probably to store its outputs. {_REMEDY}")
            self.notes.append(
                f"Notice: a hook ran a {type(layer).__name__} before the first step, on weights without values. If "
                "it has written the outputs to a file, delete that file before you train."
            )
