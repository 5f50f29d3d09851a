"""An object that each layer adds to, such as a key-value cache, is whole on no stage after an overlapped call.

A step seldom reads it. So it is computed at its first use, by running the call again in lock step.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from lightning_app.parallel.packing import pack
from lightning_app.parallel.trees import children, leaves, map_instances, map_leaves


class _Mark(NamedTuple):
    kind: type


def marked_objects(output: Any) -> Any:
    """``output`` with a mark in place of each object that holds tensors and is no mere container."""
    return map_leaves(lambda item: _Mark(type(item)), output, is_leaf=_is_object)


def with_deferred_objects(output: Any, compute: Callable[[], Any]) -> Any:
    """Replace the marks. ``compute`` gives the whole output."""
    if not (marks := leaves(output, lambda item: isinstance(item, _Mark))):
        return output
    objects, numbers = cache(lambda: leaves(compute(), _is_object)), iter(range(len(marks)))
    return map_instances(_Mark, lambda mark: _deferred(mark.kind, objects, next(numbers)), output)


def _is_object(item: Any) -> bool:
    return not isinstance(item, Tensor) and children(item) is None and bool((packed := pack(item)) and packed.tensors)


def _deferred(kind: type, objects: Callable[[], list[Any]], number: int) -> Any:
    def become_real(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        attributes = vars(objects()[number])
        object.__setattr__(self, "__class__", kind)
        vars(self).update(attributes)
        return getattr(self, name)

    return object.__new__(type(kind.__name__, (kind,), {"__getattribute__": become_real}))
