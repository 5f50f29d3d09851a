"""Finding files of text or of rows, and reading them without holding a file in memory."""

import codecs
import csv
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from lightning_app.checkpoints import hugging_face
from lightning_app.errors import UserError

TEXT_SUFFIXES = (".txt", ".text", ".md")
LINE_SUFFIXES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow")
_BLOCK = 1 << 15  # characters
# UTF-32's mark begins with UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The latter stand for bytes that could not be decoded.
_PADDING = " \t\r\n\ufeff\x1a"  # With the marks that Windows tools put at a file's beginning and end.
_SPLITS = {"train": "train|training", "val": "val|valid|validation|dev|eval", "test": "test|testing"}


class Row(NamedTuple):
    value: Any
    place: str
    """The file and the row's number, for messages."""


def find_files(source: str | os.PathLike[str], option: str, split: str = "train") -> tuple[list[Path], list[Path]]:
    """The file ``source``, or the files to read in that folder and below it, by name. Also those that are left out.

    If some of a folder's files are named for ``split``, as ``chat_train.jsonl`` is, those of others are left out.
    """
    root = Path(source).expanduser()
    if root.is_file():
        return [root], []
    if not source or not root.is_dir():
        raise UserError(f"{option}: there is no file or folder {str(source)!r}. Name a file of text or of rows.")

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"{option}: {error.filename} cannot be read: {error.strerror}. Check its permissions.")

    def split_of(path: Path) -> str | None:
        """Below the folder that all files share, the outermost part that names one decides, by its last such word."""
        words = (word for part in path.relative_to(shared).parts for word in re.findall("[a-z]+", part.lower())[::-1])
        return next((split for word in words for split, names in _SPLITS.items() if word in names.split("|")), None)

    found: dict[Path, Path] = {}
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            found.setdefault(path.resolve(), path)  # Links may lead to a file twice.
    # Beside texts, a table or a .json file as a rule describes them.
    kinds = (TEXT_SUFFIXES + LINE_SUFFIXES, TABLE_SUFFIXES, (".json",))
    data = [path for path in found.values() if any(_is_data(path, kind) for kind in kinds)]
    shared = os.path.commonpath([path.parent for path in data] or [root])
    if split in map(split_of, data):
        data = [path for path in data if split_of(path) in (split, None)]
    files = next(filter(None, ([path for path in data if _is_data(path, kind)] for kind in kinds)), None)
    if files is None:
        raise UserError(
            f"{option}: {root} has no .txt, .md, .jsonl, .json, .csv or .parquet file, and no saved data set. Name "
            "another folder, or a single file."
        )
    chosen = set(files)
    return files, [path for path in found.values() if path not in chosen]


def files_of_data_set(name: str, subset: str | None, split: str) -> list[Path]:
    """The files into which Hugging Face's library has put a data set that it knows by name."""
    hugging_face.require("datasets", "--data.dataset")
    import datasets

    if not re.fullmatch(r"[\w.]+", split):
        raise UserError(f"--data.dataset_split must be the plain name of a split, such as train, not {split!r}.")
    try:
        return [Path(file["filename"]) for file in datasets.load_dataset(name, subset, split=split).cache_files]
    except Exception as error:  # The Hub and each file format have their own.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(
            f"--data.dataset: {name} cannot be loaded: {cause}. Check the name, subset and split."
        ) from None


def has_rows(path: Path) -> bool:
    return _suffix(path) in (*LINE_SUFFIXES, *TABLE_SUFFIXES, ".json")


def read_documents(path: Path, text_key: str, encoding: str | None) -> Iterator[Iterable[str]]:
    """Each document as pieces of text, which must be used up before the next. A text file is one document.

    Args:
        path: The file, which may be compressed with gzip.
        text_key: The key of the text in each row.
        encoding: That of a file which neither is UTF-8 nor has a byte order mark.
    """
    if has_rows(path):
        texts = (_text_of(row, text_key) for row in read_rows(path, encoding))
        yield from ([text] for text in texts if text.strip())
        return
    if _suffix(path) in (".xlsx", ".xls"):
        raise UserError(f"{path} is a workbook. Save its sheet as CSV.")
    first, blocks = _peek(map(_unmarked, _decoded(path, encoding, by_line=False)))
    if _is_object(first.partition("\n")[0], text_key):
        raise UserError(f"{path} holds JSON Lines, but is named like plain text. Rename it to .jsonl.")
    if first:
        yield blocks


def read_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    if _suffix(path) in (".parquet", ".arrow"):
        yield from _binary_rows(path)
        return
    first, lines = _peek(_decoded(path, encoding, by_line=True))
    if _suffix(path) in (".csv", ".tsv"):
        yield from _csv_rows(map(_unmarked, lines), first, path)
    elif _suffix(path) == ".json" and first.lstrip(_PADDING).startswith("["):
        items = _parse("".join(lines).strip(_PADDING), path)
        yield from (Row(item, f"{path}, item {number}") for number, item in enumerate(items, 1))
    else:
        numbered = ((number, line.strip(_PADDING)) for number, line in enumerate(lines, 1))
        yield from (Row(_parse(line, path, number), f"{path}, line {number}") for number, line in numbered if line)


def require_text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=repr)
        raise UserError(
            f"{place} is {shown if len(shown) < 60 else f'{shown[:57]}...'}, which is no text. Mend or remove it."
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds half of a character, {value[error.start]!a}. Mend or remove it.") from None
    return value


def _decoded(path: Path, stated: str | None, by_line: bool) -> Iterator[str]:
    """The file's lines, or blocks of its text."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    line = 1
    try:
        with opener(path, "rb") as file:
            encoding = _encoding_of(file, stated)
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            for piece in file if by_line else iter(partial(file.read, _BLOCK), ""):
                bad = _NOT_TEXT.search(piece)
                line += piece.count("\n", 0, bad.start() if bad else None)
                if bad:
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise UserError(
            f"{path}, line {line}: this is not {encoding.upper()} text, or holds a NUL character. Save the file as "
            "UTF-8 text, or name its encoding, such as with --data.encoding cp1252."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}. Check its permissions, or copy it again.") from None


def _encoding_of(file: IO[bytes], stated: str | None) -> str:
    """``stated`` is only for files that are not Unicode, since a folder may hold both kinds."""
    start = file.read(4)
    if marked := [name for mark, name in _MARKS.items() if start.startswith(mark)]:
        return marked[0]
    file.seek(0)
    blocks = codecs.iterdecode(iter(partial(file.read, _BLOCK), b""), "utf-8", "surrogateescape")
    return stated if stated and any(map(_NOT_TEXT.search, blocks)) else "utf-8"


def _peek(pieces: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The first piece that is not blank, or else an empty one, and all pieces."""
    read = []
    for piece in pieces:
        read.append(piece)
        if piece.strip(_PADDING):
            return piece, chain(read, pieces)
    return "", iter(read)


def _parse(text: str, path: Path, line: int | None = None) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"( at)?: line \d+ (column \d+).*", r" at \2", str(error))
        place = f"{path}, line {line or getattr(error, 'lineno', 1)}"
        raise UserError(
            f"{place} is not JSON: {cause}. Write one object a line, or one list in a .json file."
        ) from None


def _csv_rows(lines: Iterable[str], header: str, path: Path) -> Iterator[Row]:
    """Rows are numbered as a spreadsheet shows them. The separator is the one that the header has."""
    csv.field_size_limit(2**31 - 1)
    separator = max("\t,;" if _suffix(path) == ".tsv" else ",;\t", key=header.count)
    names, number = list[str](), 0
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=separator, strict=True), 1):
            if not any(map(str.strip, cells)):
                continue
            if not names:
                names = [cell.strip() for cell in cells]
            elif any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(names)}")
            else:
                yield Row(dict(zip(names, cells + [""] * len(names), strict=False)), f"{path}, row {number}")
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + ('cells' not in str(error))} is not CSV: {error}. The first row names the columns, "
            "and a cell with a separator, quote or line break must be in quotes."
        ) from None


def _binary_rows(path: Path) -> Iterator[Row]:
    hugging_face.require("pyarrow", f"Reading {path}")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            batches = pa.ipc.open_stream(file) if _suffix(path) == ".arrow" else pq.ParquetFile(file).iter_batches(256)
            rows = (
                {field.name: _as_written(row[field.name], field.type) for field in batch.schema}
                for batch in batches
                for row in batch.to_pylist()
            )
            yield from (Row(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read: {str(error).rstrip('.')}. Copy it again.") from None


def _as_written(value: Any, kind: Any) -> Any:
    """A column gives each of its objects the keys of all others, as nulls, or else holds them as JSON."""
    if getattr(kind, "extension_name", None) == "arrow.json" and value is not None:
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_written(entry, kind.field(key).type) for key, entry in value.items() if entry is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Hugging Face's library keeps what it has computed from a saved data set in files named cache-ID.arrow."""
    is_other = re.fullmatch(r"(readme|licen[sc]e)(\..*)?|cache-\w+\.arrow", path.name.lower())
    return _suffix(path) in suffixes and not is_other


def _unmarked(text: str) -> str:
    return text.replace("\ufeff", "").replace("\x1a", "")


def _is_object(line: str, text_key: str) -> bool:
    try:
        value = json.loads(line.strip(_PADDING))
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and bool(
        {text_key, "messages", "conversations", "completion", "instruction"} & value.keys()
    )


def _text_of(row: Row, text_key: str) -> str:
    if not isinstance(row.value, dict):
        return require_text(row.value, row.place)
    if text_key not in row.value:
        raise UserError(
            f"{row.place} has no key {text_key!r}. Its keys are: {', '.join(row.value)[:200] or 'none'}. For "
            "plain text, name its key with --data.text_key. For questions and answers, rename the keys to prompt and "
            "completion. A conversation may also have messages, or instruction and output."
        )
    return require_text(row.value[text_key], f"{row.place}: {text_key!r}")
