"""Tokens on disk, written once and memory-mapped by every process.

An entry is one file: the tokens, a description in JSON, and the length of that description in 8 bytes. It gets its name
only when it is complete, so a killed run leaves nothing that could be mistaken for one.
"""

import hashlib
import json
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from lightning_app.console import say
from lightning_app.data import answers, conversations, tokenizing
from lightning_app.data.text_files import has_rows, read_documents, read_rows
from lightning_app.errors import UserError
from lightning_app.files import file_state, write_atomically

# Raise it whenever the same files and settings would give other bytes: it is part of every entry's name, so an entry of
# another version is neither served nor touched.
VERSION = 3

COUNTED, FIRST = 1 << 31, 1 << 30
"""Flags of a conversation's tokens: the loss counts it, and it begins the conversation."""
TOKEN = FIRST - 1


class Tokens:
    """A finished entry. It stays mapped, so a run keeps its tokens even if another replaces the file.

    Attributes:
        digest: A checksum of the tokens.
        largest: The largest token.
        about: The whole description.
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
        self.about, self.digest, self.largest = about, about["digest"], about["largest"]
        if about["version"] > VERSION or self._count * self._dtype.itemsize + length + 8 != len(self._bytes):
            raise ValueError(f"{path} is damaged")
        if digest not in (None, self.digest):
            raise UserError(f"The text behind {path} has changed during this run. Start the run again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.digest)  # A loader's worker maps the file again; it is not sent a copy.

    def __len__(self) -> int:
        return self._count

    def read(self, start: int, stop: int) -> np.ndarray:
        tokens = np.frombuffer(self._bytes, self._dtype, self._count)[start:stop].astype(np.int64)
        # The pages would add up in this process. The kernel's file cache keeps them.
        if hasattr(mmap, "MADV_DONTNEED"):
            self._bytes.madvise(mmap.MADV_DONTNEED)
        return tokens


class Reading(NamedTuple):
    """How files are to be read."""

    text_key: str
    encoding: str | None
    finds_conversations: bool


def cached_tokens(cache_dir: Path, files: list[Path], tokenizer: Any, reading: Reading) -> Tokens:
    """The tokens of ``files``. Those of conversations carry the flags ``FIRST`` and ``COUNTED``."""
    settings = [
        [str(file.resolve()) for file in files],
        tokenizing.describe(tokenizer),
        tokenizer.chat_template,
        reading,
    ]
    return cached(cache_dir, settings, _states(files), partial(_write, files, tokenizer, reading))


def cached(cache_dir: Path, settings: Any, sources: Any, write: Callable[[BinaryIO], dict[str, Any]]) -> Tokens:
    """The entry for ``settings``, if its ``sources`` are still these. The first process to need it writes it.

    ``write`` writes the numbers and returns their description.
    """
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:24]
    path = cache_dir / f"v{VERSION}-{name}.tokens"
    if (tokens := _current(path, sources)) is not None:
        return tokens
    try:
        cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (tokens := _current(path, sources)) is not None:
                return tokens
            with write_atomically(path) as output:
                description = json.dumps({"version": VERSION, "sources": sources, **write(output)}).encode()
                output.write(description + len(description).to_bytes(8, "little"))
            return Tokens(path)
    except OSError as error:
        raise UserError(
            f"Cannot write tokens to {cache_dir}: {error.strerror or error}. Set --data.cache_dir to a writable folder "
            "with enough room."
        ) from error


def _current(path: Path, sources: Any) -> Tokens | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # Missing or damaged.
        if (tokens := Tokens(path)).about["sources"] == sources:
            return tokens
    return None


def _write(files: list[Path], tokenizer: Any, reading: Reading, output: BinaryIO) -> dict[str, Any]:
    sources, (text_key, encoding, _) = _states(files), reading
    is_chat = reading.finds_conversations and any(conversations.are_in(file, encoding) for file in files)
    if is_chat and (text := next((file for file in files if not has_rows(file)), None)):
        raise UserError(f"{text} is plain text, and other files beside it hold conversations. Name only one kind.")

    def read(file: Path) -> Iterator[Any]:
        if is_chat:
            return map(conversations.conversation_of, read_rows(file, encoding))
        return read_documents(file, text_key, encoding)

    # Reading takes a small part of the time that tokenizing does, so a bad line is found first.
    blank = [file for file in files if not sum(1 for item in read(file) for _ in ([item] if is_chat else item))]
    if blank == files:
        raise UserError(f"There is no text in {_named(files)}. Name other files.")
    say(f"Tokenizing {_named(files)}" + (f". There is no text in {_named(blank)}" if blank else ""))
    items = (item for file in files for item in read(file))
    unanswered: dict[str, Any] = {"count": 0}

    def has_answer(conversation: conversations.Conversation) -> bool:
        if not conversation.answers:
            unanswered.update(count=unanswered["count"] + 1, first=unanswered.get("first", conversation.place))
        return bool(conversation.answers)

    chats = map(_flagged, answers.tokenize(filter(has_answer, items), tokenizer))
    runs = chats if is_chat else tokenizing.tokenize(items, tokenizer)
    dtype = "<u2" if max(tokenizer.get_vocab().values()) < 1 << 16 and not is_chat else "<u4"
    digest, count, largest = hashlib.sha256(), 0, 0
    for run in runs:
        tokens = np.array(run, dtype)
        output.write(tokens.data)
        digest.update(tokens.data)
        count, largest = count + len(tokens), max(largest, int((tokens.astype(np.int64) & TOKEN).max(initial=0)))
    for file, before, after in zip(files, sources, _states(files), strict=True):
        if before != after:
            raise UserError(f"{file} changed while it was being read. Run the command again once it is complete.")
    if not count and is_chat:
        raise UserError(f"Every answer in {_named(files)} is blank. Name other files.")
    about = {"dtype": dtype, "count": count, "largest": largest, "digest": digest.hexdigest()}
    return about | {"is_chat": is_chat, "unanswered": unanswered}


def _flagged(conversation: answers.Tokenized) -> np.ndarray:
    tokens = conversation.tokens | conversation.counted * COUNTED
    tokens[0] |= FIRST
    return tokens


def _named(files: list[Path]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def _states(files: list[Path]) -> list[list[int]]:
    try:
        return [list(file_state(file)) for file in files]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}. Restore it, or remove the link.") from None
