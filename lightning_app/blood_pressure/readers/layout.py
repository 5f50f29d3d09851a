"""Where in a grid of cells the samples are, and what the lines above them say."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lightning_app.blood_pressure.readers.base import ReadOptions, find_name, plain
from lightning_app.blood_pressure.readers.cells import is_missing, is_number, to_numbers
from lightning_app.blood_pressure.readers.stated_rates import check_one_rate, rates_in, stated_rate
from lightning_app.blood_pressure.readers.timing import is_time_heading
from lightning_app.errors import UserError

HEAD_ROWS = 200
_CLOCK = re.compile(r"\[?[\d./ T-]*\d:\d\d.{0,25}|\d{4}-\d\d-\d\d")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[mμun]?s(ec)?|min|[mμu]?v(olts?)?|mm ?hg|[kh]?pa|cm ?h2o|a\.?u\.?|nu|adu|counts?|bpm|%|-+", re.I
)
_KEYS = ("sensor", "device", "type", "modality", "title", "description", "comment", "unit", "units")
_NAMES_KEYS = ("labels", "label", "channels", "channelnames", "columns", "columnnames", "signals")
_CHANNEL_KEYS = ("signal", "channel", "name")
_UNITS_KEYS = ("units", "unit")


@dataclass
class Table:
    """Channels side by side.

    Attributes:
        names: Each column's heading, with its unit. Without a header they are 1, 2, 3.
        columns: The cells of each, as text or as numbers.
        rate: Samples a second, if the file states it.
        notes: What was left out, as sentences without their full stop.
        started: When the first row was recorded, in seconds since 1970, if the header states it.
    """

    names: list[str]
    columns: list[np.ndarray]
    rate: float | None = None
    notes: list[str] = field(default_factory=list)
    started: float | None = None

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def is_unnamed(self) -> bool:
        return self.names == numbered(len(self.names))


def numbered(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


def with_units(names: Sequence[str], units: Sequence[str]) -> list[str]:
    return [f"{name} ({unit.strip('()[]')})" if unit else name for name, unit in zip(names, units, strict=True)]


def find_table(grid: np.ndarray, options: ReadOptions) -> Table:
    """The table in a grid that may have titles, a header of many lines and a footer, with channels either way round."""
    titles, details = grid[:0], 0
    if grid.shape[1] > max(len(grid), 20) and any(map(is_number, grid[:, 20:70].ravel())):
        filled = (grid != "").sum(axis=1)
        titles, grid = grid[filled <= filled.max() / 10], grid[filled > filled.max() / 10].T
        # A row may begin with details of the person, which end with the last word.
        details = max((number + 1 for number, row in enumerate(grid[:50]) if any(map(_is_word, row))), default=0)
    body = _Body(grid)
    if not body.numeric.any():
        return Table(grid[0].tolist(), list(grid[1:].T)) if len(grid) > 20 else Table([], [])
    first, end = max(body.first(), details), body.end()
    header = (0 if any(map(_is_word, grid[0])) else None) if details > 2 else _header(grid, body, first, options)
    if header is not None:
        first = max(details, header + 1)
        while first < end and body.is_remark(grid[first]):
            first += 1
    above, rows = grid[:first], grid[first:end]

    # Below the names, or below anything that looks like a sample, only units and keys go without saying.
    start = next((row for row in range(first) if body.fits(grid[row])), first) if header is None else header + 1
    units = header is not None and start < first and details <= 2 and _is_units(grid[start])
    unknown = [row for row in above[start + units :] if not _is_keyed(row) and not rates_in(row)]
    notes = left_out(unknown, grid[end:])
    rate = stated_rate(titles, options) or stated_rate(above, options)
    if rate and body.numeric[0]:
        check_one_rate(rows, rate)
    # Joined files repeat their header.
    known = [*above[: start + units], *filter(_is_keyed, above)]
    if keys := [row[0] for row in known if _is_word(row[0]) and body.numeric[0]]:
        rows = rows[~np.isin(rows[:, 0], keys)]
    if header is not None:
        rows = rows[(rows != grid[header]).any(axis=1)]

    used = (rows != "").any(axis=0)
    names = None if header is None else grid[header].tolist()
    if names is None or not options.names_ppg(names):
        names = _listed(above, _NAMES_KEYS, used) or names
    if names is None:
        names = numbered(int(used.sum()))
    else:
        if used.any() and not names[last := np.flatnonzero(used)[-1]] and body.numeric[last]:
            raise UserError(
                "its rows have more cells than its header. Name every column, and use semicolons with decimal commas"
            )
        names = with_units(names, grid[start] if units else _listed(above, _UNITS_KEYS, used) or [""] * len(names))
        used |= np.array([bool(name) for name in names])
        names = [name for name, keep in zip(names, used, strict=True) if keep]
    table = Table(names, list(rows[:, used].T), rate, notes)
    _drop_leading_numbers(table, table.rate or options.rate, loose=table.is_unnamed or bool(details))
    return table


def left_out(before: Sequence[np.ndarray] | np.ndarray, after: np.ndarray) -> list[str]:
    return [
        f"{'1 entry was' if len(rows) == 1 else f'{len(rows):,} entries were'} left out {place} the samples, from "
        f"{' '.join(filter(None, rows[0]))[:40]!r} on"
        for rows, place in ((before, "before"), (after, "after"))
        if len(rows)
    ]


class _Body:
    """What the rows of samples look like, as the lower half of a grid shows it."""

    def __init__(self, grid: np.ndarray) -> None:
        self.grid = grid
        some = grid[np.linspace(len(grid) // 2, len(grid) - 1, 41).astype(int), :]
        values = np.vectorize(_is_value, otypes=[bool])(some).sum(axis=0)
        words = np.vectorize(_is_word, otypes=[bool])(some).sum(axis=0)
        self.numeric = values > np.maximum(words, 4)
        self.used = values + words > len(some) / 2

    def fits(self, row: np.ndarray) -> bool:
        return not any(map(_is_word, row[self.numeric][:50]))

    def is_remark(self, row: np.ndarray) -> bool:
        """Whether a row next to the samples is none of them, as opposed to one with a spoilt cell."""
        filled = [cell for cell in row[:50] if cell]
        if set(filled) <= {"-", "--"}:
            return True
        return not self.fits(row) and (not any(map(_is_value, filled)) or (self.numeric[0] and _is_word(row[0])))

    def first(self) -> int:
        """Where the first long run of fitting rows begins."""
        start = 0
        for number, row in enumerate(self.grid[: len(self.grid) * 3 // 4 + 1]):
            if not self.fits(row):
                start = number + 1
            elif number - start >= 20:
                break
        return start

    def end(self) -> int:
        end = len(self.grid)
        while end > 1 and not self.fits(self.grid[end - 1]) and self.is_remark(self.grid[end - 1]):
            end -= 1
        return end


def _is_value(cell: str) -> bool:
    return is_number(cell) or _CLOCK.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_value(cell) and not is_missing(cell)


def _is_units(row: np.ndarray) -> bool:
    cells = [cell for cell in row[:200] if cell]
    return all(map(_UNIT.fullmatch, cells)) or (
        len(cells) > 1 and not any(map(_is_value, cells)) and not _is_keyed(row)
    )


def _is_keyed(row: np.ndarray) -> bool:
    """Whether a row is a key with its value, such as "Sensor: PPG"."""
    cells = [re.sub(r"\(.*?\)|\[.*?\]", "", cell) for cell in row[:50] if cell]
    cells = cells[1:] if cells[:1] in (["#"], ["%"]) else cells
    if len(cells) < 2:
        return bool(cells) and re.search(r"[:=;,\t]\s*\S", cells[0]) is not None
    return re.search(r"[:=]( |$)", cells[0]) is not None or (len(cells) == 2 and plain(cells[0]) in _KEYS)


def _header(grid: np.ndarray, body: _Body, first: int, options: ReadOptions) -> int | None:
    """The row that names the columns."""
    ranks: dict[tuple[str, ...], tuple[int, bool, bool, int]] = {}
    for number, row in enumerate(grid[: max(first, HEAD_ROWS)]):
        if body.fits(row) or _is_keyed(row):
            continue
        cells = [cell for cell in row[:200] if cell]
        filled = int((row[body.used] != "").sum())
        if body.used.sum() == 1 and len(cells) > 1 and (cells[1][0].isdigit() or plain(cells[0]) in _CHANNEL_KEYS):
            continue  # Above a single column, two cells are a key and its value.
        named = options.names_ppg(cells)
        timed = any(is_time_heading(cell) and not _UNIT.fullmatch(cell) for cell in cells)
        if any(map(_is_value, cells)) and not (len(cells) == filled == body.used.sum() > 2 and (named or timed)):
            continue
        if all(map(_UNIT.fullmatch, cells)) and not timed and ranks:
            continue
        if rates_in(row) or (number >= first and not named):
            continue
        # One word is a title if it stands above several columns or further remarks, and a fault if below a sample.
        alone = not any(map(_is_keyed, grid[number:first])) and not (number and body.fits(grid[number - 1]))
        if named or filled > 1 or (body.used.sum() == 1 and alone):
            # Of a title and a header, the header is the fuller row, or the one that says more, or else the lower.
            ranks.setdefault(tuple(row), (filled, timed, named, number))
    return max(ranks.values())[-1] if ranks else None


def _listed(rows: np.ndarray, keys: Sequence[str], used: np.ndarray) -> list[str] | None:
    """What a line such as "Labels: ECG, PPG" says of each column, if it has a word for each one that is ``used``."""
    for row in rows:
        key, *values = re.split(r"\s*(?::=|[:=\t,;])[\s,;]*", "\t".join(filter(None, row[:200])).lstrip("#%\t "))
        values = values if len(values) == used.sum() else " ".join(values).split()
        if find_name([key], keys) is not None and len(values) == used.sum() and not all(map(is_number, values)):
            listed = np.full(len(used), "", dtype=object)
            listed[used] = values
            return listed.tolist()
    return None


def _drop_leading_numbers(table: Table, rate: float | None, loose: bool) -> None:
    """Leave out a header of bare numbers, which shows by a step far larger than any between samples.

    Below a row of names, only the rate or a count of the samples is taken for one, unless ``loose``.
    """
    count = 0
    for column in table.columns[:16] if len(table) >= 100 else ():
        values = to_numbers(column[:5000])
        steps = np.abs(np.diff(values))
        if np.isfinite(steps[20:]).any() and (usual := np.nanpercentile(steps[20:], 99.9)):
            jumps = np.flatnonzero(steps[:20] > 4 * usual) + 1
            if len(jumps) and (loose or values[jumps[-1] - 1] in (len(table) - jumps[-1], rate)):
                count = max(count, int(jumps[-1]))
    if count:
        shown = ", ".join(table.columns[-1][: min(count, 5)]) + ", ..." * (count > 5)
        table.notes.append(f"The numbers before the samples ({shown}) lie far from the signal, and were left out")
        table.columns = [column[count:] for column in table.columns]
