"""Tables as people save them: any delimiter, decimal mark and encoding, as text or as a workbook."""

import codecs
import csv
import io
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import charset_normalizer
import numpy as np
import pandas as pd

from lightning_app.errors import UserError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx")
HEAD_BYTES = 1 << 14
GAP_ROWS = 4  # Fewer empty rows only space a table out.
_NUMBER = re.compile(r"[-+−]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "?", "inf", "-inf"}


def read_sheets(path: Path, head: bool = False, gaps: bool = False) -> Iterator[np.ndarray]:
    """Each sheet as a grid of stripped text, without empty rows and columns. With ``head``, only its beginning.

    With ``gaps``, a run of empty rows between two rows of numbers stays, since that is how missing samples are saved.
    """
    sheets = _workbook_rows(path, head) if path.suffix.lower() == ".xlsx" else [_text_rows(path, head)]
    for sheet in sheets:
        rows: list[list[str]] = []
        empty = 0
        for row in sheet:
            if not any(cells := [cell.strip().strip("'").strip() for cell in row]):
                empty += 1
                continue
            if gaps and empty >= GAP_ROWS and rows and all(map(is_number, filter(None, rows[-1] + cells))):
                rows += [[]] * empty
            rows.append(cells)
            empty = 0
        if rows:
            grid = np.full((len(rows), max(map(len, rows))), "", dtype=object)
            for number, row in enumerate(rows):
                grid[number, : len(row)] = row
            yield grid[:, (grid != "").any(axis=0)]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def to_numbers(cells: np.ndarray) -> np.ndarray:
    """A column as floats, with NaN for what is not a number."""
    if cells.dtype != object:
        return cells.astype(float)
    with suppress(ValueError):
        values = cells.astype(float)
        # Only among such values might 1.002 be the neighbour of 998.
        fractional = np.abs(values[np.isfinite(values) & (values != np.trunc(values))])
        if not (len(fractional) and fractional.max() < 100 and (values >= 500).any()):
            return values
    text = pd.Series(cells, dtype=object).str.replace("−", "-").str.replace(r"[\s'\u2019]|(?i:mmhg)", "", regex=True)
    if _has_decimal_commas(text[text.str.fullmatch(_NUMBER.pattern)]):
        grouped = text.str.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
        text = text.mask(grouped, text.str.replace(".", "")).str.replace(",", ".")
    else:
        text = text.str.replace(",", "")
    return pd.to_numeric(text, errors="coerce").to_numpy(float, copy=True)


def unread_cells(cells: np.ndarray, values: np.ndarray) -> list[str]:
    """The cells that gave no value, although they say more than that it is missing."""
    return [cell for cell in cells[np.isnan(values)] if not is_missing(cell)] if cells.dtype == object else []


def unread_note(name: str, words: list[str], consequence: str) -> str:
    cells = "1 cell" if len(words) == 1 else f"{len(words):,} cells"
    return f"In the column {name}, {cells} cannot be read, such as {words[0][:30]!r}. {consequence}"


def _has_decimal_commas(numbers: pd.Series) -> bool:
    """Whether a column is written 1.234,5 and not 1,234.5."""
    commas, points = numbers[numbers.str.contains(",")], numbers[numbers.str.contains(r"\.")]
    if not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all():
        return True
    if len(commas) and (len(points) or commas.str.contains(",.*,").any()):
        return False
    if points.str.contains(r"\..*\.").any():
        return True
    # What is left is 1,002 or 1.002. Beside 998 the mark separates thousands. Otherwise it is read as decimal: if all
    # values have it that only scales a PPG, and no pressure is in the thousands.
    marked = commas if len(commas) else points
    thousands = marked.str.fullmatch(r"[-+]?[1-9]\d?[.,]\d{3}").all() and numbers.str.fullmatch(r"-?[5-9]\d\d").any()
    return bool(len(commas)) != bool(thousands)


def _workbook_rows(path: Path, head: bool) -> list[list[list[str]]]:
    import openpyxl  # Here, because it takes long to import and few need it.

    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which we do not read.
        sheets = []
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # Some writers record a wrong size.
            rows = islice(sheet.iter_rows(values_only=True), 50 if head else None)
            sheets.append([["" if cell is None else _normal(str(cell)) for cell in row] for row in rows])
        return sheets


def _text_rows(path: Path, head: bool) -> Iterable[list[str]]:
    with path.open("rb") as file:
        text = _normal(_decode(file.read(HEAD_BYTES if head else -1)))
    lines = io.StringIO(text, newline=None)
    delimiter = _delimiter([line for line in islice(lines, 200) if line.strip()])
    lines.seek(0)
    if delimiter == " ":
        return (line.lstrip("#%").split() for line in lines)
    # A comment in JSON has quotes and commas of its own, and stays one cell.
    whole = (
        '"' + line.rstrip(delimiter + "\n").replace('"', '""') + '"' if line.startswith("# {") else line
        for line in lines
    )
    return csv.reader(whole, delimiter=delimiter, skipinitialspace=True)


def _normal(text: str) -> str:
    """Without invisible characters, and with the plain forms of full-width letters and unbreakable spaces."""
    return re.sub("[\ufeff\u200b\x1a\0]", "", unicodedata.normalize("NFKC", text))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if data[:200].count(0) > len(data[:200]) / 4:
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
        if sum(map(str.isascii, text[:200])) < len(text[:200]) / 2:
            raise UserError("it is not text. Save it as CSV or xlsx")
        return text
    try:
        # Not final, because the head of a file may end inside a character.
        return codecs.getincrementaldecoder("utf-8-sig")().decode(data, final=False)
    except UnicodeDecodeError:
        # Western text has its accents one by one, and too few of them for a detector, which needs whole words.
        foreign = b"\n".join(re.findall(rb"(?m)^.*[\x80-\xff]{3}.*", data)[:200])
        guess = charset_normalizer.from_bytes(foreign).best() if foreign else None
        return data.decode(guess.encoding if guess else "cp1252", errors="replace")


def _delimiter(lines: list[str]) -> str:
    """What separates the cells of most lines. csv.Sniffer is misled by decimal commas and titles."""
    lines = [re.sub(r'"[^"]*"', "x", line[:2000]).strip("\n ") for line in lines]
    body = lines[len(lines) // 2 :]

    def usual_count(pattern: str) -> int:
        counts = Counter(len(re.findall(pattern, line)) for line in body)
        return max(counts, key=lambda count: (counts[count], count), default=0)

    for delimiter in "\t;|":
        if usual_count(re.escape(delimiter)):
            return delimiter
    commas, spaces = usual_count(","), usual_count(r"[^\s,] +[^\s,]")
    if spaces and (not commas or all(re.fullmatch(r"([-+]?\d+(,\d+)? *)+", line[:40].rstrip(",-")) for line in body)):
        return " "
    # One column with decimal commas shows by its heading, which has no comma.
    headings = [line for line in lines[: len(lines) // 2] if re.search(r"[^\W\deE]", line) and not is_missing(line)]
    if commas == 1 and headings and "," not in headings[-1] and sum(map(is_number, body)) > len(body) / 2:
        return ";"
    return ","
