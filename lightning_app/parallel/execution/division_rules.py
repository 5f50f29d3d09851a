"""Finding out, by trying it, along which dimensions a network's call can be divided."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_app.parallel.batches.batch_shard import BatchShard
from lightning_app.parallel.batches.rows import LARGE
from lightning_app.parallel.group import Group
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.trials import tolerance_for, trial

_SAMPLES, _GUESSES, _PIECE = 5, 12, 1 << 18

Dimensions = tuple[int | None, ...]
"""For each tensor, the dimension in which its samples lie, or None if it serves all samples."""


class Rule(NamedTuple):
    inputs: Dimensions
    outputs: Dimensions
    output_ranks: tuple[int, ...]
    is_self_contained: bool = True
    """Whether all its gradients go to its arguments and its weights, and none to a tensor in an attribute."""

    def samples(self, tensors: Sequence[Tensor]) -> int | None:
        """How many there are in a call's tensors, or None if the rule does not fit them."""
        sizes = {tensor.shape[at] for tensor, at in zip(tensors, self.inputs, strict=True) if at is not None}
        return sizes.pop() if len(sizes) == 1 else None

    def fits(self, shapes: Sequence[Sequence[int]], first: Sequence[Sequence[int]]) -> bool:
        """Whether one part's outputs have the shapes of the first part's, but for their samples."""
        if tuple(map(len, shapes)) != self.output_ranks or tuple(map(len, first)) != self.output_ranks:
            return False
        triples = zip(shapes, first, self.outputs, strict=True)
        return all(size == other[i] for own, other, at in triples for i, size in enumerate(own) if i != at)


class NoRule(NamedTuple):
    reason: str | None
    """None if the user need not know: the call only sums its samples up, as in a loss, or has none."""


class _Run(NamedTuple):
    output: Packed
    changes: dict[str, Any]
    has_other_effect: bool
    has_hidden_inputs: bool


def find_rule(name: str, layer: nn.Module, forward: Callable[..., Any], inputs: Packed, group: Group) -> Rule | NoRule:
    """A guess holds if the call gives for two parts of some samples what it gives for those samples together.

    The ranks of ``group`` try it together. If its tensors are large, that is on the samples of at most two ranks.
    """

    def attempt(guess: Dimensions, count: int) -> tuple[Rule | NoRule, int]:
        # Under a pipeline, each rank has seen only what its own layers do.
        ranks = group.meet(f"finding out how to divide {name}", _try(layer, forward, at_hand, guess, count))
        return min(ranks, key=lambda one: 1 + one[0].is_self_contained if isinstance(one[0], Rule) else 0)

    parts = group.size
    verdict: Rule | NoRule = NoRule(None)
    divided = {n: tensor for n, tensor in enumerate(inputs.tensors) if isinstance(tensor, BatchShard)}
    firsts = {n: tensor.rows.first(_most(len(tensor), parts)) for n, tensor in divided.items()}
    at_hand = inputs._replace(tensors=[firsts.get(n, tensor) for n, tensor in enumerate(inputs.tensors)])
    guesses = (guess for guess in _guesses(inputs.tensors) if all(guess[n] == 0 for n in divided))
    for number, guess in enumerate(islice(guesses, _GUESSES)):
        samples = Rule(guess, (), ()).samples(inputs.tensors) or 0
        few = min(_SAMPLES, _most(samples, parts))
        found, size = attempt(guess, few)
        is_large = divided or max(size * samples / few, *(tensor.numel() for tensor in inputs.tensors)) >= LARGE
        if isinstance(found, Rule) and (more := _most(samples, parts) if is_large else samples) > few:
            found, _ = attempt(guess, more)  # Few may not share a group, or fill an expert.
        if isinstance(found, Rule) or found.reason is None:
            return found
        verdict = verdict if number else found
    return verdict


def _most(samples: int, parts: int) -> int:
    """One part's samples, or those of two if the parts are very small."""
    part = -(-samples // parts)
    return min(samples, max(part, min(2 * part, _SAMPLES)))


def _guesses(tensors: Sequence[Tensor]) -> Iterator[Dimensions]:
    """The samples lie in dimension 0 or 1 of one of the first tensors, and where the others have as many."""
    leads = [
        (tensor.shape[at], at) for tensor in tensors[:2] for at in (0, 1) if tensor.ndim > at and tensor.shape[at] > 1
    ]
    for size, lead in dict.fromkeys(leads):
        options: list[list[int | None]] = []
        for tensor in tensors:
            fitting = sorted((at for at in range(tensor.ndim) if tensor.shape[at] == size), key=lambda at: at != lead)
            options.append([*fitting[:2], *([] if _may_index(tensor, size) else [None])])
        for guess in islice(product(*options), _GUESSES // 2):
            if any(at is not None for at in guess):
                yield guess


def _may_index(tensor: Tensor, size: int) -> bool:
    """Such as the edges of a graph. An index beyond a few samples would be fatal on a GPU."""
    is_index = tensor.dtype in (torch.int32, torch.int64) and not (tensor.is_cpu or isinstance(tensor, BatchShard))
    return is_index and tensor.numel() > 0 and 1 < int(tensor.max()) < size


def _try(
    layer: nn.Module, forward: Callable[..., Any], inputs: Packed, guess: Dimensions, count: int
) -> tuple[Rule | NoRule, int]:
    """The verdict on the first ``count`` samples, and the elements of their largest output."""

    def run(start: int, length: int) -> _Run | None:
        parts = [t if at is None else t.narrow(at, start, length) for t, at in zip(inputs.tensors, guess, strict=True)]
        args, kwargs = inputs.unpack([part.detach().clone() for part in parts])
        with torch.no_grad(), trial(layer, args, kwargs) as watch:
            output = pack(forward(*args, **kwargs))
            changes = {change.place.path: change.after for change in watch.state.changes()}
        # A divided call gets a copy of its arguments.
        writes_arguments = any(path.startswith(("tuple[1]", "dict[2]")) for path in changes)
        has_other_effect = watch.writes_weights or watch.couples_gradients or writes_arguments
        return output and _Run(output, changes, has_other_effect, watch.has_hidden_inputs)

    try:
        whole, first, second = run(0, count), run(0, count // 2), run(count // 2, count - count // 2)
    except Exception as error:
        return NoRule(f"it fails on a part of its input ({type(error).__name__})"), 0
    size = max((tensor.numel() for tensor in whole.output.tensors), default=0) if whole else 0
    return _compare(guess, whole, first, second), size


def _compare(guess: Dimensions, whole: _Run | None, first: _Run | None, second: _Run | None) -> Rule | NoRule:
    if not (whole and first and second) or not whole.output.form == first.output.form == second.output.form:
        return NoRule("its outputs cannot be joined")
    if whole.has_other_effect or not (
        same(first.changes, whole.changes, 1e-4) and same(second.changes, whole.changes, 1e-4)
    ):
        return NoRule("it stores values computed from its input, or changes its weights or arguments")
    outputs: list[int | None] = []
    for expected, one, other in zip(whole.output.tensors, first.output.tensors, second.output.tensors, strict=True):
        tolerance = tolerance_for(expected)
        differing = [
            at
            for at in range(expected.ndim)
            if one.ndim == other.ndim == expected.ndim and one.shape[at] != expected.shape[at]
        ]
        if same(one, expected, tolerance) and same(other, expected, tolerance):
            outputs.append(None)
        elif expected.numel() == 1:
            return NoRule(None)
        elif len(differing) == 1 and _add_up_to(expected, one, other, differing[0], tolerance):
            outputs.append(differing[0])
        else:
            return NoRule("its output for one sample depends on the others")
    if all(at is None for at in outputs):
        return NoRule(None)
    return Rule(guess, tuple(outputs), tuple(t.ndim for t in whole.output.tensors), not whole.has_hidden_inputs)


def _add_up_to(whole: Tensor, one: Tensor, other: Tensor, at: int, tolerance: float) -> bool:
    """Whether ``whole`` is the two joined. They are compared in pieces, which need little memory."""
    if one.shape[at] + other.shape[at] != whole.shape[at]:
        return False
    pairs = list(zip((one, other), whole.split([one.shape[at], other.shape[at]], at), strict=True))
    if any(part.shape != expected.shape for part, expected in pairs):
        return False
    if not (whole.is_floating_point() or whole.is_complex()) or not whole.numel():
        return all(part.equal(expected) for part, expected in pairs)
    largest = max(float(piece.abs().nan_to_num(0, 0, 0).max()) for piece in whole.flatten().split(_PIECE))
    return all(
        torch.allclose(found, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)
        for pair in pairs
        for found, wanted in zip(*(tensor.to(whole.dtype).flatten().split(_PIECE) for tensor in pair), strict=True)
    )
