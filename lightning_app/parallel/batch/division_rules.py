"""Finding out, by trying it, how a network's call can be divided."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.parallel.batch.batch_shard import BatchShard
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.batch.collation import Collation
from lightning_app.parallel.batch.rows import LARGE
from lightning_app.parallel.batch.seeds import get_random_state, has_drawn_since, remember_random_state, reseed
from lightning_app.parallel.batch.trials import CannotTry, Reduction, Trial, trial
from lightning_app.parallel.group import Group
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.trees import tensors_in

_SAMPLES, _GUESSES = 5, 12
# The uniform draws of the whole, and of its two parts. A layer that is dropped only now and then is dropped for one.
# The whole comes first with real draws, in case the call keeps some.
_UNIFORMS = (None, 1e-4, 0.99)
_DRAWS = "it draws random numbers besides dropout's"
COUPLED = "its output for one sample depends on the others"

Dimensions = tuple[int | None, ...]
"""For each tensor, the dimension in which its samples lie, or None if it serves all samples."""
Split = Callable[[Sequence[int]], list[Packed]]
"""Gives a call's inputs for consecutive parts of its first samples, from the parts' numbers of samples."""


class Rule(NamedTuple):
    inputs: Dimensions | None
    """None if each share is collated by itself."""
    outputs: Dimensions = ()
    output_ranks: tuple[int, ...] = ()
    in_objects: tuple[bool, ...] = ()
    """For each output, whether it lies inside an object such as a key-value cache, and not in a mere container."""
    like_inputs: tuple[int | None, ...] = ()
    """For each output, the input whose subclass of Tensor it has."""
    draws: bool = False
    """Whether it draws for a dropout of its own, or without any effect, as for dropping layers at a rate of 0."""
    activations: float = 0.0
    """The elements of its largest tensor, for each sample."""
    recomputes: bool = False

    def samples(self, call: LayerCall, collation: Collation | None) -> int | None:
        """How many there are in a call, or None if the rule does not fit it."""
        if self.inputs is None:
            return collation.samples if collation and collation.serves(call.inputs) else None
        sizes = {t.shape[at] for t, at in zip(call.inputs.tensors, self.inputs, strict=True) if at is not None}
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
    is_final: bool = False
    """Whether it holds for any way to divide the call."""


class _Run(NamedTuple):
    output: Packed
    in_objects: tuple[bool, ...]
    changes: dict[str, Any]
    reductions: list[Reduction]
    used_reductions: list[int]
    draws: bool
    sums: list[Tensor]
    largest: int
    recomputes: bool
    has_own_dropout: bool


class RuleSearch:
    """A guess holds if the call gives for two parts of some samples what it gives for those samples together.

    The ranks of ``world`` try it together. The parts get other random numbers than the whole, so a call whose draws
    matter is not divided. It then draws as one process does, and the layers inside it are divided in its place.

    Args:
        call: The real call.
        collation: Of the step's batch.
        world: All ranks.
        is_lenient: Compare as for half precision. Over a long run, rounding will some time send a token to another
            expert.
    """

    def __init__(self, call: LayerCall, collation: Collation | None, world: Group, is_lenient: bool = False) -> None:
        self.call, self.collation, self.world, self.is_lenient = call, collation, world, is_lenient
        self._divided = [isinstance(tensor, BatchShard) for tensor in call.inputs.tensors]

    def first_that_holds(self) -> Rule | NoRule:
        guesses: list[Dimensions | None] = [*islice(filter(self._suits, _guesses(self.call.inputs.tensors)), _GUESSES)]
        verdicts = []
        for guess in guesses + [None] * bool(Rule(None).samples(self.call, self.collation)):
            found = self.check(Rule(guess))
            if isinstance(found, Rule) or found.is_final:
                return found
            verdicts.append(found)
        return verdicts[0] if verdicts else NoRule(None)

    def check(self, rule: Rule) -> Rule | NoRule:
        """First on a few samples. Those may not share a group or fill an expert, so it goes on with all of them.

        If the call's tensors are large, that is with the samples of one rank, or of two if they have very few.
        """
        samples = rule.samples(self.call, self.collation) or 0
        part = -(-samples // self.world.size)
        most = min(samples, max(part, min(2 * part, _SAMPLES)))
        if not isinstance(found := self._on_all_ranks(rule.inputs, few := min(_SAMPLES, most)), Rule):
            return found
        is_large = max(found.activations * samples, *(tensor.numel() for tensor in self.call.inputs.tensors)) >= LARGE
        more = most if is_large or any(self._divided) else samples
        return self._on_all_ranks(rule.inputs, more) if more > few else found

    def _suits(self, guess: Dimensions) -> bool:
        return all(at == 0 for at, is_divided in zip(guess, self._divided, strict=True) if is_divided)

    def _on_all_ranks(self, guess: Dimensions | None, count: int) -> Rule | NoRule:
        """The verdict on the first ``count`` samples."""
        restore, size, recomputes = remember_random_state(), 0, False
        try:
            parts = [*self._split(guess, [count]), *self._split(guess, [count // 2, count - count // 2])]
            seeds = torch.randint(2**31, (3,)).tolist()
            whole, first, second = map(self._run, parts, seeds, _UNIFORMS)
            size = max([whole.largest, *(tensor.numel() for tensor in whole.output.tensors)])
            found, recomputes = self._compare(guess, whole, first, second), whole.recomputes
        except CannotTry as refusal:
            found = NoRule(str(refusal), is_final=True)
        except Exception as error:
            found = NoRule(f"it fails on a part of its input ({type(error).__name__})")
        restore()
        # Under a pipeline, each rank has seen only what its own layers do.
        ranks = self.world.all_gather_checked(f"finding out how to divide {self.call.name}", (found, size, recomputes))
        verdicts, sizes, recomputing = zip(*ranks, strict=True)
        found = min(verdicts, key=lambda one: 2 if isinstance(one, Rule) else not one.is_final)
        is_rule = isinstance(found, Rule)
        return found._replace(activations=max(sizes) / count, recomputes=any(recomputing)) if is_rule else found

    def _split(self, guess: Dimensions | None, sizes: Sequence[int]) -> list[Packed]:
        parts, start, offsets = [], 0, dict[int, int]()
        for size in sizes:
            inputs, lengths = self.call.inputs, [None if at is None else size for at in guess or ()]
            if guess is None and self.collation:
                inputs, lengths = self.collation.part(self.call.arguments, start, start + size)
            tensors = []
            for number, (tensor, length) in enumerate(zip(inputs.tensors, lengths, strict=True)):
                if length is not None:
                    offset = offsets.get(id(tensor) if guess is None else number, 0)
                    offsets[id(tensor) if guess is None else number] = offset + length
                    first = tensor.rows.first(offset + length) if isinstance(tensor, BatchShard) else tensor
                    tensor = first.narrow((guess and guess[number]) or 0, offset, length)
                tensors.append(tensor)
            parts.append(inputs._replace(tensors=tensors))
            start += size
        return parts

    def _run(self, inputs: Packed, seed: int, uniform: float | None) -> _Run:
        args, kwargs = inputs.unpack([tensor.detach().clone() for tensor in inputs.tensors])
        reseed(seed)
        before = get_random_state()
        with trial(self.call.layer, args, kwargs) as watch:
            watch.uniform = uniform
            returned = self.call.forward(*args, **kwargs)
            changes, draws = (
                {change.place.path: change.after for change in watch.state.changes()},
                has_drawn_since(before),
            )
            if draws and has_drawn_since(before, in_torch=False):  # Nothing shows whether such draws can matter.
                Trial.refuse(_DRAWS)
        if (output := pack(returned)) is None:
            raise CannotTry("its outputs cannot be joined")
        if any(path.startswith(("tuple[1]", "dict[2]")) for path in changes):  # A divided call gets a copy of them.
            raise CannotTry("it changes its arguments")
        if watch.has_hidden_inputs and watch.with_gradients:
            raise CannotTry("it trains a tensor that is neither an argument nor a weight")
        outside = set(map(id, tensors_in(returned)))
        in_objects = tuple(id(tensor) not in outside for tensor in output.tensors)
        return _Run(
            output,
            in_objects,
            changes,
            watch.reductions,
            watch.reductions_behind(output.tensors),
            draws,
            watch.sums,
            watch.largest,
            watch.recomputes,
            watch.has_own_dropout,
        )

    def _compare(self, guess: Dimensions | None, whole: _Run, first: _Run, second: _Run) -> Rule | NoRule:
        if not whole.output.form == first.output.form == second.output.form:
            return NoRule("its outputs cannot be joined")
        if not (same(first.changes, whole.changes, 1e-4) and same(second.changes, whole.changes, 1e-4)):
            return NoRule("it stores values that depend on its input, or on random numbers")
        outputs: list[int | None] = []
        for expected, *parts in zip(whole.output.tensors, first.output.tensors, second.output.tensors, strict=True):
            differing = [at for at, size in enumerate(expected.shape) if parts[0].shape[at : at + 1] != (size,)]
            # No other batch size rounds what serves all samples. The losses of two parts can be close.
            if all(same(part, expected, 1e-6) for part in parts):
                outputs.append(None)
            elif expected.numel() == 1:
                return NoRule(None, is_final=True)
            elif len(differing) == 1 and self._add_up_to(expected, parts, differing[0]):
                outputs.append(differing[0])
            elif whole.draws:
                return NoRule(_DRAWS)
            else:
                return NoRule("the shape of its output depends on its samples" if len(differing) > 1 else COUPLED)
        if all(at is None for at in outputs):
            return NoRule(None, is_final=guess is not None)
        if _reduces_samples(whole, first) or _groups_samples(whole, first, second):
            return NoRule(COUPLED)
        ranks, like = (tuple(map(of, whole.output.tensors)) for of in (Tensor.dim, self.call.input_like))
        draws = whole.draws or whole.has_own_dropout
        return Rule(guess, tuple(outputs), ranks, whole.in_objects, like, draws)  # type: ignore[arg-type]

    def _add_up_to(self, whole: Tensor, parts: list[Tensor], at: int) -> bool:
        sizes = [part.shape[at] for part in parts]
        return sum(sizes) == whole.shape[at] and all(map(self._matches, parts, whole.split(sizes, at)))

    def _matches(self, found: Tensor, expected: Tensor) -> bool:
        """Up to the rounding that another batch size brings. In 16 bits that can be large for single elements."""
        is_half = expected.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled(expected.device.type)
        if not (is_half or self.is_lenient) or found.shape != expected.shape or not expected.is_floating_point():
            return same(found, expected, 2e-5)
        error, size = (t.nan_to_num(0, 0, 0).norm(dtype=torch.float64) for t in (found - expected, expected))
        return bool(error <= size * (1e-3 if not is_half else 0.1 if self.is_lenient else 3e-2))


def _reduces_samples(whole: _Run, part: _Run) -> bool:
    """Whether the outputs use a reduction whose input grows with the samples, while its result does not.

    That couples them even where these samples do not show it, as when only a missing value gets the batch's mean.
    """
    if [one.name for one in whole.reductions] != [one.name for one in part.reductions]:
        return False
    pairs = ((whole.reductions[number], part.reductions[number]) for number in whole.used_reductions)
    return any(many.elements != few.elements and many.results == few.results for many, few in pairs)


def _groups_samples(whole: _Run, first: _Run, second: _Run) -> bool:
    """Whether a BatchNorm or a ``detach`` gets some samples by their places, such as each half of the batch."""

    def add_up(expected: Tensor, one: Tensor, other: Tensor) -> bool:
        return same(one + other, expected, 1e-2) or (same(one, expected, 1e-2) and same(other, expected, 1e-2))

    return len(whole.sums) == len(first.sums) == len(second.sums) and not all(
        map(add_up, whole.sums, first.sums, second.sums)
    )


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
