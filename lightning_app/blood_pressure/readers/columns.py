"""From a table's columns to a recording: which of them are the time, the PPG and the pressure."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers import uci
from lightning_app.blood_pressure.readers.base import ReadOptions, find_name
from lightning_app.blood_pressure.readers.cells import to_numbers, unread_cells, unread_note
from lightning_app.blood_pressure.readers.channels import add_pressure
from lightning_app.blood_pressure.readers.labels import read_pressures
from lightning_app.blood_pressure.readers.layout import Table
from lightning_app.blood_pressure.readers.spacing import Spacing, space_evenly
from lightning_app.blood_pressure.readers.timing import (
    date_seconds,
    find_time,
    is_time_heading,
    other_clocks,
    sample_times,
)
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError

# Names that do not say what a signal is.
GENERIC_NAMES = ("", "value", "values", "signal", "amplitude", "data", "y")


def to_recording(name: str, table: Table, options: ReadOptions, ppg: int | None = None) -> Recording:
    """``ppg`` is the position of the PPG, where the caller knows it."""
    names, notes = table.names, list(table.notes)
    if table.is_unnamed and (options.format == "uci" or not (options.format or options.ppg_channel or table.rate)):
        channels = [to_numbers(column) for column in table.columns]
        if options.format == "uci" or uci.is_export(channels):
            channels = [read_signal(*each, notes) for each in zip(names, table.columns, strict=True)]
            return replace(uci.recording(name, np.stack(channels), options), notes=notes)
    _check_one_signal_each(table, options)
    time = find_time(names, table.columns, table.is_unnamed, options)
    clocks = [] if time is None else other_clocks(names, table.columns, time)
    if time is not None and clocks and not options.time_column:
        listed = ", ".join(f"{names[each]} (column {each + 1})" for each in sorted([time, *clocks]))
        raise UserError(f"its time columns disagree: {listed}. Name or number the PPG's with --data.time_column")
    if ppg is None:
        others = [column for column in range(len(names)) if column != time]
        only = len(others) == 1 and not options.ppg_channel
        generic = only and (table.is_unnamed or find_name([names[others[0]]], GENERIC_NAMES) is not None)
        ppg = others[0] if generic else options.find_ppg(names, notes=notes)
    _check_no_packets(table, ppg, options, notes)
    samples = read_signal(names[ppg], table.columns[ppg], notes)
    times, rate, spacing, started = _timing(table, time, samples, options, notes)
    recording = Recording(name, spacing(samples), rate, channels=tuple(names), notes=notes, started=started)
    if not options.labelled:
        return recording
    if (pressures := read_pressures(names, table.columns, options, notes)) is not None:
        cuff = np.column_stack([times, pressures])
        cuff = cuff[np.isfinite(cuff).all(axis=1)]
        if len(np.unique(cuff[:, 1:], axis=0)) == 1:
            cuff = np.array([[np.nan, *cuff[0, 1:]]])
        recording.cuff = cuff if len(cuff) else None
    if recording.cuff is None or options.abp_channel:
        add_pressure(recording, names, partial(_pressure, table, spacing, clocks, notes), options)
    return recording


def read_signal(name: str, cells: np.ndarray, notes: list[str]) -> np.ndarray:
    values = to_numbers(cells)
    words = unread_cells(cells, values)
    if len(words) > len(cells) / 2:
        raise UserError(f"its column {name} holds text such as {words[0][:30]!r}, not numbers")
    if words:
        notes.append(unread_note(name, words, "Each is a gap in the signal"))
    return values


def _check_one_signal_each(table: Table, options: ReadOptions) -> None:
    """Refuse a long table, in which a column says for each row which signal it belongs to."""
    for name, column in zip(table.names, table.columns, strict=True):
        cells = column[:5000]
        if cells.dtype != object or not 1 < len(kinds := sorted(set(cells))) <= 30 or "" in kinds:
            continue
        if {options.names_ppg([kind]) for kind in kinds} == {True, False} and np.sum(cells[1:] != cells[:-1]) > len(
            kinds
        ):
            raise UserError(
                f"its column {name} mixes the signals {', '.join(kinds[:6])}. Save each in a column of its own"
            )


def _check_no_packets(table: Table, ppg: int, options: ReadOptions, notes: list[str]) -> None:
    """Refuse numbered columns that hold consecutive samples, and not channels.

    Read row by row, packets give a wave with smaller steps than any one column's. Channels do not.
    """
    stems = [re.sub(r"\d+", "", name) for name in table.names]
    alike = [column for column, stem in enumerate(stems) if stem == stems[ppg]]
    if len(alike) < 2 or not stems[ppg]:
        return
    values = np.column_stack([to_numbers(table.columns[column][:5000]) for column in alike])
    values = values[np.isfinite(values).all(axis=1)]
    if len(values) < 20:
        return
    # The mean step to each place in a row from the place before it, with the newest sample last or first.
    steps = (np.diff(each.ravel())[len(alike) - 1 :].reshape(-1, len(alike)) for each in (values, values[:, ::-1]))
    if min(np.abs(each).mean(axis=0).max() for each in steps) >= 0.8 * np.abs(np.diff(values, axis=0)).mean():
        return
    cause = f"columns {table.names[alike[0]]} to {table.names[alike[-1]]} hold consecutive samples of one signal"
    if not options.ppg_channel:
        raise UserError(f"its {cause}, {len(alike)} to a row. Save one sample in each row")
    notes.append(f"The {cause}. {table.names[ppg]} alone has 1/{len(alike)} of that signal's sampling rate")


def _pressure(
    table: Table, spacing: Spacing, clocks: list[int], notes: list[str], column: int
) -> tuple[np.ndarray, str]:
    if max((each for each in range(column) if is_time_heading(table.names[each])), default=None) in clocks:
        raise UserError(f"its channel {table.names[column]} has times of its own. Resample it to the PPG's times")
    return spacing(read_signal(table.names[column], table.columns[column], notes)), table.names[column]


def _stamped(cells: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Where only the first or the last row of each packet has a time, the others share it."""
    empty = cells == "" if cells.dtype == object else np.isnan(cells)
    if empty.all() or np.mean(empty & np.isfinite(samples)) < 0.4:
        return cells
    known = pd.Series(cells, dtype=cells.dtype).mask(empty)
    return (known.bfill().ffill() if empty[0] else known.ffill()).to_numpy(cells.dtype)


def _timing(
    table: Table, time: int | None, samples: np.ndarray, options: ReadOptions, notes: list[str]
) -> tuple[np.ndarray, float, Spacing, float | None]:
    """Each row's seconds from the start, the rate, what spaces a column evenly at that rate, and the start."""
    times = None
    if time is not None:
        stamps = _stamped(table.columns[time], samples)
        times = sample_times(table.names[time], stamps, table.rate or options.rate, notes)
    if time is None or times is None:
        rate = options.settle_rate(table.rate)
        return np.arange(len(table)) / rate, rate, Spacing(np.arange(len(table))), table.started
    if words := unread_cells(table.columns[time], times):
        if len(words) > len(table) / 2:
            raise UserError(
                f"its time column, {table.names[time]}, holds text such as {words[0][:30]!r}. Name another with "
                f"--data.time_column, or set that to none and give {options.rate_option}"
            )
        notes.append(unread_note(table.names[time], words, "Their rows were left out"))
    if np.sum(np.isnan(times) & np.isfinite(samples)) > len(words):
        notes.append(f"Samples without a time in the column {table.names[time]} were left out")
    rows = np.flatnonzero(np.isfinite(times))
    if len(rows) > 1 and times[rows[0]] > times[rows[-1]]:
        rows = rows[::-1]  # The newest first.
    rate, spacing = space_evenly(times, rows, table.rate)
    if table.rate and abs(rate / table.rate - 1) > 0.02:
        notes.append(f"The header states {table.rate:g} Hz, but the times give {rate:.4g} Hz, which was used")
    # A time of day does not say which of two files came first.
    first = _stamped(table.columns[time], samples)[rows[0]]
    started = date_seconds(first) if ":" in str(first) else float(times[rows[0]])
    return times - times[rows[0]], options.settle_rate(rate), spacing, started
