"""From a table's columns to a recording: which of them are the time, the PPG and the pressure."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers import timing, uci
from lightning_app.blood_pressure.readers.base import ReadOptions, find_name
from lightning_app.blood_pressure.readers.cells import to_numbers, unread_cells
from lightning_app.blood_pressure.readers.channels import add_pressure
from lightning_app.blood_pressure.readers.labels import read_pressures
from lightning_app.blood_pressure.readers.layout import Table
from lightning_app.blood_pressure.readers.spacing import Spacing, space_evenly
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
    time = timing.find_time(names, table.columns, table.is_unnamed, options)
    clocks = [] if time is None else timing.other_clocks(names, table.columns, time)
    if time is not None and clocks and not options.time_column:
        listed = ", ".join(f"{names[each]} (column {each + 1})" for each in sorted([time, *clocks]))
        raise UserError(f"its time columns disagree: {listed}. Name or number the PPG's with --data.time_column")
    if ppg is None:
        others = [column for column in range(len(names)) if column != time]
        only = len(others) == 1 and not options.ppg_channel
        generic = only and (table.is_unnamed or find_name([names[others[0]]], GENERIC_NAMES) is not None)
        ppg = others[0] if generic else options.find_ppg(names, notes=notes)
    _check_no_packets(names, ppg, options)
    samples = read_signal(names[ppg], table.columns[ppg], notes)
    times, rate, spacing, started = _timing(table, time, samples, options, notes)
    recording = Recording(name, spacing(samples), rate, channels=tuple(names), notes=notes, started=started)
    recording.motion = [spacing(to_numbers(table.columns[each])) for each in options.find_motion(names) if each != ppg]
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
    words = unread_cells(name, cells, values, notes, "Each is a gap in the signal")
    if len(words) > len(cells) / 2:
        raise UserError(f"its column {name} holds text such as {words[0][:30]!r}, not numbers")
    return values


def _check_one_signal_each(table: Table, options: ReadOptions) -> None:
    """Refuse a long table, in which a column says for each row which signal it belongs to."""
    for name, column in zip(table.names, table.columns, strict=True):
        cells = column[:5000]
        if cells.dtype != object or not 1 < len(kinds := sorted(set(cells))) <= 30 or "" in kinds:
            continue
        alternates = np.sum(cells[1:] != cells[:-1]) > len(kinds)
        if alternates and {options.names_ppg([kind]) for kind in kinds} == {True, False}:
            raise UserError(f"its column {name} mixes the signals {', '.join(kinds[:6])}. Give each its own column")


def _check_no_packets(names: list[str], ppg: int, options: ReadOptions) -> None:
    """Numbered columns may be channels, or consecutive samples of one. Only the user knows."""
    alike = [name for name in names if re.sub(r"\d+", "", name) == re.sub(r"\d+", "", names[ppg])]
    if len(set(alike)) > 1 and not alike[0].isdigit() and not (options.ppg_channel or options.trained_channel):
        raise UserError(
            f"its columns {alike[0]} to {alike[-1]} may be channels or consecutive samples. Name a channel with "
            f"{options.channel_option}, or save one sample in each row"
        )


def _pressure(
    table: Table, spacing: Spacing, clocks: list[int], notes: list[str], column: int
) -> tuple[np.ndarray, str]:
    if max((each for each in range(column) if timing.is_time_heading(table.names[each])), default=None) in clocks:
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
    if time is None:
        rate = options.settle_rate(table.rate)
        return np.arange(len(table)) / rate, rate, np.asarray, table.started
    stamps, stated = _stamped(table.columns[time], samples), table.rate
    times, in_ticks = timing.sample_times(table.names[time], stamps)
    if in_ticks:  # The stated rate says how long a tick is, and the ticks say where the pauses are.
        if not (stated or options.rate):
            raise UserError(
                f"its sampling rate is unknown, as its time column, {table.names[time]}, names no unit. Give "
                f"{options.rate_option} in Hz, or put the unit in the heading, as in time_ms"
            )
        stated = options.settle_rate(stated)
        times = times / timing.usual_step(times) / stated
    words = unread_cells(table.names[time], table.columns[time], times, notes, "Their rows were left out")
    if len(words) > len(table) / 2:
        raise UserError(
            f"its time column, {table.names[time]}, holds text such as {words[0][:30]!r}. Name another with "
            f"--data.time_column, or set that to none and give {options.rate_option}"
        )
    if np.sum(np.isnan(times) & np.isfinite(samples)) > len(words):
        notes.append(f"Samples without a time in the column {table.names[time]} were left out")
    rows = np.flatnonzero(np.isfinite(times))
    if len(rows) > 1 and times[rows[0]] > times[rows[-1]]:
        rows = rows[::-1]  # The newest first.
    rate, spacing = space_evenly(times, rows, stated)
    if table.rate and abs(rate / table.rate - 1) > 0.02 and not in_ticks:
        notes.append(f"The header states {table.rate:g} Hz, but the times give {rate:.4g} Hz, which was used")
    # A time of day does not say which of two files came first, and nor do ticks.
    started = timing.date_seconds(stamps[rows[0]]) if ":" in str(stamps[rows[0]]) else float(times[rows[0]])
    rate = stated if stated and in_ticks else options.settle_rate(rate)
    return times - times[rows[0]], rate, spacing, None if in_ticks else started
