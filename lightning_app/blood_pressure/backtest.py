"""Fitting the model of change, and finding out on held-out windows how far it can be trusted.

Neighbouring windows err together, and a short validation stretch may be a calm one. So each fifth of the training
windows is held out in turn as well, and errors are measured between pairs of windows, by the time between them.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from lightning_app.blood_pressure.baselines import TARGETS, calibration_means
from lightning_app.blood_pressure.change_model import (
    ChangeModel,
    Person,
    Rule,
    ShapeModel,
    blend,
    group_means,
    running_mean,
    smooth,
)
from lightning_app.blood_pressure.held_out import LEVEL
from lightning_app.blood_pressure.provenance import Network, unidentified, waves_of
from lightning_app.blood_pressure.pulse_shape import MOST_WINDOWS, features_of
from lightning_app.blood_pressure.resampling import FEWEST_SUBJECTS
from lightning_app.blood_pressure.splits import reading_groups

FOLDS, VALIDATION_BLOCKS = 5, 4
# Of these choices the first stands, unless held-out windows show another to be clearly better.
SHARES = (1 / 3, 0.0, 2 / 3, 1.0)  # of the network
SMOOTHED_WINDOWS = (5, 1)
LEAST_FACTOR = 0.1  # A smaller one cannot lower the error noticeably, and only adds noise.
LEAST_SPREAD = 0.05  # of a feature. In a short recording some never vary, and a beat's widths have steps of this size.
FEWEST_READINGS, FEWEST_PAIRS = 20, 20  # for any interval, and at one lag
SHORTEST_LAG = 30.0  # seconds. Lags are grouped by doublings of it.
# Bounds on the work for large data: each person gives runs of windows, and some of those stand for cuff readings.
RUN, FEWEST_RUNS, MOST_PEOPLE, MOST_ANCHORS = 8, 6, 200, 60


def sample(table: pd.DataFrame, by: str = "subject") -> np.ndarray:
    """Positions of the rows of ``table``: all, or in large data evenly spread runs from each value of ``by``."""
    times = table["time_s" if by == "subject" else "start_s"].to_numpy()
    groups = list(table.groupby(by, observed=True).indices.values())
    groups = groups if by == "subject" else groups[:: len(groups) // MOST_PEOPLE + 1]
    runs, chosen = max(FEWEST_RUNS, MOST_WINDOWS // RUN // max(len(groups), 1)), [np.empty(0, int)]
    for rows in groups:
        firsts = np.linspace(0, max(len(rows) - RUN, 0), runs).astype(int)
        places = np.unique(np.minimum(firsts[:, None] + np.arange(RUN), len(rows) - 1))
        chosen.append(rows[np.argsort(times[rows], kind="stable")][places])
    return np.concatenate(chosen)


class Backtest:
    """What does not depend on the network, done once for a fit. ``data`` is a ``WindowData`` with ``waves``."""

    def __init__(self, data: Any, rows: pd.DataFrame) -> None:
        self.rows, self.preparation, self.by_time = rows, data.preparation, data.split == "time"
        self.train, self.series = (rows["part"] == "train").to_numpy(), pd.factorize(rows["series"])[0]
        self.pressures = rows[list(TARGETS)].to_numpy(float)
        self.features = self._by_part(
            lambda part, at: features_of(partial(data.waves, part), at, self.preparation.rate)
        )
        self.shape = self._fit(self.train)
        self.scores = self.shape.scores(self.features)
        self.people = _people(data) if self.by_time else {}
        # Under a split by time each window is held out once, and counts with the others of its stretch of time.
        self.held = np.ones(len(rows), bool) if self.by_time else ~self.train
        self.blocks = (
            pd.factorize(rows["subject"])[0] * (FOLDS + VALIDATION_BLOCKS) + rows["block"].to_numpy() * self.by_time
        )
        self.pairs = _Pairs.among(rows, self.series, self.held)
        self.origin, self.change = self._cross_validate()
        lengths = [(count - 1) * self.preparation.window_seconds for count in SMOOTHED_WINDOWS]
        self.smoothing_s = self._choose({each: smooth(self.change, rows, each) for each in lengths}, self.held)
        self.final_scores, self.familiar, self.strangers = self.scores, None, None
        if self.by_time and not self.train.all():
            # The choices rest on the scores above. The model that is kept also learns from the most recent windows.
            self.shape = self._fit(self.held)
            self.final_scores = self.shape.scores(self.features)
        if len(self.people) >= FEWEST_SUBJECTS:
            scores = np.empty_like(self.scores)
            for fold in range(FOLDS):
                held = self.series % FOLDS == fold
                scores[held] = self._fit(self.train & ~held).scores(self.features[held])
            self.strangers = self._cuff_rule(scores, 0.0, self.series)
        elif self.by_time:
            means = group_means(self.features, self.series)
            spread = (self._around(self.features) - means).std(axis=0).clip(min=LEAST_SPREAD)
            self.familiar = [spread.tolist(), *np.unique(means, axis=0).tolist()]

    @classmethod
    def of(cls, data: Any) -> Self | None:
        """None where nothing could show whether a change is followed."""
        by_time = data.split == "time"
        tables = {part: data.table(part) for part in ("train", "val")}
        if waves_of(data, "train") is None or (by_time and "time_s" not in tables["train"]):
            return None
        if not by_time:
            varies = tables["val"].groupby("record")["sbp"].transform("nunique") > 1
            if tables["val"]["subject"][varies].nunique() < FEWEST_SUBJECTS:
                return None
        pieces = []
        for part, table in tables.items():
            # Without a split by time nothing is known of the time between a person's records.
            series, time = ("subject", "time_s") if by_time else ("record", "start_s")
            rows = table.assign(row=table.index, part=part, series=table[series], time=table[time])
            rows = rows.assign(reading=reading_groups(table) + (part == "val") * len(tables["train"]))
            rows = rows.iloc[sample(table, series)]
            progress = rows.groupby("series").cumcount() / rows.groupby("series")["row"].transform("size")
            blocks = progress * FOLDS if part == "train" else FOLDS + progress * VALIDATION_BLOCKS
            pieces.append(rows.assign(block=blocks.astype(int)))
        return cls(data, pd.concat([piece for piece in pieces if len(piece)], ignore_index=True))

    def model(self, network: Network | None = None) -> ChangeModel:
        """The model of change for this network. Without one, or without validation data, the shape works alone."""
        scores, share = np.hstack([self.scores, np.zeros_like(self.scores)]), 0.0
        if network is not None and not self.train.all():
            outputs = self._by_part(network, self.held)
            if not np.isfinite(outputs).all():
                return self.model()
            scores[self.held, 2:] = outputs
            changes = self._smooth(scores - self._calibration(scores))
            share = self._choose({each: blend(changes, each) for each in SHARES}, ~self.train)
        # The network has seen the training windows, so there the pulse shape stands for both.
        change = np.where(self.train[:, None], self.change, blend(scores - self._calibration(scores), share))
        cuff = self.strangers or self._cuff_rule(self.origin + change, share, self.blocks)
        if not self.by_time:
            return ChangeModel(self.shape, self.smoothing_s, cuff)
        factor = _factor(self._smooth(change), self.pressures - self.origin, self.blocks, ~self.train)
        own = Rule(share, self.pairs.lags, [factor] * len(self.pairs.lags))
        estimates = self._smooth(self.origin + change)
        own = replace(own, half_widths=self.pairs.half_widths(own, *self._pair_changes(estimates, estimates)))
        scores[:, :2] = self.final_scores
        means = pd.DataFrame(scores[self.train]).groupby(self.rows["subject"][self.train].astype(str).to_numpy()).mean()
        people = {
            name: replace(each, origin=each.origin + means.loc[name].tolist()) for name, each in self.people.items()
        }
        return ChangeModel(self.shape, self.smoothing_s, cuff, self.familiar, own, people)

    def _cross_validate(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's pressure at calibration, and its change by a shape model that has not seen the window."""
        origin, change = self._calibration(self.pressures), self.scores - self._calibration(self.scores)
        for fold in range(FOLDS) if self.by_time else ():
            held = self.train & (self.rows["block"] == fold).to_numpy()
            if held.any() and (rest := self.train & ~held).any():
                scores = self._fit(rest).scores(self.features)
                origin[held] = group_means(self.pressures, self.series, rest)[held]
                change[held] = (scores - group_means(scores, self.series, rest))[held]
        # Someone with a single training window has nothing to be held out against.
        return np.where(np.isnan(origin), self.pressures, origin), np.nan_to_num(change)

    def _choose(self, changes: dict[float, np.ndarray], rows: np.ndarray) -> float:
        """The key of the first of these estimated changes, unless another errs less by a t-test over the blocks."""
        true = (self.pressures - self.origin)[rows]
        errors = pd.DataFrame(
            {key: np.abs(true - _slope(x[rows], true) * x[rows]).sum(axis=1) for key, x in changes.items()}
        )
        gains = errors.rsub(errors.iloc[:, 0], axis=0).groupby(self.blocks[rows]).sum()
        return float((gains.mean() - stdtrit(len(gains) - 1, 0.975) * gains.sem()).fillna(0).idxmax())

    def _cuff_rule(self, estimates: np.ndarray, share: float, blocks: np.ndarray) -> Rule:
        """As if the reference of one window were a cuff reading, with a factor for each lag."""
        pairs, (x, y) = self.pairs, self._pair_changes(self._around(estimates), self._smooth(estimates))
        factors = [_factor(x[at], y[at], blocks[pairs.later[at]], ~self.train[pairs.later[at]]) for at in pairs.groups]
        rule = Rule(share, pairs.lags, np.repeat(factors, 2, axis=0).tolist()) if factors else Rule()
        return replace(rule, half_widths=pairs.half_widths(rule, x, y))

    def _pair_changes(self, at_anchor: np.ndarray, at_later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The estimated and the true change within each pair, given each window's estimate for either role."""
        anchor, later = self.pairs.anchor, self.pairs.later
        return at_later[later] - at_anchor[anchor], self.pressures[later] - self.pressures[anchor]

    def _around(self, values: np.ndarray) -> np.ndarray:
        """The mean of the windows that a cuff reading at each window would stand for."""
        reach = self.preparation.cuff_seconds
        return running_mean(values, self.rows["record"], self.rows["start_s"], reach, reach)

    def _by_part(self, compute: Network, chosen: Any = slice(None)) -> np.ndarray:
        parts = self.rows[chosen].groupby("part", sort=False)["row"]
        return np.concatenate([compute(part, rows.to_numpy()) for part, rows in parts])

    def _fit(self, rows: np.ndarray) -> ShapeModel:
        return ShapeModel.fit(self.features[rows], self.pressures[rows], self.series[rows])

    def _calibration(self, values: np.ndarray) -> np.ndarray:
        """The mean of each person's training windows, or without a split by time of each record."""
        return group_means(values, self.series, self.train if self.by_time else slice(None))

    def _smooth(self, values: np.ndarray) -> np.ndarray:
        return smooth(values, self.rows, self.smoothing_s)


@dataclass(frozen=True)
class _Pairs:
    """Held-out windows of one person, ``lag`` seconds apart, that different readings label.

    Attributes:
        groups: The positions of the pairs of similar lag.
        lags: Each group's shortest and longest lag, in turn.
        independent: For each group, how many stretches of its lag fit side by side into the people's time.
        readings: How many readings the pairs rest on.
    """

    anchor: np.ndarray
    later: np.ndarray
    lag: np.ndarray
    groups: list[np.ndarray]
    lags: list[float]
    independent: np.ndarray
    readings: int

    @classmethod
    def among(cls, rows: pd.DataFrame, series: np.ndarray, held: np.ndarray) -> Self:
        times, readings, found = rows["time"].to_numpy(), rows["reading"].to_numpy(), []
        people = pd.Series(np.flatnonzero(held)).groupby(series[held])
        most = int(np.clip(MOST_WINDOWS // len(people), 2, MOST_ANCHORS))
        for _, own in people:
            found.append(np.reshape(np.meshgrid(own.iloc[:: len(own) // most + 1], own), (2, -1)))
        anchor, later = np.hstack(found)
        apart = (times[later] > times[anchor]) & (readings[later] != readings[anchor])
        anchor, later = anchor[apart], later[apart]
        lag = times[later] - times[anchor]
        groups = pd.Series(lag).groupby(np.log2(np.maximum(lag / SHORTEST_LAG, 1)).astype(int)).indices
        kept = [group for _, group in sorted(groups.items()) if len(group) >= FEWEST_PAIRS]
        lags = [float(edge(lag[group])) for group in kept for edge in (np.min, np.max)] or [1.0]
        spans = pd.Series(times[held]).groupby(series[held]).agg(np.ptp)
        fitting = [(1 + spans[np.unique(series[later[group]])] / np.median(lag[group])).sum() for group in kept]
        return cls(anchor, later, lag, kept, lags, np.array(fitting), len(np.unique(readings[np.r_[anchor, later]])))

    def half_widths(self, rule: Rule, estimated: np.ndarray, true: np.ndarray) -> list[list[float]] | None:
        """The errors' quantile at each lag, which never falls with time.

        Thousands of pairs may show only two or three separate hours. So it is widened as Student's t widens a normal
        interval whose deviation is estimated from that few values.
        """
        if self.readings < FEWEST_READINGS or not self.groups:
            return None
        errors = np.abs(true - rule.at(rule.factors, self.lag) * estimated)
        quantiles = np.maximum.accumulate([np.quantile(errors[group], LEVEL, axis=0) for group in self.groups])
        widening = stdtrit(self.independent, (1 + LEVEL) / 2) / ndtri((1 + LEVEL) / 2)
        return np.maximum.accumulate(quantiles * widening[:, None]).repeat(2, axis=0).tolist()


def _slope(estimated: np.ndarray, true: np.ndarray) -> np.ndarray:
    return ((estimated * true).sum(axis=0) / ((estimated**2).sum(axis=0) + 1e-9)).clip(0, 1)


def _factor(estimated: np.ndarray, true: np.ndarray, blocks: np.ndarray, validating: np.ndarray) -> list[float]:
    """The slope of true on estimated change, shrunk by its variance between ``blocks`` as James and Stein do.

    The validation windows are the only ones that follow all of the training, so their slope is its upper limit.
    """
    squares = (estimated**2).sum(axis=0) + 1e-9
    slope = np.maximum((estimated * true).sum(axis=0) / squares, 1e-9)
    scatter = pd.DataFrame(estimated * (true - slope * estimated)).groupby(blocks).sum()
    variance = (len(scatter) * scatter.var() / squares**2).fillna(np.inf).to_numpy()
    limit = _slope(estimated[validating], true[validating]) if validating.any() else 1
    factor = np.minimum(slope * (1 - variance / slope**2), limit)
    return np.where(factor >= LEAST_FACTOR, factor, 0.0).tolist()


def _people(data: Any) -> dict[str, Person]:
    """The training subjects' calibrations, as yet without their scores."""
    train, nameless, people = data.table("train"), unidentified(data), {}
    means = calibration_means(train)
    for name, own in train.groupby("subject"):
        last = own.loc[own["time_s"].idxmax()]
        end = float(last["time_s"]) + data.preparation.window_seconds
        dated = end if last["clock"] == "dates" else None
        age = end - float(own["time_s"].mean())
        people[str(name)] = Person(means[str(name)], age, int(last["digest"]), dated, name not in nameless)
    return people
