"""What could switch a call's behaviour from one step to the next, and so calls for a new trial."""

import zlib
from collections import OrderedDict
from collections.abc import Iterable
from enum import Enum
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.forward_code import code_of_forward
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.packing import pack

_PLAIN = frozenset({bool, int, float, str, type(None)})
_TABLES = frozenset({dict, OrderedDict, set})  # Most of a layer's attributes.
_OPAQUE = (nn.Module, Trainer, type, ModuleType, MethodType)
_DEPTH, _MOST_ITEMS = 2, 64  # For the dictionaries and config objects that a forward mentions.


def checksum_of_switches(call: LayerCall) -> int | None:
    """Of the numbers, flags and texts in the call's arguments, its layers' attributes and the globals that they read.

    None if the call must not be divided, since no trial would show what it does: a layer asks the Trainer, or has a
    hook that is to see the whole batch.
    """
    layers = [layer for layer in torch_internals.layers_in(call.layer) if not isinstance(layer, Metric)]
    codes = {kind: code_of_forward(kind) for kind in dict.fromkeys(map(type, layers))}
    if has_users_hooks_inside(call.layer) or any("trainer" in code.names for code in codes.values()):
        return None
    near: list[Any] = []
    # An argument that holds samples is another at every call.
    far = [value for value in (*call.arguments[0], *call.arguments[1].values()) if _is_setting(value)]
    for layer in layers:
        if not isinstance(layer, torch_internals.BatchNorm):
            near += torch_internals.own_tensors(layer)
        if not isinstance(layer, LightningModule):  # What its forward does not mention belongs to the step.
            own = [value for value in vars(layer).values() if type(value) not in _TABLES]
            near += [value for value in own if type(value) in _PLAIN or isinstance(value, Tensor)]
        if names := codes[type(layer)].names[1:]:
            computed = getattr(layer, "parametrizations", ())  # Reading a spectral norm's weight would update it.
            far += [getattr(layer, name, None) for name in names if name not in computed]
    far += [scope.get(name) for code in codes.values() for scope, name in code.globals]
    with torch_internals.without_modes():
        return zlib.crc32(repr((_outlines(near, 0, set()), _outlines(far, _DEPTH, set()))).encode())


def sizes_that_could_switch(call: LayerCall) -> list[int]:
    """Those of its inputs but the first of each, such as a sequence's length, if the user's forward asks for any."""
    names = (
        name for kind in {*map(type, torch_internals.layers_in(call.layer))} for name in code_of_forward(kind).names
    )
    return [] if {"shape", "size", "len"}.isdisjoint(names) else [n for t in call.inputs.tensors for n in t.shape[1:]]


def _is_setting(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return not argument.ndim
    return not isinstance(argument, list | tuple) and not ((packed := pack(argument)) and packed.tensors)


def _outlines(values: Iterable[Any], depth: int, seen: set[int]) -> list[Any]:
    found = []
    for value in values:
        if type(value) in _PLAIN or isinstance(value, Number | np.generic | Enum):
            found.append(value)
        elif isinstance(value, Tensor):
            found.append(_outline_of_tensor(value))
        elif isinstance(value, FunctionType):
            found.append(value.__qualname__)
        elif depth and not (isinstance(value, _OPAQUE) or id(value) in seen):
            seen.add(id(value))
            items = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
            if len(items) <= _MOST_ITEMS:
                found.append(_outlines(items.values() if isinstance(items, dict) else items, depth - 1, seen))
    return found


def _outline_of_tensor(tensor: Tensor) -> Any:
    """Reading a number on a GPU would make the host wait."""
    if isinstance(tensor, nn.Parameter):
        return 0
    if type(tensor) is not Tensor or tensor.numel() != 1 or tensor.is_meta:
        return tensor.grad_fn is None
    return tensor.item() if tensor.is_cpu else torch_internals.write_count(tensor), tensor.grad_fn is None
