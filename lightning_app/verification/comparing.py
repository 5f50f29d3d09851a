"""How far apart two runs' numbers are, and whether rounding explains it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

QUANTITIES = ("data", "loss", "gradient", "weight", "buffer", "logged")
_HALF_PRECISION = 1e-2

Logged = Mapping[str, Sequence[tuple[int, float]]]
"""The steps and values of each name."""


def tolerance_for(precision: str) -> float:
    """The relative difference that rounding can cause in Lightning's ``precision``.

    It is well above the format's epsilon, since rounding can also tip a ReLU, which changes a gradient by a whole term.
    """
    if precision.startswith("64"):
        return 1e-8
    if precision.startswith("32"):
        return 1e-3
    return _HALF_PRECISION if precision.startswith("16") else 5e-2


@dataclass(frozen=True)
class Difference:
    """One number or tensor at one step. ``absolute`` is its largest element's difference, ``relative`` its norm's."""

    quantity: str
    name: str
    step: int
    absolute: float
    relative: float


@dataclass
class Verdict:
    """What ``verify`` found. ``str`` of it is the report."""

    tolerance: float
    differences: list[Difference] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return bool(self.differences) and all(map(self.allows, self.differences))

    def allows(self, found: Difference) -> bool:
        """Logged values get a tenth of the tolerance, unless that is as wide as half precision's.

        A tipped ReLU hardly moves them, and a wrong one, such as a mean of the shares' roots, is often nearly right.
        """
        is_strict = found.quantity == "logged" and self.tolerance < _HALF_PRECISION
        return found.relative <= (self.tolerance / 10 if is_strict else self.tolerance)

    def largest(self, quantity: str, count: int = 5) -> list[Difference]:
        """The ``count`` names that differ most in ``quantity``, each at its worst step."""
        worst: dict[str, Difference] = {}
        for found in sorted(self.differences, key=lambda found: (-found.relative, -found.step)):
            if found.quantity == quantity:
                worst.setdefault(found.name, found)
        return list(worst.values())[:count]

    def failures(self, quantity: str) -> list[str]:
        """The names that differ too much in ``quantity``, the worst first."""
        return [found.name for found in self.largest(quantity, len(self.differences)) if not self.allows(found)]

    def __str__(self) -> str:
        rows = [found for quantity in QUANTITIES for found in self.largest(quantity)]
        rows = [found for found in rows if found.quantity != "data" or found.relative]
        width = max((len(found.name) for found in rows), default=0) + 10
        lines = [*self.notes, f"  {'Largest differences':<{width}}  step   absolute   relative"]
        for found in rows:
            mark = "" if self.allows(found) else "  too large"
            label = f"{found.quantity:<9} {found.name}"
            lines.append(f"  {label:<{width}}  {found.step:>4}  {found.absolute:>9.1e}  {found.relative:>9.1e}{mark}")
        if self.failures("gradient") and not self.failures("weight"):
            lines.append("The weights agree only because both runs are updated with the layout's gradients.")
        lines += [f"Likely cause: {cause}" for cause in self.causes]
        outcome = "PASSED: the layout matches" if self.passed else "FAILED: the layout does not match"
        return "\n".join([*lines, f"{outcome} one process to within {self.tolerance:g}."])


def compare_losses(step: int, found: float, expected: float) -> Difference:
    # The floor is for a loss that has reached zero, where only rounding is left.
    return _difference("loss", "", step, torch.tensor(found - expected, dtype=torch.float64), abs(expected) + 1e-3)


def compare_counts(step: int, found: Mapping[str, int], expected: Mapping[str, int]) -> Iterator[Difference]:
    """No rounding explains a missing batch."""
    for name, count in expected.items():
        yield _difference("data", name, step, torch.tensor(float(found[name] - count)), 0)


def compare_logged(found: Logged, expected: Logged, tolerance: float) -> Iterator[Difference]:
    """Compare each name's values in the order in which they were logged. One that a side lacks fails."""
    # In half precision, rounding can tip a prediction, which moves a small accuracy by a large part of itself.
    floor = 1e-2 if tolerance < _HALF_PRECISION else 1.0
    for name in sorted({*found, *expected}):
        values, rights = found.get(name, ()), expected.get(name, ())
        if len(values) != len(rights):
            yield Difference("logged", name, (values or rights)[-1][0], math.inf, math.inf)
            continue
        for (step, value), (_, right) in zip(values, rights, strict=True):
            gap = _gap(*torch.tensor([value, right], dtype=torch.float64))
            rounding = 40 * torch.finfo(torch.float32).eps  # Lightning adds up float32 in any precision.
            yield _difference("logged", name, step, gap, (abs(right) + floor) * (1 + rounding / tolerance))


def compare_gradients(
    step: int, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
) -> Iterator[Difference]:
    """Compare by name. A gradient that one side lacks counts as zero."""
    count = sum(gradient.numel() for gradient in expected.values())
    typical = math.sqrt(sum(_norm(gradient) ** 2 for gradient in expected.values()) / max(count, 1))
    for name in sorted({*found, *expected}):
        right = expected[name] if name in expected else torch.zeros_like(found[name])
        gap = found[name] - right if name in found else -right
        # A gradient that should be zero, as a key bias's in attention, is all rounding. Judge it by the others' size.
        floor = min(max(10 * tolerance, 0.01), 1) * typical * math.sqrt(right.numel())
        yield _difference("gradient", name, step, gap, _norm(right) + floor)


def compare_states(
    quantity: str,
    step: int,
    found: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    before: Mapping[str, Tensor],
    tolerance: float,
) -> Iterator[Difference]:
    """Compare weights or buffers relative to the size of their update: beside their own, any error would look small."""
    for name, right in expected.items():
        yield _compare_state(quantity, name, step, found[name], right, before.get(name), tolerance)


def hold_other_samples(shares: Sequence[Sequence[Tensor]], whole: Sequence[Tensor]) -> bool:
    """Whether the replicas' tensors are clearly not the parts of ``whole``.

    Sound shares can look unlike it, for instance if each is padded to its own length. So this only explains a failure.
    """
    if not shares or any(len(share) != len(whole) for share in shares):
        return False
    for right, *parts in zip(whole, *shares, strict=True):
        is_plain = right.ndim and right.layout == torch.strided and not right.is_nested
        if not (is_plain and all(part.ndim and part.shape[1:] == right.shape[1:] for part in parts)):
            continue
        # A tensor without a row for each sample is the same in all shares.
        if not (_is_close(torch.cat(parts), right) or all(_is_close(part, right) for part in parts)):
            return True
    return False


def _is_close(found: Tensor, right: Tensor) -> bool:
    return found.shape == right.shape and torch.allclose(found.to(right.dtype), right, 1e-4, 1e-5, equal_nan=True)


def _compare_state(
    quantity: str, name: str, step: int, found: Tensor, right: Tensor, before: Tensor | None, tolerance: float
) -> Difference:
    if found.shape != right.shape:
        return Difference(quantity, name, step, math.inf, math.inf)
    found, right = found.to_dense(), right.to_dense()
    if not (right.is_floating_point() or right.is_complex()):
        return _difference(quantity, name, step, found.double() - right.double(), 0)
    size = _norm(right.nan_to_num(0, 0, 0))  # A mask may hold infinities.
    update = _norm(_gap(right, before.to_dense())) if before is not None and before.shape == right.shape else size
    rounding = 4 * torch.finfo(right.dtype).eps * size
    floor = 1e-3 if quantity == "buffer" else 0.0  # The running mean of centred values is all rounding.
    scale = (update if math.isfinite(update) else size) + rounding / tolerance + floor * math.sqrt(right.numel())
    return _difference(quantity, name, step, _gap(found, right), scale)


def _gap(found: Tensor, right: Tensor) -> Tensor:
    """Their difference, which is zero where both have the same infinity or both are NaN."""
    return (found - right).masked_fill((found == right) | (found.isnan() & right.isnan()), 0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


def _difference(quantity: str, name: str, step: int, gap: Tensor, scale: float) -> Difference:
    size = _norm(gap)
    relative = 0.0 if size == 0 else size / scale if scale > 0 and math.isfinite(size) else math.inf
    return Difference(quantity, name, step, float(gap.abs().max()) if gap.numel() else 0.0, relative)
