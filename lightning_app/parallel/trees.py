"""Walking nested values, such as a batch or a layer's output: mappings, lists, tuples and dataclasses.

torch's pytree takes every class that is not registered for a leaf, so it would miss the tensors in a user's dataclass
or in a tokenizer's ``BatchEncoding``.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

IsLeaf = Callable[[Any], bool]
_PLAIN = frozenset({int, float, bool, str, slice, type(None)})


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, position or field. None for anything else."""
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return {key: node[key] for key in node}
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Any, contents: dict[Any, Any]) -> Any:
    """A container like ``node`` whose ``children`` are ``contents``."""
    if isinstance(node, list | tuple):
        return type(node)(*contents.values()) if hasattr(node, "_fields") else type(node)(list(contents.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return contents
    result = copy.copy(node)
    for key, value in contents.items():
        result.__setitem__(key, value) if isinstance(node, Mapping) else object.__setattr__(result, key, value)
    return result


def map_with_paths(
    function: Callable[..., Any], first: Any, *others: Any, is_leaf: IsLeaf, path: tuple[Any, ...] = ()
) -> Any:
    """Rebuild ``first`` with ``function(path, leaf, ...)``, which also gets the leaves at that path in ``others``."""
    if is_leaf(first):
        return function(path, first, *others)
    contents = None if type(first) in _PLAIN else children(first)
    if contents is None:
        return first
    beside = [children(other) or {} for other in others]
    if any(other.keys() != contents.keys() for other in beside):
        raise ValueError(f"The nested values differ in their structure at {list(path)}.")
    for key, value in contents.items():
        contents[key] = map_with_paths(function, value, *(o[key] for o in beside), is_leaf=is_leaf, path=(*path, key))
    return rebuilt(first, contents)


def map_leaves(function: Callable[..., Any], first: Any, *others: Any, is_leaf: IsLeaf) -> Any:
    return map_with_paths(lambda _, *items: function(*items), first, *others, is_leaf=is_leaf)


def map_instances(kind: type | tuple[type, ...], function: Callable[[Any], Any], nested: Any) -> Any:
    return map_leaves(function, nested, is_leaf=lambda item: isinstance(item, kind))


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    return map_instances(Tensor, function, nested)


def leaves(nested: Any, is_leaf: IsLeaf) -> list[Any]:
    found: list[Any] = []
    _collect((nested,), is_leaf, found)
    return found


def tensors_in(nested: Any) -> list[Tensor]:
    return leaves(nested, lambda item: isinstance(item, Tensor))


def _collect(items: Any, is_leaf: IsLeaf, found: list[Any]) -> None:
    """Some callers run this for each of torch's operations, so the usual containers take a short way."""
    for item in items:
        if is_leaf(item):
            found.append(item)
        elif (kind := type(item)) is tuple or kind is list:
            _collect(item, is_leaf, found)
        elif kind not in _PLAIN and (contents := item if kind is dict else children(item)):
            _collect(contents.values(), is_leaf, found)
