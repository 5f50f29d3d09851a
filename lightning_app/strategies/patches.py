"""Temporary changes to objects that belong to the user or to Lightning."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

_MISSING = object()
HookOwner = LightningModule | Callback


class Patches:
    """Sets attributes on instances, and takes them all back in ``undo``. Copies and pickles come out unpatched."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = _Before(owner, name)
        vars(owner).update({name: value, "__getstate__": before})
        self.on_undo(partial(before.restore, vars(owner)))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper(method, *args, **kwargs)``. Its signature stays visible."""
        method = getattr(owner, name)
        self.set(owner, name, wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs)))

    def on_undo(self, action: Callable[[], Any]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


class _Before:
    """An instance as it was before one patch. It also serves as the instance's ``__getstate__``."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.values = {key: vars(owner).get(key, _MISSING) for key in (name, "__getstate__")}

    def restore(self, attributes: dict[str, Any]) -> None:
        for key, value in self.values.items():
            if value is _MISSING:
                attributes.pop(key, None)
            else:
                attributes[key] = value

    def __call__(self) -> Any:
        state = type(self.owner).__getstate__(self.owner)  # type: ignore[call-arg]
        if isinstance(state, dict):
            state = dict(state)
            while isinstance(before := state.get("__getstate__"), _Before):
                before.restore(state)
        return state


def defined_hooks(owners: Iterable[HookOwner], names: Iterable[str]) -> Iterator[tuple[HookOwner, str]]:
    """Each of the hooks ``names`` that one of ``owners`` implements."""
    names = list(names)
    for owner in owners:
        base = LightningModule if isinstance(owner, LightningModule) else Callback
        yield from ((owner, name) for name in names if hasattr(base, name) and is_overridden(name, owner, base))


def package_of_hook(owner: HookOwner, name: str) -> str:
    """The top-level package whose class implements the hook."""
    kind = next((kind for kind in type(owner).__mro__ if name in vars(kind)), type(owner))
    return kind.__module__.partition(".")[0]
