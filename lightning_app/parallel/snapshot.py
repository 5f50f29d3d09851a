"""The attributes of some layers or other objects, to see what a trial changes and to put them back."""

import io
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer, loggers
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_app.parallel import torch_internals
from lightning_app.parallel.forward_code import LIBRARIES, code_of_forward
from lightning_app.parallel.patches import is_patch

_OPAQUE = (type, ModuleType, Trainer, Optimizer, Logger, loggers.Logger, nn.Parameter, io.IOBase)
# The machinery of a run, and objects that other threads change at any time.
_SKIPPED = ("lightning_app.parallel.", "lightning_app.strategies.", "torch.distributed.", "queue", "threading")
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_TORCHS_OWN = frozenset(vars(nn.Module())) | torch_internals.BOOKKEEPING
_DEPTH, _SEARCHED = 4, 32  # How far to look beyond a layer, and the longest container whose items are looked into.
_COPIED = 1 << 16  # Elements of the largest array or container that is copied.
_TOLERANCE_PIECE = 1 << 16
MISSING = object()


class Place(NamedTuple):
    path: str
    layer: nn.Module | None = None
    """The innermost module on the way."""
    metric: Metric | None = None
    is_buffer: bool = False

    def at(self, key: Any) -> "Place":
        return Place(f"{self.path}.{key}" if self.path else str(key), *self[1:])


class Change(NamedTuple):
    place: Place
    before: Any
    after: Any
    """The new value, or a copy of a container or array that was changed in place."""
    undo: Callable[[], Any] | None
    """None for an array that was too large to copy."""


class Snapshot:
    """Attributes, short containers, small arrays and random generators, as far as they are near to ``roots``.

    Args:
        roots: Where to begin. Every layer of a module is visited, but no parameter. So are the variables that the
            methods of a layer's class use.
        by_value: Compare tensors, which waits for a GPU. Otherwise go by torch's count of their changes.
        of_forward: Leave out what a LightningModule holds and its forward does not mention.

    Attributes:
        holds_iterator: Whether one was found, whose position could not be put back.
        uncopied: The tensors that are too large to be put back.
    """

    def __init__(self, *roots: Any, by_value: bool = True, of_forward: bool = False) -> None:
        self.by_value, self.of_forward, self.holds_iterator = by_value, of_forward, False
        self.metrics: dict[str, Metric] = {}
        self.uncopied: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._comparisons: list[Callable[[], Iterator[Change]]] = []
        with torch_internals.without_modes():
            for number, root in enumerate(roots):
                self._visit(root, Place(f"{type(root).__name__}[{number}]" if number else ""), _DEPTH)

    def changes(self) -> list[Change]:
        with torch_internals.without_modes():
            return [change for compare in self._comparisons for change in compare()]

    def restore(self) -> None:
        with torch_internals.without_modes():
            for change in self.changes():
                if change.undo:
                    change.undo()

    def _visit(self, item: Any, place: Place, depth: int) -> None:
        if type(item) in _PLAIN or not depth or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, nn.Module):
            return self._visit_layer(item, place)
        is_skipped = type(item).__module__.startswith(_SKIPPED) and not isinstance(item, tuple)
        if is_skipped or isinstance(item, _OPAQUE) or is_patch(item):
            return
        self.holds_iterator |= isinstance(item, Iterator)
        if comparison := self._comparison(item, place):
            self._comparisons.append(comparison)
        for key, part in _parts(item):
            if type(part) not in _PLAIN:
                self._visit(part, place.at(key), depth - 1)

    def _visit_layer(self, layer: nn.Module, place: Place) -> None:
        if isinstance(layer, Metric):
            self.metrics[place.path] = layer
        place = Place(place.path, layer, layer if isinstance(layer, Metric) else place.metric)
        attributes = vars(layer)
        self._comparisons.append(partial(_changed_keys, attributes, dict(attributes), place))
        self._comparisons.append(partial(_added_parametrizations, layer, type(layer), place))
        for hooks in torch_internals.forward_hooks(layer):
            self._comparisons.append(partial(_changed_keys, hooks, dict(hooks), place.at("hooks")))
        if buffers := torch_internals.buffer_table(layer):
            self._visit(buffers, place._replace(is_buffer=True), _DEPTH)
        if self.of_forward and isinstance(layer, LightningModule):
            attributes = {name: attributes[name] for name in code_of_forward(type(layer)).names if name in attributes}
        for name, value in (*attributes.items(), *layer.named_children()):
            if type(value) not in _PLAIN and name not in _TORCHS_OWN and not name.startswith("__"):
                self._visit(value, place.at(name), _DEPTH)
        if id(kind := type(layer)) not in self._seen:
            self._seen[id(kind)] = kind
            for name, value in _class_variables(kind, code_of_forward(kind).names if self.of_forward else None):
                self._visit(value, Place(name), _DEPTH)

    def _comparison(self, item: Any, place: Place) -> Callable[[], Iterator[Change]] | None:
        if isinstance(item, Tensor):
            if type(item) is not Tensor or item.layout != torch.strided or item.is_meta or item.is_inference():
                return None
            copied = item.numel() <= _COPIED or place.metric is not None
            self.uncopied += [] if copied else [item]
            saved = item.detach().clone() if copied else None
            by_value = self.by_value or place.metric is not None
            return partial(_changed_tensor, item, item.data, torch_internals.write_count(item), saved, place, by_value)
        if type(item) is np.ndarray:
            copied = item.flags.writeable and item.size <= _COPIED and item.dtype != object
            return partial(_changed_array, item, item.copy(), place) if copied else None
        if type(item) in (torch.Generator, np.random.RandomState, np.random.Generator, random.Random):
            return partial(_changed_generator, item, _state_of(item), place)
        if isinstance(item, dict):
            return partial(_changed_keys, item, dict(item), place) if len(item) <= _COPIED else None
        if isinstance(item, list | set | deque):
            return partial(_changed_items, item, list(item), place) if len(item) <= _COPIED else None
        attributes = getattr(item, "__dict__", None)
        return partial(_changed_keys, attributes, dict(attributes), place) if isinstance(attributes, dict) else None


def same(one: Any, other: Any, tolerance: float = 0.0) -> bool:
    """Whether two nested values are equal, up to a ``tolerance`` that is relative to their largest element."""
    if one is other:
        return True
    if isinstance(one, Tensor | np.ndarray | float | np.floating) and isinstance(other, type(one)):
        with suppress(TypeError):  # An array of strings.
            one, other = torch.as_tensor(one).detach(), torch.as_tensor(other).detach()
        if one.shape != other.shape or not isinstance(one, Tensor):
            return one.shape == other.shape and bool((one == other).all())
        if not (one.is_floating_point() or one.is_complex()) or not one.numel():
            return one.equal(other)
        ones, others = (tensor.flatten().split(_TOLERANCE_PIECE) for tensor in (one, other))  # For little memory.
        limit = tolerance and tolerance * max(float(piece.abs().nan_to_num(0, 0, 0).max()) for piece in others)
        return all(torch.allclose(a, b.to(a), 0, limit, equal_nan=True) for a, b in zip(ones, others, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(same(a, b, tolerance) for a, b in zip(one, other, strict=True))
    return type(one) is type(other) and (type(one) not in _PLAIN or one == other)


def _added_parametrizations(layer: nn.Module, kind: type, place: Place) -> Iterator[Change]:
    """A trial may be ended before the forward pass has removed those that it adds for itself."""
    if type(layer) is not kind and parametrize.is_parametrized(layer):
        for name in list(layer.parametrizations):  # type: ignore[arg-type]
            yield Change(place.at(name), None, None, partial(parametrize.remove_parametrizations, layer, name, False))


def _parts(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, dict | list | tuple | deque):
        return [] if len(item) > _SEARCHED else list(item.items() if isinstance(item, dict) else enumerate(item))
    if isinstance(item, partial):
        return [("func", item.func), ("args", item.args), ("keywords", item.keywords)]
    if isinstance(item, MethodType):
        return [("self", item.__self__)]
    if isinstance(item, FunctionType):
        return _variables(item)
    attributes = getattr(item, "__dict__", None)
    return list(attributes.items()) if isinstance(attributes, dict) and not isinstance(item, Tensor) else []


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    """The containers and generators that a function of the user's finds around it."""
    if (function.__module__ or "").partition(".")[0] in LIBRARIES:
        return []
    found = [(name, function.__globals__.get(name)) for name in function.__code__.co_names]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that has no value yet.
            found.append((name, cell.cell_contents))
    kinds = (list, dict, set, deque, torch.Generator, np.random.Generator, np.random.RandomState, random.Random, Metric)
    return [(name, value) for name, value in found if isinstance(value, kinds) and not name.startswith("__")]


def _class_variables(kind: type, names: list[str] | None) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        for name, value in vars(base).items() if base.__module__.partition(".")[0] not in LIBRARIES else ():
            if names is not None and name not in names:
                continue
            if isinstance(value, FunctionType):
                yield from _variables(value)
            elif isinstance(value, list | dict | set) and not name.startswith("__"):
                yield name, value


def _changed_tensor(
    tensor: Tensor, memory: Tensor, writes: int, saved: Tensor | None, place: Place, by_value: bool
) -> Iterator[Change]:
    moved = (tensor.data_ptr(), tensor.shape) != (memory.data_ptr(), memory.shape)
    written = torch_internals.write_count(tensor) != writes
    if saved is not None and by_value:
        written = not same(memory, saved)

    def undo() -> None:
        if written and saved is not None:
            memory.copy_(saved)
        if moved:
            tensor.data = memory

    if moved or written:
        after = tensor if saved is None else tensor.detach().clone()
        yield Change(place, saved, after, None if written and saved is None else undo)


def _changed_keys(holder: dict[Any, Any], before: dict[Any, Any], place: Place) -> Iterator[Change]:
    for key in {**before, **holder}:
        old, new = before.get(key, MISSING), dict.get(holder, key, MISSING)
        is_equal = old is new or (type(old) is type(new) and type(new) in _PLAIN and old == new)
        if not is_equal and key not in torch_internals.BOOKKEEPING:
            undo = partial(holder.pop, key, None) if old is MISSING else partial(holder.__setitem__, key, old)
            yield Change(place.at(key), old, new, undo)


def _changed_items(container: Any, before: list[Any], place: Place) -> Iterator[Change]:
    def undo() -> None:
        container.clear()
        container.update(before) if isinstance(container, set) else container.extend(before)

    if len(container) != len(before) or any(a is not b for a, b in zip(container, before, strict=True)):
        yield Change(place, before, list(container), undo)


def _changed_array(array: np.ndarray, before: np.ndarray, place: Place) -> Iterator[Change]:
    if array.tobytes() != before.tobytes():
        yield Change(place, before, array.copy(), partial(np.copyto, array, before))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _changed_generator(generator: Any, before: Any, place: Place) -> Iterator[Change]:
    if not same(after := _state_of(generator), before):
        restore = getattr(generator, "set_state", None) or getattr(generator, "setstate", None)
        undo = partial(restore, before) if restore else partial(setattr, generator.bit_generator, "state", before)
        yield Change(place, before, after, undo)
