"""What could switch a call's behaviour from one step to the next, and so calls for a new trial."""

import zlib
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.forward_code import code_of_forward
from lightning_app.parallel.operations import has_users_hooks_inside

_PLAIN = frozenset({bool, int, float, str, type(None)})


def checksum_of_switches(call: LayerCall) -> int | None:
    """Of the numbers, flags and texts in the call's arguments, its layers' attributes and the globals that they read.

    None if the call must not be divided: a layer inside asks the Trainer, or has a hook that is to see the whole batch.
    """
    if has_users_hooks_inside(call.layer):
        return None
    values = [*call.arguments[0], *call.arguments[1].values()]
    values = [value for value in values if not isinstance(value, Tensor) or not value.ndim]
    layers = [layer for layer in call.layer.modules() if not isinstance(layer, Metric)]
    for layer in layers:
        if not isinstance(layer, torch_internals.BatchNorm):
            values += torch_internals.own_tensors(layer)
        if not isinstance(layer, LightningModule):
            values += vars(layer).values()
        elif "trainer" in (names := code_of_forward(type(layer)).names):
            return None
        else:  # Its other attributes belong to the step. Properties such as current_epoch count too.
            values += [getattr(layer, name, None) for name in names]
    for kind in dict.fromkeys(map(type, layers)):
        code = code_of_forward(kind)
        values += [getattr(kind, name, None) for name in code.names] + [scope.get(name) for scope, name in code.globals]
    with torch_internals.without_modes():
        found = [v if type(v) in _PLAIN else _outline(v) for v in values if type(v) in _PLAIN or isinstance(v, Tensor)]
    return zlib.crc32(repr(found).encode())


def _outline(tensor: Tensor) -> Any:
    """Reading a number on a GPU would make the host wait."""
    if isinstance(tensor, nn.Parameter):
        return 0
    if type(tensor) is not Tensor or tensor.numel() != 1 or tensor.is_meta:
        return tensor.grad_fn is None
    return tensor.item() if tensor.is_cpu else torch_internals.write_count(tensor), tensor.grad_fn is None
