"""From a time column to a rate, and to evenly spaced samples."""

import re
import warnings

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.cells import to_numbers
from lightning_app.errors import UserError

_UNITS = {
    1.0: ("s", "sec", "secs", "second", "seconds"),
    1e-3: ("ms", "msec", "millis", "milliseconds"),
    1e-6: ("us", "μs", "micros", "microseconds"),
    1e-9: ("ns", "nanoseconds"),
    60.0: ("min", "minutes"),
}
TIME_NAMES = (
    *(
        stem + unit
        for stem in ("time", "t", "elapsedtime", "elapsed", "timestamp")
        for unit in ("", *(unit for units in _UNITS.values() for unit in units))
    ),
    *("seconds", "sec", "milliseconds", "ms", "millis", "datetime", "timeanddate", "zeit"),
)
_CLOCK = re.compile(r"\[?(?:(\d+):)?(\d+):(\d+(?:[.,]\d*)?)\]?")


def _unit(name: str) -> float | None:
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
    return next((seconds for seconds, spellings in _UNITS.items() if words & set(spellings)), None)


def elapsed_seconds(name: str, cells: np.ndarray) -> np.ndarray:
    """A label table's times as seconds from the start of the recording."""
    if any(":" in cell for cell in cells):
        raise UserError(
            f"its column {name} holds clock times, which cannot be placed in a recording. Give seconds from the "
            "recording's start, or rename the column so that each reading labels its whole recording"
        )
    return to_numbers(cells) * (_unit(name) or 1.0)


def sample_times(name: str, cells: np.ndarray, options: ReadOptions) -> np.ndarray | None:
    """A recording's times in seconds, NaN where a row has none. None if the column may only count the samples."""
    if ":" in cells[len(cells) // 2] or ":" in cells[0]:
        return _clock_seconds(cells)
    values = to_numbers(cells)
    known = values[np.isfinite(values)]
    steps = np.abs(np.diff(known))
    if not steps.any():
        raise UserError(f"its time column, {name}, does not advance. Mend it, or remove it and give the rate")
    if (unit := _unit(name)) is not None:
        return values * unit
    step = float(np.mean(steps[steps <= 3 * np.median(steps[steps > 0])]))
    if np.isclose(step, 1, rtol=0.01):
        return values / options.rate if options.rate else None
    # Pulse waveforms are sampled at 10 to 5000 Hz, a range narrow enough to tell s, ms, μs and ns apart.
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 9.9 <= 1 / (step * unit) <= 5000:
            return values * unit
    raise UserError(f"its times advance by {step:g}, in no clear unit. Put the unit in the heading, as in time_s")


def _clock_seconds(cells: np.ndarray) -> np.ndarray:
    clocks = [_CLOCK.fullmatch(cell) for cell in cells]
    if sum(clock is not None for clock in clocks) > len(cells) / 2:
        parts = [clock.groups("0") if clock else ("nan",) * 3 for clock in clocks]
        seconds = np.array([[float(part.replace(",", ".")) for part in row] for row in parts]) @ [3600, 60, 1]
        known = np.isfinite(seconds)
        seconds[known] = np.unwrap(seconds[known], period=86400)  # Across midnight.
        return seconds
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Whether the day or the month comes first hardly matters here.
        text = pd.Series(cells, dtype=object).str.strip("[]").str.replace(r"(?<=:\d\d),", ".", regex=True)
        stamps = pd.to_datetime(text, errors="coerce", utc=True, format="ISO8601")
        if stamps.isna().mean() > 0.01:
            stamps = pd.to_datetime(text, errors="coerce", utc=True, format="mixed")
    return (stamps - stamps.min()).dt.total_seconds().to_numpy(float)


def space_evenly(times: np.ndarray, signals: list[np.ndarray]) -> tuple[float, list[np.ndarray]]:
    """The rate, and the signals at that rate. Uneven times are interpolated, and pauses become NaN."""
    steps = np.diff(times)
    if not steps.any():
        raise UserError("its time column does not advance. Mend it, or remove it and give the rate")
    if (steps < 0).any():
        row = int(np.argmax(steps < 0))
        raise UserError(
            f"its time runs backwards, from {times[row]:g} to {times[row + 1]:g} s. Sort the rows, or save each "
            "recording in its own file"
        )
    if np.mean(steps == 0) > 0.05:
        # A clock coarser than the sampling: spread the samples between its ticks.
        ticks = np.flatnonzero(steps) + 1
        if len(ticks) < 2:
            raise UserError("its time column is too coarse to give a rate. Remove it and give the rate")
        rows, typical = np.arange(len(times)), float(np.median(np.diff(times[ticks])) / np.mean(np.diff(ticks)))
        times = np.interp(rows, ticks, times[ticks]) + (rows - rows.clip(ticks[0], ticks[-1])) * typical
        steps = np.diff(times)
    pauses = steps > 3.5 * np.median(steps)
    rate = float(1 / steps[~pauses & (steps > 0)].mean())
    rate = float(round(rate)) if abs(rate - round(rate)) < 5e-4 * rate else rate
    elapsed = times - times[0]
    if np.abs(elapsed * rate - np.arange(len(times))).max() < 0.9:  # Even, but for the rounding of the times.
        return rate, signals
    if elapsed[-1] * rate > 100 * len(times):
        raise UserError(f"its time jumps by {steps.max():g} s. Save each recording in its own file")
    grid = np.arange(round(elapsed[-1] * rate) + 1) / rate
    before = np.searchsorted(elapsed, grid + 0.25 / rate, side="right") - 1
    paused = np.append(pauses, False)[before] & (grid - elapsed[before] > 0.5 / rate)
    return rate, [np.where(paused, np.nan, np.interp(grid, elapsed, signal)) for signal in signals]
