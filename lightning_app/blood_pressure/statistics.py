"""How far estimates are from their references, beside the baselines and the published accuracy scales.

The table of estimates has a row for each window. For each target, here ``sbp``, its columns are ``sbp`` (the model's
estimate), ``sbp_reference`` and ``sbp_NAME_baseline``. These are there if they are known: ``subject``, ``age``,
``sex``, ``since_calibration_s``, the interval from ``sbp_low`` to ``sbp_high``, and ``sbp_with_demographics``.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import ndtr

from lightning_app.blood_pressure.baselines import BASELINES, TARGETS, TREES, baseline_column
from lightning_app.blood_pressure.change import Change, follow_change
from lightning_app.blood_pressure.resampling import Interval, central_interval, resampled_sums
from lightning_app.blood_pressure.subgroups import Subgroup, by_age_and_sex, by_range

NEARLY_CONSTANT = 0.2  # the estimates' standard deviation, as a share of the references'
COMBINED = "with_demographics"
RANGE_EDGES = {"sbp": (100, 120, 140, 160), "dbp": (60, 70, 80, 90)}
BHS_LIMITS = (5, 10, 15)
BHS_GRADES = {"A": (60, 85, 95), "B": (50, 75, 90), "C": (40, 65, 85)}
IEEE_GRADES = {"A": 5, "B": 6, "C": 7}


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
class Coverage:
    """How the estimates' own intervals did."""

    percent: float  # of the references that lie inside, among the estimates that have one
    width: float  # the mean, in mmHg
    given: float  # the percentage of the estimates that have one


@dataclass(frozen=True)
class Evaluation:
    """Everything that is reported about one target."""

    target: str
    model: Accuracy
    baselines: dict[str, Accuracy]
    leads: dict[str, Interval | None]  # 95% interval of each baseline's MAE, and the trees', minus the model's
    estimate_sd: float
    reference_sd: float
    ranges: list[Subgroup]
    subgroups: list[Subgroup]  # by age and by sex
    trees: Accuracy | None
    combined: Accuracy | None  # the model's estimate together with demographics
    combined_lead: Interval | None  # over demographics alone
    coverage: Coverage | None
    change: Change | None

    @property
    def best_baseline(self) -> str:
        # For one person the training mean is the calibration mean, which is the name that tells more.
        return min(self.baselines, key=lambda name: self.baselines[name].mae - 1e-4 * (name == "calibration"))

    @property
    def nearly_constant(self) -> bool:
        return self.estimate_sd <= NEARLY_CONSTANT * self.reference_sd or self.stays_at_calibration

    @property
    def stays_at_calibration(self) -> bool:
        """Whether the estimates are a constant for each person, however much they differ between people."""
        return self.change is not None and self.change.estimated_sd < NEARLY_CONSTANT * self.change.true_sd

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


def evaluate(table: pd.DataFrame, target: str, unidentified: Collection[str] = ()) -> Evaluation:
    """Judge the estimates of ``target``, ``"sbp"`` or ``"dbp"``.

    The ``unidentified`` subjects are records without an ID. They may all be one person's, and are resampled as one.
    """
    reference = table[f"{target}_reference"].to_numpy(dtype=float)
    columns = {"model": target, **{name: baseline_column(target, name) for name in (*BASELINES, TREES)}}
    columns[COMBINED] = f"{target}_{COMBINED}"
    errors = pd.DataFrame(
        {name: table[column].to_numpy(dtype=float) - reference for name, column in columns.items() if column in table}
    )
    baselines = [name for name in errors if name in BASELINES]
    people = None
    if "subject" in table:
        people = np.where(table["subject"].isin(unidentified), -1, pd.factorize(table["subject"], sort=True)[0])
    resampled = spread = _resampled_mae(errors, people)
    if people is not None and (people < 0).all() and "calibration" not in baselines:
        spread = _resampled_mae(
            errors, table["subject"].to_numpy()
        )  # This says how records differ, and decides nothing.

    def accuracy(name: str) -> Accuracy:
        error = errors[name]
        by_subject = None if people is None else error.groupby(people).mean()
        return Accuracy(
            mae=float(error.abs().mean()),
            interval=None if spread is None else central_interval(spread[name]),
            mean_error=float(error.mean()),
            error_sd=_deviation(error),
            within=tuple(100 * int((error.abs() <= limit).sum()) / len(error) for limit in BHS_LIMITS),
            subject_sd=None if by_subject is None or len(by_subject) < 2 else _deviation(by_subject),
        )

    def lead(name: str, over: str) -> Interval | None:
        return None if resampled is None else central_interval(resampled[over] - resampled[name])

    shown = errors[["model", *baselines]]
    return Evaluation(
        target=target,
        model=accuracy("model"),
        baselines={name: accuracy(name) for name in baselines},
        leads={name: lead("model", name) for name in errors if name not in ("model", COMBINED)},
        estimate_sd=_estimate_deviation(table, target),
        reference_sd=_deviation(table[f"{target}_reference"]),
        ranges=by_range(shown, reference, RANGE_EDGES[target]),
        subgroups=by_age_and_sex(shown, table, people),
        trees=accuracy(TREES) if TREES in errors else None,
        combined=accuracy(COMBINED) if COMBINED in errors else None,
        combined_lead=lead(COMBINED, "demographics") if COMBINED in errors else None,
        coverage=_coverage(table, target),
        change=follow_change(table, target, shown, people) if people is not None and "calibration" in errors else None,
    )


def evaluate_both(table: pd.DataFrame, unidentified: Collection[str] = ()) -> list[Evaluation]:
    return [evaluate(table, target, unidentified) for target in TARGETS]


def flat_metrics(evaluation: Evaluation) -> dict[str, float]:
    """The figures under the names that metrics.json uses. A figure that cannot be computed is left out."""
    model, change, coverage = evaluation.model, evaluation.change, evaluation.coverage
    low, high = model.interval or (None, None)
    figures: dict[str, Any] = {
        "MAE": model.mae,
        "MAELow": low,
        "MAEHigh": high,
        **{f"{BASELINES[name][0]}MAE": baseline.mae for name, baseline in evaluation.baselines.items()},
        "PercentOfMeanBaseline": evaluation.percent_of("mean"),
        "TreesBaselineMAE": evaluation.trees and evaluation.trees.mae,
        "WithDemographicsMAE": evaluation.combined and evaluation.combined.mae,
        "PercentOfCalibrationBaseline": change and evaluation.percent_of("calibration"),
        "ChangeCorrelation": change and change.correlation,
        "ChangeSlope": change and change.slope,
        "ChangeDirection": change and change.direction_percent,
        "IntervalCoverage": coverage and coverage.percent,
        "IntervalWidth": coverage and coverage.width,
        "WithInterval": coverage.given if coverage else 0.0,
        "MeanError": model.mean_error,
        "ErrorSD": model.error_sd,
        "BeatsBestBaseline": int(evaluation.beats(evaluation.best_baseline)),
        "NearlyConstant": int(evaluation.nearly_constant),
    }
    return {f"{name}/test_{evaluation.target}": value for name, value in figures.items() if value is not None}


def _resampled_mae(errors: pd.DataFrame, people: np.ndarray | None) -> pd.DataFrame | None:
    """Each predictor's MAE on the same resampled cohorts, so that leads are paired."""
    sums = None if people is None else resampled_sums(errors.abs().assign(windows=1), people)
    return None if sums is None else sums[errors.columns].div(sums["windows"], axis=0)


def _coverage(table: pd.DataFrame, target: str) -> Coverage | None:
    if f"{target}_low" not in table or not len(bounded := table.dropna(subset=f"{target}_low")):
        return None
    low, high = bounded[f"{target}_low"], bounded[f"{target}_high"]
    inside = bounded[f"{target}_reference"].between(low, high)
    return Coverage(100 * float(inside.mean()), float((high - low).mean()), 100 * len(bounded) / len(table))


def _deviation(values: pd.Series) -> float:
    return float(values.std()) if len(values) > 1 else 0.0


def _estimate_deviation(table: pd.DataFrame, target: str) -> float:
    """Within folds, or five models that each give their own constant would seem to vary."""
    estimates = table[target].astype(float)
    return _deviation(estimates - estimates.groupby(table["fold"]).transform("mean") if "fold" in table else estimates)
