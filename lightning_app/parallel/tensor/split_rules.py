"""The operations that leave a ``SplitTensor`` split. A rule returns None where it does not apply.

Rules run under ``without_subclasses``, so such a tensor shows its part's shape. Each has a property-based test.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.parallel.batch.seeds import RankRNG
from lightning_app.parallel.trees import map_tensors, tensors_in


class Call(NamedTuple):
    func: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    first: Any
    """The first split tensor among the arguments."""
    heads: list[int]
    """Gets their number, if the ranks cannot divide them."""

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def is_split(self, tensor: Any) -> bool:
        return type(tensor) is type(self.first)

    def has_only_first_split(self) -> bool:
        others = tensors_in((self.args[1:], self.kwargs))
        return bool(self.args) and self.args[0] is self.first and not any(map(self.is_split, others))

    def part_of(self, tensor: Any, at: int | None) -> Tensor:
        """This rank's part of an argument that is to be split ``at`` a dimension. With None, it serves all parts."""
        if self.is_split(tensor):
            if tensor.at == at:
                return tensor
            tensor = tensor.whole()
        return self.first.axis.shared(tensor) if at is None else self.first.axis.scatter(tensor, at)

    def length(self, tensor: Any, at: int) -> int:
        return (
            1 if tensor.ndim < -at else tensor.total if self.is_split(tensor) and tensor.at == at else tensor.shape[at]
        )

    def broadcast(self) -> Any:
        """The result for this rank's part, where all tensors are aligned at their last dimensions."""
        at, total = self.first.at, self.first.total
        if "out" in self.kwargs or any(
            self.length(t, at) not in (1, total) for t in tensors_in((self.args, self.kwargs))
        ):
            return None
        args, kwargs = map_tensors(
            lambda t: self.part_of(t, at if self.length(t, at) > 1 else None), (self.args, self.kwargs)
        )
        return self.first.like(self.func(*args, **kwargs))


def _elementwise(call: Call) -> Any:
    name = call.func.__name__
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    if (is_in_place and call.args[0] is not call.first) or (name == "where" and len(call.args) + len(call.kwargs) == 1):
        return None
    return call.broadcast()


def _converted(call: Call) -> Any:
    """Any other tensor only gives its type. A copy on another device is mostly for one rank to read, so it is whole."""
    result = call.func(*call.args, **call.kwargs)
    if not call.args or call.args[0] is not call.first:
        return result if call.args else None
    return call.first.like(result) if result.device == call.first.device else None


def _with_own_draws(call: Call, run: Callable[[], Any]) -> Any:
    call.first.axis.has_drawn = True
    with RankRNG(call.first.axis.rank, in_python=False):
        result = run()
    torch.rand(())  # So that the next mask is another.
    return result


def _dropout(call: Call) -> Any:
    draws = call.argument(1, "p") and call.argument(2, "training", call.kwargs.get("train"))
    return _with_own_draws(call, call.broadcast) if draws else call.broadcast()


def _view(call: Call) -> Any:
    """A stand-in whose only stride is that of the split dimension shows where that goes, and whether it stays whole."""
    first = call.first
    if not call.has_only_first_split() or tensors_in((call.args[1:], call.kwargs)):
        return None
    strides = [int(at == first.at) for at in range(-first.ndim, 0)]
    probe = torch.empty(first.total, dtype=torch.bool, device="cpu").as_strided(first.whole_shape(), strides)
    found = []
    for view in tensors_in(call.func(probe, *call.args[1:], **call.kwargs)):
        places = [at for at in range(-view.ndim, 0) if view.stride(at) == 1 and view.shape[at] == first.total]
        if len(places) != 1 or view.data_ptr() != probe.data_ptr():
            return _sections(call) if call.name in ("split", "chunk") else None
        if call.name == "squeeze":  # It must not remove a part of length 1, which only some ranks may have.
            sizes = [-1 if at == places[0] else view.shape[at] for at in range(-view.ndim, 0)]
            return first.like(first.view(sizes), places[0])
        found.append(places[0])
    return map_tensors(lambda part: first.like(part, found.pop(0)), call.func(*call.args, **call.kwargs))


def _sections(call: Call) -> Any:
    """A fused projection's output is cut, as into q, k and v."""
    first = call.first
    probe = torch.empty((), device="cpu").expand(first.whole_shape())
    sections = [piece.shape[first.at] for piece in call.func(probe, *call.args[1:], **call.kwargs)]
    if any(length % first.axis.size or not length for length in sections):
        return None
    pieces = first.axis.regroup(first, first.at, sections).split([n // first.axis.size for n in sections], first.at)
    return tuple(first.like(piece, total=length) for piece, length in zip(pieces, sections, strict=True))


def _reshape(call: Call) -> Any:
    """Such as (B, T, heads * size) to (B, T, heads, size). All that lies before the split dimension must stay there."""
    first, ranks, old = call.first, call.first.axis.size, call.first.whole_shape()
    if not (call.args and call.args[0] is first and old.numel()) or torch.dtype in map(type, call.args):
        return None
    others = (torch.empty((), device="cpu").expand(t.whole_shape()) if call.is_split(t) else t for t in call.args)
    new, part = call.func(*others, **call.kwargs).shape, first
    before = old[: first.at].numel()
    at = next((at for at in range(-len(new), 0) if new[:at].numel() == before and new[at] > 1), None)
    if at is None:
        return None
    if first.at == at == -1 and len(new) > len(old) and new[-2] == 1:  # One head, which is not to be cut in two.
        at = -2
    if first.at == -1 and at == -3 and new[at] in (2, 3) and not (new[at] == 2 == ranks):  # (B, T, 3, heads, size)
        at += 1
        if not new[at] % ranks:
            part = first.axis.regroup(first, -1, [first.total // new[at - 1]] * new[at - 1])
    if new[at] != first.total and (new[at] % ranks or first.total % ranks):
        call.heads.extend([new[at]] * (first.at == -1 and at < -1))
        return None
    sizes = list(new)
    sizes[at] = first.axis.span(new[at])[1]
    return first.like(part.reshape(sizes), at, new[at])


def _expand(call: Call) -> Any:
    first, given = call.first, call.args[1:]
    sizes = list(given[0] if len(given) == 1 and not isinstance(given[0], int) else given)
    if call.kwargs or len(sizes) < first.ndim or sizes[first.at] not in (-1, first.total):
        return None
    sizes[first.at] = -1
    return first.like(first.expand(sizes))


def _repeat_interleave(call: Call) -> Any:
    first, repeats, dim = call.first, call.argument(1, "repeats"), call.argument(2, "dim")
    if not (call.has_only_first_split() and isinstance(repeats, int) and repeats and dim is not None):
        return None
    is_along = dim % first.ndim - first.ndim == first.at
    if is_along and first.total % first.axis.size:
        return None
    return first.like(first.repeat_interleave(repeats, dim), total=first.total * (repeats if is_along else 1))


def _along(call: Call) -> Any:
    """A function along other dimensions than the split one, which it may remove."""
    first, dim = call.first, call.argument(1, "dim")
    dims = [dim] if isinstance(dim, int) else dim
    if not (call.has_only_first_split() and isinstance(dims, list | tuple) and dims) or "out" in call.kwargs:
        return None
    if isinstance(dim, bool) or first.at in (dims := [at % first.ndim - first.ndim for at in dims]):
        return None
    result, later = call.func(*call.args, **call.kwargs), sum(at > first.at for at in dims)
    return first.like(result, first.at + later * (result.ndim < first.ndim))


def _joined(call: Call) -> Any:
    """``cat`` and ``stack``. A key-value cache begins with an empty vector."""
    first, dim = call.first, call.argument(1, "dim", call.kwargs.get("axis", 0))
    tensors = [tensor for tensor in call.argument(0, "tensors") if call.name == "stack" or tensor.shape != (0,)]
    ndim = first.ndim + (call.name == "stack")
    dim, at = dim % ndim - ndim, first.at
    if "out" in call.kwargs or (dim == at and call.name != "stack"):
        return None
    if any(tensor.ndim != first.ndim or call.length(tensor, at) != first.total for tensor in tensors):
        return None
    parts = iter([call.part_of(tensor, at) for tensor in tensors])
    kept = [next(parts) if any(t is one for one in tensors) else t for t in call.argument(0, "tensors")]
    return first.like(call.func(kept, dim), at - (call.name == "stack" and dim >= at))


def _matmul(call: Call) -> Any:
    return call.broadcast() if call.first.at < -2 and all(one.ndim >= 2 for one in tensors_in(call.args)) else None


def _einsum(call: Call) -> Any:
    (equation, *operands), first = call.args, call.first
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = str(equation).replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
        return None
    letter = next(term for term, one in zip(terms, operands, strict=True) if one is first)[first.at]
    places = [term.index(letter) - len(term) if letter in term else None for term in terms]
    if letter not in output or any(
        at and call.length(t, at) != first.total for t, at in zip(operands, places, strict=True)
    ):
        return None
    return first.like(torch.einsum(equation, *map(call.part_of, operands, places)), output.index(letter) - len(output))


def _attention(call: Call) -> Any:
    """Takes (B, heads, T, size), split by heads. Fewer heads of keys and values may be whole."""
    if len(call.args) < 3 or call.args[0] is not call.first or call.first.at != -3:
        return None
    (query, *pair), heads, ranks = call.args[:3], call.first.total, call.first.axis.size
    if call.kwargs.get("enable_gqa"):
        groups = [call.length(one, -3) for one in pair]
        if any(count % ranks for count in groups):
            pair = [one.whole() if call.is_split(one) else one for one in pair]
            pair = [one.repeat_interleave(heads // count, -3) for one, count in zip(pair, groups, strict=True)]
    elif any(call.length(one, -3) not in (1, heads) for one in pair):
        return None

    def own(tensor: Tensor) -> Tensor:
        return call.part_of(tensor, -3 if call.length(tensor, -3) > 1 else None)

    def run() -> Tensor:
        args, kwargs = map_tensors(own, ((query, *pair, *call.args[3:]), call.kwargs))
        return call.first.like(call.func(*args, **kwargs))

    return _with_own_draws(call, run) if call.argument(4, "dropout_p") else run()


def _on_last(count: Callable[[Call], int]) -> Callable[[Call], Any]:
    """For a function of the last dimensions, whose other tensors are weights."""

    def rule(call: Call) -> Any:
        if not call.has_only_first_split() or call.first.at >= -count(call):
            return None
        rest, kwargs = map_tensors(call.first.axis.shared, (call.args[1:], call.kwargs))
        result = call.func(call.first, *rest, **kwargs)
        return call.first.like(result, call.first.at + call.first.ndim - result.ndim)

    return rule


def _cross_entropy(call: Call) -> Any:
    """On a part of the vocabulary. The ranks exchange four numbers for each token."""
    scores, axis, options = call.first, call.first.axis, call.kwargs
    if not (call.has_only_first_split() and len(call.args) == 2 and scores.ndim > 1 and scores.at == 1 - scores.ndim):
        return None
    target, (start, length) = call.args[1], axis.span(scores.total)
    if target.is_floating_point() or any(options[name] is not None for name in ("weight", "size_average", "reduce")):
        return None
    values = scores.to(torch.promote_types(scores.dtype, torch.float32))  # (N, own classes, ...)
    counted = target != options["ignore_index"]
    is_own = counted & (target >= start) & (target < start + length)
    is_invalid = counted & ((target < 0) | (target >= scores.total))  # It is to raise, as in one process.
    picked = values.gather(1, (target - start).where(is_own | is_invalid, 0).unsqueeze(1)).squeeze(1).where(is_own, 0)
    smoothing = options["label_smoothing"]
    # Unlike logsumexp, this has a gradient where all of a rank's classes are masked with -inf.
    largest = values.detach().amax(1).clamp(min=torch.finfo(values.dtype).min)
    mass = (values - largest.unsqueeze(1)).exp_().sum(1)
    own = torch.stack([largest, mass, picked, values.sum(1) if smoothing else picked], -1)[..., None]
    largest, mass, picked, total = axis.gather(own, -1, axis.size).unbind(-2)  # Each is (N, ..., ranks).
    overall = largest.detach().amax(-1, keepdim=True)
    normaliser = (mass * (largest.detach() - overall).exp()).sum(-1).log() + overall.squeeze(-1)
    wanted = (1 - smoothing) * picked.sum(-1) + (smoothing * total.sum(-1) / scores.total if smoothing else 0)
    each = (normaliser - wanted).where(counted, 0)
    loss = (
        each
        if options["reduction"] == "none"
        else each.sum() / (counted.sum() if options["reduction"] == "mean" else 1)
    )
    return loss if torch.is_autocast_enabled(scores.device.type) else loss.to(scores.dtype)


_ELEMENTWISE = """
    add radd iadd sub rsub isub mul rmul imul div truediv rtruediv itruediv idiv rdiv neg pow square sqrt rsqrt abs exp
    log erf sigmoid tanh relu gelu silu mish elu leaky_relu softplus hardswish clamp clamp_min clamp_max maximum
    minimum where masked_fill addcmul lerp
"""
_VIEWS = "getitem transpose permute movedim unsqueeze squeeze select unbind split chunk mT__get"
_CONVERSIONS = "to type_as float double half bfloat16 contiguous clone detach"
_RESHAPES = "view reshape flatten unflatten view_as reshape_as"
MAY_RETURN_VIEWS = frozenset(f"{_VIEWS} {_CONVERSIONS} {_RESHAPES} expand".split())
RULES: dict[str, Callable[[Call], Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_CONVERSIONS.split(), _converted),
    **dict.fromkeys(_VIEWS.split(), _view),
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp", "sum", "mean", "amax", "var", "index_select"), _along),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("matmul", "bmm"), _matmul),
    **dict.fromkeys(("layer_norm", "rms_norm"), _on_last(lambda call: len(call.argument(1, "normalized_shape")))),
    "linear": _on_last(lambda call: 1),
    "dropout": _dropout,
    "expand": _expand,
    "repeat_interleave": _repeat_interleave,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "cross_entropy": _cross_entropy,
}
