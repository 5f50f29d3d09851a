"""Dividing windows into training, validation and test data so that nothing leaks from one into another.

Each function takes a table with a row for each window, in recording order, and returns row numbers for each part.
Where the table has them, ``time_s`` orders a person's windows, and ``reading`` says what labels each. ``copies``
pairs the rows that overlap in time, although their records or their starts do not say so.
"""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lightning_app.blood_pressure.cache import COPY
from lightning_app.blood_pressure.recordings import FROM_TABLE, FROM_WAVEFORM
from lightning_app.errors import UserError

PARTS = ("train", "val", "test")
Parts = dict[str, np.ndarray]
NO_COPIES = np.empty(0, COPY)


def link_subjects(table: pd.DataFrame, copies: np.ndarray = NO_COPIES) -> np.ndarray:
    """A group number for each row. Subjects that share a signal, even through others, are one group."""
    subjects, names = pd.factorize(table["subject"])
    digests = table["digest"].to_numpy()
    order = np.argsort(digests)
    twins = np.flatnonzero(digests[order[1:]] == digests[order[:-1]])
    links = (subjects[np.r_[order[twins], copies["first"]]], subjects[np.r_[order[twins + 1], copies["second"]]])
    graph = coo_array((np.ones(len(links[0])), links), shape=(len(names), len(names)))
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
            f"Too few {unit} to split: {len(order)} (those that share a signal count as one) cannot fill training "
            f"data, val_split {val_split:g} and {asked}. Add data, lower those options, or use --data.split time to "
            "calibrate to a person."
        )
    members = {"train": rest[validating:], "val": rest[:validating], "test": test}
    return {part: np.flatnonzero(np.isin(groups, members[part])) for part in PARTS}


def split_by_time(
    table: pd.DataFrame, val_split: float, test_split: float, window_seconds: float, count_readings: bool = True
) -> Parts:
    """Each subject's earliest readings train, the next validate, and the latest test.

    A cuff reading counts once, with all the windows that it labels. A pressure waveform gives each window a reading of
    its own. A window is left out if it overlaps a window of an earlier part, is identical to one, or shares its
    reading. Without ``count_readings`` the shares are of the windows, which leaves out more, and may leave no
    validation data.
    """
    records, starts = pd.factorize(table["record"])[0], table["start_s"].to_numpy()
    order = np.lexsort((starts, table.get("time_s", records)))
    readings = np.empty(len(table), dtype=np.int64)
    part_of = np.zeros(len(table), dtype=np.int8)
    for positions in table[["subject"]].iloc[order].groupby("subject", observed=True).indices.values():
        rows = order[positions]
        own = _number_readings(table.iloc[rows])
        readings[rows] = rows[own]
        units = np.cumsum(np.diff(own, prepend=-1) != 0) - 1 if count_readings else np.arange(len(rows))
        total = units[-1] + 1
        testing = min(_count(test_split, total), total - 1)
        validating = min(_count(val_split, total), total - 1 - testing)
        part_of[rows] = np.digitize(units, [total - testing - validating, total - testing])
        for boundary in np.searchsorted(part_of[rows], [1, 2]):
            earlier, later = rows[:boundary], rows[boundary:]
            last = earlier[part_of[earlier] >= 0][-1]
            overlaps = (records[later] == records[last]) & (starts[later] < starts[last] + window_seconds - 1e-6)
            part_of[later[overlaps]] = -1
    for part in (1, 2):
        for key in (table["digest"].to_numpy(), readings):
            part_of[(part_of == part) & np.isin(key, key[(part_of >= 0) & (part_of < part)])] = -1
    parts = {name: np.flatnonzero(part_of == part) for part, name in enumerate(PARTS)}
    for name, share in (("test", test_split), ("val", val_split if count_readings else 0)):
        if not share or len(parts[name]):
            continue
        if len(np.unique(readings)) < len(table):
            most = pd.Series(readings).groupby(table["subject"].to_numpy()).nunique().max()
            raise UserError(
                f"Too few cuff readings to split by time: nobody has more than {most}, and none is left for "
                f"{name}_split {share:g}, since one reading never labels windows of two parts. Give each person's "
                "later readings with their times, set --data.val_split 0, or use --data.split subject."
            )
        raise UserError(
            f"Too few windows to split by time: none of {len(table)} is left for {name}_split {share:g}. "
            "Give longer recordings, or a smaller --data.window_seconds."
        )
    return parts


def without_copies(parts: Parts, copies: np.ndarray) -> Parts:
    """``parts`` without the rows that overlap one of an earlier part."""
    ours, theirs = np.r_[copies["first"], copies["second"]], np.r_[copies["second"], copies["first"]]
    kept, seen = {}, theirs[:0]
    for name in PARTS:
        kept[name] = parts[name][~np.isin(parts[name], seen)]
        seen = np.r_[seen, theirs[np.isin(ours, kept[name])]]
    return kept


def reading_groups(table: pd.DataFrame) -> np.ndarray:
    """A number for each row, which is the same for the windows that one cuff reading labels."""
    groups = np.empty(len(table), dtype=np.int64)
    for rows in table.groupby("subject", observed=True).indices.values():
        groups[rows] = rows[_number_readings(table.iloc[rows])]
    return groups


def _number_readings(windows: pd.DataFrame) -> np.ndarray:
    """For one person's windows in order of time, the position of the first that has the same reading."""
    positions = np.arange(len(windows))
    if "reading" not in windows:
        return positions
    source = windows["reading"].to_numpy()
    _, first, inverse = np.unique(source, return_index=True, return_inverse=True)
    # A table does not say where its labels come from. A cuff shows as a run of equal ones.
    changed = np.diff(windows[["sbp", "dbp"]].to_numpy(), axis=0, prepend=np.nan).any(axis=1)
    runs = np.maximum.accumulate(np.where(changed, positions, 0))
    return np.select([source == FROM_WAVEFORM, source == FROM_TABLE], [positions, runs], first[inverse])


def leaking_rows(
    table: pd.DataFrame, test: pd.DataFrame, by_subject: bool, same_ids: bool = True, copies: np.ndarray = NO_COPIES
) -> np.ndarray:
    """Which rows of ``table`` must not be trained on, given separate ``test`` data.

    These are the signals and cuff readings that it also holds and, if ``by_subject``, all else from their subjects.
    With ``same_ids`` a subject's ID means the same person in both tables. In ``copies``, the rows of ``test`` count
    on from those of ``table``.
    """
    leaks = np.isin(table["digest"], test["digest"])
    leaks[copies["first"][(copies["first"] < len(table)) & (copies["second"] >= len(table))]] = True
    if not by_subject:
        if same_ids and "reading" in table:
            ours, theirs = (pd.MultiIndex.from_frame(each[["subject", "reading"]]) for each in (table, test))
            leaks |= ours.isin(theirs) & ~table["reading"].isin([FROM_WAVEFORM, FROM_TABLE]).to_numpy()
        return leaks
    if same_ids:
        leaks |= table["subject"].isin(test["subject"].unique()).to_numpy()
    groups = link_subjects(table, copies[copies["second"] < len(table)])
    return np.isin(groups, groups[leaks])


def _count(share: float, total: int) -> int:
    return max(1, round(share * total)) if share else 0
