"""What the figures mean, in plain words."""

from dataclasses import dataclass
from typing import Literal

from lightning_app.blood_pressure.baselines import BASELINES
from lightning_app.blood_pressure.statistics import FEWEST_SUBJECTS, Evaluation


@dataclass(frozen=True)
class Verdict:
    """A headline for one target, and the sentences that support it."""

    outcome: Literal["better", "unclear", "worse"]
    headline: str
    reasons: str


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
    elif evaluation.leads[best] is None:
        outcome, headline = "unclear", f"{subject} has a lower error than {rival}, but this may be chance."
        reasons.append(f"Telling takes at least {FEWEST_SUBJECTS} test subjects with IDs.")
    else:
        outcome, headline = "unclear", f"{subject} does not beat {rival}, by more than chance."
    if (lead := evaluation.leads[best]) is not None:
        reasons.append(f"Its lead over {BASELINES[best][1]} is {lead[0]:+.1f} to {lead[1]:+.1f} mmHg (95% interval).")
    if outcome != "better" and evaluation.beats("mean"):
        reasons.append(f"It does beat {BASELINES['mean'][1]}.")
    spread = f"{evaluation.estimate_sd:.1f} mmHg, against {evaluation.reference_sd:.1f} for the references"
    if evaluation.nearly_constant:
        reasons.append(f"Its estimates are nearly constant: their standard deviation is {spread}.")
    else:
        reasons.append(f"Its estimates vary: their standard deviation is {spread}.")
    return Verdict(outcome, headline, " ".join(reasons))


def _errors(evaluation: Evaluation) -> str:
    rivals = []
    for name, baseline in evaluation.baselines.items():
        percent = evaluation.percent_of(name)
        share = "" if percent is None else f" (the model's is {percent:.1f}% of that)"
        rivals.append(f"{baseline.mae:.2f} for {BASELINES[name][1]}{share}")
    return f"Its mean absolute error is {evaluation.model.mae:.2f} mmHg, against {' and '.join(rivals)}."
