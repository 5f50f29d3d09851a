"""How far estimates are from their references, beside the baselines and the published accuracy scales.

The table of estimates has a row for each window. For each target, here ``sbp``, its columns are ``sbp`` (the model's
estimate), ``sbp_reference`` and ``sbp_NAME_baseline``; ``subject`` is there if it is known.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr

from lightning_app.blood_pressure.baselines import BASELINES, TARGETS, baseline_column

RESAMPLES = 2000
FEWEST_SUBJECTS = 5  # resampling fewer gives an interval that is much too narrow
NEARLY_CONSTANT = 0.2  # the estimates' standard deviation, as a share of the references'
RANGE_EDGES = {"sbp": (100, 120, 140, 160), "dbp": (60, 70, 80, 90)}
BHS_LIMITS = (5, 10, 15)
BHS_GRADES = {"A": (60, 85, 95), "B": (50, 75, 90), "C": (40, 65, 85)}
IEEE_GRADES = {"A": 5, "B": 6, "C": 7}

Interval = tuple[float, float]


@dataclass(frozen=True)
class Accuracy:
    """One predictor's errors (estimate minus reference), in mmHg."""

    mae: float
    interval: Interval | None  # 95%, of the MAE
    mean_error: float
    error_sd: float
    within: tuple[float, ...]  # percent of errors within each of BHS_LIMITS
    subject_sd: float | None  # of the subjects' mean errors

    @property
    def bhs_grade(self) -> str:
        reached = (grade for grade, least in BHS_GRADES.items() if all(np.greater_equal(self.within, least)))
        return next(reached, "D")

    @property
    def ieee_grade(self) -> str:
        return next((grade for grade, most in IEEE_GRADES.items() if self.mae <= most), "D")

    @property
    def iso_criterion_1(self) -> bool:
        return abs(self.mean_error) <= 5 and self.error_sd <= 8

    @property
    def iso_criterion_2(self) -> bool | None:
        if self.subject_sd is None:
            return None
        return abs(self.mean_error) <= 5 and self.subject_sd <= iso_subject_sd_limit(self.mean_error)


@dataclass(frozen=True)
class PressureRange:
    """The mean absolute errors of the windows whose reference lies in one range."""

    label: str
    windows: int
    mean_error: float
    mae: float
    baseline_mae: dict[str, float]


@dataclass(frozen=True)
class Evaluation:
    """Everything that is reported about one target."""

    target: str
    model: Accuracy
    baselines: dict[str, Accuracy]
    leads: dict[str, Interval | None]  # 95% interval of each baseline's MAE minus the model's
    estimate_sd: float
    reference_sd: float
    ranges: list[PressureRange]

    @property
    def best_baseline(self) -> str:
        return min(self.baselines, key=lambda name: self.baselines[name].mae)

    @property
    def nearly_constant(self) -> bool:
        return self.estimate_sd <= NEARLY_CONSTANT * self.reference_sd

    def beats(self, baseline: str) -> bool:
        """Whether the lead is more than chance. A constant that merely lies nearer the test data beats nothing."""
        lead = self.leads[baseline]
        return lead is not None and lead[0] > 0 and not self.nearly_constant

    def percent_of(self, baseline: str) -> float | None:
        """The model's MAE as a percentage of the baseline's. None where the baseline makes no error."""
        mae = self.baselines[baseline].mae
        return 100 * self.model.mae / mae if mae > 1e-4 else None


def iso_subject_sd_limit(mean_error: float) -> float:
    """ISO 81060-2 criterion 2: the deviation at which 85% of a normal distribution lies within ±10 mmHg."""
    return brentq(lambda sd: ndtr((10 - mean_error) / sd) - ndtr((-10 - mean_error) / sd) - 0.85, 0.1, 20)


def evaluate(table: pd.DataFrame, target: str) -> Evaluation:
    """Judge the estimates of ``target``, ``"sbp"`` or ``"dbp"``."""
    reference = table[f"{target}_reference"].to_numpy(dtype=float)
    columns = {"model": target} | {name: baseline_column(target, name) for name in BASELINES}
    errors = pd.DataFrame(
        {name: table[column].to_numpy(dtype=float) - reference for name, column in columns.items() if column in table}
    )
    subjects = table["subject"].to_numpy() if "subject" in table else None
    resampled = _resampled_mae(errors, subjects)
    baselines = [name for name in errors if name != "model"]

    def accuracy(name: str) -> Accuracy:
        error = errors[name]
        by_subject = None if subjects is None else error.groupby(subjects).mean()
        return Accuracy(
            mae=float(error.abs().mean()),
            interval=None if resampled is None else _interval(resampled[name]),
            mean_error=float(error.mean()),
            error_sd=_deviation(error),
            within=tuple(100 * int((error.abs() <= limit).sum()) / len(error) for limit in BHS_LIMITS),
            subject_sd=None if by_subject is None or len(by_subject) < 2 else _deviation(by_subject),
        )

    return Evaluation(
        target=target,
        model=accuracy("model"),
        baselines={name: accuracy(name) for name in baselines},
        leads={
            name: None if resampled is None else _interval(resampled[name] - resampled["model"]) for name in baselines
        },
        estimate_sd=_estimate_deviation(table, target),
        reference_sd=_deviation(table[f"{target}_reference"]),
        ranges=_ranges(errors, reference, RANGE_EDGES[target]),
    )


def evaluate_both(table: pd.DataFrame) -> list[Evaluation]:
    return [evaluate(table, target) for target in TARGETS]


def flat_metrics(evaluation: Evaluation) -> dict[str, float]:
    """The figures under the names that metrics.json uses. A figure that cannot be computed is left out."""
    model = evaluation.model
    low, high = model.interval or (None, None)
    figures = {
        "MAE": model.mae,
        "MAELow": low,
        "MAEHigh": high,
        **{f"{BASELINES[name][0]}MAE": baseline.mae for name, baseline in evaluation.baselines.items()},
        "PercentOfMeanBaseline": evaluation.percent_of("mean"),
        "MeanError": model.mean_error,
        "ErrorSD": model.error_sd,
        "BeatsBestBaseline": int(evaluation.beats(evaluation.best_baseline)),
        "NearlyConstant": int(evaluation.nearly_constant),
    }
    return {f"{name}/test_{evaluation.target}": value for name, value in figures.items() if value is not None}


def _resampled_mae(errors: pd.DataFrame, subjects: np.ndarray | None) -> pd.DataFrame | None:
    """Each predictor's MAE on cohorts drawn with replacement, the same cohorts for all, so that leads are paired.

    Subjects are drawn, not windows: one person's windows err together, and would give a falsely narrow interval.
    """
    if subjects is None:
        return None
    groups = errors.abs().groupby(subjects)
    sums, sizes = groups.sum().to_numpy(), groups.size().to_numpy()
    if len(sizes) < FEWEST_SUBJECTS:
        return None
    generator = np.random.default_rng(0)
    cohorts = (generator.integers(len(sizes), size=len(sizes)) for _ in range(RESAMPLES))
    return pd.DataFrame([sums[cohort].sum(axis=0) / sizes[cohort].sum() for cohort in cohorts], columns=errors.columns)


def _interval(values: pd.Series) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def _deviation(values: pd.Series) -> float:
    return float(values.std()) if len(values) > 1 else 0.0


def _estimate_deviation(table: pd.DataFrame, target: str) -> float:
    """Within folds, or five models that each give their own constant would seem to vary."""
    estimates = table[target].astype(float)
    return _deviation(estimates - estimates.groupby(table["fold"]).transform("mean") if "fold" in table else estimates)


def _ranges(errors: pd.DataFrame, reference: np.ndarray, edges: tuple[int, ...]) -> list[PressureRange]:
    labels = [f"below {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"{edges[-1]} and above"]
    ranges = []
    for index, rows in errors.groupby(np.digitize(reference, edges)):
        mae = rows.abs().mean().to_dict()
        ranges.append(PressureRange(labels[index], len(rows), float(rows["model"].mean()), mae.pop("model"), mae))
    return ranges
