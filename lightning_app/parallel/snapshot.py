"""The Python state that hangs on some objects, to see what a piece of code changes and to take that back."""

import io
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer, loggers
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.parallel.patches import is_patch
from lightning_app.parallel.torch_internals import buffer_table

_OPAQUE = (type, ModuleType, Trainer, Optimizer, Logger, loggers.Logger, nn.Parameter, io.IOBase)
_MACHINERY = ("lightning_app.parallel.", "lightning_app.strategies.", "torch.distributed.")
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_DEPTH = 6  # How far to look beyond a layer or a root.
_SEARCHED, _COPIED = 256, 1_000_000  # The longest container whose items are looked into, and that is copied at all.


class Snapshot:
    """Attributes, containers, small arrays and random generators, as far as they can be reached from ``roots``.

    Args:
        roots: Where to begin. Every layer of a module is visited, but no parameter.
        largest_array: Larger tensors and arrays are taken to be constant.
    """

    def __init__(self, *roots: Any, largest_array: int = 1 << 24) -> None:
        self.largest_array = largest_array
        self.holds_stream = False
        """Whether an iterator was found, whose position cannot be taken back."""
        self._seen: dict[int, Any] = {}
        self._restorers: list[Callable[[], Any]] = []
        for root in roots:
            self._visit(root, _DEPTH)

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    def _visit(self, item: Any, depth: int) -> None:
        if type(item) in _PLAIN or not depth or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        self.holds_stream |= isinstance(item, Iterator)
        if isinstance(item, _OPAQUE) or type(item).__module__.startswith(_MACHINERY) or is_patch(item):
            return
        if restorer := self._restorer(item):
            self._restorers.append(restorer)
        for part in _parts(item):
            self._visit(part, _DEPTH if isinstance(part, nn.Module) else depth - 1)

    def _restorer(self, item: Any) -> Callable[[], Any] | None:
        if type(item) is Tensor and item.layout == torch.strided and item.numel() <= self.largest_array:
            return partial(_restore_tensor, item, item.data, item.detach().clone())
        if type(item) is np.ndarray and item.flags.writeable and item.size <= self.largest_array:
            return partial(np.copyto, item, item.copy())
        if isinstance(item, torch.Generator | np.random.RandomState):
            return partial(item.set_state, item.get_state())  # type: ignore[arg-type]
        if isinstance(item, np.random.Generator):
            return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
        if type(item) is random.Random:
            return partial(item.setstate, item.getstate())
        if isinstance(item, dict | list | set | deque) and len(item) <= _COPIED:
            return partial(_refill, item, list(item.items() if isinstance(item, dict) else item))
        if isinstance(attributes := getattr(item, "__dict__", None), dict) and not isinstance(item, Tensor):
            return partial(_refill, attributes, list(attributes.items()))
        return None


def _parts(item: Any) -> list[Any]:
    if isinstance(item, nn.Module):
        own = [value for name, value in vars(item).items() if name not in _TORCHS_OWN and not name.startswith("__")]
        return [*own, buffer_table(item), *item.children()]
    if isinstance(item, dict | list | tuple | deque):
        return [] if len(item) > _SEARCHED else list(item.values() if isinstance(item, dict) else item)
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__self__]
    if isinstance(item, FunctionType):
        with suppress(ValueError):  # A variable that has no value yet.
            return [cell.cell_contents for cell in item.__closure__ or ()]
    attributes = getattr(item, "__dict__", None)
    return list(attributes.values()) if isinstance(attributes, dict) and not isinstance(item, Tensor) else []


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    if not tensor.is_meta and not tensor.is_inference():
        if not memory.equal(values):
            memory.copy_(values)
        if (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape):
            tensor.data = memory


def _refill(container: Any, items: list[Any]) -> None:
    is_dict = isinstance(container, dict)
    now = [part for pair in container.items() for part in pair] if is_dict else list(container)
    before = [part for pair in items for part in pair] if is_dict else items
    if len(now) != len(before) or any(one is not other for one, other in zip(now, before, strict=True)):
        container.clear()
        if isinstance(container, list | deque):
            container.extend(items)
        else:
            container.update(dict(items) if is_dict else items)
