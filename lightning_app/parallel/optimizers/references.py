"""What an optimizer refers to: through its groups, its state, its attributes, its helpers and those that it wraps."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def rewrite(optimizer: Optimizer, replace: Callable[[Any], Any]) -> None:
    """Put ``replace(item)`` in the place of each item and key. Lists and dictionaries stay the same objects."""
    seen, package = set[int](), _package_of(optimizer)

    def is_helper(item: Any) -> bool:
        is_own = _package_of(item) == package and not isinstance(item, Tensor | nn.Module)
        return isinstance(item, Optimizer) or (is_own and type(getattr(item, "__dict__", None)) is dict)

    def visit(item: Any) -> Any:
        if type(item) in (tuple, set, frozenset) or (isinstance(item, tuple) and hasattr(item, "_make")):
            return getattr(item, "_make", type(item))(map(visit, item))
        if id(item) not in seen and (isinstance(item, list | dict) or is_helper(item)):
            seen.add(id(item))
            if isinstance(contents := item if isinstance(item, list | dict) else vars(item), list):
                contents[:] = map(visit, contents)
            else:
                entries = [(replace(key), visit(value)) for key, value in contents.items()]
                contents.clear()
                contents.update(entries)
        return replace(item)

    visit(optimizer)


def swap(optimizer: Optimizer, by_id: Mapping[int, Any]) -> None:
    """Exchange some weights for others, also where the optimizer has noted their ``id``."""
    rewrite(
        optimizer, lambda item: id(by_id[item]) if type(item) is int and item in by_id else by_id.get(id(item), item)
    )


def referents(optimizer: Optimizer) -> list[Any]:
    """Each of them once, the optimizer included."""
    found: dict[int, Any] = {}
    rewrite(optimizer, lambda item: found.setdefault(id(item), item))
    return list(found.values())


def _package_of(item: Any) -> str:
    return type(item).__module__.partition(".")[0]
