"""Signals in CSV, TSV, text and xlsx files, in columns or in rows."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers import uci
from lightning_app.blood_pressure.readers.base import PPG_NAMES, ReadOptions, check_unit, find_channel, find_name
from lightning_app.blood_pressure.readers.cells import is_missing, is_number, read_sheets, to_numbers
from lightning_app.blood_pressure.readers.labels import RECORD_NAMES, SUBJECT_NAMES, read_pressures
from lightning_app.blood_pressure.readers.timing import TIME_NAMES, sample_times, space_evenly
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError

# PPG-BP's files are named like 2_1.txt, and lie in this folder.
PPG_BP_FOLDER = "0_subject"
PPG_BP_RATE = 1000.0
PPG_BP_SECONDS = 2.1


def read_ppg_bp(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    """One line of samples. The pressures come from the data set's spreadsheet, a label table like any other."""
    ppg = to_numbers(_first_sheet(path).ravel())
    subject = path.stem.partition("_")[0]
    yield Recording(path.stem, ppg, options.settle_rate(PPG_BP_RATE), subject=subject, window_seconds=PPG_BP_SECONDS)


def read_table(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    """The recordings in a file: one, or one for each sheet, or for each value of a record or subject column."""
    tables = [_headed(grid, options) for grid in read_sheets(path)]
    tables = [table for table in tables if len(table[1]) > 1]
    if not tables:
        raise UserError("it holds no samples")
    # Beside the sheets with signals, a workbook often has some with notes.
    tables = [table for table in tables if _names_ppg(table[0], options)] or [max(tables, key=lambda t: len(t[1]))]
    for sheet, (names, body) in enumerate(tables, start=1):
        label = name if len(tables) == 1 else f"{name}/sheet{sheet}"
        subject, record = find_name(names, SUBJECT_NAMES), find_name(names, RECORD_NAMES)
        columns = [column for column in (subject, record) if column is not None]
        if not columns:
            yield _recording(label, names, body, options)
            continue
        keys = pd.DataFrame(body[:, columns]).replace("", None).ffill().bfill().fillna("")
        groups = keys.groupby(list(keys), sort=False)
        for key, rows in groups:
            own = label if len(groups) == 1 else "/".join([label, *key])
            recording = _recording(own, names, body[rows.index], options)
            recording.subject = None if subject is None else key[0] or None
            yield recording


def _first_sheet(path: Path) -> np.ndarray:
    for grid in read_sheets(path):
        return grid
    raise UserError("it is empty")


def _names_ppg(names: list[str], options: ReadOptions) -> bool:
    asked = (options.ppg_channel, options.trained_channel, None)
    return any(find_channel(names, name, PPG_NAMES) is not None for name in asked)


def _is_data(row: np.ndarray) -> bool:
    cells = [cell for cell in row[:50] if not is_missing(cell)]
    return any(is_number(cell) for cell in cells)


def _headed(grid: np.ndarray, options: ReadOptions) -> tuple[list[str], np.ndarray]:
    """The channels' names, and their cells with a column for each. Without a header the names are 1, 2, 3."""
    if grid.shape[1] > max(len(grid), 20):
        filled = (grid != "").sum(axis=1)
        grid = grid[filled > filled.max() / 10].T  # Titles are short rows.
    while len(grid) > 1 and not _is_data(grid[-1]) and not all(map(is_missing, grid[-1])):
        grid = grid[:-1]  # A footer.
    head = grid[:200]
    # Notes above the header may hold numbers too, so the data begin below the last row that has none.
    texts = [number for number, row in enumerate(head) if not _is_data(row) and not all(map(is_missing, row))]
    named = [number for number in range(len(head)) if _names_ppg(head[number].tolist(), options) and number in texts]
    texts = [number for number in texts if number < len(head) / 2]
    if not named and not texts:
        return [str(number + 1) for number in range(grid.shape[1])], grid
    # Of a title and a header that both mention the PPG, the header is the fuller row, or else the lower.
    header = max(named or texts, key=lambda number: ((head[number] != "").sum(), number))
    names, first = grid[header].tolist(), header + 1
    if first in texts or (first < len(grid) and set(grid[first]) <= {"", "-", "--"}):  # A row of units.
        names, first = (
            [f"{name} ({unit})" if unit else name for name, unit in zip(names, grid[first], strict=True)],
            first + 1,
        )
    body = grid[first:]
    body = body[(body != grid[header]).any(axis=1)]  # Joined files repeat the header.
    if not named and not texts[0] and grid.shape[1] > 1 and sum(map(bool, names)) == 1:
        names = [str(number + 1) for number in range(grid.shape[1])]  # A title, but no header.
    if not names[-1] and sum(map(is_number, body[:50, -1])) > len(body[:50]) / 2:
        raise UserError(
            "its rows have more cells than its header. Name every column, and use semicolons with decimal commas"
        )
    used = (body != "").any(axis=0) | np.array([bool(name) for name in names])
    return [name for name, keep in zip(names, used, strict=True) if keep], body[:, used]


def _recording(name: str, names: list[str], body: np.ndarray, options: ReadOptions) -> Recording:
    time = find_name(names, TIME_NAMES)
    if all(re.fullmatch(r"\d+", each) for each in names):
        columns = [to_numbers(column) for column in body.T]
        if options.format == "uci" or (options.format is None and not options.ppg_channel and uci.is_export(columns)):
            return uci.recording(name, np.stack(columns), options)
        if len(columns) > 1 and (np.diff(columns[0]) >= 0).all():
            time = 0
    others = [column for column in range(len(names)) if column != time]
    only = len(others) == 1 and not options.ppg_channel and _could_be_ppg(names[others[0]])
    ppg = others[0] if only else options.find_ppg(names)
    pressures = read_pressures(names, body) if options.labelled else None
    abp = None if pressures is not None and not options.abp_channel else options.find_abp(names)
    signals = [_signal(names[column], body[:, column]) for column in (ppg, abp) if column is not None]
    if abp is not None:
        check_unit(names[abp])

    times = None if time is None else sample_times(names[time], body[:, time], options)
    if times is None:
        rate = options.settle_rate(None)
        times = np.arange(len(body)) / rate
    else:
        rows = np.flatnonzero(np.isfinite(times))
        if len(rows) > 1 and times[rows[0]] > times[rows[-1]]:
            rows = rows[::-1]  # The newest first.
        stated, signals = space_evenly(times[rows], [signal[rows] for signal in signals])
        rate, times = options.settle_rate(stated), times - times[rows[0]]
    recording = Recording(name, signals[0], rate, abp=signals[1] if abp is not None else None, channels=tuple(names))
    if pressures is not None:
        cuff = np.column_stack([times, pressures])
        cuff = cuff[np.isfinite(cuff).all(axis=1)]
        if len(np.unique(cuff[:, 1:], axis=0)) == 1:
            cuff = np.array([[np.nan, *cuff[0, 1:]]])
        recording.cuff = cuff if len(cuff) else None
    return recording


def _could_be_ppg(name: str) -> bool:
    """Whether the only signal in a file may be taken for the PPG: its name does not say that it is something else."""
    return name.isdigit() or find_name([name], ("", "value", "values", "signal", "amplitude", "data", "y")) is not None


def _signal(name: str, cells: np.ndarray) -> np.ndarray:
    values = to_numbers(cells)
    words = [cell for cell in cells[np.isnan(values)] if not is_missing(cell)]
    if len(words) > len(cells) / 2:
        raise UserError(f"its column {name} holds text such as {words[0][:30]!r}, not numbers")
    return values
