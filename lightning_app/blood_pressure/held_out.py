"""What the errors on held-out windows say of new estimates: their interval, and their weight beside demographics."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.optimize import nnls

from lightning_app.blood_pressure.baselines import TARGETS, baseline_column

LEVEL = 0.9
FEWEST = 9  # The largest of n errors exceeds a new one with probability n / (n + 1).
FEWEST_TO_WEIGH = 20
EQUAL_WEIGHTS = [[0.5, 0.5], [0.5, 0.5]]
NO_INTERVALS = (
    "Estimates without a calibration have no intervals, because these weights hold no errors of held-out subjects. "
    "A fit with --data.split subject and --data.val_split above 0 stores them."
)


@dataclass(frozen=True)
class HeldOut:
    """Plain data from the errors of one model on windows that it was not trained on.

    Attributes:
        half_widths: For SBP and DBP, how far the 90% interval reaches on each side of an estimate.
        weights: For SBP and DBP, the weights of the model's and of demographics' distances from the training mean.
            None where they could not be fitted.
        count: How many independent ``unit`` the errors come from.
        unit: What was counted, in words.
        step: How many optimizer steps the model had made then.
        outdated: The model has made over a tenth more since.
    """

    half_widths: list[float]
    weights: list[list[float]] | None
    count: int
    unit: str
    step: int = 0
    outdated: bool = False

    @classmethod
    def measure(cls, table: pd.DataFrame, groups: np.ndarray, unit: str) -> Self:
        """Split conformal intervals, from a table of estimates. Each of its ``groups`` of rows counts once."""
        codes = pd.factorize(groups)[0]
        count, shares = int(codes.max()) + 1, 1 / np.bincount(codes)[codes]
        half_widths = []
        for target in TARGETS:
            errors = (table[target] - table[f"{target}_reference"]).abs().to_numpy()
            order = np.argsort(errors)
            # The new subject is one of count + 1, and may be the worst.
            rank = int(np.searchsorted(shares[order].cumsum(), LEVEL * (count + 1) - 1e-9))
            half_widths.append(float(errors[order[min(rank, len(order) - 1)]]))
        weighs = count >= FEWEST_TO_WEIGH and baseline_column("sbp", "demographics") in table
        return cls(half_widths, [_fit_weights(table, target) for target in TARGETS] if weighs else None, count, unit)

    def at_step(self, step: int) -> Self:
        return replace(self, outdated=step > 1.1 * self.step)

    @property
    def source(self) -> str:
        return f"Each estimate's 90% interval comes from the errors on {self.count:,} {self.unit}."

    @property
    def doubts(self) -> list[str]:
        doubts = []
        if self.count < FEWEST:
            unit = self.unit if self.count > 1 else re.sub(r"s\b", "", self.unit, count=1)
            doubts.append(
                f"The estimates' intervals rest on only {self.count} {unit}, and may be too narrow: 90% takes at "
                f"least {FEWEST}."
            )
        if self.outdated:
            doubts.append(
                "The estimates' intervals were measured at the last validation, and the model was trained further."
            )
        return doubts


def with_intervals(table: pd.DataFrame, half_widths: ArrayLike) -> pd.DataFrame:
    """With the columns ``sbp_low`` to ``dbp_high``. The half-widths are a pair, or a pair for each row."""
    bounds = {
        f"{target}_{side}": table[target] + sign * half_width
        for target, half_width in zip(TARGETS, np.transpose(half_widths), strict=True)
        for side, sign in (("low", -1), ("high", 1))
    }
    return table.assign(**bounds)


def with_demographics(table: pd.DataFrame, held_out: HeldOut | None) -> dict[str, np.ndarray]:
    """The columns ``sbp_with_demographics`` and ``dbp_with_demographics``, if the table has that baseline."""
    if baseline_column("sbp", "demographics") not in table:
        return {}
    weights = (held_out and held_out.weights) or EQUAL_WEIGHTS
    return {
        f"{target}_with_demographics": table[baseline_column(target, "mean")].to_numpy() + _terms(table, target) @ pair
        for target, pair in zip(TARGETS, weights, strict=True)
    }


def _terms(table: pd.DataFrame, target: str) -> np.ndarray:
    estimates = table[[target, baseline_column(target, "demographics")]]
    return estimates.sub(table[baseline_column(target, "mean")], axis=0).to_numpy(dtype=float)


def _fit_weights(table: pd.DataFrame, target: str) -> list[float]:
    """Only two numbers, since held-out subjects are few. On training windows the model would get all the weight."""
    wanted = table[f"{target}_reference"] - table[baseline_column(target, "mean")]
    return nnls(_terms(table, target), wanted.to_numpy(dtype=float))[0].tolist()
