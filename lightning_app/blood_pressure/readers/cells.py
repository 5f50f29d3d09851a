"""Tables as people save them: any delimiter, decimal mark and encoding, as text or as a workbook."""

import bz2
import csv
import gzip
import io
import lzma
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path, PurePath

import numpy as np
import pandas as pd

from lightning_app.errors import UserError

_UNPACK: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
TEXT_SUFFIXES = tuple(kind + packed for packed in ("", *_UNPACK, ".zip") for kind in (".csv", ".tsv", ".txt"))
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx")
# A table has too few words to tell more code pages apart. Its numbers are the same in all of them.
ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
HEAD_CHARACTERS = 1 << 14
GAP_ROWS = 4  # Fewer empty rows only space a table out.
_NUMBER = re.compile(r"[-+−]?(\d[\d.,' ]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "?", "inf", "-inf"}


def suffix_of(path: PurePath) -> str:
    """A file's kind in small letters, with that of its compression: .csv, or .csv.gz."""
    both = "".join(path.suffixes[-2:]).lower()
    return both if both in TEXT_SUFFIXES else path.suffix.lower()


def without_suffix(path: PurePath) -> str:
    return path.as_posix()[: -len(suffix_of(path)) or None]


def read_sheets(path: Path, head: bool = False, gaps: bool = False) -> Iterator[np.ndarray]:
    """Each sheet as a grid of stripped text, without empty rows and columns. With ``head``, only its beginning.

    With ``gaps``, a run of empty rows between two rows of numbers stays, since that is how missing samples are saved.
    """
    for sheet in _workbook_rows(path, head) if suffix_of(path) == ".xlsx" else [_text_rows(path, head)]:
        grid = np.array(list(zip_longest(*sheet, fillvalue="")), dtype=object, ndmin=2).T
        grid = np.frompyfunc(lambda cell: cell.strip().strip("'").strip(), 1, 1)(grid)
        kept = (grid != "").any(axis=1)
        filled = np.flatnonzero(kept)
        for place in np.flatnonzero(np.diff(filled) > GAP_ROWS) if gaps else ():
            around = filled[place : place + 2]
            kept[around[0] : around[1]] |= all(map(is_number, filter(None, grid[around].ravel())))
        if kept.any():
            yield grid[kept][:, (grid != "").any(axis=0)]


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


def unread_cells(name: str, cells: np.ndarray, values: np.ndarray, notes: list[str], consequence: str) -> list[str]:
    """The cells that gave no value, although they say more than that it is missing. ``notes`` is told of them."""
    words = [cell for cell in cells[np.isnan(values)] if not is_missing(cell)] if cells.dtype == object else []
    if words:
        count = "1 cell" if len(words) == 1 else f"{len(words):,} cells"
        notes.append(f"In the column {name}, {count} cannot be read, such as {words[0][:30]!r}. {consequence}")
    return words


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
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which we do not read.
        sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, nrows=50 if head else None)
    return [sheet.fillna("#ERROR").map(_normal).to_numpy().tolist() for sheet in sheets.values()]


def _unpacked(path: Path) -> bytes:
    if path.suffix.lower() != ".zip":
        return _UNPACK.get(path.suffix.lower(), bytes)(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        if len(names := [name for name in archive.namelist() if not name.startswith("__MACOSX")]) != 1:
            raise UserError(f"it holds {len(names)} files, and not one table. Unpack it")
        return archive.read(names[0])


def _text_rows(path: Path, head: bool) -> Iterable[list[str]]:
    import charset_normalizer

    text = str(charset_normalizer.from_bytes(_unpacked(path), threshold=np.inf, cp_isolation=ENCODINGS).best())
    if len(re.findall("[\1-\6]", text[:1000])) > 5:
        raise UserError("it is not text. Save it as CSV or xlsx")
    lines = io.StringIO(_normal(text[: HEAD_CHARACTERS if head else None]), newline=None)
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
