"""Temporary changes to objects that belong to the user or to Lightning."""

from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any, Self

_MISSING = object()


class Patches:
    """Sets attributes on instances, and takes them all back in ``undo``. Copies and pickles come out unpatched.

    As a context manager, it undoes them at the end of the block.
    """

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._add(owner, name, lambda: value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper(method, *args, **kwargs)``. Its signature stays visible."""

        def make() -> Callable[..., Any]:
            method = getattr(owner, name)
            return wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))

        self._add(owner, name, make)

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _add(self, owner: Any, name: str, make: Callable[[], Any]) -> None:
        patched = vars(owner).get("__getstate__")
        if not (isinstance(patched, _Patched) and patched.owner is owner):
            patched = _Patched(owner)
        patched.add(name, make)
        self.on_undo(partial(patched.remove, name, make))


def is_patch(value: Any) -> bool:
    """Whether ``value`` is a method that ``wrap`` has replaced."""
    return isinstance(value, FunctionType) and value.__globals__ is globals()


class _Patched:
    """The patches of one instance, which may be removed in any order. It also serves as its ``__getstate__``."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.originals = {"__getstate__": vars(owner).get("__getstate__", _MISSING)}
        self.makers: dict[str, dict[Callable[[], Any], Any]] = {}
        """For each name, the makers of its patches, in order and each with what it has made."""
        vars(owner)["__getstate__"] = self

    def add(self, name: str, make: Callable[[], Any]) -> None:
        self.originals.setdefault(name, vars(self.owner).get(name, _MISSING))
        vars(self.owner)[name] = self.makers.setdefault(name, {})[make] = make()

    def remove(self, name: str, make: Callable[[], Any]) -> None:
        """Later patches are made anew. Earlier ones stay the same objects, so that no snapshot sees a change."""
        attributes, makers = vars(self.owner), self.makers[name]
        earlier = list(makers).index(make)
        if is_patch(latest := list(makers.values())[-1]) and attributes.get(name, latest) is not latest:
            self.originals[name] = attributes[name]  # The user's code has replaced the method meanwhile.
        del makers[make]
        self._restore(attributes, name)
        for number, remaining in enumerate(makers):
            attributes[name] = makers[remaining] = makers[remaining] if number < earlier else remaining()
        if not makers:
            del self.makers[name], self.originals[name]
        if not self.makers:
            self._restore(attributes, "__getstate__")

    def _restore(self, attributes: dict[str, Any], name: str) -> None:
        if self.originals[name] is _MISSING:
            attributes.pop(name, None)
        else:
            attributes[name] = self.originals[name]

    def __call__(self) -> Any:
        state = type(self.owner).__getstate__(self.owner)  # type: ignore[call-arg]
        if isinstance(state, dict):
            state = dict(state)
            for name in self.originals:
                self._restore(state, name)
        return state
