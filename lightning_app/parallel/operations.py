"""Telling torch's operations apart, for the modes that watch the user's code."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.parallel.torch_internals import backward_hooks, forward_hooks, global_hooks, layers_in
from lightning_app.parallel.trees import tensors_in

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
VIEWS = frozenset(f"{name}__get__" for name in ("T", "mT", "H", "mH", "real", "imag"))
"""The properties of a tensor that give its values in another form."""
READS = frozenset(
    {
        "item",
        "tolist",
        "numpy",
        "equal",
        "allclose",
        "is_nonzero",
        "__bool__",
        "__int__",
        "__float__",
        "__index__",
        "__array__",
    }
)
"""The operations that hand a tensor's values to Python, which may then branch on them."""
_AUGMENTED = {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
}
_ALIASING = {
    *VIEWS,
    "data__get__",
    "grad__get__",
    "detach",
    "__getitem__",
    "view",
    "view_as",
    "flatten",
    "reshape",
    "t",
}
_ALIASING |= {
    "transpose",
    "permute",
    "narrow",
    "select",
    "diagonal",
    "chunk",
    "split",
    "unbind",
    "squeeze",
    "unsqueeze",
}


def name_of_operation(function: Any) -> str:
    """Reading and setting a property are called, for instance, ``grad__get__`` and ``grad__set__``."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") + name if name in ("__get__", "__set__") else name


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    special = name == "__setitem__" or name in _AUGMENTED
    return special or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def changes_nothing(name: str, args: Any) -> bool:
    """Registering a parametrization sets the weight to itself."""
    if name == "requires_grad_" and len(args) == 2:
        return args[0].requires_grad == args[1]
    return name == "set_" and len(args) == 2 and args[0] is args[1]


class WeightWrites:
    """Recognises the operations that change a parameter, also through ``.data`` or a view, and through its shard."""

    def __init__(self, others: Collection[Tensor] = ()) -> None:
        self._aliases = {id(tensor): tensor for tensor in others}

    def is_write(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name in ("embedding", "embedding_bag"):
            return kwargs.get("max_norm") is not None
        if changes_nothing(name, args):
            return False
        changes_first = name.endswith("__set__") or is_in_place(name, kwargs)
        first = args[0] if args else kwargs.get("tensor")
        return any(map(self._is_weight, tensors_in((first if changes_first else None, kwargs.get("out")))))

    def note(self, name: str, args: Any, result: Any) -> None:
        if name in _ALIASING and args and self._is_weight(args[0]):
            self._aliases |= {id(tensor): tensor for tensor in tensors_in(result)}

    def _is_weight(self, tensor: Any) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._aliases


def has_users_hooks_inside(layer: nn.Module) -> bool:
    """Whether a submodule has hooks that may carry its tensors out, as those that collect features do."""
    inner = layers_in(layer)[1:]
    tables = [table for one in inner for table in (*forward_hooks(one), *backward_hooks(one)) if table]
    hooks = (hook for table in tables + global_hooks() * bool(inner) for hook in table.values())
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    return any(not home.startswith(("torch.", "lightning_app.parallel.")) for home in homes)


def graph_nodes(roots: Iterable[Tensor]) -> set[Any]:
    """All nodes that a backward pass from ``roots`` can reach."""
    nodes: set[Any] = set()
    unvisited = [root.grad_fn for root in roots]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            unvisited += [following for following, _ in node.next_functions]
    return nodes


class Gathering:
    """A flag that is set while FSDP or this package moves weights. Modes that watch the user's code skip that work."""

    now = False


@contextmanager
def without_fused_encoder() -> Iterator[None]:
    """In evaluation, torch's TransformerEncoderLayer would run as one kernel and call none of its submodules."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def without_dropout(func: Any) -> Any:
    """``func``, or what it would be with its dropout switched off."""
    if (name := name_of_operation(func)) in _DROPOUTS:
        return lambda input, *args, **kwargs: input

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return func(*args[:4], 0.0, *args[5:], **kwargs) if len(args) > 4 else func(*args, **kwargs | {"dropout_p": 0})

    return attention if name == "scaled_dot_product_attention" else func
