"""The names that the user's own ``forward`` mentions, in itself and in the methods that it calls."""

import inspect
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

LIBRARIES = ("torch", "lightning", "lightning_app", "torchmetrics", "transformers", "builtins", "abc", "typing")


class ForwardCode(NamedTuple):
    names: list[str]
    """Those of attributes and of global variables."""
    globals: list[tuple[dict[str, Any], str]]
    """Each global variable, with the dictionary that holds it."""


_known: WeakKeyDictionary[type, ForwardCode] = WeakKeyDictionary()


def code_of_forward(kind: type) -> ForwardCode:
    if kind not in _known:
        _known[kind] = _read(kind)
    return _known[kind]


def _read(kind: type) -> ForwardCode:
    found, unread = ForwardCode([], []), ["forward"]
    bases = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
    while unread:
        found.names.append(name := unread.pop())
        members = (vars(base).get(name) for base in bases)
        for member in members:
            function: Any = member.fget if isinstance(member, property) else member
            function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
            names = _names_in(function.__code__) if isinstance(function, FunctionType) else []
            unread += [other for other in dict.fromkeys(names) if other not in found.names and other not in unread]
            found.globals.extend((function.__globals__, other) for other in names if other in function.__globals__)
    return found


def _names_in(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names_in(inner)),
    ]
