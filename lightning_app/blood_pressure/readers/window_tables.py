"""Tables of ready-made windows, read a few rows at a time, and single recordings in the same kinds of file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_app.blood_pressure.readers.arrays import open_arrays, texts
from lightning_app.blood_pressure.readers.base import (
    ABP_NAMES,
    PPG_NAMES,
    RATE_NAMES,
    ReadOptions,
    check_unit,
    find_name,
    plain,
)
from lightning_app.blood_pressure.readers.columns import to_recording
from lightning_app.blood_pressure.readers.labels import SEXES
from lightning_app.blood_pressure.readers.layout import Table, numbered, with_units
from lightning_app.blood_pressure.recordings import DEMOGRAPHICS, Recording, WindowRows, check_readings
from lightning_app.errors import UserError

SIGNAL_NAMES = (*PPG_NAMES, "signals", "signal", "windows", "x", "data")
UNIT_NAMES = ("unit", "units")
PAIR_NAMES = ("label", "labels", "bp", "y")
# The published tables hold 7 s or 10 s at this rate, and do not say so.
USUAL_RATE = 125.0
PUBLISHED_SAMPLES = (875, 1250)
ROWS_AT_ONCE = 2048
MOST_CHANNELS = 16
# A table without IDs is cut into this many records, since neighbouring rows tend to come from one person.
RUNS = 50


def read_windows(path: Path, name: str, options: ReadOptions) -> Iterator[WindowRows | Recording]:
    with open_arrays(path) as arrays:
        if list(arrays) == ["val"] and not options.ppg_channel:
            raise UserError("it holds only val. If it belongs to a WFDB record, its .hea file is missing")
        key, by_number = _signal_key(arrays, options)
        signal, rate, pressures = arrays[key], _rate(arrays, options), find_pressures(arrays, options)
        axes = [axis for axis, size in enumerate(signal.shape) if size > 1]
        if len(axes) == 1 or (len(axes) == 2 and (by_number or _holds_channels(key, signal.shape, axes, pressures))):
            yield _single_recording(name, arrays, key, rate, pressures, options)
            return
        if len(axes) != 2:
            raise UserError(f"its PPG has shape {signal.shape}, but must be (windows, samples) or the transpose")
        if pressures is None and options.labelled:
            raise UserError(
                f"it has no pressures: neither label nor sbp and dbp; found: {', '.join(arrays)}. Name them with "
                "--data.sbp_column and --data.dbp_column"
            )
        row_axis = _row_axis(signal.shape, axes, pressures)
        samples = signal.size // signal.shape[row_axis]
        if rate or options.rate or not (options.labelled or samples in PUBLISHED_SAMPLES):
            rate = options.settle_rate(rate)
        yield from read_rows(name, arrays, signal, row_axis, (), rate, pressures, options)


def read_rows(
    name: str,
    arrays: Mapping[str, Any],
    signal: Any,
    row_axis: int,
    fixed: Sequence[tuple[int, int]],
    rate: float | None,
    pressures: np.ndarray | None,
    options: ReadOptions,
) -> Iterator[WindowRows]:
    """Runs of rows along ``row_axis``. ``fixed`` pairs other axes with the one position to read on them."""
    count = signal.shape[row_axis]
    if pressures is None or not options.labelled:
        pressures = np.full((count, 2), np.nan, np.float32)
    check_readings(pressures)
    wanted: dict[str, Sequence[str]] = {key: [key] for key in (*DEMOGRAPHICS, "start_s")}
    wanted |= {key: options.label_names(key) for key in ("subject", "record")} | {"sex": ("sex", "gender")}
    columns = {key: array for key in wanted if (array := _find(arrays, wanted[key])) is not None}
    for key, array in columns.items():
        if array.size == 1:  # One value for the whole file.
            columns[key] = np.repeat(np.ravel(array[()]), count) if key != "start_s" or count == 1 else None
        elif array.size < count:  # Longer is fine: the MIMIC-III table's subject_idx is.
            raise UserError(f"its {key} has {array.size} entries for {count} windows")
    columns = {key: array for key, array in columns.items() if array is not None}
    for first in range(0, count, ROWS_AT_ONCE):
        rows = range(first, min(first + ROWS_AT_ONCE, count))
        where = [slice(None)] * signal.ndim
        where[row_axis] = slice(rows.start, rows.stop)
        for axis, position in fixed:
            where[axis] = slice(position, position + 1)
        ppg = np.moveaxis(signal[tuple(where)], row_axis, 0).reshape(len(rows), -1).astype(np.float32, order="C")
        values = {key: _slice(array, rows) for key, array in columns.items()}
        words = {key: texts(values[key], columns[key]) for key in ("subject", "record", "sex") if key in values}
        if "sex" in words:
            values["sex"] = np.array([SEXES.get(text.casefold(), np.nan) for text in words["sex"]])
        if ids := [words[key] for key in ("subject", "record") if key in words]:
            records = ["/".join([name, *parts]) for parts in zip(*ids, strict=True)]
        elif options.labelled:
            run = -(-count // RUNS)
            records = [f"{name}/rows from {row - row % run}" for row in rows]
        else:
            records = [name] * len(rows)
        start_s = values.get("start_s", np.array(rows) * ppg.shape[1] / (rate or USUAL_RATE))
        people = {key: values[key].astype(float) for key in DEMOGRAPHICS if key in values}
        labels = pressures[rows.start : rows.stop]
        yield WindowRows(ppg, rate or USUAL_RATE, rate is None, labels, start_s, records, words.get("subject"), people)


def find_pressures(arrays: Mapping[str, Any], options: ReadOptions) -> np.ndarray | None:
    """The (n, 2) readings among the arrays, if there are any."""
    if not options.labelled:  # They then only tell which way round the windows lie.
        options = replace(options, sbp_column=None, dbp_column=None)
    values = list(arrays.values())
    if options.labelled:
        check_unit(_unit(arrays, ("sbp", "dbp", "label", "labels")))
    sbp, dbp = (options.find_label(list(arrays), label) for label in ("sbp", "dbp"))
    if sbp is not None and dbp is not None:
        if values[sbp].size != values[dbp].size:
            raise UserError(f"it has {values[sbp].size} values of SBP, but {values[dbp].size} of DBP")
        return np.stack([np.ravel(values[sbp][()]), np.ravel(values[dbp][()])], axis=1).astype(np.float32)
    label = _find(arrays, PAIR_NAMES)
    if label is None or not _is_numeric(label) or 2 not in label.shape or options.sbp_column or options.dbp_column:
        return None
    pairs = np.atleast_2d(np.squeeze(label[()])).astype(np.float32, copy=False)
    return pairs if pairs.shape[1] == 2 else pairs.T


def _signal_key(arrays: Mapping[str, Any], options: ReadOptions) -> tuple[str, bool]:
    """Which array holds the PPG, and whether the user has chosen one of its channels by number."""
    keys = [key for key, array in arrays.items() if array.size > 1 and _is_numeric(array)] or list(arrays)
    by_number = (options.ppg_channel or "").isdecimal() and options.ppg_channel not in keys
    if by_number and len(keys) == 1:
        return keys[0], True
    return keys[(replace(options, ppg_channel=None) if by_number else options).find_ppg(keys, SIGNAL_NAMES)], by_number


def _is_numeric(array: Any) -> bool:
    return array.dtype.kind in "fiu"


def _rate(arrays: Mapping[str, Any], options: ReadOptions) -> float | None:
    """An array such as fs, or the PPG's own where each signal has one, as in ppg.fs or fs_ppg."""
    stated = _find(arrays, [*_names_for(PPG_NAMES, RATE_NAMES), *RATE_NAMES])
    if stated is None:
        return None
    rates = np.unique(np.ravel(stated[()])).astype(float)
    if len(rates) > 1 and not options.rate:
        raise UserError(
            f"it states several sampling rates, {rates[0]:g} to {rates[-1]:g} Hz. Give {options.rate_option}"
        )
    return float(rates[0]) if len(rates) == 1 else None


def _names_for(signals: Sequence[str], facts: Sequence[str]) -> list[str]:
    """What a fact about one signal may be called: fs_abp, abp_fs or abp.fs."""
    return [both for fact in facts for signal in signals for both in (signal + fact, fact + signal)]


def _unit(arrays: Mapping[str, Any], signals: Sequence[str]) -> str:
    """The unit that is stated for these signals, or for the file if only a pressure can have it."""
    own = _find(arrays, _names_for(signals, UNIT_NAMES))
    stated = _find(arrays, UNIT_NAMES) if own is None else own
    units = [] if stated is None else texts(np.ravel(stated[()])[:MOST_CHANNELS], stated)
    return " ".join(unit for unit in units if own is not None or re.search("(?i)pa|h2o|bar|psi", unit))


def _at_ppg_rate(arrays: Mapping[str, Any], key: str, signals: Sequence[str], length: int, rate: float | None) -> Any:
    """The channel ``key``, resampled if it states a rate of its own. ``length`` and ``rate`` are the PPG's."""
    samples, stated = np.ravel(arrays[key][()]), _find(arrays, _names_for(signals, RATE_NAMES))
    own = rate if stated is None or not rate else float(np.ravel(stated[()])[0])
    if own == rate and len(samples) == length:
        return samples
    if not (own and rate) or own == rate or abs(len(samples) / own - length / rate) > max(1, 0.001 * length / rate):
        at = f" at {own:g} Hz, which does not fit" if own != rate else ""
        raise UserError(f"its PPG has {length} samples, but its channel {key} has {len(samples)}{at}")
    return np.interp(np.arange(length) / rate, np.arange(len(samples)) / own, samples, right=np.nan)


def _holds_channels(key: str, shape: tuple[int, ...], axes: list[int], pressures: np.ndarray | None) -> bool:
    """Whether a matrix is a few channels of one recording, and not windows."""
    rows, columns = (shape[axis] for axis in axes)
    if min(rows, columns) > MOST_CHANNELS or (pressures is not None and len(pressures) == min(rows, columns)):
        return False
    return plain(key) == "data" or (columns < rows and rows not in PUBLISHED_SAMPLES)


def _single_recording(
    name: str, arrays: Mapping[str, Any], key: str, rate: float | None, pairs: np.ndarray | None, options: ReadOptions
) -> Recording:
    """The arrays that are as long as the PPG are the columns of a table."""
    signal, misfit = np.squeeze(arrays[key][()]), ""
    channels = np.atleast_2d(signal if len(signal) <= signal.shape[-1] else signal.T)
    table = Table(numbered(len(channels)) if signal.ndim == 2 else [key], list(channels), rate)
    others = [other for other, array in arrays.items() if other != key and array.size > 2 and _is_numeric(array)]
    # A number may be a channel of the PPG's matrix.
    if by_number := (options.abp_channel or "").isdecimal() and options.labelled:
        check_unit(_unit(arrays, ABP_NAMES))
    pressures = [] if by_number else options.find_abp(others)
    for position, other in enumerate(others):
        signals = [other, other.partition(".")[0], *(ABP_NAMES if position in pressures else ())]
        if sorted(shape := arrays[other].shape) == [3, len(table)]:  # such as an accelerometer's axes
            table.names += [f"{other} {axis}" for axis in "xyz"]
            table.columns += list(np.moveaxis(arrays[other][()], shape.index(3), 0))
            continue
        try:
            table.columns.append(_at_ppg_rate(arrays, other, signals, len(table), rate or options.rate))
            table.names += with_units([other], [_unit(arrays, signals) if position in pressures else ""])
        except UserError as error:
            if position in pressures and options.abp_channel:
                raise
            misfit = str(error) if position in pressures else misfit
    recording = to_recording(name, table, options, None if signal.ndim == 2 else 0)
    if pairs is not None and len(pairs) == 1 and options.labelled:
        check_readings(pairs)
        recording.cuff = np.array([[np.nan, *pairs[0]]])
        recording.abp = recording.abp if options.abp_channel else None
    recording.no_abp = recording.no_abp or misfit
    if (subject := _find(arrays, options.label_names("subject"))) is not None:
        recording.subject = texts(np.ravel(subject[()])[:1], subject)[0]
    return recording


def _find(arrays: Mapping[str, Any], wanted: Sequence[str]) -> Any:
    found = find_name(list(arrays), wanted)
    return None if found is None else list(arrays.values())[found]


def _row_axis(shape: tuple[int, ...], axes: list[int], pressures: np.ndarray | None) -> int:
    """Along which axis the windows lie: the one as long as the labels, or else not as long as a published window."""
    if pressures is not None:
        axes = [axis for axis in axes if shape[axis] == len(pressures)]
        if not axes:
            raise UserError(f"its PPG has shape {shape}, but there are {len(pressures)} pairs of pressures")
    return min(axes, key=lambda axis: shape[axis] in PUBLISHED_SAMPLES)


def _slice(array: Any, rows: range) -> np.ndarray:
    """Some entries of a vector that may be stored as (n,), (n, 1) or (1, n)."""
    axis = int(np.argmax(array.shape))
    return np.ravel(array[(slice(None),) * axis + (slice(rows.start, rows.stop),)])
