"""Whether the estimates follow each person's pressure after calibration.

A change is a pressure minus that person's calibration mean.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.baselines import baseline_column
from lightning_app.blood_pressure.resampling import FEWEST_SUBJECTS, Interval, central_interval, resampled_sums
from lightning_app.blood_pressure.subgroups import Subgroup, by_label, range_labels

SIZE_EDGES = {"sbp": (5, 15, 30), "dbp": (3, 10, 20)}  # mmHg
TIME_EDGES = {
    "1 min": 60,
    "2 min": 120,
    "5 min": 300,
    "15 min": 900,
    "30 min": 1800,
    "1 h": 3600,
    "2 h": 2 * 3600,
    "6 h": 6 * 3600,
    "1 day": 86400,
    "7 days": 7 * 86400,
    "30 days": 30 * 86400,
}
LEAST_VARIANCE = 1e-8  # mmHg². Below it there is only rounding.


@dataclass(frozen=True)
class Change:
    """How one target's estimated change agrees with the true one, over the people who have a calibration."""

    correlation: float | None  # within people
    interval: Interval | None  # 95%, of the correlation
    slope: float | None  # of the estimated on the true change, through zero
    falls: tuple[int, int]  # how many of the clear falls were estimated as falls, and how many there are
    rises: tuple[int, int]
    estimated_sd: float
    true_sd: float
    by_size: list[Subgroup]
    by_time: list[Subgroup]

    @property
    def direction_percent(self) -> float | None:
        """How often a clear change was estimated in its direction. An estimate of no change is not."""
        right, count = np.add(self.falls, self.rises)
        return 100 * float(right / count) if count else None


def changes(table: pd.DataFrame, target: str) -> pd.DataFrame:
    """The ``estimated`` and the ``true`` change of each window whose person has a calibration."""
    if "calibrated" in table:
        table = table[table["calibrated"]]
    origin = table[baseline_column(target, "calibration")]
    return pd.DataFrame({"estimated": table[target] - origin, "true": table[f"{target}_reference"] - origin})


def follow_change(table: pd.DataFrame, target: str, errors: pd.DataFrame, people: np.ndarray) -> Change:
    """Judge the change of ``target``. ``errors`` and ``people`` are as for ``by_label``."""
    table = table.reset_index(drop=True)
    change = changes(table, target)
    table, errors, people = table.loc[change.index], errors.loc[change.index], people[change.index]
    # Without each person's own mean, or the differences between people would pass for tracking.
    within = change - change.groupby(table["subject"].to_numpy()).transform("mean")
    products = (within**2).assign(both=within["estimated"] * within["true"])
    correlation = interval = None
    if products[["estimated", "true"]].mean().min() > LEAST_VARIANCE:
        correlation = float(_correlation(products.sum()))
        varying = (products["true"].groupby(people).mean() > LEAST_VARIANCE).sum()
        if varying >= FEWEST_SUBJECTS and (sums := resampled_sums(products, people)) is not None:
            interval = central_interval(_correlation(sums).dropna())
    estimated, true, least = change["estimated"], change["true"], SIZE_EDGES[target][0]
    falls, rises = (sign * estimated[sign * true >= least] > np.sqrt(LEAST_VARIANCE) for sign in (-1, 1))
    return Change(
        correlation,
        interval,
        # A line with an intercept would hide an offset that turns every fall into a rise.
        slope=float(estimated @ true / (true @ true)) if (true**2).mean() > LEAST_VARIANCE else None,
        falls=(int(falls.sum()), len(falls)),
        rises=(int(rises.sum()), len(rises)),
        estimated_sd=float(change["estimated"].std(ddof=0)),
        true_sd=float(change["true"].std(ddof=0)),
        by_size=_by_size(errors, change["true"].to_numpy(), SIZE_EDGES[target]),
        by_time=_by_time(errors, table["since_calibration_s"]) if "since_calibration_s" in table else [],
    )


def _correlation(sums: pd.Series | pd.DataFrame) -> pd.Series:
    return sums["both"] / np.sqrt(sums["estimated"] * sums["true"])


def _by_size(errors: pd.DataFrame, change: np.ndarray, edges: tuple[int, ...]) -> list[Subgroup]:
    sizes = [*(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} or more"]
    labels = [
        *(f"Fall of {size}" for size in sizes[::-1]),
        f"Within {edges[0]}",
        *(f"Rise of {size}" for size in sizes),
    ]
    return by_label(errors, len(edges) + np.sign(change).astype(int) * np.digitize(np.abs(change), edges), labels)


def _by_time(errors: pd.DataFrame, seconds: pd.Series) -> list[Subgroup]:
    labels = [*range_labels(list(TIME_EDGES)), "unknown"]
    codes = np.where(seconds.isna(), len(labels) - 1, np.digitize(seconds, list(TIME_EDGES.values())))
    return by_label(errors, codes, labels)
