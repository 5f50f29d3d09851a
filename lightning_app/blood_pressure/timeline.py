"""Where each window lies in its person's time, when that person has several records."""

import numpy as np
import pandas as pd

from lightning_app.console import listing
from lightning_app.errors import UserError

DATED = 1e8  # A start of more seconds than this counts from 1970, and not from some switching-on.
OVERLAP_SECONDS = 1.0  # that rounded starts may cause


def join_copies(table: pd.DataFrame, copies: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """Join a person's records that overlap into the one that began first.

    Returns:
        ``table`` with those records' ``record`` and ``start_s`` changed, and the rows that the joined records repeat.
    """
    records, subjects = table["record"].array, table["subject"].array
    first, second = copies["first"], copies["second"]
    copies = copies[(subjects[first] == subjects[second]) & (records[first] != records[second])]
    links = pd.DataFrame({"a": records[copies["first"]], "b": records[copies["second"]], "shift": copies["shift_s"]})
    places: dict[str, tuple[str, float]] = {}  # the record that each is joined to, and its own start in that one
    for (a, b), shift in links.groupby(["a", "b"], observed=True)["shift"].first().items():
        (base_a, start_a), (base_b, start_b) = (places.setdefault(name, (name, 0.0)) for name in (a, b))
        lead = start_a - shift - start_b  # of base_a over base_b
        early, late = (base_a, base_b) if lead >= 0 else (base_b, base_a)
        if early != late:
            places |= {name: (early, start + abs(lead)) for name, (base, start) in places.items() if base == late}
    bases, starts = table["record"].copy(), np.zeros(len(table))
    for name, (base, start) in places.items():
        bases[records == name], starts[records == name] = base, start
    repeated = np.where(starts[copies["first"]] > starts[copies["second"]], copies["first"], copies["second"])
    return table.assign(record=bases, start_s=table["start_s"] + starts), repeated


def place_in_time(
    table: pd.DataFrame, started: pd.Series, window_seconds: float, origin: str = ""
) -> tuple[pd.DataFrame, list[str]]:
    """``table`` with the columns ``time_s`` and ``clock``, and notes on the order of each person's records.

    ``time_s`` puts a person's windows in order. It is their true distance only where their ``clock`` is the same.

    Args:
        table: A row for each window, with the records in the order of their names.
        started: When each record began in seconds, by its name, NaN where that is unknown, or as text why its
            date cannot be used.
        window_seconds: A window's length.
        origin: Tells this data's clocks from those of other data.
    """
    grouped = table.groupby("record", observed=True, sort=False)
    records = grouped.agg(subject=("subject", "first"), first=("start_s", "min"), last=("start_s", "max"))
    records.index = records.index.astype(object)
    started = started.reindex(records.index)
    for fault in started[records["subject"].duplicated(keep=False)]:
        if isinstance(fault, str):
            raise UserError(f"{fault}, so a split by time cannot order the records. Write it as in 2024-03-31 14:05.")
    records["started"] = pd.to_numeric(started, errors="coerce")
    offsets, clocks, by_time, by_name = {}, {}, 0, []
    overlapping, against_names = [], []
    for _, own in records.groupby("subject", observed=True, sort=False):
        ordered = own.sort_values("started", kind="stable")
        begins, ends = (ordered["started"] + ordered[edge] for edge in ("first", "last"))
        dated = (own["started"] > DATED).all()
        # Time columns that each begin near 0 overlap, and say nothing about the order.
        gaps = begins.to_numpy()[1:] - ends.to_numpy()[:-1] - window_seconds
        timed = own["started"].notna().all() and (dated or (gaps > -OVERLAP_SECONDS).all())
        end = -np.inf if timed else 0.0
        for name, record in (ordered if timed else own).iterrows():
            offsets[name] = max(record["started"], end - record["first"]) if timed else end
            end = offsets[name] + record["last"] + window_seconds
            # Two records with the same date and no time of day were laid end to end.
            placed = timed and offsets[name] - record["started"] < OVERLAP_SECONDS
            clocks[name] = ("dates" if dated else origin) if placed else f"{origin}/{name}"
        if len(own) > 1 and timed and own["started"].is_unique:
            by_time += 1
            if (gaps <= -OVERLAP_SECONDS).any():
                overlapping.append(list(ordered.index))
            elif not dated and not ordered.index.equals(own.index):
                against_names.append(list(ordered.index))
        elif len(own) > 1:
            by_name.append(list((ordered if timed else own).index))

    notes = []
    if by_time:
        notes.append(f"The records of {by_time:,} of the subjects were put in the order of their starting times.")
    if overlapping:
        notes.append(
            f"Warning: the records of {len(overlapping):,} of the subjects overlap in time "
            f"({listing(overlapping[0])}). The same moments, as different sensors saw them, may then be in both the "
            "training and the test data, which flatters the results. Keep one record of each time."
        )
    if against_names:
        notes.append(
            f"For {len(against_names):,} of the subjects that order ({listing(against_names[0])}) is not that of the "
            "names, and comes from time columns without a date. If their clock restarts, give each record's start in a "
            "column named recorded in subjects.csv."
        )
    if by_name:
        example = listing(by_name[0])
        notes.append(
            f"The records of {len(by_name):,} of the subjects do not say which came first, and were taken in the order "
            f"of their names ({example}). If that is not their order in time, give each record's start, such as "
            "2024-03-31 14:05, in a column named recorded in subjects.csv."
        )
    names = table["record"].astype("category")
    time_s = names.map(offsets).to_numpy(dtype=float) + table["start_s"]
    return table.assign(time_s=time_s, clock=names.map(clocks).astype("category")), notes


def tested_before_training(train: pd.DataFrame, test: pd.DataFrame) -> int:
    """How many test windows are known to precede their person's last training window."""
    last = _last_windows(train, test)
    return int(((test["clock"].to_numpy() == last["clock"]) & (test["time_s"].to_numpy() < last["time_s"])).sum())


def _last_windows(train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    last = train.sort_values("time_s").groupby("subject", observed=True)[["time_s", "clock"]].last()
    return last.reindex(test["subject"])


def since_calibration(train: pd.DataFrame, test: pd.DataFrame, window_seconds: float) -> np.ndarray:
    """The seconds from the end of its person's last training window to each test window. NaN where unknown."""
    last = _last_windows(train, test)
    seconds = test["time_s"].to_numpy() - last["time_s"].to_numpy() - window_seconds
    known = (test["clock"].to_numpy() == last["clock"].to_numpy()) & (seconds > -OVERLAP_SECONDS)
    return np.where(known, seconds.clip(min=0), np.nan)
