"""Finding out, by trying it, along which dimensions a network's call can be divided."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.trials import tolerance_for, trial

_SAMPLES, _GUESSES = 5, 12

Dimensions = tuple[int | None, ...]
"""For each tensor, the dimension in which its samples lie, or None if it serves all samples."""


class Rule(NamedTuple):
    inputs: Dimensions
    outputs: Dimensions
    output_ranks: tuple[int, ...]

    def samples(self, tensors: Sequence[Tensor]) -> int | None:
        """How many there are in a call's tensors, or None if the rule does not fit them."""
        sizes = {tensor.shape[at] for tensor, at in zip(tensors, self.inputs, strict=True) if at is not None}
        return sizes.pop() if len(sizes) == 1 else None


class NoRule(NamedTuple):
    reason: str | None
    """None if the user need not know: the call only sums its samples up, as in a loss, or has none."""


class _Run(NamedTuple):
    output: Packed
    changes: dict[str, Any]
    has_other_effect: bool


def find_rule(layer: nn.Module, forward: Callable[..., Any], inputs: Packed) -> Rule | NoRule:
    """A guess holds if the call gives for two parts of some samples what it gives for those samples together."""
    verdict: Rule | NoRule = NoRule(None)
    for number, guess in enumerate(islice(_guesses(inputs.tensors), _GUESSES)):
        found = _try(layer, forward, inputs, guess, _SAMPLES)
        if isinstance(found, Rule) and (samples := found.samples(inputs.tensors) or 0) > _SAMPLES:
            found = _try(layer, forward, inputs, guess, samples)  # Few may not share a group, or fill an expert.
        if isinstance(found, Rule) or found.reason is None:
            return found
        verdict = verdict if number else found
    return verdict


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
    return (
        tensor.dtype in (torch.int32, torch.int64) and not tensor.is_cpu and 1 < int(tensor.max()) < size
        if tensor.numel()
        else False
    )


def _try(layer: nn.Module, forward: Callable[..., Any], inputs: Packed, guess: Dimensions, most: int) -> Rule | NoRule:
    def run(start: int, length: int) -> _Run | None:
        parts = [t if at is None else t.narrow(at, start, length) for t, at in zip(inputs.tensors, guess, strict=True)]
        args, kwargs = inputs.unpack([part.detach().clone() for part in parts])
        with torch.no_grad(), trial(layer, args, kwargs) as watch:
            output = pack(forward(*args, **kwargs))
            changes = {change.place.path: change.after for change in watch.state.changes()}
        # A divided call gets a copy of its arguments.
        writes_arguments = any(path.startswith(("tuple[1]", "dict[2]")) for path in changes)
        return output and _Run(output, changes, watch.writes_weights or watch.couples_gradients or writes_arguments)

    count = min(Rule(guess, (), ()).samples(inputs.tensors) or 0, most)
    try:
        whole, first, second = run(0, count), run(0, count // 2), run(count // 2, count - count // 2)
    except Exception as error:
        return NoRule(f"it fails on a part of its input ({type(error).__name__})")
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
        elif (
            len(differing) == 1
            and _can_join(one, other, differing[0])
            and same(torch.cat([one, other], differing[0]), expected, tolerance)
        ):
            outputs.append(differing[0])
        else:
            return NoRule("its output for one sample depends on the others")
    if all(at is None for at in outputs):
        return NoRule(None)
    return Rule(guess, tuple(outputs), tuple(tensor.ndim for tensor in whole.output.tensors))


def _can_join(one: Tensor, other: Tensor, dimension: int) -> bool:
    return all(one.shape[at] == other.shape[at] for at in range(one.ndim) if at != dimension)
