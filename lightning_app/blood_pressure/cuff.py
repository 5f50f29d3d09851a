"""The cuff readings that calibrate a prediction: whose they are, and which windows each stands for."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.quality import reading_faults
from lightning_app.blood_pressure.readers.base import ReadOptions, find_name, reading
from lightning_app.blood_pressure.readers.cells import TABLE_SUFFIXES, read_sheets, suffix_of
from lightning_app.blood_pressure.readers.labels import Labels, check_times, read_pressures, reading_times
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.blood_pressure.timeline import DATED
from lightning_app.errors import UserError

Readings = str | Sequence[float] | Sequence[Sequence[float]]
_NUMBER = r"\s*(\d+(?:\.\d+)?)\s*"
_READING = re.compile(rf"{_NUMBER}/{_NUMBER}(?:@{_NUMBER}s?\s*)?")
_FORMS = "Give SBP/DBP, or SBP/DBP@SECONDS for a reading at that time of the recording, as in 120/80@30,124/82@600"


@dataclass(frozen=True)
class Cuff:
    """Cuff readings for some recordings.

    Attributes:
        readings: Rows of (seconds or NaN, SBP, DBP), for each record that has some.
        people: Whose each record is. One without a known subject stands for itself.
        preparation: How the recordings were cut, and how far a reading reaches.
        notes: What the user must know of the table of readings.
    """

    readings: dict[str, np.ndarray]
    people: dict[str, str]
    preparation: Preparation
    notes: Sequence[str] = ()

    def of(self, person: str, windows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """A person's readings as rows of (SBP, DBP), or None. ``windows`` are that person's usable ones.

        Two arrays of (windows, readings) follow: whether the reading would label the window in training, and the
        seconds between the two, which are NaN from one record to another.
        """
        middles, reach = (
            windows["start_s"].to_numpy() + self.preparation.window_seconds / 2,
            self.preparation.cuff_seconds,
        )
        pressures, near, lags = [], [], []
        for record in (record for record in self.readings if self.people[record] == person):
            times = np.where(windows["record"] == record, middles, np.nan)
            for seconds, sbp, dbp in self.readings[record]:
                timed = np.isfinite(seconds)
                near.append(np.abs(times - seconds) <= reach if timed else np.isfinite(times))
                if not near[-1].any():
                    place = f" within {reach:g} s of {seconds:g} s, counted from its start" if timed else ""
                    if timed and np.isfinite(times).any():
                        place += f". Its usable windows lie from {np.nanmin(times):.0f} to {np.nanmax(times):.0f} s"
                    raise UserError(
                        f"The cuff reading {sbp:g}/{dbp:g} cannot calibrate {record}, which has no usable "
                        f"window{place}. Mend or drop the reading."
                    )
                # A reading without a time may be from either end of its recording.
                lags.append(np.abs(times - seconds) if timed else np.maximum(times, np.nanmax(times) - times))
                pressures.append((sbp, dbp))
        return (np.array(pressures), np.transpose(near), np.transpose(lags)) if pressures else None


def parse_readings(readings: Readings) -> np.ndarray:
    """Rows of (seconds, SBP, DBP), from text such as "120/80@30" or from (SBP, DBP) or (SBP, DBP, seconds)."""
    try:
        if isinstance(readings, str):
            matches = [_READING.fullmatch(part) for part in re.split("[,;]", readings)]
            rows = [[float(value) for value in match.groups("nan")] if match else [] for match in matches]
        else:
            given: Sequence = readings if np.ndim(readings[0]) else [readings]
            rows = [[*row, np.nan] if len(row) == 2 else list(row) for row in given]
        return _checked(np.array(rows, dtype=float).reshape(len(rows), 3)[:, [2, 0, 1]])
    except (ValueError, TypeError, LookupError):
        raise UserError(f"The calibration {readings!r} cannot be read as cuff readings. {_FORMS}.") from None


def identify(records: pd.DataFrame, folder: Path | None, options: ReadOptions) -> pd.DataFrame:
    """Each ``record``'s ``subject`` and the date that it ``started``, or None, by its file or the subjects table."""
    tables = [folder / f"subjects{suffix}" for suffix in TABLE_SUFFIXES] if folder else []
    owners, rows = Labels([table for table in tables if table.is_file()], options), []
    for name, subject, started in records.reindex(columns=["record", "subject", "started"]).itertuples(index=False):
        found = Recording(name, np.empty(0), 1.0, subject=None if pd.isna(subject) else subject, started=started)
        owners.apply(found, name)
        dated = isinstance(found.started, float) and found.started > DATED
        rows.append((name, found.subject, found.started if dated else None))
    return pd.DataFrame(rows, columns=["record", "subject", "started"], dtype=object)


def assign_readings(
    source: str, subjects: Mapping[str, str | None], options: ReadOptions, preparation: Preparation
) -> Cuff:
    """Find out which readings belong to which record.

    Args:
        source: Readings as text, or the path of a table of them.
        subjects: The records to predict from, each with its subject if that is known.
        options: The names of a table's columns.
        preparation: How the recordings were cut.
    """
    path, first = Path(source).expanduser(), next(iter(subjects))
    is_table = suffix_of(path) in TABLE_SUFFIXES
    if is_table and not path.is_file():
        raise UserError(f"The table of cuff readings {source} does not exist. Check --data.calibration.")
    nameless = _nameless_readings(path, options) if is_table else parse_readings(source)
    if nameless is not None:
        if len(subjects) > 1:
            raise UserError(
                f"--data.calibration does not say which of the {len(subjects)} recordings its readings belong to. Give "
                "a table with the columns record (or subject), time_s, sbp and dbp, or predict from one recording."
            )
        return Cuff({first: nameless}, {first: first}, preparation)

    labels, readings, people = Labels([path], options, calibrates=True), {}, {}
    for name, subject in subjects.items():
        recording = Recording(name, np.empty(0), 1.0, subject=subject)
        labels.apply(recording, name)
        people[name] = recording.subject or name
        if recording.cuff is not None:
            readings[name] = _checked(recording.cuff)
    if not readings:
        raise UserError(f"No cuff reading in {source} belongs to any of the recordings, such as {first}.")
    if notes := [note for note in labels.notes() if "left out" in note]:
        raise UserError(f"{notes[0]} Each reading moves all of a person's estimates, so mend or remove them.")
    records = Counter(people.values())
    for name, rows in readings.items():
        if records[people[name]] > 1 and not labels.has_own_readings(name) and np.isfinite(rows[:, 0]).any():
            raise UserError(
                f"{source} gives times for {people[name]}, who has several recordings. Add a column named record."
            )
    return Cuff(readings, people, preparation, [note for note in labels.notes() if "match no record" in note])


def _nameless_readings(path: Path, options: ReadOptions) -> np.ndarray | None:
    """The readings of a table that has no column for the record or the subject. None for any other table."""
    keys = (*options.label_names("record"), *options.label_names("subject"), "id")
    with reading(path):
        for grid in read_sheets(path):
            for header, names in enumerate(grid[:50].tolist()):
                if find_name(names, keys) is not None:
                    return None
                body = grid[header + 1 :]
                if len(body) and (pressures := read_pressures(names, list(body.T), options, [])) is not None:
                    times = reading_times(names, body, np.zeros(len(body)), options, [], calibrates=True)
                    check_times(times, pressures)
                    return _checked(np.column_stack([times, pressures]))
    raise UserError(f"{path} holds no cuff readings. It needs the columns sbp and dbp, and may have time_s and record.")


def _checked(rows: np.ndarray) -> np.ndarray:
    for (_, sbp, dbp), fault in zip(rows, reading_faults(rows[:, 1:]), strict=True):
        if fault:
            raise UserError(
                f"The cuff reading {sbp:g}/{dbp:g} is no possible pressure. Give SBP and then DBP, in mmHg."
            )
    return rows
