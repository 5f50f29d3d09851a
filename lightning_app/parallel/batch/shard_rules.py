"""The operations that leave a ``BatchShard`` divided, or need only a sum from the other ranks.

A rule returns None where it does not apply. A wrong rule would be silent, so each has a property-based test.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.parallel.trees import map_tensors, tensors_in


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shards: list[Any]
    """The divided tensors among the arguments. Each rank has equally many rows of all of them."""
    ranks: Any

    def is_divided(self, value: Any) -> bool:
        return any(value is shard for shard in self.shards)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def has_only_first_divided(self) -> bool:
        return len(self.shards) == 1 and bool(self.args) and self.args[0] is self.shards[0]

    def on_rows(self, has_rows: Callable[[Tensor], bool], **changes: Any) -> Any:
        """The result for this rank's rows. ``has_rows`` says which of the undivided tensors have a row for each."""

        def own(tensor: Tensor) -> Tensor:
            is_cut = self.is_divided(tensor) or has_rows(tensor)
            return self.ranks.rows_of(tensor) if is_cut else self.ranks.shared(tensor)

        args, kwargs = map_tensors(own, (self.args, self.kwargs))
        return self.func(*args, **kwargs | changes)


def _broadcast(call: Call, **changes: Any) -> Tensor | None:
    first, tensors = call.shards[0], tensors_in((call.args, call.kwargs))
    if call.kwargs.get("inplace") or call.kwargs.keys() & {"out", "requires_grad", "memory_format", "device"}:
        return None
    if any(one.ndim != first.ndim for one in call.shards):
        return None
    if any(one.ndim > first.ndim or (one.ndim == first.ndim and len(one) not in (1, len(first))) for one in tensors):
        return None
    return call.on_rows(lambda tensor: tensor.ndim == first.ndim and len(tensor) != 1, **changes)


def _elementwise(call: Call) -> Any:
    if call.func.__name__ == "where" and len(call.args) + len(call.kwargs) == 1:
        return None
    return None if (local := _broadcast(call)) is None else call.ranks.joined(local, like=call.shards[0])


def _dimensions(call: Call, position: int = 1, default: int | None = None) -> list[int] | None:
    """Those that a function of one divided tensor works along. None if they cannot be told."""
    known = {"dim", "keepdim", "dtype", "k", "largest", "sorted", "p", "eps", "_stacklevel"}
    if not call.has_only_first_divided() or any(v is not None for k, v in call.kwargs.items() if k not in known):
        return None
    given, ndim = call.argument(position, "dim", default), call.args[0].ndim
    given = range(ndim) if given is None else [given] if isinstance(given, int) else given
    is_valid = isinstance(given, range | list | tuple) and given and all(-ndim <= at < ndim for at in given)
    return [at % ndim for at in given] if is_valid else None


def _along(position: int = 1, default: int | None = None) -> Callable[[Call], Any]:
    def rule(call: Call) -> Any:
        spares_rows = 0 not in (_dimensions(call, position, default) or [0])
        return call.ranks.joined(call.on_rows(lambda tensor: False)) if spares_rows else None

    return rule


def _sum_or_mean(call: Call) -> Any:
    if (dimensions := _dimensions(call)) is None or 0 not in dimensions:
        return _along()(call)
    tensor = call.args[0]
    if not tensor.is_floating_point() or call.kwargs.get("dtype") is not None:
        return None
    total = _total(call, call.ranks.rows_of(tensor), dimensions, call.argument(2, "keepdim", False))
    count = math.prod(tensor.shape[at] for at in dimensions) if call.func.__name__ == "mean" else 1
    is_autocast = tensor.is_cuda and torch.is_autocast_enabled("cuda") and call.func.__name__ == "sum"
    return (total / count).to(total.dtype if is_autocast else tensor.dtype)


def _total(call: Call, local: Tensor, dimensions: list[int] | None = None, keepdim: bool = False) -> Tensor:
    """In at least 32 bits, since the sum of a large tensor overflows 16."""
    return call.ranks.sum(local.sum(dimensions, keepdim, dtype=torch.promote_types(local.dtype, torch.float32)))


def _gather(call: Call) -> Any:
    tensor, dimension, index = (call.argument(*place) for place in enumerate(("input", "dim", "index")))
    if call.kwargs.keys() - {"input", "dim", "index"} or not (index.ndim == tensor.ndim and len(index) == len(tensor)):
        return None
    return call.ranks.joined(call.on_rows(lambda tensor: True)) if dimension % tensor.ndim else None


def _masked(call: Call) -> Any:
    """``tensor[mask]``. Slices are views, which ``shard_views`` has."""
    tensor, mask = call.args
    is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.ndim and len(mask) == len(tensor)
    if not (is_mask and call.has_only_first_divided()):
        return None
    counts = tuple(torch.stack([part.sum() for part in mask.split(call.ranks.counts)]).tolist())
    return call.ranks.joined(call.on_rows(lambda mask: True), counts)


def _layer(fewest_dimensions: int) -> Callable[[Call], Any]:
    """For a function of the samples in its first argument, whose other tensors are weights."""

    def rule(call: Call) -> Any:
        weights = tensors_in((call.args[1:], call.kwargs))
        applies = call.has_only_first_divided() and call.args[0].ndim >= fewest_dimensions and "out" not in call.kwargs
        has_samples = min(call.ranks.counts) > 0 and all(weight.ndim <= 2 for weight in weights)
        return call.ranks.joined(call.on_rows(lambda tensor: False)) if applies and has_samples else None

    return rule


def _reduced(call: Call, each: Tensor, count: Tensor | int) -> Tensor:
    if (reduction := call.kwargs["reduction"]) == "none":
        return call.ranks.joined(each)
    return (_total(call, each) / (1 if reduction == "sum" else count)).to(each.dtype)


def _is_usual_loss(call: Call) -> bool:
    """torch passes a loss's input and target by position, and its options by name."""
    has_old_options = any(call.kwargs.get(name) is not None for name in ("size_average", "reduce"))
    is_known = call.kwargs.get("reduction") in ("none", "sum", "mean", "batchmean")
    return len(call.args) == 2 and is_known and not has_old_options


def _elementwise_loss(call: Call) -> Any:
    name = call.func.__name__
    if not _is_usual_loss(call) or call.args[0].shape != call.args[1].shape:
        return None
    is_weighted_mean = call.kwargs.get("weight") is not None and not name.startswith("binary")
    is_batch_mean = call.kwargs["reduction"] == "batchmean"
    if is_weighted_mean or (is_batch_mean and name != "kl_div") or (each := _broadcast(call, reduction="none")) is None:
        return None
    return _reduced(call, each, len(call.args[0]) if is_batch_mean else call.args[0].numel())


def _class_loss(call: Call) -> Any:
    if not _is_usual_loss(call) or call.kwargs["reduction"] == "batchmean":
        return None
    (scores, target), weight = call.args, call.kwargs.get("weight")
    if not (call.is_divided(scores) and scores.ndim > 1 and target.ndim and len(target) == len(scores)):
        return None
    if call.is_divided(weight):
        return None
    each = call.on_rows(lambda tensor: tensor is target, reduction="none")
    if target.is_floating_point():  # Probabilities of the classes.
        return _reduced(call, each, target.numel() // target.shape[1])
    own = call.ranks.rows_of(target)
    counted = own != call.kwargs["ignore_index"]
    weights = counted if weight is None else weight[own.long() * counted] * counted
    if call.kwargs["reduction"] != "mean":
        return _reduced(call, each, 1)
    dtype = torch.promote_types(each.dtype, torch.float32)
    total, count = call.ranks.sum(torch.stack([each.sum(dtype=dtype), weights.sum(dtype=dtype)]))
    return (total / count).to(each.dtype)


_ELEMENTWISE = """
    add sub rsub mul div rdiv neg pow rpow square sqrt rsqrt abs exp expm1 log log1p log2 sigmoid tanh relu gelu
    silu softplus log_sigmoid clamp clamp_min clamp_max clip maximum minimum where masked_fill nan_to_num
    eq ne lt le gt ge isnan isfinite zeros_like ones_like
"""
RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "amax", "argmax", "max"), _along()),
    **dict.fromkeys(("sum", "mean"), _sum_or_mean),
    **dict.fromkeys(("linear", "matmul"), _layer(2)),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _class_loss),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"), _elementwise_loss),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), _elementwise_loss),
    "topk": _along(2, -1),
    "normalize": _along(2, 1),
    "interpolate": _layer(3),
    "gather": _gather,
    "getitem": _masked,
}
