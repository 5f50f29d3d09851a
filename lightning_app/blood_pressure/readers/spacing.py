"""From the times of a table's rows to a rate, and to evenly spaced samples."""

from collections.abc import Callable

import numpy as np

from lightning_app.errors import UserError

PAUSE_SAMPLES = 3.5  # A longer step between two rows is a pause. Shorter ones are interpolated.
Spacing = Callable[[np.ndarray], np.ndarray]  # Turns a column into evenly spaced samples, with NaN in the pauses.


def space_evenly(all_times: np.ndarray, rows: np.ndarray, stated: float | None) -> tuple[float, Spacing]:
    """The rate of the ``rows``, and their spacing. The ``stated`` rate holds if their times agree with it."""
    times, counted = all_times[rows] - all_times[rows[:1]], np.arange(len(rows))
    steps = np.diff(times)
    if not steps.any():
        raise UserError("its time column does not advance. Set --data.time_column none, and give the sampling rate")
    # Times that are written with six digits grow coarse in a long recording.
    if stated and (np.abs(times - counted / stated) < 1 / stated + 1e-5 * times).all():
        return stated, lambda column: column[rows]
    if (steps < 0).any():
        row = int(np.argmax(steps < 0))
        raise UserError(
            f"its time runs backwards, from {all_times[rows[row]]:g} to {all_times[rows[row + 1]]:g} s. Sort the rows, "
            "save each recording in its own file, or set --data.time_column none and give the sampling rate"
        )
    if bursts := _comes_in_bursts(times):
        times = _sampling_times(times)
        steps = np.diff(times)
    pauses = steps > PAUSE_SAMPLES * np.median(steps)
    rate = float(1 / steps[~pauses & (steps > 0)].mean())
    measured, rate = rate, float(round(rate)) if abs(rate - round(rate)) < 5e-4 * rate else rate
    for even in (rate, measured) if bursts else (rate,):
        if np.abs(times * even - counted).max() < 0.9:  # But for the rounding of the times.
            return even, lambda column: column[rows]
    if times[-1] * rate > 100 * len(times):
        raise UserError(f"its time jumps by {steps.max():g} s. Save each recording in its own file")
    grid = np.arange(round(times[-1] * rate) + 1) / rate
    before = np.searchsorted(times, grid + 0.25 / rate, side="right") - 1
    paused = np.append(pauses, False)[before] & (grid - times[before] > 0.5 / rate)
    positions = np.where(paused, np.nan, np.interp(grid, times, counted))
    return rate, lambda column: np.interp(positions, counted, column[rows])


def _is_tick(times: np.ndarray) -> np.ndarray:
    """For each step, whether the clock really moved."""
    steps, lag = np.diff(times), max(1, len(times) // 8)
    # Over runs of rows that span several ticks of any clock, and of which most hold no pause.
    period = np.median(times[lag:] - times[:-lag]) / lag
    return steps > 0.25 * min(period, steps[steps <= np.percentile(steps, 99.9)].mean())


def _comes_in_bursts(times: np.ndarray) -> bool:
    """Whether rows share their times, as they do under a coarse clock or where they were stamped on arrival."""
    still = ~_is_tick(times)
    return bool(still.mean() > 0.05 or (still[2:] & still[1:-1] & still[:-2]).any())


def _sampling_times(stamps: np.ndarray) -> np.ndarray:
    """When evenly sampled rows were taken, given stamps that are coarse or late.

    After a stall the stamps catch up. After a pause they stay late, as samples are missing.
    """
    ticks, rows = np.flatnonzero(_is_tick(stamps)) + 1, np.arange(len(stamps))
    if len(ticks) < 2:
        raise UserError("its time column is too coarse. Set --data.time_column none, and give the sampling rate")
    steps = stamps[ticks] - stamps[ticks - 1]
    tick = float(np.median(steps))
    span = min(len(ticks) // 4 + 1, int(2 / tick) + 1)  # Ticks in about 2 s.
    period = float(np.median((stamps[ticks[span:]] - stamps[ticks[:-span]]) / (ticks[span:] - ticks[:-span])))
    late, reach = stamps - rows * period, int(max(2, 3 * tick) / period)
    starts = [0]
    for row in ticks[steps > max(1.5 * tick, PAUSE_SAMPLES * period)]:
        stays_late = late[row : row + reach].min() - late[max(starts[-1], row - reach) : row].min()
        if stays_late > max(PAUSE_SAMPLES * period, tick / 2):
            starts.append(row)

    # Lines of one slope through the ticks, one line between any two pauses.
    pieces = [inside for inside in np.split(ticks, np.searchsorted(ticks, starts[1:])) if len(inside) > 2]
    if pieces:
        x, y = (np.concatenate([v[each[1:]] - v[each[1:]].mean() for each in pieces]) for v in (rows, stamps))
        period = float(x @ y / (x @ x))
    late = stamps - rows * period
    times = np.concatenate(
        [piece * period + _drift(late[piece], 5 * reach, tick) for piece in np.split(rows, starts[1:])]
    )
    return np.maximum.accumulate(times - times[0])


def _drift(late: np.ndarray, reach: int, tick: float) -> np.ndarray:
    """How late the stamps typically are: by a constant, unless the sensor's rate wanders."""
    parts = np.array_split(np.arange(len(late)), max(1, len(late) // reach))
    typical = [np.median(late[part]) for part in parts]
    if np.ptp(typical) < max(tick, 0.1):
        return np.full(len(late), np.median(late))
    return np.interp(np.arange(len(late)), [part.mean() for part in parts], typical)
