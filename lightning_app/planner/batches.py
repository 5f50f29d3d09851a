"""The batch that a plan is for, and its parts."""

import time
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import default_collate

from lightning_app.errors import UserError
from lightning_app.parallel.batch.fetching import Position
from lightning_app.parallel.batch.forms import Form, learn_form
from lightning_app.parallel.batch.loading import LoadedBatch, SharedLoader, is_indexed
from lightning_app.parallel.batch.rows import LARGE
from lightning_app.parallel.batch.shares import Share
from lightning_app.parallel.trees import map_instances, map_with_paths, tensors_in
from lightning_app.strategies import internals
from lightning_app.strategies.feeding import loaded_batches_in

_MOST, _SECONDS = 20, 10.0  # How many batches of a loader to look at, and for how long.


class LargestBatch:
    """The largest of the first training batches, since lengths may vary.

    Attributes:
        rows: The samples of the global batch.
    """

    def __init__(self, trainer: Trainer, ranks: int, whole_batch: bool) -> None:
        combined = internals.combined_training_loaders(trainer)
        firsts = [_first_batches(loader) for loader in combined.flattened]
        self._seen = min(map(len, firsts))
        self._varies = any(len({_size(one)[1] / one.share.total for one in batches}) > 1 for batches in firsts)
        combined.flattened = [[max(batches, key=_size)] for batches in firsts]
        self._from_loaders = next(iter(combined))[0]
        self._loaded_batches = loaded_batches_in(self._from_loaders)
        self._forms = {one: _form_of(one) for one in self._loaded_batches}
        self._total = max(one.share.total for one in self._loaded_batches)
        self.is_per_rank = not whole_batch and any(one.loader.own_sampler for one in self._loaded_batches)
        """Whether a loader has its own DistributedSampler, and so gives each rank such a batch."""
        self.rows = self._total * (ranks if self.is_per_rank else 1)

    @property
    def can_be_cut(self) -> bool:
        """Into microbatches, which is done after collating."""
        return len(self._forms) == 1 and all(form.rows(one.batch) for one, form in self._forms.items())

    def held_beyond(self, rows: int) -> int:
        """The bytes of the whole batch on a rank, besides those of its ``rows`` samples.

        A tensor stays divided only if it is large, and the loader has collated it in torch's own way.
        """
        size = 0
        for one in self._loaded_batches:
            may_divide = is_indexed(one.loader.loader) and one.loader.collate_fn is default_collate
            size += sum(t.nbytes for t in tensors_in(one.batch) if not (may_divide and t.numel() >= LARGE))
        return size * max(self._total - rows, 0) // self._total

    def part(self, rows: int) -> Any:
        """The first ``rows`` samples, padded as in the whole batch. Each of several loaders gives the same fraction."""

        def cut(one: LoadedBatch) -> Any:
            total, form = one.share.total, self._forms[one]
            share = Share(0, min(-(-total * rows // self._total), total), total)
            return form.take(one.batch, share) if form.rows(one.batch) == total else one.source.part(share)

        return map_instances(LoadedBatch, cut, self._from_loaders)

    def describe(self) -> str:
        shapes: list[str] = []

        def note(path: tuple[Any, ...], tensor: Tensor) -> None:
            name = f"{path[-1]} " if path and isinstance(path[-1], str) else ""
            shapes.append(name + (" × ".join(map(str, tensor.shape)) or "1"))

        map_with_paths(note, self.part(self._total), is_leaf=torch.is_tensor)
        listed = f" ({'; '.join(shapes[:4])}{'; ...' * (len(shapes) > 4)})" if shapes else ""
        text = f"{self._total} samples{' for each rank' * self.is_per_rank}{listed}"
        stated = max(getattr(one.loader, "batch_size", None) or 0 for one in self._loaded_batches)
        if stated > self._total and self._seen == 1:
            return f"{text}. That is all the data: a full batch of {stated} would need more memory"
        if self._varies:
            return (
                f"{text}, the largest of the first {self._seen} batches. They vary, and a larger one needs more memory"
            )
        return f"{text}, the largest of the first {self._seen} batches" if self._seen > 1 else text


def _first_batches(loader: Any) -> list[LoadedBatch]:
    shared, batches = SharedLoader(loader, 0, 1, lambda: Position(0, 0, 0)), list[LoadedBatch]()
    deadline = time.monotonic() + _SECONDS
    try:
        for loaded in islice(shared, _MOST):
            batches.append(loaded)
            if time.monotonic() > deadline:
                break
    finally:
        shared.end_workers()
    if not batches:
        raise UserError(
            "The training data is empty when it is read again. Return an iterable that starts again each time."
        )
    return batches


def _size(loaded: LoadedBatch) -> tuple[int, int]:
    return loaded.share.total, sum(t.numel() * t.element_size() for t in tensors_in(loaded.batch))


def _form_of(loaded: LoadedBatch) -> Form:
    with suppress(Exception):  # The data set may work only in a worker process.
        if examples := loaded.source.examples():
            return learn_form(*examples)
    return Form()
