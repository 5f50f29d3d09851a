"""Estimating a pressure as a person's calibration plus a change from it.

A window has four *scores* in mmHg: SBP and DBP by its pulse shape, and by the network. Their level says little about
one person, so only their distance from the scores of that person's calibration windows is used.
"""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.pulse_shape import fit_trees, predict_trees

RIDGE_PENALTY = 1.0  # on standardised features, for each window
TREES, MOST_LEAVES = 30, 256
NEAR_SECONDS = 60.0  # Within about this time of a window, all readings weigh alike.
STRETCH = 2.0  # Intervals reach up to this many times the longest lag that was measured.
FAMILIAR = 2.5  # the root mean square of the features' distance from a training person's, in standard deviations
WIDEST = 0.5  # An interval that reaches further than this share of its estimate says nothing of the pressure.


def running_mean(values: np.ndarray, groups: Any, times: Any, before: float, after: float = 0.0) -> np.ndarray:
    """For each row, the mean of its group's rows from ``before`` seconds earlier to ``after`` seconds later."""
    times = np.asarray(times, dtype=float) - np.min(times)
    keys = times + pd.factorize(np.asarray(groups))[0] * (times.max() + before + after + 1)
    order = np.argsort(keys, kind="stable")
    sums = np.cumsum(np.vstack([np.zeros(values.shape[1]), values[order]]), axis=0)
    first, end = keys[order].searchsorted(keys - before - 1e-3), keys[order].searchsorted(keys + after + 1e-3)
    return (sums[end] - sums[first]) / (end - first)[:, None]


def smooth(scores: np.ndarray, windows: pd.DataFrame, seconds: float) -> np.ndarray:
    """Average each window's scores with those of its record's last ``seconds``. No later window is used."""
    return running_mean(scores, windows["record"], windows["start_s"], seconds)


def blend(scores: np.ndarray, network_share: float) -> np.ndarray:
    return (1 - network_share) * scores[..., :2] + network_share * scores[..., 2:]


@dataclass(frozen=True)
class ShapeModel:
    """The mean of a ridge regression and of trees, from the features of the pulse's shape to changes within people.

    Attributes:
        slopes: The regression's, for each feature and pressure.
        limits: The features' lowest and highest training values, beyond which it does not extrapolate.
        trees: As ``fit_trees`` gives them.
    """

    slopes: list[list[float]]
    limits: list[list[float]]
    trees: list[str]

    @classmethod
    def fit(cls, features: np.ndarray, pressures: np.ndarray, people: np.ndarray) -> Self:
        x, y = (values - group_means(values, people) for values in (features, pressures))
        spread = x.std(axis=0) + 1e-6
        x = x / spread
        slopes = np.linalg.solve(x.T @ x / len(x) + RIDGE_PENALTY * np.eye(x.shape[1]), x.T @ y / len(x))
        limits = [features.min(axis=0).tolist(), features.max(axis=0).tolist()]
        return cls((slopes / spread[:, None]).tolist(), limits, fit_trees(features, y, TREES, MOST_LEAVES))

    def scores(self, features: np.ndarray) -> np.ndarray:
        return (features.clip(*np.array(self.limits)) @ np.array(self.slopes) + predict_trees(self.trees, features)) / 2


def group_means(values: np.ndarray, groups: np.ndarray, among: Any = slice(None)) -> np.ndarray:
    """For each row, the mean of its group's rows ``among`` the chosen ones. NaN if there are none."""
    return pd.DataFrame(values[among], dtype=float).groupby(groups[among]).mean().reindex(groups).to_numpy(copy=True)


@dataclass(frozen=True)
class Rule:
    """What held-out windows have shown about a change, by the time since calibration. The default follows none.

    Attributes:
        network_share: The network's weight beside that of the pulse shape.
        lags: Rising times since calibration, in seconds.
        factors: At each lag, what the change of SBP and of DBP is multiplied by, from 0 to 1.
        half_widths: At each lag, how far the 90% interval reaches on each side. None if too little was held out.
    """

    network_share: float = 0.0
    lags: list[float] = field(default_factory=lambda: [1.0])
    factors: list[list[float]] = field(default_factory=lambda: [[0.0, 0.0]])
    half_widths: list[list[float]] | None = None

    def at(self, values: list[list[float]], lags: np.ndarray) -> np.ndarray:
        """``factors`` or ``half_widths`` at other lags. An unknown lag counts as the longest."""
        wanted = np.log1p(np.nan_to_num(lags, nan=self.lags[-1]))
        return np.column_stack([np.interp(wanted, np.log1p(self.lags), column) for column in np.transpose(values)])

    def follow(self, scores: np.ndarray, origins: np.ndarray, lags: np.ndarray) -> np.ndarray:
        """For each window, SBP, DBP and the half-widths of their intervals, which are NaN where they are unknown.

        Args:
            scores: The windows' smoothed scores, (windows, 4).
            origins: For each calibration its SBP, DBP and mean scores, (calibrations, 6). Nearer ones weigh more.
            lags: The seconds between each window and each calibration, or NaN.
        """
        weights = np.nan_to_num((lags + NEAR_SECONDS) ** -2.0)
        weights[~weights.any(axis=1)] = 1
        weights /= weights.sum(axis=1, keepdims=True)
        origin, lag = weights @ origins, np.where(weights > 0, weights * lags, 0).sum(axis=1)
        estimates = origin[:, :2] + self.at(self.factors, lag) * blend(scores - origin[:, 2:], self.network_share)
        if self.half_widths is None:
            return np.hstack([estimates, np.full_like(estimates, np.nan)])
        beyond = np.maximum(lag / self.lags[-1], 1)
        growth = np.where(beyond <= STRETCH, np.sqrt(beyond), np.nan)  # as that of a random walk
        return np.hstack([estimates, self.at(self.half_widths, lag) * growth[:, None]])


@dataclass(frozen=True)
class Person:
    """The calibration of someone whom the model was trained on.

    Attributes:
        origin: The mean SBP, DBP and scores of the training windows.
        age_s: From the mean of their times to the end of the last one.
        last: That window's digest.
        end: When it ended, in seconds since 1970, if that is known.
        identified: The person's name is a subject ID, and not a record's.
    """

    origin: list[float]
    age_s: float
    last: int = 0
    end: float | None = None
    identified: bool = False


@dataclass(frozen=True)
class ChangeModel:
    """Plain data that turns a network's outputs and a calibration into estimates.

    Attributes:
        shape: Gives the first two scores.
        smoothing_s: How far back a window's scores are averaged.
        cuff: The rule for a new calibration.
        familiar: If that rule was not tried on strangers, how much the features deviate between calibrations of one
            person, and then each training person's means. It holds only for pulses like theirs.
        own: The rule for ``people``.
        people: After a split by time, the calibrations of the training subjects.
    """

    shape: ShapeModel
    smoothing_s: float
    cuff: Rule
    familiar: list[list[float]] | None = None
    own: Rule = field(default_factory=Rule)
    people: dict[str, Person] = field(default_factory=dict)

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        shape, cuff, own = ShapeModel(**stored["shape"]), Rule(**stored["cuff"]), Rule(**stored["own"])
        people = {name: Person(**person) for name, person in stored["people"].items()}
        return cls(shape, stored["smoothing_s"], cuff, stored["familiar"], own, people)

    def exported(self) -> dict[str, Any]:
        """Without IDs, digests and dates. The model of one person keeps that calibration, and a cohort's keeps none."""
        person = self.named(None)
        return asdict(replace(self, people={"": Person(person.origin, person.age_s)} if person else {}))

    def scores(self, features: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.hstack([self.shape.scores(features), outputs])

    def rule_for(self, features: np.ndarray) -> Rule | None:
        """The rule for a new calibration on windows with these features. None if they are like no training person's."""
        return self.cuff if self._is_familiar(features.mean(axis=0, keepdims=True))[0] else None

    def follow(
        self,
        rule: Rule,
        windows: pd.DataFrame,
        features: np.ndarray,
        outputs: np.ndarray,
        origins: np.ndarray,
        lags: np.ndarray,
    ) -> tuple[np.ndarray, list[str]]:
        """``Rule.follow`` for one person's ``windows``, less the intervals that held-out data cannot support.

        The reasons for those that are missing come second.
        """
        found = rule.follow(smooth(self.scores(features, outputs), windows, self.smoothing_s), origins, lags)
        around = running_mean(features, windows["record"], windows["start_s"], NEAR_SECONDS, NEAR_SECONDS)
        longest = f"{STRETCH * rule.lags[-1] / 60:,.1f} min"
        causes = {
            "the pulse is unlike that of the training data": ~self._is_familiar(around),
            "too few reference readings were held out in training": np.full(len(found), rule.half_widths is None),
            "the time since calibration is unknown, and needs a date or a cuff reading": np.isnan(lags).all(axis=1),
            f"the calibration is over {longest} old, and needs a newer cuff reading": np.isnan(found[:, 2]),
            "the held-out errors at this time since calibration exceed half the pressure": (
                found[:, 2:] > WIDEST * found[:, :2]
            ).any(axis=1),
        }
        reasons = np.select(list(causes.values()), list(causes), "")
        found[reasons != "", 2:] = np.nan
        return found, [reason for reason in causes if reason in reasons]

    def _is_familiar(self, features: np.ndarray) -> np.ndarray:
        """Whether each row is near some training person's mean, so that the held-out errors apply to it."""
        if self.familiar is None:
            return np.ones(len(features), bool)
        spread, *means = np.array(self.familiar)
        return np.sqrt((((features[:, None] - means) / spread) ** 2).mean(axis=2)).min(axis=1) <= FAMILIAR

    def trained_on(self, digests: Collection[int]) -> Person | None:
        """The person whose calibration ended with one of these windows."""
        known = set(digests)
        return next((person for person in self.people.values() if person.last in known), None)

    def named(self, subject: str | None) -> Person | None:
        """The person with this ID. The model of a single person takes for theirs whatever has no ID."""
        if subject:
            return person if (person := self.people.get(subject)) and person.identified else None
        return next(iter(self.people.values())) if len(self.people) == 1 else None
