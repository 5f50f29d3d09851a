"""Finding windows that show the same moment, though one is shifted in time, rescaled or resampled.

Each beat is described by the wave that follows its steepest rise. One person's beats look alike, so likeness proves
nothing. A copy is much nearer to its original than any other beat is, several beats agree on the shift, and
the faint detail above the pulse's band is the same too.
"""

import numpy as np
import pandas as pd
from scipy.ndimage import map_coordinates, maximum_filter1d
from scipy.spatial import KDTree

from lightning_app.blood_pressure.cache import COPY, PreparedWindows

POINTS, SPAN_SECONDS = 16, 1.5  # of a beat's description, which has length 1
NEAR, CONTRAST = 0.04, 4  # A copy lies within NEAR, and the next beat CONTRAST times as far away.
MOST_COPIES = 7  # of one moment
FEWEST_BEATS = 3
MOST_BEATS = (
    400_000  # In larger data only each window's steepest beats are described, and short overlaps may be missed.
)
DETAIL = np.array([1.9, 2.9])  # times the pulse band's upper edge. There a sensor's noise outweighs the pulse.
SAME_DETAIL = 0.85  # a correlation
CHUNK = 2048


def find_copies(*entries: PreparedWindows) -> np.ndarray:
    """The pairs of windows that overlap, as ``COPY``. A second entry's windows count on from the first's."""
    preparation = entries[0].preparation
    seconds = preparation.samples / preparation.rate
    tables = [entry.table()[["record", "start_s"]] for entry in entries]
    starts = np.concatenate([table["start_s"] for table in tables])
    records = np.concatenate(
        [table["record"].cat.codes.to_numpy(np.int64) + (n << 32) for n, table in enumerate(tables)]
    )
    rows, times, shapes = _beats(entries, max(1, MOST_BEATS // len(starts)))
    times += starts[rows]
    # Windows that overlap within a record hold the same beats.
    order = np.lexsort((times, records[rows]))
    new = order[(np.diff(times[order], prepend=-np.inf) > 0.05) | (np.diff(records[rows[order]], prepend=-1) != 0)]
    first, second = (new[twins] for twins in _twins(shapes[new]))
    matches = pd.DataFrame({"ours": rows[first], "theirs": rows[second], "at": times[first]})
    matches = matches.assign(a=records[rows[first]], b=records[rows[second]], shift=times[second] - times[first])
    matches = matches.sort_values(["a", "b", "shift"])
    runs = (matches[["a", "b", "shift"]].diff().abs() > 0.03).any(axis=1).cumsum()
    pairs, rows_of = [], pd.Series(records).groupby(records).indices
    for _, run in matches[runs.map(runs.value_counts()) >= FEWEST_BEATS].groupby(runs):
        ours, theirs, shift = rows_of[run["a"].iloc[0]], rows_of[run["b"].iloc[0]], run["shift"].median()
        some = run[["ours", "theirs"]].drop_duplicates().to_numpy()[:16]
        if not _have_same_detail(
            entries, [(a, b, round((starts[a] + shift - starts[b]) * preparation.rate)) for a, b in some]
        ):
            continue
        # The copy may reach a little beyond its outermost beats that were found.
        ours = ours[(starts[ours] > run["at"].min() - 3 * seconds) & (starts[ours] < run["at"].max() + 3 * seconds)]
        near = KDTree(starts[theirs, None]).query_ball_point(starts[ours, None] + shift, seconds - 0.03)
        pairs += [(row, theirs[each], shift) for row, others in zip(ours, near, strict=True) for each in others]
    found = np.array(pairs, COPY)
    return found[found["first"] != found["second"]]


def _have_same_detail(entries: tuple[PreparedWindows, ...], pairs: list[tuple[int, int, int]]) -> bool:
    """Each of the ``pairs`` is two windows, and the sample of the second at which the first begins."""

    def wave(row: int) -> np.ndarray:
        entry, row = (entries[0], row) if row < entries[0].shape[0] else (entries[1], row - entries[0].shape[0])
        return entry.take(np.array([row]))[0, 0].astype(float)

    rate, correlations = entries[0].preparation.rate, []
    low, high = DETAIL * min(entries[0].preparation.high_hz, 8, rate / 6)
    for first, second, lag in pairs:
        ours, theirs = wave(first)[max(-lag, 0) :], wave(second)[max(lag, 0) :]
        if (length := min(len(ours), len(theirs))) > rate / 2:
            hz = np.fft.rfftfreq(length, 1 / rate)
            spectra = np.fft.rfft(np.stack([ours[:length], theirs[:length]]) * np.blackman(length))
            a, b = spectra[:, (hz >= low) & (hz <= high)]
            correlations.append(abs(np.vdot(a, b)) / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-30))
    return bool(correlations and np.median(correlations) > SAME_DETAIL)


def _beats(entries: tuple[PreparedWindows, ...], most: int) -> tuple[np.ndarray, ...]:
    """For up to ``most`` beats of each window: the window's row, the seconds into it, and the description."""
    rate, samples = entries[0].preparation.rate, entries[0].preparation.samples
    offsets = np.linspace(0, min(SPAN_SECONDS * rate, samples / 2), POINTS)
    found, before = [], 0
    for entry in entries:
        for first in range(0, entry.shape[0], CHUNK):
            waves = entry.take(np.arange(first, min(first + CHUNK, entry.shape[0])))[:, 0]
            slope = np.gradient(waves, axis=1)
            height = np.where(slope == maximum_filter1d(slope, max(3, round(0.6 * rate)), axis=1), slope, 0)
            height[:, :2] = height[:, samples - 2 - int(offsets[-1]) :] = 0
            least = np.sort(height, axis=1)[:, -min(most, samples), None]
            rows, at = np.nonzero((height > 0) & (height >= least))
            # The vertex of a parabola, since a shift need not be a whole number of samples.
            left, middle, right = (slope[rows, at + step] for step in (-1, 0, 1))
            at = at + (right - left) / np.maximum(2 * (2 * middle - left - right), 1e-12)
            shapes = map_coordinates(waves, np.broadcast_arrays(rows[:, None], at[:, None] + offsets), order=1)
            shapes -= shapes.mean(axis=1, keepdims=True)
            shapes /= np.maximum(np.linalg.norm(shapes, axis=1, keepdims=True), 1e-12)
            found.append((before + first + rows, at / rate, shapes))
        before += entry.shape[0]
    return tuple(np.concatenate(column) for column in zip(*found, strict=True))


def _twins(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of beats that are each other's copies, with the lower number first."""
    tree, pairs = KDTree(shapes), [np.empty((0, 2), int)]
    for first in range(0, len(shapes), CHUNK):
        distances, beats = tree.query(shapes[first : first + CHUNK], MOST_COPIES + 2, 0.5, 2, NEAR * CONTRAST)
        # The floor keeps rounding from telling the beats of an exactly periodic wave apart.
        distances = distances.clip(min=5e-4)
        ends = (distances[:, :-1] < NEAR) & (distances[:, 1:] >= CONTRAST * distances[:, :-1])
        rows, ranks = np.nonzero(np.cumsum(ends[:, ::-1], axis=1)[:, ::-1])
        pairs.append(np.column_stack([first + rows, beats[rows, ranks]]))
    ours, theirs = np.concatenate(pairs).T
    return ours[ours < theirs], theirs[ours < theirs]
