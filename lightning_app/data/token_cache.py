"""Tokens on disk, written once and memory-mapped by every process.

An entry is one file: the tokens, a description in JSON, and the length of that description in 8 bytes. It gets its name
only when it is complete, so a killed run leaves nothing that could be mistaken for one.
"""

import hashlib
import json
import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lightning_app.console import say
from lightning_app.data import tokenizing
from lightning_app.data.text_files import read_documents
from lightning_app.errors import UserError
from lightning_app.files import file_state, write_atomically

# Raise it whenever the same files and settings would give other bytes: it is part of every entry's name, so an entry of
# another version is neither served nor touched.
VERSION = 1


class Tokens:
    """A finished entry. It stays mapped, so a run keeps its tokens even if another replaces the file.

    Attributes:
        digest: A checksum of the tokens.
        largest: The largest token.
        sources: The sizes and times that the files had when they were read.
    """

    def __init__(self, path: Path, digest: str | None = None) -> None:
        self.path = path
        with path.open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length = int.from_bytes(self._bytes[-8:], "little")
        if length > len(self._bytes) - 8:
            raise ValueError(f"{path} is damaged")
        about = json.loads(self._bytes[-8 - length : -8])
        self._dtype, self._count = np.dtype(about["dtype"]), int(about["count"])
        self.digest, self.largest, self.sources = about["digest"], about["largest"], about["sources"]
        if about["version"] != VERSION or self._count * self._dtype.itemsize + length + 8 != len(self._bytes):
            raise ValueError(f"{path} is damaged")
        if digest not in (None, self.digest):
            raise UserError(f"The text behind {path} has changed during this run. Start the run again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.digest)  # A loader's worker maps the file again; it is not sent a copy.

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> np.ndarray:
        tokens = np.frombuffer(self._bytes, self._dtype, self._count)[start:stop].astype(np.int64)
        if hasattr(
            mmap, "MADV_DONTNEED"
        ):  # The pages would add up in this process. The kernel's file cache keeps them.
            self._bytes.madvise(mmap.MADV_DONTNEED)
        return tokens


def cached_tokens(cache_dir: Path, files: list[Path], tokenizer: Any, text_key: str, encoding: str | None) -> Tokens:
    """The tokens of ``files``. The first process to need them writes them, and the others wait for it."""
    settings = [[str(file.resolve()) for file in files], tokenizing.describe(tokenizer), text_key, encoding]
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]
    path = cache_dir / f"v{VERSION}-{name}.tokens"
    if (tokens := _current(path, files)) is not None:
        return tokens
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (tokens := _current(path, files)) is not None:
                return tokens
            _write(path, files, tokenizer, text_key, encoding)
            return Tokens(path)
    except OSError as error:
        raise UserError(
            f"Cannot write tokens to {cache_dir}: {error.strerror or error}. Set --data.cache_dir to a writable folder "
            "with enough room."
        ) from error


def _current(path: Path, files: list[Path]) -> Tokens | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # Missing or damaged.
        if (tokens := Tokens(path)).sources == _states(files):
            return tokens
    return None


def _write(path: Path, files: list[Path], tokenizer: Any, text_key: str, encoding: str | None) -> None:
    sources = _states(files)
    # Reading takes a small part of the time that tokenizing does, so a bad line is found first.
    blank = [file for file in files if not sum(1 for _ in read_documents(file, text_key, encoding))]
    if blank == files:
        raise UserError(f"There is no text in {_named(files)}. Name other files.")
    say(f"Tokenizing {_named(files)}" + (f". There is no text in {_named(blank)}" if blank else ""))
    documents = (document for file in files for document in read_documents(file, text_key, encoding))
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 else "<u4"
    digest, count, largest = hashlib.sha256(), 0, 0
    with write_atomically(path) as output:
        for run in tokenizing.tokenize(documents, tokenizer):
            tokens = np.array(run, dtype)
            output.write(tokens.data)
            digest.update(tokens.data)
            count, largest = count + len(run), max(largest, int(tokens.max(initial=0)))
        for file, before, after in zip(files, sources, _states(files), strict=True):
            if before != after:
                raise UserError(f"{file} changed while it was being read. Run the command again once it is complete.")
        about = {"dtype": dtype, "count": count, "largest": largest, "digest": digest.hexdigest(), "sources": sources}
        description = json.dumps({"version": VERSION, **about}).encode()
        output.write(description + len(description).to_bytes(8, "little"))


def _named(files: list[Path]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def _states(files: list[Path]) -> list[list[int]]:
    try:
        return [list(file_state(file)) for file in files]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Restore it, or remove the link.") from None
