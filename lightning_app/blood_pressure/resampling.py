"""Confidence intervals from cohorts that are drawn with replacement."""

import numpy as np
import pandas as pd

RESAMPLES = 2000
FEWEST_SUBJECTS = 5  # resampling fewer gives an interval that is much too narrow

Interval = tuple[float, float]


def resampled_sums(values: pd.DataFrame, people: np.ndarray) -> pd.DataFrame | None:
    """The columns' sums, with a row for each drawn cohort. None if there are too few people.

    People are drawn, not windows: one person's windows err together, and would give a falsely narrow interval.
    """
    sums = values.groupby(people).sum().to_numpy()
    if len(sums) < FEWEST_SUBJECTS:
        return None
    generator = np.random.default_rng(0)
    cohorts = (generator.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    return pd.DataFrame([sums[cohort].sum(axis=0) for cohort in cohorts], columns=values.columns)


def central_interval(values: pd.Series) -> Interval:
    """The middle 95% of ``values``."""
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
