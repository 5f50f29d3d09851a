"""What the figures mean, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from lightning_app.blood_pressure.baselines import BASELINES, TREES
from lightning_app.blood_pressure.change import SIZE_EDGES, Change
from lightning_app.blood_pressure.resampling import FEWEST_SUBJECTS, Interval
from lightning_app.blood_pressure.statistics import Evaluation

POOR_COVERAGE = 80  # percent


@dataclass(frozen=True)
class Verdict:
    """A headline for one target, and the sentences that support it."""

    outcome: Literal["better", "unclear", "worse"]
    headline: str
    reasons: str
    findings: tuple[str, ...] = ()  # beside the question of the headline


def judge(evaluation: Evaluation) -> Verdict:
    """Does the model beat its best baseline, and are its estimates nearly constant?"""
    best = evaluation.best_baseline
    subject, rival = f"{evaluation.target.upper()}: the model", f"its best baseline, {BASELINES[best][1]}"
    reasons = [_errors(evaluation)]
    outcome: Literal["better", "unclear", "worse"]
    if evaluation.beats(best):
        outcome, headline = "better", f"{subject} beats {rival}."
    elif evaluation.nearly_constant or evaluation.model.mae >= evaluation.baselines[best].mae:
        outcome, headline = "worse", f"{subject} does not beat {rival}."
        if evaluation.model.mae < evaluation.baselines[best].mae:
            headline += " Its error is lower, but its estimates are nearly constant."
    elif evaluation.leads[best] is None:
        outcome, headline = "unclear", f"{subject} has a lower error than {rival}, but this may be chance."
        reasons.append(f"A confidence interval needs at least {FEWEST_SUBJECTS} test subjects with IDs.")
    else:
        outcome, headline = "unclear", f"{subject} does not beat {rival}, by more than chance."
    if (lead := evaluation.leads[best]) is not None:
        reasons.append(f"Its lead over {BASELINES[best][1]} is {_span(lead)}.")
    if outcome != "better" and evaluation.beats("mean"):
        reasons.append(f"It does beat {BASELINES['mean'][1]}.")
    reasons.append(_variation(evaluation))
    if evaluation.trees is not None and evaluation.trees.mae < evaluation.model.mae:
        headline += " Trees on pulse shape have a lower error than the model."
    if evaluation.coverage is not None and evaluation.coverage.percent < POOR_COVERAGE:
        headline += f" Its 90% intervals hold only {int(evaluation.coverage.percent)}% of the references."
    return Verdict(outcome, headline, " ".join(reasons), tuple(_findings(evaluation)))


def _findings(evaluation: Evaluation) -> Iterator[str]:
    if evaluation.change is not None:
        yield from _direction(evaluation.change, SIZE_EDGES[evaluation.target][0])
        yield _correlation(evaluation.change)
    if (trees := evaluation.trees) is not None:
        lead = evaluation.leads[TREES]
        gain = "" if lead is None else f" The model's lead over them is {_span(lead)}."
        yield f"Trees on pulse shape err by {trees.mae:.2f} mmHg.{gain}"
    if (combined := evaluation.combined) is not None:
        lead = evaluation.combined_lead
        gain = "" if lead is None else f" Its lead over demographics alone is {_span(lead)}."
        yield f"The model together with demographics errs by {combined.mae:.2f} mmHg.{gain}"
    if (coverage := evaluation.coverage) is not None:
        rest = f" That leaves out the {100 - coverage.given:.1f}% of the estimates that have none."
        yield (
            f"The 90% intervals, of ±{coverage.width / 2:.1f} mmHg, hold {coverage.percent:.1f}% of the references."
            + (rest if coverage.given < 100 else "")
        )


def _span(lead: Interval) -> str:
    return f"{lead[0]:+.1f} to {lead[1]:+.1f} mmHg (95% interval)"


def _variation(evaluation: Evaluation) -> str:
    if (change := evaluation.change) is not None and evaluation.stays_at_calibration:
        return (
            "Its estimates are nearly constant for each person: their change from calibration has a standard "
            f"deviation of {change.estimated_sd:.1f} mmHg, against {change.true_sd:.1f} for the true change."
        )
    spread = f"{evaluation.estimate_sd:.1f} mmHg, against {evaluation.reference_sd:.1f} for the references"
    how = "are nearly constant" if evaluation.nearly_constant else "vary"
    return f"Its estimates {how}: their standard deviation is {spread}."


def _direction(change: Change, least: float) -> Iterator[str]:
    if change.slope is not None:
        yield f"The slope of estimated against true change is {change.slope:+.2f}, where 1 is right and 0 is no change."
    if change.direction_percent is not None:
        yield (
            f"The direction is right for {change.direction_percent:.0f}% of the changes of {least} mmHg or more: "
            "{:,} of {:,} falls and {:,} of {:,} rises.".format(*change.falls, *change.rises)
        )


def _correlation(change: Change) -> str:
    if change.correlation is None:
        return "There is no within-person correlation, because the references or the estimates do not vary."
    interval = "" if change.interval is None else " ({:+.2f} to {:+.2f})".format(*change.interval)
    return f"The within-person correlation of estimated and true change is {change.correlation:+.2f}{interval}."


def _errors(evaluation: Evaluation) -> str:
    rivals, baselines = [], dict(evaluation.baselines)
    if "calibration" in baselines and baselines["calibration"].mae == baselines["mean"].mae:
        del baselines["mean"]  # For one person they are the same.
    for name, baseline in baselines.items():
        percent = evaluation.percent_of(name)
        share = "" if percent is None else f" (the model's is {percent:.1f}% of that)"
        rivals.append(f"{baseline.mae:.2f} for {BASELINES[name][1]}{share}")
    return f"Its mean absolute error is {evaluation.model.mae:.2f} mmHg, against {' and '.join(rivals)}."
