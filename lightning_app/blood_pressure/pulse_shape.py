"""Features of the median beat and randomised trees on them, as the field used before networks.

A checkpoint keeps the trees as plain data. They depend on the features, so a change to those needs a new version of
``Provenance`` and of the export's metadata.
"""

import base64
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d, map_coordinates, maximum_filter1d

# Gives the prepared waveforms of some rows of a table, as (rows, time).
Waves = Callable[[np.ndarray], np.ndarray]

MOST_WINDOWS = 4000  # to fit on, so that the trees take about a second however much data there is
TREES, MOST_LEAVES, SMALLEST_LEAF = 60, 64, 5
CHUNK = 1024  # windows in memory at a time
# Where a beat is sampled, from its steepest rise: in shares of its period, and in seconds.
PHASES = np.linspace(-0.15, 0.8, 20)
DELAYS = np.linspace(-0.08, 0.4, 16)
NODE = np.dtype([("feature", "<i2"), ("threshold", "<f4"), ("left", "<i2"), ("right", "<i2"), ("value", "<f4", 2)])


def features(waves: np.ndarray, rate: float) -> np.ndarray:
    """For each waveform: its period, its median beat with that beat's widths, slope and curvature, and its moments."""
    wave = _standardise(gaussian_filter1d(waves.astype(float), 0.01 * rate, axis=1))
    slope = _standardise(np.gradient(wave, axis=1))
    curvature = _standardise(np.gradient(slope, axis=1))
    steepest = slope == maximum_filter1d(slope, max(3, round(0.6 * rate)), axis=1)
    rows, rises = np.nonzero(steepest & (slope >= 0.4 * slope.max(axis=1, keepdims=True)))

    def median_by_row(values: np.ndarray) -> np.ndarray:
        return pd.DataFrame(values).groupby(rows).median().reindex(range(len(wave))).to_numpy()

    def median_beat(signal: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        places = np.broadcast_arrays(rows[:, None], rises[:, None] + offsets)
        return np.nan_to_num(median_by_row(map_coordinates(signal, places, order=1, cval=np.nan)))

    intervals = np.where(np.diff(rows, prepend=-1) == 0, np.diff(rises, prepend=0), np.nan)
    period = np.nan_to_num(median_by_row(intervals), nan=rate)
    beat = median_beat(wave, period[rows] * PHASES)
    beat = (beat - beat.min(axis=1, keepdims=True)) / np.maximum(np.ptp(beat, axis=1, keepdims=True), 1e-9)
    widths = [(beat > height).mean(axis=1) for height in (0.25, 0.5, 0.75)]
    derivatives = [median_beat(signal, DELAYS * rate) for signal in (slope, curvature)]
    moments = [
        (signal * signal * factor).mean(axis=1) for signal in (wave, slope, curvature) for factor in (signal, signal**2)
    ]
    return np.column_stack([period / rate, beat, *widths, *derivatives, *moments]).astype(np.float32)


def spread_rows(count: int) -> np.ndarray:
    """At most ``MOST_WINDOWS`` of so many rows, evenly spread."""
    return np.unique(np.linspace(0, count - 1, MOST_WINDOWS).round().astype(int))


def fit_trees(x: np.ndarray, pressures: np.ndarray, trees: int = TREES, leaves: int = MOST_LEAVES) -> list[str]:
    """Trees from the features ``x`` to the (SBP, DBP) ``pressures``. Each is an array of ``NODE`` in base64."""
    from sklearn.ensemble import ExtraTreesRegressor  # Here, because it takes long to import.

    rows = spread_rows(len(x))
    forest = ExtraTreesRegressor(
        trees, max_leaf_nodes=leaves, min_samples_leaf=SMALLEST_LEAF, max_features=0.5, random_state=0
    )
    return [_pack(estimator.tree_) for estimator in forest.fit(x[rows], pressures[rows]).estimators_]


def predict_trees(trees: list[str], x: np.ndarray) -> np.ndarray:
    """(SBP, DBP) for each row of the features ``x``."""
    rows, total = np.arange(len(x)), np.zeros((len(x), 2))
    for tree in trees:
        nodes, at = np.frombuffer(base64.b64decode(tree), NODE), np.zeros(len(x), dtype=int)
        for _ in nodes:  # No path is longer than the tree.
            here = nodes[at]
            if (leaves := here["left"] < 0).all():
                break
            goes_left = x[rows, here["feature"]] <= here["threshold"]
            at = np.where(leaves, at, np.where(goes_left, here["left"], here["right"]))
        total += nodes["value"][at]
    return total / len(trees)


def features_of(waves: Waves, rows: np.ndarray, rate: float) -> np.ndarray:
    return np.concatenate([features(waves(rows[first : first + CHUNK]), rate) for first in range(0, len(rows), CHUNK)])


def _pack(tree: Any) -> str:
    nodes = np.empty(tree.node_count, NODE)
    nodes["feature"], nodes["threshold"], nodes["value"] = tree.feature, tree.threshold, tree.value[:, :, 0]
    nodes["left"], nodes["right"] = tree.children_left, tree.children_right
    return base64.b64encode(nodes.tobytes()).decode()


def _standardise(waves: np.ndarray) -> np.ndarray:
    centred = waves - waves.mean(axis=1, keepdims=True)
    return centred / np.maximum(centred.std(axis=1, keepdims=True), 1e-12)
