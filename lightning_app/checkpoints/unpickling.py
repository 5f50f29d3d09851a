"""``torch.load(weights_only=True)`` for files that hold Python objects. Those are described, and never built."""

import argparse
import io
import re
from pathlib import Path, PosixPath
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

# Inert containers that stock Lightning checkpoints often have among their hyperparameters.
_HARMLESS: list[Any] = [argparse.Namespace, PosixPath, bytes]


class Unbuilt:
    """What a pickle says of an object: the name of its class, its arguments, and its state or items.

    A class or a function that is itself stored has only a name.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.arguments: Any = None
        self.state: Any = None
        self.items: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}, which was not built>"


class _PassesForDict(type):
    """torch's unpickler puts items only into a type that equals ``dict``, and calls only what equals a listed class."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict or type(other) is cls

    __hash__ = type.__hash__


class _Recorder(list[Any], metaclass=_PassesForDict):
    """Takes the place of a class or function while a file is read, and keeps all that the pickle does to it."""

    name = ""
    arguments: Any = ()
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        recorder = super().__new__(cls)
        recorder.arguments = arguments
        return recorder

    def __init__(self, *arguments: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> Any:
        """A pickle may call what it has built, such as the result of ``getattr`` for a nested class."""
        return type(self)(self, *arguments)

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load(file: Path | IO[bytes]) -> Any:
    """The contents of an archive of ``torch.save``, with an ``Unbuilt`` for each object. A path is memory-mapped."""
    with torch.serialization.safe_globals(_HARMLESS):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        if not isinstance(file, Path):
            file.seek(0)
        recorders = [(_PassesForDict("Recorder", (_Recorder,), {"name": name}), name) for name in names]
        with torch.serialization.safe_globals(recorders):  # type: ignore[arg-type]
            contents = torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))
    return _describe(contents, {}) if names else contents


def _describe(value: Any, seen: dict[int, Any]) -> Any:
    """Containers are changed in place, and each only once: a small file can refer to one a billion times."""
    if id(value) in seen:
        return seen[id(value)][1]
    result = Unbuilt(value.name) if isinstance(value, _Recorder | _PassesForDict) else value  # type: ignore[union-attr]
    seen[id(value)] = value, result
    if isinstance(value, _Recorder):
        result.arguments, result.state, result.items = _describe((value.arguments, value.state, list(value)), seen)
        result = dict(result.items) if result.name.endswith(".AttributeDict") else _numpy(result)
    elif isinstance(value, dict):
        items = _describe(list(value.items()), seen)
        value.clear()
        for key, item in items:
            value[key] = item
    elif isinstance(value, list):
        value[:] = [_describe(item, seen) for item in value]
    elif type(value) in (tuple, set):
        result = type(value)(_describe(item, seen) for item in value)
    elif isinstance(value, argparse.Namespace):
        _describe(vars(value), seen)
    seen[id(value)] = value, result
    return result


def _numpy(one: Unbuilt) -> Any:
    """An array or scalar of numbers is made from its bytes, since NumPy's own unpickling trusts the file."""
    if one.name == "numpy.dtype" and re.fullmatch(r"[biufc]\d+", str(one.arguments[0])):
        return np.dtype(one.arguments[0]).newbyteorder(one.state[1])
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", one.name) and isinstance(one.arguments[0], np.dtype):
        return np.frombuffer(one.arguments[1], one.arguments[0])[0]
    if re.fullmatch(r"numpy\._?core\.multiarray\._reconstruct", one.name) and one.arguments[0].name == "numpy.ndarray":
        _, shape, dtype, is_fortran, data = one.state
        if isinstance(dtype, np.dtype) and isinstance(data, bytes):
            return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy("K")
    return one


def first_unbuilt(nested: Any) -> Unbuilt | None:
    pending, seen = [nested], set()
    while pending:
        if isinstance(value := pending.pop(), Unbuilt):
            return value
        if isinstance(value, dict | list | tuple | set | argparse.Namespace) and id(value) not in seen:
            seen.add(id(value))
            value = vars(value) if isinstance(value, argparse.Namespace) else value
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return None


def describes(stored: Any, value: Any) -> bool:
    """Whether ``stored`` is what ``load`` would give for ``value``."""
    try:
        torch.save(value, file := io.BytesIO())
        file.seek(0)
        return _alike(load(file), stored)
    except Exception:  # It cannot be pickled, or it refers to itself.
        return False


def _alike(own: Any, other: Any) -> bool:
    if type(own) is not type(other):
        return False
    if isinstance(own, Unbuilt | argparse.Namespace):
        return _alike(vars(own), vars(other))
    if isinstance(own, dict):
        return _alike(list(own.items()), list(other.items()))
    if isinstance(own, list | tuple):
        return len(own) == len(other) and all(map(_alike, own, other))
    if isinstance(own, Tensor | np.ndarray):
        return own.shape == other.shape and bool((own == other).all())
    return own == other
