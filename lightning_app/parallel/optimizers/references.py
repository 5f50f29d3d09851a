"""What an optimizer refers to: through its groups, its state, its own attributes, and the optimizers that it wraps."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


def rewrite(optimizer: Optimizer, replace: Callable[[Any], Any]) -> None:
    """Put ``replace(item)`` in the place of each item and key. Lists and dictionaries stay the same objects."""
    seen: set[int] = set()

    def visit(item: Any) -> Any:
        if type(item) in (tuple, set):
            return type(item)(map(visit, item))
        if id(item) not in seen and isinstance(item, Optimizer | list | dict):
            seen.add(id(item))
            if isinstance(contents := vars(item) if isinstance(item, Optimizer) else item, list):
                contents[:] = map(visit, contents)
            else:
                entries = [(replace(key), visit(value)) for key, value in contents.items()]
                contents.clear()
                contents.update(entries)
        return replace(item)

    visit(optimizer)


def referents(optimizer: Optimizer) -> list[Any]:
    """Each of them once, the optimizer included."""
    found: dict[int, Any] = {}
    rewrite(optimizer, lambda item: found.setdefault(id(item), item))
    return list(found.values())
