"""Finding windows that show the same moment, though one is shifted in time, rescaled or resampled.

Each beat is described by the wave that follows its steepest rise. One person's beats look alike, so likeness proves
nothing. A copy is much nearer to its original than any other beat is, several beats agree on the shift, and
the faint detail above the pulse's band is the same too.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import map_coordinates, maximum_filter1d
from scipy.spatial import KDTree

from lightning_app.blood_pressure.cache import COPY, PreparedWindows
from lightning_app.blood_pressure.pulse_shape import Waves
from lightning_app.blood_pressure.signals import Preparation

POINTS, SPAN_SECONDS = 16, 1.5  # of a beat's description, which has length 1
NEAR, CONTRAST = 0.04, 4  # A copy lies within NEAR, and the next beat CONTRAST times as far away.
MOST_COPIES = 7  # of one moment
FEWEST_BEATS = 3
# In larger data only each window's steepest beats are described, and short overlaps may be missed.
MOST_BEATS, MOST_STORED = 400_000, 60_000
DETAIL = np.linspace(1.9, 2.9, 8)  # times the pulse band's upper edge. There a sensor's noise outweighs the pulse.
SAME_DETAIL = 0.7  # the coherence of its phases
CHUNK = 2048
WINDOW = np.dtype([("record", "<i4"), ("start_s", "<f8"), ("seconds", "<f4"), ("digest", "<i8")])
# A beat lies `at_s` into the window `row`. The phases of its detail are in 256ths of a turn.
BEAT = np.dtype([("row", "<i4"), ("at_s", "<f4"), ("shape", "<f2", POINTS), ("phases", "u1", len(DETAIL))])

# Some windows: their `record`, `start_s` and `digest`, and the waveforms of the rows that the table's index names.
Source = tuple[pd.DataFrame, Waves]


@dataclass(frozen=True)
class Fingerprints:
    """Enough of some windows to know their moments again without their files.

    Attributes:
        windows: An array of ``WINDOW``.
        beats: An array of ``BEAT``.
        span_s: How long a stretch each beat describes.
        edge_hz: What ``DETAIL`` was multiplied by.
    """

    windows: np.ndarray
    beats: np.ndarray
    span_s: float
    edge_hz: float

    @classmethod
    def of(
        cls, sources: Sequence[Source], preparation: Preparation, most_beats: int, like: "Fingerprints | None" = None
    ) -> Self:
        """The windows of ``sources`` in turn, with their beats described as those of ``like`` are."""
        rate, seconds = preparation.rate, preparation.samples / preparation.rate
        span_s = like.span_s if like else min(SPAN_SECONDS, seconds / 2)
        edge_hz = like.edge_hz if like else min(preparation.high_hz, 8, rate / 6)
        windows, beats = np.zeros(sum(len(table) for table, _ in sources), WINDOW), [np.empty(0, BEAT)]
        most, before = max(1, most_beats // max(len(windows), 1)), 0
        for table, waves in sources:
            own = windows[before : before + len(table)]
            own["record"] = before + pd.factorize(table["record"])[0]
            own["start_s"], own["digest"] = table["start_s"], table["digest"]
            own["seconds"] = seconds + table.get("beyond_s", 0)
            for first in range(0, len(table) if span_s < seconds else 0, CHUNK):
                beats.append(_beats(waves(table.index[first : first + CHUNK].to_numpy()), rate, most, span_s, edge_hz))
                beats[-1]["row"] += before + first
            before += len(table)
        return cls(windows, np.concatenate(beats), span_s, edge_hz)

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        windows, beats = (base64.b64decode(stored[key]) for key in ("windows", "beats"))
        return cls(np.frombuffer(windows, WINDOW), np.frombuffer(beats, BEAT), stored["span_s"], stored["edge_hz"])

    def stored(self) -> dict[str, Any]:
        return vars(self) | {key: base64.b64encode(vars(self)[key].tobytes()).decode() for key in ("windows", "beats")}

    def repeated_in(self, source: Source, preparation: Preparation) -> np.ndarray:
        """Whether each window of ``source`` shares a moment with one of these."""
        other, count = self.of([source], preparation, MOST_BEATS, like=self), len(self.windows)
        repeated = np.isin(other.windows["digest"], self.windows["digest"])
        other.windows["record"] += count
        other.beats["row"] += count
        both = replace(self, windows=np.r_[self.windows, other.windows], beats=np.r_[self.beats, other.beats])
        copies = _overlaps(both, count)
        repeated[copies["second"][(copies["first"] < count) & (copies["second"] >= count)] - count] = True
        return repeated


def source_of(entry: PreparedWindows, table: pd.DataFrame) -> Source:
    return table, lambda rows: entry.take(rows)[:, 0]


def thinned(table: pd.DataFrame, step: int) -> pd.DataFrame:
    """Every ``step``-th window, which stands for the skipped ones of its record: they end ``beyond_s`` after it."""
    last = table.groupby([np.arange(len(table)) // step, "record"], observed=True)["start_s"].transform("max")
    return table.assign(beyond_s=last - table["start_s"]).iloc[::step]


def find_copies(*entries: PreparedWindows) -> np.ndarray:
    """The pairs of windows that overlap, as ``COPY``. A second entry's windows count on from the first's."""
    sources = [source_of(entry, entry.table()[["record", "start_s", "digest"]]) for entry in entries]
    found = Fingerprints.of(sources, entries[0].preparation, MOST_BEATS)
    return _overlaps(found, len(found.windows))


def _overlaps(found: Fingerprints, sought: int) -> np.ndarray:
    """The copies of the first ``sought`` windows, as ``COPY``."""
    windows, beats = found.windows, found.beats
    starts, records = windows["start_s"], windows["record"][beats["row"]]
    times, lengths = starts[beats["row"]] + beats["at_s"], windows["seconds"].astype(float)
    middles = (starts + lengths / 2)[:, None]
    # Windows that overlap within a record hold the same beats.
    order = np.lexsort((times, records))
    new = order[(np.diff(times[order], prepend=-np.inf) > 0.05) | (np.diff(records[order], prepend=-1) != 0)]
    twins = _twins(beats["shape"][new].astype(float), int((beats["row"][new] < sought).sum()))
    first, second = (new[each] for each in twins)
    matches = pd.DataFrame({"ours": first, "theirs": second, "at": times[first]})
    matches = matches.assign(a=records[first], b=records[second], shift=times[second] - times[first])
    matches = matches.sort_values(["a", "b", "shift"])
    runs = (matches[["a", "b", "shift"]].diff().abs() > 0.03).any(axis=1).cumsum()
    pairs, rows_of = [], pd.Series(windows["record"]).groupby(windows["record"]).indices
    for _, run in matches[runs.map(runs.value_counts()) >= FEWEST_BEATS].groupby(runs):
        if _coherence(found, run.nsmallest(16, "at")) < SAME_DETAIL:
            continue
        ours, theirs, shift = rows_of[run["a"].iloc[0]], rows_of[run["b"].iloc[0]], run["shift"].median()
        margin = 3 * lengths[ours].max()  # The copy may reach a little beyond its outermost beats that were found.
        ours = ours[(starts[ours] > run["at"].min() - margin) & (starts[ours] < run["at"].max() + margin)]
        reach = (lengths[ours] + lengths[theirs[0]]) / 2 - 0.03
        near = KDTree(middles[theirs]).query_ball_point(middles[ours] + shift, reach)
        pairs += [(row, theirs[each], shift) for row, others in zip(ours, near, strict=True) for each in others]
    copies = np.array(pairs, COPY)
    return copies[copies["first"] != copies["second"]]


def _coherence(found: Fingerprints, matches: pd.DataFrame) -> float:
    """How well the beats' details agree under one shift. Aligned one by one, a steady pulse's harmonics would agree."""
    turns = (found.beats["phases"][matches["ours"]] - found.beats["phases"][matches["theirs"]]) / 256
    turns += np.outer(matches["shift"] - matches["shift"].median(), DETAIL * found.edge_hz)
    return float(abs(np.exp(2j * np.pi * turns).mean()))


def _beats(waves: np.ndarray, rate: float, most: int, span_s: float, edge_hz: float) -> np.ndarray:
    """Up to ``most`` beats of each waveform, as ``BEAT``."""
    samples, length = waves.shape[1], int(span_s * rate)
    slope = np.gradient(waves, axis=1)
    height = np.where(slope == maximum_filter1d(slope, max(3, round(0.6 * rate)), axis=1), slope, 0)
    height[:, :2] = height[:, max(samples - 2 - length, 0) :] = 0
    least = np.sort(height, axis=1)[:, -min(most, samples), None]
    rows, at = np.nonzero((height > 0) & (height >= least))
    # The vertex of a parabola, since a shift need not be a whole number of samples.
    left, middle, right = (slope[rows, at + step] for step in (-1, 0, 1))
    fraction = (right - left) / np.maximum(2 * (2 * middle - left - right), 1e-12)
    places = (at + fraction)[:, None] + np.linspace(0, span_s * rate, POINTS)
    shapes = map_coordinates(waves, np.broadcast_arrays(rows[:, None], places), order=1)
    shapes -= shapes.mean(axis=1, keepdims=True)
    # Only the detail's phases count, since the band-pass leaves little of its higher frequencies.
    cycles = DETAIL * edge_hz / rate
    taper = np.hanning(length) ** 3  # A plainer one would let the pulse leak into the detail.
    basis = taper[:, None] * np.exp(-2j * np.pi * np.outer(np.arange(length), cycles))
    spectra = sliding_window_view(waves, length, axis=1)[rows, at] @ basis.astype(np.complex64)
    beats = np.empty(len(rows), BEAT)
    beats["row"], beats["at_s"] = rows, (at + fraction) / rate
    beats["shape"] = shapes / np.maximum(np.linalg.norm(shapes, axis=1, keepdims=True), 1e-12)
    beats["phases"] = np.round(256 * (np.angle(spectra) / (2 * np.pi) + np.outer(fraction, cycles))) % 256
    return beats


def _twins(shapes: np.ndarray, sought: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of beats that are each other's copies, with the lower number first and below ``sought``."""
    tree, pairs = KDTree(shapes), [np.empty((0, 2), int)]
    for first in range(0, sought, CHUNK):
        distances, beats = tree.query(shapes[:sought][first : first + CHUNK], MOST_COPIES + 2, 0.5, 2, NEAR * CONTRAST)
        # The floor keeps rounding from telling the beats of an exactly periodic wave apart.
        distances = distances.clip(min=5e-4)
        ends = (distances[:, :-1] < NEAR) & (distances[:, 1:] >= CONTRAST * distances[:, :-1])
        rows, ranks = np.nonzero(np.cumsum(ends[:, ::-1], axis=1)[:, ::-1])
        pairs.append(np.column_stack([first + rows, beats[rows, ranks]]))
    ours, theirs = np.concatenate(pairs).T
    return ours[ours < theirs], theirs[ours < theirs]
