"""Calibrating estimates with a few cuff readings, which shift all of that person's estimates by one amount."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.quality import reading_faults
from lightning_app.blood_pressure.readers.base import ReadOptions, find_name
from lightning_app.blood_pressure.readers.cells import TABLE_SUFFIXES, read_sheets
from lightning_app.blood_pressure.readers.labels import Labels, read_pressures
from lightning_app.blood_pressure.readers.timing import TIME_NAMES, elapsed_seconds
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.console import listing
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

    def shift(self, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
        """``table`` with shifted estimates and the columns ``sbp_shift`` and ``dbp_shift``, and what to tell the user.

        A person's shift is the mean distance of the readings from the estimates.
        """
        distances: dict[str, list[np.ndarray]] = defaultdict(list)
        for record, rows in self.readings.items():
            windows = table[table["record"] == record].dropna(subset=list(TARGETS))
            distances[self.people[record]] += [self._distance(row, record, windows) for row in rows]
        shifts = {person: np.mean(values, axis=0) for person, values in distances.items()}
        by_row = np.array([shifts.get(self.people[record], [np.nan] * 2) for record in table["record"]])
        shifted = table.assign(sbp_shift=by_row[:, 0], dbp_shift=by_row[:, 1])
        shifted[list(TARGETS)] += np.nan_to_num(by_row)

        lines = []
        for person, (sbp, dbp) in shifts.items():
            readings = "1 cuff reading" if len(distances[person]) == 1 else f"{len(distances[person])} cuff readings"
            lines.append(
                f"Shifted the estimates of {person} by {sbp:+.1f} / {dbp:+.1f} mmHg, to agree with {readings}."
            )
        if any(np.isfinite(rows[:, 0]).any() for rows in self.readings.values()):
            reach = self.preparation.cuff_seconds
            lines.append(f"A reading with a time was compared with the mean estimate within {reach:g} s of it.")
        if any(np.isnan(rows[:, 0]).any() for rows in self.readings.values()):
            lines.append("A reading without a time was compared with the mean estimate of its whole recording.")
        if missing := sorted(set(self.people.values()) - set(shifts)):
            names = listing(missing)
            lines.append(f"Warning: there is no cuff reading for {names}, whose estimates were not shifted.")
        return shifted, [*lines, *self.notes]

    def _distance(self, reading: np.ndarray, record: str, windows: pd.DataFrame) -> np.ndarray:
        """A reading minus the mean estimate of the windows that it would label in training."""
        seconds, sbp, dbp = reading
        reach, place = self.preparation.cuff_seconds, ""
        if np.isfinite(seconds):
            windows = windows[(windows["start_s"] + self.preparation.window_seconds / 2 - seconds).abs() <= reach]
            place = f" within {reach:g} s of {seconds:g} s, counted from its start"
        if not len(windows):
            raise UserError(
                f"The cuff reading {sbp:g}/{dbp:g} cannot calibrate {record}, which has no usable window{place}. "
                "Mend or drop the reading."
            )
        return reading[1:] - windows[list(TARGETS)].mean().to_numpy()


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
        raise UserError(f"The calibration {readings!r} is neither cuff readings nor a file. {_FORMS}.") from None


def assign_readings(
    source: str, subjects: Mapping[str, str | None], folder: Path | None, options: ReadOptions, preparation: Preparation
) -> Cuff:
    """Find out which readings belong to which record.

    Args:
        source: Readings as text, or the path of a table of them.
        subjects: The records to predict from, each with its subject if its file names one.
        folder: Where a table named ``subjects`` may say whose the records are.
        options: The names of a table's columns.
        preparation: How the recordings were cut.
    """
    path, first = Path(source).expanduser(), next(iter(subjects))
    is_table = path.suffix.lower() in TABLE_SUFFIXES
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

    tables = [folder / f"subjects{suffix}" for suffix in TABLE_SUFFIXES] if folder else []
    owners, labels = Labels([table for table in tables if table.is_file()], options), Labels([path], options)
    readings, people = {}, {}
    for name, subject in subjects.items():
        recording = Recording(name, np.empty(0), 1.0, subject=owners.subject_of(name) or subject)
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
    try:
        for grid in read_sheets(path):
            for header, names in enumerate(grid[:50].tolist()):
                if find_name(names, keys) is not None:
                    return None
                body = grid[header + 1 :]
                if len(body) and (pressures := read_pressures(names, list(body.T), options, [])) is not None:
                    time = find_name(names, (*filter(None, [options.label_time_column]), *TIME_NAMES))
                    times = np.full(len(body), np.nan) if time is None else elapsed_seconds(names[time], body[:, time])
                    return _checked(np.column_stack([times, pressures]))
    except UserError as error:
        raise UserError(f"{path}: {str(error).rstrip('.')}.") from None
    except Exception as error:  # openpyxl reports a damaged file by errors of many kinds.
        raise UserError(f"{path} cannot be read ({type(error).__name__}: {error}). It may be damaged.") from error
    raise UserError(f"{path} holds no cuff readings. It needs the columns sbp and dbp, and may have time_s and record.")


def _checked(rows: np.ndarray) -> np.ndarray:
    for (_, sbp, dbp), fault in zip(rows, reading_faults(rows[:, 1:]), strict=True):
        if fault:
            raise UserError(
                f"The cuff reading {sbp:g}/{dbp:g} is no possible pressure. Give SBP and then DBP, in mmHg."
            )
    return rows
