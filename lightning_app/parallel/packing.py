"""Taking the tensors out of any object, such as a layer's output, and putting others in their place."""

import io
import pickle
import sys
from collections.abc import Sequence
from functools import reduce
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class PartOfTensor(Tensor):
    """One that means nothing without the other ranks' parts."""

    def whole(self) -> Tensor:
        raise NotImplementedError


class Packed(NamedTuple):
    """Unlike ``trees``, this reaches into objects of any class, such as a distribution or a key-value cache."""

    form: bytes
    tensors: list[Tensor]
    local: list[Any]
    """Layers and local classes, which stay as they are. With any of these, ``form`` means nothing to another rank."""

    def unpack(self, tensors: Sequence[Tensor]) -> Any:
        reader = _Reader(io.BytesIO(self.form))
        reader.parts = (tensors, self.local)
        return reader.load()


def pack(value: Any, repeats: bool = False, stays_here: bool = False) -> Packed | None:
    """None for a value that cannot be copied. With ``repeats``, a tensor is listed once for each place that has it.

    Unless it ``stays_here``, what tensor parallelism has left split, such as the keys in a cache, is gathered.
    """
    file = io.BytesIO()
    writer = _Writer(file, repeats, stays_here)
    try:
        writer.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return None
    return Packed(file.getvalue(), *writer.parts)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, repeats: bool, stays_here: bool) -> None:
        super().__init__(file)
        self.repeats, self.stays_here = repeats, stays_here
        self.parts: tuple[list[Tensor], list[Any]] = ([], [])
        self._places: dict[int, tuple[int, int]] = {}

    def persistent_id(self, item: Any) -> tuple[int, int] | None:
        item = item.whole() if isinstance(item, PartOfTensor) and not self.stays_here else item
        is_local = isinstance(item, nn.Module | torch.Generator) or (
            isinstance(item, type | FunctionType) and not _has_home(item)
        )
        if not (is_local or isinstance(item, Tensor)):
            return None
        if id(item) not in self._places or (self.repeats and not is_local):
            self._places[id(item)] = int(is_local), len(self.parts[is_local])
            self.parts[is_local].append(item)
        return self._places[id(item)]


class _Reader(pickle.Unpickler):
    parts: tuple[Sequence[Tensor], list[Any]]

    def persistent_load(self, place: tuple[int, int]) -> Any:
        return self.parts[place[0]][place[1]]


def _has_home(item: Any) -> bool:
    home = sys.modules.get(item.__module__)
    return reduce(lambda owner, name: getattr(owner, name, None), item.__qualname__.split("."), home) is item
