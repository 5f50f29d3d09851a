"""Text exports whose headers have a grammar of their own: LabChart, BIOPAC, OpenSignals and Empatica."""

import json
import re
from itertools import pairwise

import numpy as np

from lightning_app.blood_pressure.readers.base import ALIAS, ReadOptions
from lightning_app.blood_pressure.readers.cells import is_missing, is_number, to_numbers
from lightning_app.blood_pressure.readers.layout import Table, left_out, numbered, with_units
from lightning_app.blood_pressure.readers.stated_rates import stated_rate
from lightning_app.blood_pressure.readers.timing import date_seconds, time_unit
from lightning_app.errors import UserError

HEAD_ROWS = 100


def device_tables(grid: np.ndarray, options: ReadOptions) -> list[Table]:
    """The tables in a device's export, or none if the grid is something else."""
    tables = _labchart(grid, options) or _biopac(grid, options) or _opensignals(grid) or _empatica(grid)
    return [_trimmed(table) for table in tables]


def _trimmed(table: Table) -> Table:
    """Without lines of text before and after the samples."""
    grid = np.column_stack(table.columns)
    first, end = (next((n for n, row in enumerate(rows) if not _is_text(row)), 0) for rows in (grid, grid[::-1]))
    before, samples, after = np.split(grid, [first, len(grid) - end])
    return Table(table.names, list(samples.T), table.rate, left_out(before, after), table.started)


def _is_text(row: np.ndarray) -> bool:
    return not any(map(is_number, row[:50])) and not all(map(is_missing, row[:50]))


def _labchart(grid: np.ndarray, options: ReadOptions) -> list[Table]:
    """Blocks, each below lines such as ``Interval=``, with a cell for each channel and none for the time."""
    if not {"Interval=", "ChannelTitle="} <= set(grid[:HEAD_ROWS, 0]):
        return []
    tables = []
    keys: dict[str, list[str]] = {}
    for first, end in pairwise([*np.flatnonzero(grid[:, 0] == "Interval="), len(grid)]):
        block = grid[first:end]
        keyed = np.array([cell.endswith("=") for cell in block[:, 0]])
        keys |= {row[0]: row[1:].tolist() for row in block[keyed]}
        names, rows = list(filter(None, keys["ChannelTitle="])), block[~keyed]
        if not len(rows):
            continue
        # A comment follows the samples of its row, and a time and a date may precede them.
        widths = [sum(bool(cell) and not cell.startswith("#") for cell in row) for row in rows[:HEAD_ROWS]]
        leading = int(np.median(widths)) - len(names)
        if not 0 <= leading <= 2:
            raise UserError(f"it names {len(names)} channels for {len(names) + leading} columns. Export it with tabs")
        # * stands for a channel that was not calibrated.
        units = [unit.strip("*") for unit in keys.get("UnitName=", [""] * len(names))[: len(names)]]
        names = ["time (s)", "date"][:leading] + with_units(names, units)
        tables.append(Table(names, list(rows[:, : len(names)].T), stated_rate(block[:1], options)))
    return tables


def _biopac(grid: np.ndarray, options: ReadOptions) -> list[Table]:
    """A name and a unit for each channel on lines of their own, then CH1, CH2, and then the counts of samples."""
    lines = [" ".join(filter(None, row[:50])) for row in grid[:HEAD_ROWS]]
    count = next((row for row, line in enumerate(lines) if re.fullmatch(r"\d+ channels?", line)), None)
    header = next((row for row, line in enumerate(lines) if re.fullmatch(r"(\w+ )?(CH\d+ ?)+", line)), None)
    if count is None or header is None or header < count:
        return []
    names, described = list(filter(None, grid[header])), lines[count + 1 : header]
    timed = not names[0].startswith("CH")
    channels = names[timed:]
    if len(described) == 2 * len(channels):  # Not so if a unit is blank. The channels then keep their numbers.
        titles = [ALIAS.join(pair) for pair in zip(channels, described[::2], strict=True)]
        channels = with_units(titles, described[1::2])
    time = [f"time ({names[0]})" if time_unit(names[0]) else "time"] if timed else []
    rows = grid[header + 1 :, : len(names)]
    counts = [cell.removesuffix("samples").strip() for cell in rows[0, timed:]] if len(rows) > 1 else ["none"]
    if all(map(str.isdigit, counts)) and (not rows[0, 0] if timed else int(max(counts, key=int)) >= len(rows) - 1):
        rows = rows[1:]
    return [Table(time + channels, list(rows.T), stated_rate(grid[:count], options))]


def _opensignals(grid: np.ndarray) -> list[Table]:
    """A line of JSON that describes the columns of each device in turn."""
    lines = [" ".join(filter(None, row)).lstrip("# ") for row in grid[:HEAD_ROWS]]
    if "EndOfHeader" not in lines or not any(line.startswith("OpenSignals") for line in lines):
        return []
    end = lines.index("EndOfHeader")
    names, rates = [], set()
    try:
        for device in json.loads(lines[end - 1]).values():
            columns, sensors = device["column"], device["sensor"]
            plain = len(columns) - len(sensors)  # A counter and the digital lines come first.
            labels = device.get("label") or columns[plain:]
            names += columns[:plain]
            names += [ALIAS.join(dict.fromkeys(each)) for each in zip(columns[plain:], labels, sensors, strict=True)]
            rates.add(float(device["sampling rate"]))
        (rate,) = rates
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError("its OpenSignals header lacks the columns or a single sampling rate. Export it again") from None
    rows = grid[end + 1 :]
    if len(rows) and (width := int((rows[len(rows) // 2] != "").sum())) != len(names):
        raise UserError(f"its OpenSignals header names {len(names)} columns, but it has {width}. Export it again")
    return [Table(names, list(rows[:, : len(names)].T), rate)]


def _empatica(grid: np.ndarray) -> list[Table]:
    """In every column the start, as a Unix time or a date, then the rate, and then the samples."""
    if grid.shape[1] > 3:
        return []
    titles = next((row for row, cell in enumerate(grid[:5, 0]) if cell[:1].isdigit()), 0)
    grid = grid[titles:, (grid[titles : titles + 4] != "").any(axis=0)]
    if grid.shape[1] == 2 and len(grid) and grid[0, 0][:1].isdigit() and grid[0, 1] == "IBI":
        raise UserError("it holds an Empatica's intervals between beats, not a waveform. The PPG is in BVP.csv")
    if len(grid) < 4 or len(set(grid[0])) > 1 or len(set(grid[1])) > 1:
        return []
    if not all(is_number(cell) or is_missing(cell) for cell in grid[1:4, 0]):
        return []
    start, rate, sample = (to_numbers(grid[row, :1])[0] for row in range(3))
    dated = re.fullmatch(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d\S*", grid[0, 0])
    if not (dated or 1e9 < start < 4e9) or not 0 < rate <= 2048 or abs(sample) > 1e8:
        return []
    names = [f"acceleration {axis}" for axis in "xyz"] if grid.shape[1] == 3 else numbered(grid.shape[1])
    return [Table(names, list(grid[2:].T), float(rate), started=date_seconds(grid[0, 0]) if dated else start)]
