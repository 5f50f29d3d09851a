"""Dividing windows into training, validation and test data so that nothing leaks from one into another.

Each function takes a table with a row for each window, in recording order, and returns row numbers for each part.
"""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_app.errors import UserError

PARTS = ("train", "val", "test")
Parts = dict[str, np.ndarray]


def link_subjects(table: pd.DataFrame) -> np.ndarray:
    """A group number for each row. Subjects that share an identical signal, even through others, are one group."""
    subjects, names = pd.factorize(table["subject"])
    digests = table["digest"].to_numpy()
    order = np.argsort(digests)
    twins = np.flatnonzero(digests[order[1:]] == digests[order[:-1]])
    links = (subjects[order[twins]], subjects[order[twins + 1]])
    graph = coo_array((np.ones(len(twins)), links), shape=(len(names), len(names)))
    return connected_components(graph, directed=False)[1][subjects]


def split_by_group(
    groups: np.ndarray,
    val_split: float,
    test_split: float,
    seed: int,
    folds: int | None = None,
    fold: int = 0,
    unit: str = "subjects",
) -> Parts:
    """Give each group to one part. With ``folds``, fold ``fold`` tests and ``val_split`` is a share of the rest."""
    order = np.random.default_rng(seed).permutation(np.unique(groups))
    if folds:
        test = np.array_split(order, folds)[fold]
        rest = order[~np.isin(order, test)]
        validating = _count(val_split, len(rest))
    else:
        test, rest = np.split(order, [_count(test_split, len(order))])
        validating = _count(val_split, len(order))
    if len(rest) <= validating or len(order) < (folds or 0):
        asked = f"{folds} folds" if folds else f"test_split {test_split:g}"
        raise UserError(
            f"Too few {unit} to split: {len(order)} (those with identical signals count as one) cannot fill training "
            f"data, val_split {val_split:g} and {asked}. Add data, lower those options, or use --data.split time to "
            "calibrate to a person."
        )
    members = {"train": rest[validating:], "val": rest[:validating], "test": test}
    return {part: np.flatnonzero(np.isin(groups, members[part])) for part in PARTS}


def split_by_time(table: pd.DataFrame, val_split: float, test_split: float, window_seconds: float) -> Parts:
    """Each subject's earliest windows train, the next validate, and the latest test.

    A window is left out if it overlaps a window of an earlier part, or is identical to one.
    """
    records, starts = pd.factorize(table["record"])[0], table["start_s"].to_numpy()
    part_of = np.zeros(len(table), dtype=np.int8)
    for rows in table.groupby("subject", observed=True).indices.values():
        rows = rows[np.lexsort((starts[rows], records[rows]))]
        testing = min(_count(test_split, len(rows)), len(rows) - 1)
        validating = min(_count(val_split, len(rows)), len(rows) - 1 - testing)
        training = len(rows) - testing - validating
        part_of[rows] = np.repeat([0, 1, 2], [training, validating, testing])
        for boundary in (training, training + validating):
            earlier, later = rows[:boundary], rows[boundary:]
            last = earlier[part_of[earlier] >= 0][-1]
            overlaps = (records[later] == records[last]) & (starts[later] < starts[last] + window_seconds - 1e-6)
            part_of[later[overlaps]] = -1
    digests = table["digest"].to_numpy()
    for part in (1, 2):
        part_of[(part_of == part) & np.isin(digests, digests[(part_of >= 0) & (part_of < part)])] = -1
    parts = {name: np.flatnonzero(part_of == part) for part, name in enumerate(PARTS)}
    for name, share in (("val", val_split), ("test", test_split)):
        if share and not len(parts[name]):
            raise UserError(
                f"Too few windows to split by time: none of {len(table)} is left for {name}_split {share:g}. "
                "Give longer recordings, or a smaller --data.window_seconds."
            )
    return parts


def leaking_rows(table: pd.DataFrame, test: pd.DataFrame, by_subject: bool, same_ids: bool = True) -> np.ndarray:
    """Which rows of ``table`` must not be trained on, given separate ``test`` data.

    These are the signals that it also holds and, if ``by_subject``, all else from their subjects. With ``same_ids``
    a subject's ID means the same person in both tables.
    """
    leaks = np.isin(table["digest"], test["digest"])
    if not by_subject:
        return leaks
    if same_ids:
        leaks |= table["subject"].isin(test["subject"].unique()).to_numpy()
    groups = link_subjects(table)
    return np.isin(groups, groups[leaks])


def _count(share: float, total: int) -> int:
    return max(1, round(share * total)) if share else 0
