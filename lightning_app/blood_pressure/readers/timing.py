"""From a time column or a date to seconds: which column it is, and in which unit."""

import re
from collections.abc import Sequence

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
    3600.0: ("h", "hour", "hours"),
}
TIME_NAMES = (
    *(
        stem + unit
        for stem in ("time", "t", "elapsedtime", "elapsed", "timestamp", "relativetime")
        for unit in ("", *(unit for units in _UNITS.values() for unit in units))
    ),
    *("seconds", "sec", "milliseconds", "ms", "millis", "datetime", "timeanddate", "zeit"),
)
_EPOCH = (1e9, 4e9)  # Unix times from 2001 to 2096, whose size alone tells their unit
_YEAR_LAST = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?!\d)"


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
    if trained is not None and _advances(sample_times(names[trained], columns[trained])[0]):
        return trained
    if (usual := find_name(names, TIME_NAMES)) is not None or len(names) < 2:
        return usual
    read = {n: sample_times(name, columns[n]) for n, name in enumerate(names[:64]) if unnamed or is_time_heading(name)}
    # A column that has a unit counts before one that may count packets. Without names, only the first may be ticks.
    likely = [n for n, (times, in_ticks) in read.items() if _advances(times) and not (unnamed and in_ticks and n)]
    return min(likely, key=lambda each: read[each][1], default=None)


def other_clocks(names: list[str], columns: list[np.ndarray], time: int) -> list[int]:
    """The time columns of other channels: those that stand apart from the one at ``time``, and last another time."""
    clocks = [column for column, name in enumerate(names) if is_time_heading(name)]
    apart = [each for each in clocks if not set(range(min(each, time) + 1, max(each, time))) <= set(clocks)]
    read = {each: sample_times(names[each], columns[each]) for each in (time, *apart) if apart}
    spans = {each: np.ptp(pd.Series(times).dropna()) for each, (times, _) in read.items() if _advances(times)}
    alike = [each for each in spans if time in spans and read[each][1] == read[time][1]]
    return [each for each in alike if abs(spans[each] - spans[time]) > max(1.5, 0.02 * spans[time])]


def elapsed_seconds(name: str, cells: np.ndarray) -> np.ndarray:
    """A label table's times as seconds from the start of the recording."""
    if any(":" in cell for cell in cells):
        raise UserError(
            f"its column {name} holds clock times, and the cuff's clock may not be the sensor's. Give seconds from "
            "the recording's start, or set --data.label_time_column none so that a reading stands for all of it"
        )
    times = _in_seconds(cells, time_unit(name) or 1.0)
    if words := unread_cells(name, cells, times, [], ""):
        raise UserError(f"its column {name} holds {words[0][:30]!r}. Give seconds from the recording's start")
    return times


def sample_times(name: str, cells: np.ndarray) -> tuple[np.ndarray, bool]:
    """A recording's times, NaN where a row has none, and whether they are ticks of unknown length and not seconds."""
    if cells.dtype == object and ":" in cells[0] + cells[len(cells) // 2]:
        return _clock_seconds(cells), False
    values = to_numbers(cells)
    known = values[np.isfinite(values)]
    if not (steps := np.abs(np.diff(known))).any():
        return _in_seconds(cells, np.nan if len(known) < len(cells) / 2 else 1.0), False
    if (unit := time_unit(name)) is not None:
        # Read as 600.010 ms, times that are written 600,010 would give a rate of 100 kHz.
        grouped = steps.mean() * unit < 1e-4 and re.fullmatch(r"\d{1,3}[.,]\d{3}", str(cells[-1]))
        return values * unit * (1000 if grouped else 1), False
    # Ticks are whole numbers, of which one may serve many rows. Seconds have fractions, or count from 1970.
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        is_seconds = _EPOCH[0] < known[0] * unit < _EPOCH[1] or (unit == 1 and (known % 1).any())
        if is_seconds and 1 / 2500 < usual_step(known) * unit < 1 / 9.9:
            return values * unit, False
    return values, True


def usual_step(times: np.ndarray) -> float:
    """The mean step but for pauses. It must count the long steps between bursts of rows."""
    steps = np.abs(np.diff(times[np.isfinite(times)]))
    is_steady = np.mean(steps > 3 * np.median(steps[steps > 0])) < 0.01
    return float(np.mean(steps[steps <= 3 * np.percentile(steps[steps > 0], 50 if is_steady else 99.5)]))


def read_dates(cells: Sequence[str]) -> np.ndarray:
    """Seconds since 1970, and NaN for an empty cell. The dates together must show whether the day comes first."""
    text = pd.Series(cells, dtype=object).str.strip("[]").str.replace(r"(?<=:\d\d),", ".", regex=True)
    first, second = (text.str.extract(_YEAR_LAST)[place].astype(float) for place in (0, 1))
    day_first, differing = bool((first > 12).any()), text[(first - second).abs() > 0]
    if len(differing) and day_first == (second > 12).any():
        raise UserError(f"the date {differing.iloc[0]!r} may have the day or the month first")
    ordered = text.str.replace(_YEAR_LAST, r"\2/\1/\3" if day_first else r"\1/\2/\3", regex=True)
    # pandas would complete a time of day with today's date.
    whole = ordered.where(ordered.str.contains(r"\d{4}|\d+[-/ ]\w+[-/ ]\d\d(?!:)"))
    stamps = pd.to_datetime(whole, errors="coerce", utc=True, format="mixed")
    if len(unread := text[stamps.isna() & (text != "")]):
        raise UserError(f"{unread.iloc[0][:30]!r} is no date")
    return (stamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(float)


def date_seconds(date: object) -> float | None:
    """The seconds since 1970 of a file's own start, unless that is no clear date."""
    try:
        return float(read_dates([str(date)])[0])
    except UserError:
        return None


def _words(name: str) -> set[str]:
    name = re.sub(r"(?i)(milli|micro|nano) ?(sec)[a-z]*", lambda match: f" {match[1].lower()}seconds ", name)
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _in_seconds(cells: np.ndarray, unit: float) -> np.ndarray:
    """Cells such as 5, which is in ``unit``, or "5 min"."""
    seconds = to_numbers(cells) * unit
    if cells.dtype == object and (unread := np.isnan(seconds)).any():
        parts = pd.Series(cells[unread], dtype=object).str.extract(r"^(.*\d)\s*([^\W\d]+)\.?$").fillna("")
        seconds[unread] = to_numbers(parts[0].to_numpy(object)) * parts[1].map(time_unit).astype(float)
    return seconds


def _advances(times: np.ndarray) -> bool:
    steps = np.diff(times[np.isfinite(times)])
    return bool(len(steps) >= len(times) // 2 and steps.any() and (steps >= 0).all())


def _clock_seconds(cells: np.ndarray) -> np.ndarray:
    text = pd.Series(cells, dtype=object).str.strip("[]").str.replace(r"(?<=:\d\d),", ".", regex=True)
    parts = text.str.extract(r"^(?:(\d+):)?(\d+):(\d+\.?\d*)$").astype(float).fillna({0: 0})
    if (known := parts[2].notna()).mean() > 0.5:
        seconds = np.unwrap(parts[known] @ [3600, 60, 1], period=86400)  # Across midnight.
        return pd.Series(seconds, parts.index[known]).reindex(parts.index).to_numpy()
    # Whether the day or the month comes first hardly matters for the steps between rows.
    stamps = pd.to_datetime(text, errors="coerce", utc=True, format="mixed")
    return (stamps - stamps.min()).dt.total_seconds().to_numpy(float)
