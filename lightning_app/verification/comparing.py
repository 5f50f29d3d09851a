"""How far apart two runs' numbers are, and whether rounding explains it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

QUANTITIES = ("loss", "gradient", "weight")


def tolerance_for(precision: str) -> float:
    """The relative difference that rounding can cause in Lightning's ``precision``.

    It is well above the format's epsilon, since rounding can also tip a ReLU, which changes a gradient by a whole term.
    """
    if precision.startswith("64"):
        return 1e-8
    if precision.startswith("32"):
        return 1e-3
    return 1e-2 if precision.startswith("16") else 5e-2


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
        return bool(self.differences) and all(found.relative <= self.tolerance for found in self.differences)

    def largest(self, quantity: str, count: int = 5) -> list[Difference]:
        """The ``count`` names that differ most in ``quantity``, each at its worst step."""
        worst: dict[str, Difference] = {}
        for found in sorted(self.differences, key=lambda found: -found.relative):
            if found.quantity == quantity:
                worst.setdefault(found.name, found)
        return list(worst.values())[:count]

    def __str__(self) -> str:
        rows = [found for quantity in QUANTITIES for found in self.largest(quantity)]
        width = max((len(found.name) for found in rows), default=0) + 10
        lines = [*self.notes, f"  {'Largest differences':<{width}}  step   absolute   relative"]
        for found in rows:
            mark = "" if found.relative <= self.tolerance else "  too large"
            label = f"{found.quantity:<9} {found.name}"
            lines.append(f"  {label:<{width}}  {found.step:>4}  {found.absolute:>9.1e}  {found.relative:>9.1e}{mark}")
        lines += [f"Likely cause: {cause}" for cause in self.causes]
        outcome = "PASSED: the layout matches" if self.passed else "FAILED: the layout does not match"
        return "\n".join([*lines, f"{outcome} one process to within {self.tolerance:g}."])


def compare_losses(step: int, found: float, expected: float) -> Difference:
    # The floor is for a loss that has reached zero, where only rounding is left.
    return _difference("loss", "", step, torch.tensor(found).double() - expected, abs(expected) + 1e-3)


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


def compare_weights(
    step: int,
    found: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    before: Mapping[str, Tensor],
    tolerance: float,
) -> Iterator[Difference]:
    """Compare by name, relative to the size of the update: beside the weights themselves any error would look small."""
    for name, right in expected.items():
        if right.is_floating_point():
            rounding = 4 * torch.finfo(right.dtype).eps * _norm(right)
            yield _difference(
                "weight", name, step, found[name] - right, _norm(right - before[name]) + rounding / tolerance
            )


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


def _difference(quantity: str, name: str, step: int, gap: Tensor, scale: float) -> Difference:
    size = _norm(gap)
    relative = 0.0 if size == 0 else size / scale if scale > 0 and math.isfinite(size) else math.inf
    return Difference(quantity, name, step, float(gap.abs().max()) if gap.numel() else 0.0, relative)
