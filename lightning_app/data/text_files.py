"""Finding text and JSON Lines files, and reading their documents without holding a file in memory."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

from lightning_app.errors import UserError

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_BLOCK = 1 << 15  # characters
# UTF-32's mark begins with UTF-16's.
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The latter stand for bytes that could not be decoded.
_PADDING = " \t\r\n\ufeff\x1a"  # With the marks that Windows tools put at a file's beginning and end.


def find_files(source: str | os.PathLike[str], option: str) -> tuple[list[Path], list[Path]]:
    """The file ``source``, or the files to read in that folder and below it, by name. Also those that are left out."""
    root = Path(source).expanduser()
    if root.is_file():
        return [root], []
    if not source or not root.is_dir():
        raise UserError(f"{option}: there is no file or folder {str(source)!r}. Name a text or JSON Lines file.")

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"{option}: {error.filename} cannot be read: {error.strerror}. Check its permissions.")

    found: dict[Path, Path] = {}
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
            found.setdefault(path.resolve(), path)  # Links may lead to a file twice.
    files = [path for path in found.values() if _is_data(path)]
    if not files:
        raise UserError(f"{option}: {root} has no .txt, .md or .jsonl file. Name another folder, or a single file.")
    return files, [path for path in found.values() if not _is_data(path)]


def read_documents(path: Path, text_key: str, encoding: str | None) -> Iterator[Iterable[str]]:
    """Each document as pieces of text, which must be used up before the next. A text file is one document.

    Args:
        path: The file, which may be compressed with gzip.
        text_key: The key of the text in each object of a JSON Lines file.
        encoding: That of a file which neither is UTF-8 nor has a byte order mark.
    """
    if _suffix(path) in (".csv", ".tsv", ".xlsx", ".parquet", ".arrow"):
        raise UserError(f"{path} is a table. Save it as JSON Lines, such as with pandas' to_json(lines=True).")
    try:
        with _open(path, "rt", encoding=_encoding_of(path, encoding)) as file:
            if _suffix(path) in JSON_SUFFIXES:
                lines = ((number, line.strip(_PADDING)) for number, line in enumerate(file, 1))
                texts = (_text_of(line, text_key, f"{path}, line {number}") for number, line in lines if line)
                yield from ([text] for text in texts if text.strip())
            elif _is_object(file.readline(_BLOCK), text_key):
                raise UserError(f"{path} holds JSON Lines, but is named like plain text. Rename it to .jsonl.")
            else:
                file.seek(0)
                if any(block.strip(_PADDING) for block in _blocks(file)):
                    file.seek(0)
                    yield _blocks(file)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read: {cause}. Check its permissions, or copy it again.") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_data(path: Path) -> bool:
    """In a folder, a .json file is as a rule a description of the data, and so are a README and a licence."""
    is_about_data = path.name.lower().partition(".")[0] in ("readme", "license", "licence")
    return _suffix(path) in (*TEXT_SUFFIXES, *JSON_SUFFIXES) and path.suffix.lower() != ".json" and not is_about_data


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _blocks(file: IO[str]) -> Iterator[str]:
    return (block.replace("\ufeff", "").replace("\x1a", "") for block in iter(partial(file.read, _BLOCK), ""))


def _encoding_of(path: Path, stated: str | None) -> str:
    """The first encoding in which all of the file is text. Older encodings cannot be told apart, so none is guessed."""
    with _open(path, "rb") as file:
        start = file.read(4)
    marked = [name for mark, name in _MARKS.items() if start.startswith(mark)]
    for encoding in marked[:1] or filter(None, ("utf-8", stated)):
        if (line := _first_bad_line(path, encoding)) is None:
            return encoding
    raise UserError(
        f"{path}, line {line}: this is not {encoding.upper()} text, or holds a NUL character. Save the file as UTF-8 "
        "text, or name its encoding, such as with --data.encoding cp1252."
    )


def _first_bad_line(path: Path, encoding: str) -> int | None:
    line = 1
    with _open(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        try:
            for block in iter(partial(file.read, _BLOCK), ""):
                if bad := _NOT_TEXT.search(block):
                    return line + block.count("\n", 0, bad.start())
                line += block.count("\n")
        except UnicodeError:  # Wide encodings cannot escape every byte.
            return line
    return None


def _is_object(line: str, text_key: str) -> bool:
    try:
        value = json.loads(line.strip(_PADDING))
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and text_key in value


def _text_of(line: str, text_key: str, place: str) -> str:
    try:
        value = json.loads(line, strict=False)
    except (ValueError, RecursionError) as error:
        cause = re.sub(r"( at)?: line 1 (column \d+).*", r" at \2", str(error))
        cause = "a list begins here and goes on over several lines" if line.rstrip("{ ") == "[" else cause
        raise UserError(f'{place} is not JSON: {cause}. Write one object a line: {{"{text_key}": "..."}}') from None
    if isinstance(value, dict):
        if text_key not in value:
            keys = ", ".join(value)[:200] or "none"
            raise UserError(
                f"{place} has no key {text_key!r}. Its keys are: {keys}. Set --data.text_key to the text's."
            )
        value, place = value[text_key], f"{place}: {text_key!r}"
    if not isinstance(value, str):
        shown = json.dumps(value)
        shown = shown if len(shown) < 60 else f"{shown[:57]}..."
        raise UserError(f'{place} is {shown}, which is no text. Write one object a line: {{"{text_key}": "..."}}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds half of a character, {value[error.start]!a}. Mend or remove it.") from None
    return value
