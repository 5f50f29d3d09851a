"""Tables about the recordings: who was measured (subjects.csv), their demographics, and cuff readings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers.base import (
    NONE,
    ReadOptions,
    check_unit,
    find_asked,
    find_name,
    plain,
    reading,
)
from lightning_app.blood_pressure.readers.cells import (
    TABLE_SUFFIXES,
    is_missing,
    read_sheets,
    suffix_of,
    to_numbers,
    unread_cells,
    without_suffix,
)
from lightning_app.blood_pressure.readers.timing import (
    TIME_NAMES,
    elapsed_seconds,
    is_time_heading,
    read_dates,
    time_unit,
)
from lightning_app.blood_pressure.recordings import DEMOGRAPHICS, Recording, check_readings
from lightning_app.errors import UserError

SIGNAL_SUFFIXES = (*TABLE_SUFFIXES, ".hea", ".mat", ".dat", ".edf", ".bdf", ".npz", ".npy", ".h5", ".hdf5")
BOTH_NAMES = ("bp", "bloodpressure", "sbpdbp")  # Written 120/80.
DATE_NAMES = ("recorded", "recordedat", "started", "starttime", "startdate", "datetime", "date")
_ALSO_MEASURED = re.compile(r"(?i)\bhr\b|heart|puls|rate|bpm|\bmap\b|spo2|temperat|temp(?![a-z])")
# In cm and kg.
BODY_UNITS = {
    "height": {"cm": 1.0, "m": 100.0, "mm": 0.1, "in": 2.54, "inch": 2.54, "inches": 2.54},
    "weight": {"kg": 1.0, "lb": 0.45359237, "lbs": 0.45359237, "pounds": 0.45359237},
}
SEXES = {"m": 1.0, "male": 1.0, "man": 1.0, "1": 1.0, "f": 0.0, "female": 0.0, "woman": 0.0, "0": 0.0, "2": 0.0}


@dataclass
class _Entry:
    subject: str | None = None
    person: dict[str, float] = field(default_factory=dict)
    cuff: list[tuple[float, float, float]] = field(default_factory=list)
    used: bool = False
    started: float | str | None = None


def identifier(text: str) -> str:
    """An ID as it is compared: spreadsheets turn 007 into 7 or 7.0, and people vary the case."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\\", "/").removeprefix("./").casefold()
    return str(int(whole[1])) if (whole := re.fullmatch(r"(\d+)([.,]0+)?", text)) else text


def read_pressures(
    names: Sequence[str], columns: Sequence[np.ndarray], options: ReadOptions, notes: list[str]
) -> np.ndarray | None:
    """The (rows, 2) readings in a table's SBP and DBP columns, if it has them. Unreadable ones go to ``notes``."""
    sbp, dbp = options.find_label(names, "sbp"), options.find_label(names, "dbp")
    both = sbp if sbp is not None and sbp == dbp else find_name(names, BOTH_NAMES)
    if sbp is not None and dbp is not None and sbp != dbp:
        check_unit(f"{names[sbp]} {names[dbp]}")
        cells = [(names[sbp], columns[sbp]), (names[dbp], columns[dbp])]
    elif both is not None and any("/" in str(cell) and not is_missing(cell) for cell in columns[both][:5000]):
        halves = [("", "") if is_missing(cell) else cell.partition("/")[::2] for cell in columns[both]]
        cells = [(names[both], half) for half in np.array(halves, dtype=object).T]
    else:
        return None
    pressures = np.stack([to_numbers(column) for _, column in cells], axis=1)
    for (name, column), values in zip(cells, pressures.T, strict=True):
        unread_cells(name, column, values, notes, "Those readings were left out")
    check_readings(pressures)
    return pressures


def reading_times(
    names: list[str], body: np.ndarray, owners: np.ndarray, options: ReadOptions, notes: list[str], calibrates: bool
) -> np.ndarray:
    """Each reading's seconds from the start of its recording, or NaN.

    Args:
        names: The table's headings.
        body: Its other rows.
        owners: For each row, a number that stands for its record.
        options: May name the column.
        notes: Gets what the user must know.
        calibrates: Whether estimates will start from these readings, so that even a record's only one needs its time.
    """
    asked, untimed, is_single = options.label_time_column, np.full(len(body), np.nan), len(set(owners)) == len(body)
    if asked and asked.casefold() == NONE:
        return untimed
    usual = find_name(names, (*TIME_NAMES, "starts", "start"))
    time = find_asked(names, asked, "--data.label_time_column") if asked else usual
    if time is not None and (asked or any(body[:, time])):
        # In a study with one reading for each short recording, its time of day is a remark.
        is_remark = is_single and not (asked or calibrates) and any(":" in cell for cell in body[:, time])
        return untimed if is_remark else elapsed_seconds(names[time], body[:, time])
    labels = [name for label in ("sbp", "dbp", "record", "subject") for name in options.label_names(label)]
    for name, cells in zip(names, body.T, strict=True):
        is_known = find_name([name], (*labels, *BOTH_NAMES, *DEMOGRAPHICS)) is not None or _ALSO_MEASURED.search(name)
        if not is_known and any(cells) and _may_be_times(name, cells, owners, calibrates):
            raise UserError(
                f"its column {name} may hold the times of the readings. Name it with --data.label_time_column, or set "
                "that to none so that each reading stands for its whole recording"
            )
    if not is_single:
        notes.append("Each record's readings were averaged. If they have times, set --data.label_time_column")
    return untimed


def _may_be_times(name: str, cells: np.ndarray, owners: np.ndarray, calibrates: bool) -> bool:
    """A calibration rests on its few readings, so there a lesser sign is enough."""
    numbers = pd.Series(to_numbers(cells))
    is_clock = any(re.search(r"\d:\d\d", cell) for cell in cells)
    if not (is_clock or numbers.notna().any()):
        return False
    varies = (pd.Series(cells).mask(cells == "").groupby(owners).nunique() > 1).any()
    if find_name([name], DATE_NAMES) is not None:
        return calibrates and varies
    is_named, has_unit = is_time_heading(name) or bool(re.search("(?i)o(ff|n)set", name)), bool(time_unit(name))
    if varies and (is_clock or is_named or has_unit):
        return True
    if calibrates:
        is_counter = numbers.dropna().isin(range(len(cells) + 2)).all()
        return is_clock or is_named or has_unit or (varies and not is_counter)
    return is_named and has_unit and not is_clock


def check_times(times: np.ndarray, pressures: np.ndarray) -> None:
    """Refuse a reading without a time among those with one, since it would stand for the whole recording."""
    timed = np.isfinite(times)
    for row in np.flatnonzero(timed.any() & ~timed & np.isfinite(pressures).all(axis=1)):
        raise UserError(
            f"the reading {pressures[row, 0]:g}/{pressures[row, 1]:g} in row {row + 1} below the headings has no "
            "time. Give its seconds from the recording's start, or move readings without times to another table"
        )


def _header_row(grid: np.ndarray, options: ReadOptions) -> int | None:
    """The row that names a record or subject column, and something to know about it."""
    facts = (*options.label_names("sbp"), *options.label_names("dbp"), *BOTH_NAMES, *DEMOGRAPHICS)
    ids = (options.label_names("record"), (*options.label_names("subject"), "id"))
    for number, row in enumerate(grid[:50, :500].tolist()):
        keys = [find_name(row, names) is not None for names in ids]
        if all(keys) or (any(keys) and find_name(row, facts) is not None):
            return number
    return None


def is_label_table(path: Path, options: ReadOptions) -> bool:
    """Whether a table is about recordings, and does not hold one."""
    if without_suffix(Path(path.name)).casefold() in ("subjects", "labels"):
        return True
    try:
        for grid in read_sheets(path, head=True):
            if (header := _header_row(grid, options)) is not None:
                return not options.names_ppg(grid[header].tolist())
    except Exception:
        return False  # It is then read as a recording, and named with its fault.
    return False


class Labels:
    """The rows of any number of such tables, by record and by subject. ``calibrates`` is as for ``reading_times``."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, calibrates: bool = False) -> None:
        self.options, self.calibrates = options, calibrates
        self.records: dict[str, _Entry] = defaultdict(_Entry)
        self.subjects: dict[str, _Entry] = defaultdict(_Entry)
        self._spellings: dict[str, str] = {}
        self._entries: dict[Path, dict[str, _Entry]] = defaultdict(dict)
        self._notes: list[str] = []
        self._asked_for: list[str] = []
        for path in paths:
            with reading(path):
                self._read(path)

    def notes(self) -> list[str]:
        """What could not be read, and which tables have matched none of the records so far."""
        notes = list(self._notes)
        for path, entries in self._entries.items() if self._asked_for else ():
            if not any(entry.used for entry in entries.values()):
                own, found = ", ".join(list(entries)[:3]) or "nobody", ", ".join(self._asked_for)
                notes.append(
                    f"Warning: {path.name} matches no record, and was not used. Its rows are for {own}, but the "
                    f"records have names like {found}."
                )
            elif unused := [name for name, entry in entries.items() if entry.cuff and not entry.used]:
                more = f" and {len(unused) - 3:,} more" if len(unused) > 3 else ""
                notes.append(
                    f"{path.name}: The readings for {', '.join(unused[:3])}{more} match no record that was read."
                )
        return notes

    def _read(self, path: Path) -> None:
        grids = list(read_sheets(path))
        tables = [(grid, header) for grid in grids if (header := _header_row(grid, self.options)) is not None]
        if not tables:
            found = ", ".join(max(grids[0][:5].tolist(), key=lambda row: sum(map(bool, row)))) if grids else "nothing"
            raise UserError(
                f"it needs the columns record and subject, or one of them with sbp and dbp; found: {found}. Name them "
                "with --data.record_column, --data.subject_column, --data.sbp_column and --data.dbp_column"
            )
        notes: list[str] = []
        for grid, header in tables:
            body = grid[header + 1 :]
            self._add_rows(grid[header].tolist(), body[(body != grid[header]).any(axis=1)], path, notes)
        self._notes += [f"{path.name}: {note}." for note in notes]

    def _add_rows(self, names: list[str], body: np.ndarray, path: Path, notes: list[str]) -> None:
        def column(found: int | None) -> list[str]:
            return [""] * len(body) if found is None else ["" if is_missing(cell) else cell for cell in body[:, found]]

        records, subjects = (column(self.options.find_label(names, label)) for label in ("record", "subject"))
        if not any(subjects) and not any(records):
            subjects = column(find_name(names, ["id"]))
        pressures = read_pressures(names, list(body.T), self.options, notes)
        half = find_name(names, (*self.options.label_names("sbp"), *self.options.label_names("dbp")))
        if pressures is None and half is not None:
            raise UserError(
                f"it has {names[half]}, but needs both sbp and dbp; found: {', '.join(names)}. Name them with "
                "--data.sbp_column and --data.dbp_column"
            )
        times = np.full(len(body), np.nan)
        if pressures is not None:
            keys = (
                record or subject or row for row, (record, subject) in enumerate(zip(records, subjects, strict=True))
            )
            owners = pd.factorize(pd.Series(keys, dtype=object))[0]
            times = reading_times(names, body, owners, self.options, notes, self.calibrates)
            check_times(times, pressures)
        people = _people(names, body, notes)
        try:
            dates = [None if np.isnan(date) else date for date in read_dates(column(find_name(names, DATE_NAMES)))]
        except UserError as error:  # It stops only a split that needs the dates.
            dates = [f"{path.name}: {error}"] * len(body)
        for row, (record, subject) in enumerate(zip(records, subjects, strict=True)):
            read = pressures is not None and np.isfinite(pressures[row]).all()
            if not record and not subject:
                if read and (note := "Readings in rows that name no record and no subject were left out") not in notes:
                    notes.append(note)
                continue
            entry = self.records[_record_key(record)] if record else self.subjects[identifier(subject)]
            self._entries[path][record or subject] = entry
            entry.started = entry.started or dates[row]
            if subject:
                subject = self.spelling(subject)
                if entry.subject not in (None, subject):
                    raise UserError(f"record {record} belongs to both {entry.subject} and {subject}. Keep one")
                entry.subject = subject
            entry.person |= {key: float(values[row]) for key, values in people.items() if np.isfinite(values[row])}
            if pressures is not None and read:
                entry.cuff.append((times[row], pressures[row, 0], pressures[row, 1]))

    def spelling(self, subject: str) -> str:
        """One spelling for each subject, so that "S1" and "s1" cannot end up in different splits."""
        key = identifier(subject)
        return self._spellings.setdefault(key, key if key.isdigit() else subject)

    def subject_of(self, record: str) -> str | None:
        return self._entry(record).subject

    def has_own_readings(self, record: str) -> bool:
        return bool(self._entry(record).cuff)

    def _entry(self, record: str, file: str | None = None) -> _Entry:
        """The rows for a record, or else for the ``file`` of which it is a part."""
        if len(self._asked_for) < 3 and record not in self._asked_for:
            self._asked_for.append(record)
        paths = [PurePosixPath(name).parts for name in (record, file or record)]
        keys = [identifier("/".join(parts[first:])) for parts in paths for first in range(len(parts))]
        entry = next((self.records[key] for key in keys if key in self.records), _Entry())
        entry.used = True
        return entry

    def apply(self, recording: Recording, file: str) -> None:
        """Fill in the subject, demographics and cuff readings of a recording from the file of that name."""
        own = self._entry(recording.name, file)
        inherited = own is not self._entry(recording.name)
        if inherited and any(np.isfinite(time) for time, _, _ in own.cuff):
            raise UserError(
                f"it holds several recordings, so name the one of each timed reading, as in {recording.name}"
            )
        subject = (recording.subject if inherited else None) or own.subject or recording.subject
        if subject is None:
            # A table by subject serves files named 12, 12_1 or 12/rest.
            paths = map(PurePosixPath, (recording.name, file))
            guesses = [g for p in paths for g in (p.name, re.sub(r"[-_ ][^-_ ]*$", "", p.name), p.parent.name)]
            subject = next((guess for guess in guesses if identifier(guess) in self.subjects), None)
        shared = self.subjects.get(identifier(subject or ""), _Entry())
        shared.used = True
        recording.subject = subject and self.spelling(subject)
        if own.started is not None and not inherited:
            recording.started = own.started
        recording.person = shared.person | own.person | recording.person
        if recording.cuff is None and (own.cuff or shared.cuff):
            recording.cuff = np.array(own.cuff or shared.cuff)
            self._choose_reference(recording, for_record=bool(own.cuff))

    def _choose_reference(self, recording: Recording, for_record: bool) -> None:
        """Between cuff readings and a pressure waveform. A subject's reading may be from another day."""
        if recording.abp is None:
            if recording.no_abp:
                recording.notes.append("The cuff readings are the reference, as no channel holds arterial pressure")
        elif not self.options.abp_channel:
            if for_record or self.options.labels:
                recording.abp = None
                note = "The cuff readings are the reference. --data.abp_channel uses the pressure waveform instead"
            else:
                note = "The pressure waveform is the reference. --data.abp_channel none uses the cuff readings instead"
            recording.notes.append(note)


def _people(names: list[str], body: np.ndarray, notes: list[str]) -> dict[str, np.ndarray]:
    people = {}
    for key in DEMOGRAPHICS:
        wanted = ["sex", "gender"] if key == "sex" else [key + unit for unit in ("", *BODY_UNITS.get(key, ["years"]))]
        if (column := find_name(names, wanted)) is not None:
            cells = body[:, column]
            sexes = (SEXES.get(plain(identifier(cell)), np.nan) for cell in cells)
            people[key] = np.fromiter(sexes, float) if key == "sex" else to_numbers(cells)
            if key in BODY_UNITS:
                people[key] = _in_metric(key, names[column], people[key])
            unread_cells(names[column], cells, people[key], notes, "They count as unknown")
    return people


def _in_metric(key: str, heading: str, values: np.ndarray) -> np.ndarray:
    """Heights in cm or weights in kg, so that one cohort's demographic baseline fits another."""
    words = re.findall("[a-z]+", heading.casefold().replace(key, " "))
    if units := [BODY_UNITS[key][word] for word in words if word in BODY_UNITS[key]]:
        return values * units[-1]
    return np.where(values < 3, 100 * values, values) if key == "height" else values


def _record_key(cell: str) -> str:
    path = PurePosixPath(cell)
    return identifier(without_suffix(path) if suffix_of(path) in SIGNAL_SUFFIXES else cell)
