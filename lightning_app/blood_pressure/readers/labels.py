"""Tables about the recordings: who was measured (subjects.csv), their demographics, and cuff readings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np

from lightning_app.blood_pressure.readers.base import PPG_NAMES, check_unit, find_channel, find_name, plain
from lightning_app.blood_pressure.readers.cells import TABLE_SUFFIXES, is_missing, read_sheets, to_numbers
from lightning_app.blood_pressure.readers.timing import TIME_NAMES, elapsed_seconds
from lightning_app.blood_pressure.recordings import DEMOGRAPHICS, Recording, check_readings
from lightning_app.errors import UserError

RECORD_NAMES = ("record", "recordid", "recordname", "recording", "recordingid", "file", "filename")
SUBJECT_NAMES = ("subject", "subjectid", "subjectidx", "patient", "patientid", "participant", "participantid")
SBP_NAMES = ("sbp", "systolic", "systolicbloodpressure", "systolicbp", "systolicpressure", "sys", "bpsys")
DBP_NAMES = ("dbp", "diastolic", "diastolicbloodpressure", "diastolicbp", "diastolicpressure", "dia", "bpdia")
BOTH_NAMES = ("bp", "bloodpressure", "sbpdbp")  # Written 120/80.
SEXES = {"m": 1.0, "male": 1.0, "man": 1.0, "1": 1.0, "f": 0.0, "female": 0.0, "woman": 0.0, "0": 0.0, "2": 0.0}


@dataclass
class _Entry:
    subject: str | None = None
    person: dict[str, float] = field(default_factory=dict)
    cuff: list[tuple[float, float, float]] = field(default_factory=list)


def identifier(text: str) -> str:
    """An ID as it is compared: spreadsheets turn 007 into 7 or 7.0, and people vary the case."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\\", "/").removeprefix("./").casefold()
    return str(int(whole[1])) if (whole := re.fullmatch(r"(\d+)([.,]0+)?", text)) else text


def read_pressures(names: Sequence[str], body: np.ndarray) -> np.ndarray | None:
    """The (rows, 2) readings in a table's SBP and DBP columns, if it has them."""
    sbp, dbp = find_name(names, SBP_NAMES), find_name(names, DBP_NAMES)
    if sbp is not None and dbp is not None:
        check_unit(f"{names[sbp]} {names[dbp]}")
        cells = body[:, [sbp, dbp]]
    elif (both := find_name(names, BOTH_NAMES)) is not None and any("/" in cell for cell in body[:50, both]):
        cells = np.array([cell.partition("/")[::2] for cell in body[:, both]], dtype=object)
    else:
        return None
    pressures = np.stack([to_numbers(column) for column in cells.T], axis=1)
    check_readings(pressures)
    return pressures


def _header_row(grid: np.ndarray) -> int | None:
    """The row that names a record or subject column, and something to know about it."""
    for number, row in enumerate(grid[:50].tolist()):
        keys = [find_name(row, names) is not None for names in (RECORD_NAMES, (*SUBJECT_NAMES, "id"))]
        if all(keys) or (
            any(keys) and find_name(row, (*SBP_NAMES, *DBP_NAMES, *BOTH_NAMES, *DEMOGRAPHICS)) is not None
        ):
            return number
    return None


def is_label_table(path: Path, ppg_channel: str | None) -> bool:
    """Whether a table is about recordings, and does not hold one."""
    if path.stem.casefold() in ("subjects", "labels"):
        return True
    try:
        for grid in read_sheets(path, head=True):
            if (header := _header_row(grid)) is not None:
                names = grid[header].tolist()
                return all(find_channel(names, asked, PPG_NAMES) is None for asked in (None, ppg_channel))
    except Exception:
        return False  # It is then read as a recording, and named with its fault.
    return False


class Labels:
    """The rows of any number of such tables, by record and by subject."""

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self.records: dict[str, _Entry] = defaultdict(_Entry)
        self.subjects: dict[str, _Entry] = defaultdict(_Entry)
        self._spellings: dict[str, str] = {}
        for path in paths:
            try:
                self._read(path)
            except UserError as error:
                raise UserError(f"{path}: {error}.") from None
            except Exception as error:
                raise UserError(
                    f"{path} cannot be read ({type(error).__name__}: {error}). It may be damaged."
                ) from error

    def _read(self, path: Path) -> None:
        grids = list(read_sheets(path))
        tables = [(grid, header) for grid in grids if (header := _header_row(grid)) is not None]
        if not tables:
            found = ", ".join(max(grids[0][:5].tolist(), key=lambda row: sum(map(bool, row)))) if grids else "nothing"
            raise UserError(f"it needs the columns record and subject, or one of them with sbp and dbp; found: {found}")
        for grid, header in tables:
            body = grid[header + 1 :]
            self._add_rows(grid[header].tolist(), body[(body != grid[header]).any(axis=1)])

    def _add_rows(self, names: list[str], body: np.ndarray) -> None:
        def column(wanted: Sequence[str]) -> list[str]:
            found = find_name(names, wanted)
            return [""] * len(body) if found is None else ["" if is_missing(cell) else cell for cell in body[:, found]]

        records, subjects = column(RECORD_NAMES), column(SUBJECT_NAMES)
        if not any(subjects) and not any(records):
            subjects = column(["id"])
        pressures = read_pressures(names, body)
        if pressures is None and (half := find_name(names, (*SBP_NAMES, *DBP_NAMES))) is not None:
            raise UserError(f"it has {names[half]}, but needs both sbp and dbp; found: {', '.join(names)}")
        time = find_name(names, (*TIME_NAMES, "starts", "start"))
        # The time of day of a record's only reading is a remark, and need not be placed in the recording.
        single = len(set(zip(records, subjects, strict=True))) == len(body)
        if time is None or pressures is None or (single and any(":" in cell for cell in body[:, time])):
            times = np.full(len(body), np.nan)
        else:
            times = elapsed_seconds(names[time], body[:, time])
        people = {key: to_numbers(np.array(column([key, *_with_units(key)]), dtype=object)) for key in DEMOGRAPHICS}
        people["sex"] = np.array([SEXES.get(plain(identifier(cell)), np.nan) for cell in column(["sex", "gender"])])
        for row, (record, subject) in enumerate(zip(records, subjects, strict=True)):
            if not record and not subject:
                continue
            entry = self.records[_record_key(record)] if record else self.subjects[identifier(subject)]
            if subject:
                subject = self.spelling(subject)
                if entry.subject not in (None, subject):
                    raise UserError(f"record {record} belongs to both {entry.subject} and {subject}. Keep one")
                entry.subject = subject
            entry.person |= {key: float(values[row]) for key, values in people.items() if np.isfinite(values[row])}
            if pressures is not None and np.isfinite(pressures[row]).all():
                entry.cuff.append((times[row], pressures[row, 0], pressures[row, 1]))

    def spelling(self, subject: str) -> str:
        """One spelling for each subject, so that "S1" and "s1" cannot end up in different splits."""
        key = identifier(subject)
        return self._spellings.setdefault(key, key if key.isdigit() else subject)

    def subject_of(self, record: str) -> str | None:
        return self._entry(record).subject

    def _entry(self, record: str) -> _Entry:
        path = PurePosixPath(record)
        keys = [identifier("/".join(path.parts[first:])) for first in range(len(path.parts))]
        return next((self.records[key] for key in keys if key in self.records), _Entry())

    def apply(self, recording: Recording) -> Recording:
        """Fill in a recording's subject, demographics and cuff readings."""
        own = self._entry(recording.name)
        subject = own.subject or recording.subject
        if subject is None:
            # A table by subject serves files named 12, 12_1 or 12/rest.
            path = PurePosixPath(recording.name)
            guesses = [path.name, re.sub(r"[-_ ][^-_ ]*$", "", path.name), path.parent.name]
            subject = next((guess for guess in guesses if identifier(guess) in self.subjects), None)
        shared = self.subjects.get(identifier(subject or ""), _Entry())
        recording.subject = subject and self.spelling(subject)
        recording.person = shared.person | own.person | recording.person
        if recording.cuff is None and (own.cuff or shared.cuff):
            recording.cuff = np.array(own.cuff or shared.cuff)
        return recording


def _with_units(key: str) -> list[str]:
    return [key + unit for unit in ("years", "cm", "kg")]


def _record_key(cell: str) -> str:
    suffix = PurePosixPath(cell).suffix
    return identifier(
        cell.removesuffix(suffix) if suffix.lower() in (*TABLE_SUFFIXES, ".hea", ".mat", ".dat") else cell
    )
