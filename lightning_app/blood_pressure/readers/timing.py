"""From a time column to seconds: which column it is, and in which unit."""

import re
import warnings

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers.base import NONE, ReadOptions, find_asked, find_name, plain
from lightning_app.blood_pressure.readers.cells import to_numbers, unread_cells
from lightning_app.errors import UserError

_UNITS = {
    1.0: ("s", "sec", "secs", "second", "seconds"),
    1e-3: ("ms", "msec", "millis", "milliseconds"),
    1e-6: ("us", "μs", "micros", "microseconds"),
    1e-9: ("ns", "nanoseconds"),
    60.0: ("min", "mins", "minute", "minutes"),
    3600.0: ("h", "hours"),
}
TIME_NAMES = (
    *(
        stem + unit
        for stem in ("time", "t", "elapsedtime", "elapsed", "timestamp", "relativetime")
        for unit in ("", *(unit for units in _UNITS.values() for unit in units))
    ),
    *("seconds", "sec", "milliseconds", "ms", "millis", "datetime", "timeanddate", "zeit"),
)
_CLOCK = re.compile(r"\[?(?:(\d+):)?(\d+):(\d+(?:[.,]\d*)?)\]?")


def time_unit(name: str) -> float | None:
    """The seconds in the unit that a heading names. One in brackets counts before any other word."""
    bracketed = _words(" ".join(re.findall(r"[(\[].*?[)\]]", name)))
    words = bracketed if any(bracketed & set(spellings) for spellings in _UNITS.values()) else _words(name)
    return next((seconds for seconds, spellings in _UNITS.items() if words & set(spellings)), None)


def is_time_heading(name: str) -> bool:
    """Whether a heading speaks of time, as RelativeTimeMilliseconds does."""
    return bool(_words(name) & {"time", "timer", "timestamp", "timestamps", "clock"}) or plain(name) in TIME_NAMES


def find_time(names: list[str], columns: list[np.ndarray], unnamed: bool, options: ReadOptions) -> int | None:
    """The position of a recording's time column, if it has one."""
    if (options.time_column or (options.rate and options.trained_time) or "").casefold() == NONE:
        return None
    if options.time_column:
        return find_asked(names, options.time_column, "--data.time_column")
    trained = find_name(names, [options.trained_time]) if options.trained_time else None
    if trained is not None and _advances(columns[trained]):
        return trained
    if (usual := find_name(names, TIME_NAMES)) is not None:
        return usual
    likely = [0] if unnamed else [position for position, name in enumerate(names) if is_time_heading(name)]
    return next((position for position in likely if len(names) > 1 and _advances(columns[position])), None)


def other_clocks(names: list[str], columns: list[np.ndarray], time: int) -> list[int]:
    """The time columns of other channels: those that stand apart from the one at ``time``, and last another time."""

    def seconds(column: int) -> float:
        try:
            times = sample_times(names[column], columns[column], None) if _advances(columns[column]) else None
        except UserError:
            return np.nan
        return np.nan if times is None else float(np.nanmax(times) - np.nanmin(times))

    clocks = [column for column, name in enumerate(names) if is_time_heading(name)]
    apart = [each for each in clocks if not set(range(min(each, time) + 1, max(each, time))) <= set(clocks)]
    return [each for each in apart if abs(seconds(each) - (own := seconds(time))) > max(1.5, 0.02 * own)]


def elapsed_seconds(name: str, cells: np.ndarray) -> np.ndarray:
    """A label table's times as seconds from the start of the recording."""
    if any(":" in cell for cell in cells):
        raise UserError(
            f"its column {name} holds clock times, which cannot be placed in a recording. Give seconds from the "
            "recording's start, or set --data.label_time_column none so that each reading labels its whole recording"
        )
    values, units = _with_units(cells)
    times = values * np.where(np.isnan(units), time_unit(name) or 1.0, units)
    if words := unread_cells(cells, times):
        raise UserError(f"its column {name} holds {words[0][:30]!r}. Give seconds from the recording's start")
    return times


def sample_times(name: str, cells: np.ndarray, rate: float | None, notes: list[str] | None = None) -> np.ndarray | None:
    """A recording's times in seconds, NaN where a row has none. None if the column may only count the samples.

    A unit that had to be guessed goes to ``notes``, unless the known ``rate`` confirms it.
    """
    if _holds_clock(cells):
        return _clock_seconds(cells)
    values, units = _with_units(cells)
    known = values[np.isfinite(values)]
    if len(known) < len(unread_cells(cells, values)):
        return values
    steps = np.abs(np.diff(known))
    if not steps.any():
        raise UserError(
            f"its time column, {name}, does not advance. Set --data.time_column none, and give the sampling rate"
        )
    if np.isfinite(units).any():
        return values * units
    if (unit := time_unit(name)) is not None:
        # Read as 600.010 ms, times that are written 600,010 would give a rate of 100 kHz.
        grouped = steps.mean() * unit < 1e-4 and re.fullmatch(r"\d{1,3}[.,]\d{3}", str(cells[-1]))
        return values * unit * (1000 if grouped else 1)
    # The mean step but for pauses. It must count the long steps between bursts of rows.
    step = float(np.mean(steps[steps <= 3 * np.percentile(steps[steps > 0], 50 if _is_steady(steps) else 99.5)]))
    if np.isclose(step, 1, rtol=0.01):
        return values / rate if rate else None
    # Pulse waveforms are sampled at 10 to 5000 Hz, a range narrow enough to tell s, ms, μs and ns apart.
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 9.9 <= (found := 1 / (step * unit)) <= 5000:
            # The ticks of a 32,768 Hz clock, or .NET's of 100 ns, fall into that range too.
            sure = abs(found / rate - 1) <= 0.02 if rate else unit == 1 and found < 1100
            if not sure and notes is not None:
                notes.append(
                    f"The time column {name} names no unit, and was read as {_UNITS[unit][-1]}, which gives about "
                    f"{float(f'{found:.2g}'):g} Hz. If it counts a clock's ticks, set --data.time_column none and give "
                    "the sampling rate"
                )
            return values * unit
    raise UserError(
        f"its times advance by {step:g}, in no clear unit. Put the unit in the heading, as in time_s, or set "
        "--data.time_column none and give the sampling rate"
    )


def date_seconds(date: object) -> float | None:
    """The seconds since 1970 of a date, or of text that begins with its year. In other text the month is a guess."""
    text = str(date).strip("[]")
    if not re.match(r"\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d)", text):
        return None
    stamp = pd.to_datetime(re.sub(r"(?<=:\d\d),", ".", text), errors="coerce", utc=True)
    return None if pd.isna(stamp) else stamp.timestamp()


def _is_steady(steps: np.ndarray) -> bool:
    return bool(np.mean(steps > 3 * np.median(steps[steps > 0])) < 0.01)


def _words(name: str) -> set[str]:
    name = re.sub(r"(?i)(milli|micro|nano) ?(sec)[a-z]*", lambda match: f" {match[1].lower()}seconds ", name)
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _holds_clock(cells: np.ndarray) -> bool:
    return cells.dtype == object and (":" in cells[len(cells) // 2] or ":" in cells[0])


def _with_units(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in cells such as 5 or "5 min", and the seconds in each one's own unit, or NaN."""
    values, units = to_numbers(cells), np.full(len(cells), np.nan)
    if cells.dtype == object and np.isnan(values).any():
        numbers = cells.copy()
        for row in np.flatnonzero(np.isnan(values)):
            if (match := re.fullmatch(r"(.*\d)\s*([^\W\d]+)\.?", cells[row])) and (unit := time_unit(match[2])):
                numbers[row], units[row] = match[1], unit
        values = to_numbers(numbers) if np.isfinite(units).any() else values
    return values, units


def _advances(cells: np.ndarray) -> bool:
    times = _clock_seconds(cells) if _holds_clock(cells) else _with_units(cells)[0]
    steps = np.diff(times[np.isfinite(times)])
    return bool(len(steps) >= len(cells) // 2 and steps.any() and (steps >= 0).all())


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
