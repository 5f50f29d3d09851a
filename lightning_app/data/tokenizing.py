"""Turning documents of any length into tokens, a piece at a time, with the result of tokenizing each one whole."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_PIECE = 1 << 15  # Characters from which a document is cut.
_BATCH = 1 << 18  # Characters that the tokenizer gets at once, to divide among its threads.
_CONTEXT = 256  # Characters on each side of a cut that can have a say in the tokens there.


class _Piece(NamedTuple):
    text: str
    known: int
    """How many of its first tokens belong to the piece before, whose end it repeats."""
    is_first: bool
    is_last: bool


def tokenize(documents: Iterable[Iterable[str]], tokenizer: Any) -> Iterator[list[int]]:
    """The tokens of all documents, in runs. Each document is framed as ``frame_of`` says."""
    opening, closing = frame_of(tokenizer)
    pieces = (piece for document in documents for piece in _pieces(document, tokenizer))
    for batch in _batches(pieces):
        run: list[int] = []
        for piece, tokens in zip(batch, _encode(tokenizer, [piece.text for piece in batch]), strict=True):
            # Text from a chat template has them already.
            opens = piece.is_first and tokens[:1] != opening
            closes = piece.is_last and not (closing and piece.text.rstrip().endswith(tokenizer.eos_token))
            run += opening * opens + tokens[piece.known :] + closing * closes
        yield run


def frame_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens before a document, if the tokenizer adds a beginning-of-text token by itself, and those after it."""
    first, last = tokenizer.bos_token_id, tokenizer.eos_token_id
    return [first] if tokenizer("a")["input_ids"][:1] == [first] else [], [] if last is None else [last]


def describe(tokenizer: Any) -> Any:
    """Plain data that differs between tokenizers that give different tokens, whatever their names."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"name": tokenizer.name_or_path, "all": tokenizer.get_vocab()}
    rules |= {"truncation": None, "padding": None}  # They are those of the latest call.
    return type(tokenizer).__name__, rules, frame_of(tokenizer), getattr(tokenizer, "split_special_tokens", False)


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _pieces(document: Iterable[str], tokenizer: Any) -> Iterator[_Piece]:
    """A piece repeats the end of the one before, since many tokenizers treat the beginning of a text differently."""
    text, known, is_first = "", 0, True
    for part in document:
        for start in range(0, len(part), _PIECE):
            text += part[start : start + _PIECE]
            if len(text) >= _PIECE and (found := _find_cut(text, tokenizer)):
                cut, tokens_before = found
                yield _Piece(text[:cut], known, is_first, False)
                text, known, is_first = text[cut - _CONTEXT :], tokens_before, False
    yield _Piece(text, known, is_first, True)


def _find_cut(text: str, tokenizer: Any) -> tuple[int, int] | None:
    """A place near the end before which the tokens do not depend on what follows, and how many its context has."""
    last = len(text) - _CONTEXT
    first = max(last - 4 * _CONTEXT, 2 * _CONTEXT)
    word_ends = [match.end() for match in re.compile(r"\w(?=\W)").finditer(text, first, last)]
    for cut in (*reversed(word_ends), *range(last, first, -1)):
        alone, continued = _encode(tokenizer, [text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
        if continued[: len(alone)] == alone:
            return cut, len(alone)
    return None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # The tokenizer's result for a text costs memory too, however short it is.
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
