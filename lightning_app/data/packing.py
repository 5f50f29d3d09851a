"""Samples of whole conversations: several packed into each, or one to a sample."""

import bisect
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from lightning_app.checkpoints.hugging_face import IGNORED
from lightning_app.data.token_cache import COUNTED, FIRST, TOKEN, Tokens, cached

_WINDOW = 2000  # Conversations that are packed together. More would fill the samples only a little better.
_BLOCK = 1 << 20  # Tokens that are searched at once.

Sample = dict[str, Tensor]
Span = tuple[int, int]
"""A conversation's first token, and how many of its tokens are used."""


class Conversations(Dataset[Sample]):
    """The conversations whose last tokens lie between ``start`` and ``stop``, in samples of at most ``length`` tokens.

    A longer conversation loses its end, and is left out if none of its answers remains. Which conversations share a
    sample is kept in the cache: their spans in the samples' order, and then where each sample's spans begin.
    """

    def __init__(self, tokens: Tokens, start: int, stop: int, length: int, packs: bool, cache_dir: Path) -> None:
        self.tokens, self.start, self.stop, self.length, self.packs = tokens, start, stop, length, packs
        self.index = cached(cache_dir, [tokens.digest, start, stop, length, packs], None, self._write_index)
        self.counts: Counter[str] = Counter(self.index.about["counts"])

    def __len__(self) -> int:
        return self.counts["samples"]

    def __getitem__(self, index: int) -> Sample:
        parts = [torch.from_numpy(self.tokens.read(first, first + count)) for first, count in self.spans_of(index)]
        if self.packs:  # The padding is a sequence of its own.
            parts.append(torch.zeros(self.length - sum(map(len, parts)), dtype=torch.int64))
        flagged = torch.cat(parts)
        sample = {"input_ids": flagged & TOKEN, "labels": torch.where(flagged & COUNTED > 0, flagged & TOKEN, IGNORED)}
        if self.packs:
            return sample | {"position_ids": torch.cat([torch.arange(len(part)) for part in parts])}
        return sample | {"attention_mask": torch.ones_like(flagged)}

    def spans_of(self, index: int) -> list[Span]:
        at = len(self.index) - len(self) - 1 + range(len(self))[index]
        return self.index.read(*self.index.read(at, at + 2)).reshape(-1, 2).tolist()

    def describe(self) -> str:
        counts = self.counts
        text = f"{counts['conversations']:,} conversations with {counts['answer tokens']:,} answer tokens"
        text += (
            f" in {len(self):,} samples"
            + f", {counts['tokens'] / max(len(self) * self.length, 1):.0%} full" * self.packs
        )
        if too_long := counts["cut"] + counts["left out"]:
            text += (
                f". {too_long:,} had more than sequence_length's {self.length:,} tokens: {counts['cut']:,} lost their "
                f"end, and {counts['left out']:,} were left out, since no answer would remain"
            )
        return text

    def show_first(self, tokenizer: Any, most: int = 200) -> str:
        """The first conversation's text, with what the loss counts in double brackets."""
        first, count = next(self._spans(Counter()))
        flagged = self.tokens.read(first, first + count)
        runs = np.split(flagged, np.flatnonzero(np.diff(flagged & COUNTED)) + 1)
        texts = (tokenizer.decode((run & TOKEN).tolist()) for run in runs)
        texts = (text if len(text) <= 2 * most else f"{text[:most]} ... {text[-most:]}" for text in texts)
        return "".join(f"[[{text}]]" if run[0] & COUNTED else text for run, text in zip(runs, texts, strict=True))

    def _spans(self, counts: Counter[str]) -> Iterator[Span]:
        for first, stop in self._bounds():
            if stop > self.stop:
                return
            if stop > self.start:
                length = min(stop - first, self.length)
                answer = int(np.count_nonzero(self.tokens.read(first, first + length) & COUNTED))
                counts["left out" if not answer else "cut" if length < stop - first else "whole"] += 1
                if answer:
                    counts.update({"conversations": 1, "tokens": length, "answer tokens": answer})
                    yield first, length

    def _bounds(self) -> Iterator[tuple[int, int]]:
        first = 0
        for start in range(0, len(self.tokens), _BLOCK):
            for later in (start + np.flatnonzero(self.tokens.read(start, start + _BLOCK) & FIRST)).tolist():
                if later:
                    yield first, later
                first = later
        yield first, len(self.tokens)

    def _write_index(self, output: BinaryIO) -> dict[str, Any]:
        counts, offsets = Counter[str](), array("Q", [0])
        spans = self._spans(counts)
        while window := list(islice(spans, _WINDOW)):
            for sample in _best_fit(window, self.length) if self.packs else ([span] for span in window):
                output.write(np.array(sample, "<u8").data)
                offsets.append(offsets[-1] + 2 * len(sample))
        output.write(np.array(offsets, "<u8").data)
        counts["samples"] = len(offsets) - 1
        return {"dtype": "<u8", "count": offsets[-1] + len(offsets), "largest": 0, "digest": "", "counts": counts}


def _best_fit(spans: list[Span], length: int) -> list[list[Span]]:
    """Best fit decreasing: from the longest on, each conversation goes into the fullest sample that has room for it."""
    samples: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, sample), sorted
    for span in sorted(spans, key=lambda span: -span[1]):
        at = bisect.bisect_left(rooms, (span[1], 0))
        room, number = rooms.pop(at) if at < len(rooms) else (length, len(samples))
        samples += [[]] * (number == len(samples))
        samples[number].append(span)
        bisect.insort(rooms, (room - span[1], number))
    return samples


def pad_to_longest(samples: list[Sample]) -> Sample:
    pad = partial(pad_sequence, batch_first=True)
    return {key: pad([one[key] for one in samples], padding_value=IGNORED * (key == "labels")) for key in samples[0]}
