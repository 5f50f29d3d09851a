"""Fetching some samples of a batch: a replica's share, or any other part that a check asks for."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_app.parallel.batches.forms import Form
from lightning_app.parallel.batches.seeds import Draw, get_random_state, has_drawn_since, reseed
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.batches.workers import StandIn, copied

Context = Callable[[], AbstractContextManager[Any]]


class Position(NamedTuple):
    """Where a pass over a loader begins. Order and augmentation are derived from it."""

    seed: int
    epoch: int
    batch: int


class Request(NamedTuple):
    indices: list[Any]
    """Of the whole batch."""
    share: Share
    position: Position


class ShareFetcher(StandIn):
    """A data set whose items are whole shares. A sample is augmented alike whichever rank or worker fetches it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        super().__init__(dataset)
        vars(self).update(_collate=collate, _one_by_one=False)

    def __getitem__(self, request: Request) -> tuple[Any, Request]:
        return self._collate(self.samples(request)), request

    def samples(self, request: Request) -> Any:
        dataset: Any = self._dataset
        indices = request.indices[request.share.span]
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        batched = hasattr(dataset, "__getitems__")
        samples = self._fetch_together(dataset, indices, request) if batched and not self._one_by_one else None
        if samples is None:
            samples = []
            for row, index in enumerate(indices, request.share.span.start):
                if type(dataset) is not TensorDataset or not samples:  # It draws nothing, but collate_fn may.
                    reseed(Draw.FETCH, *request.position, row)
                samples.append(dataset.__getitems__([index])[0] if batched else dataset[index])
        return samples

    def _fetch_together(self, dataset: Any, indices: list[Any], request: Request) -> Any:
        """Fetch with ``__getitems__``. None if it drew random numbers, so that each sample needs its own seed."""
        # A data set that collates its samples itself can say that it draws by index, and so needs one seed a batch.
        by_index = getattr(dataset, "draws_by_index", False)
        reseed(Draw.FETCH, *request.position, 0 if by_index else request.share.start)
        before = get_random_state() if vars(self).get("_gives_lists", not by_index) else None
        samples = dataset.__getitems__(indices)
        vars(self)["_gives_lists"] = type(samples) is list and len(samples) == len(indices)
        if before and self._gives_lists and has_drawn_since(before):
            vars(self)["_one_by_one"] = len(dataset.__getitems__(indices[:1])) == 1
        return None if self._one_by_one else samples


class Source(Protocol):
    """Where one batch came from."""

    def parts(self, shares: Sequence[Share], collating: Context = nullcontext) -> list[Any]:
        """Each as the loader would deliver it. They all lie within the first, and are collated inside ``collating``."""

    def examples(self) -> tuple[Any, Any] | None:
        """Batches that hold one sample two times and three times, if the loader shows its samples."""


class Samples(NamedTuple):
    """A batch of a map-style data set, whose samples are fetched again."""

    loader: DataLoader[Any]
    request: Request

    def parts(self, shares: Sequence[Share], collating: Context = nullcontext) -> list[Any]:
        samples = self._fetch(self.request.indices, shares[0])
        if type(samples) is not list or len(samples) != shares[0].rows:  # The data set collates them itself.
            return [self._collate(self._fetch(self.request.indices, share)) for share in shares]
        start = shares[0].start
        return [self._collate(samples[share.start - start : share.stop - start], collating) for share in shares]

    def examples(self) -> tuple[Any, Any]:
        first = self.request.indices[:1]
        samples = self._fetch(first, Share(0, 1, 1))
        if type(samples) is list and len(samples) == 1:
            return self._collate(samples * 2), self._collate(samples * 3)
        two, three = (self._collate(self._fetch(first * n, Share(0, n, n))) for n in (2, 3))
        return two, three

    def _fetch(self, indices: list[Any], share: Share) -> Any:
        fetcher = ShareFetcher(self.loader.dataset, self.loader.collate_fn)
        return fetcher.samples(Request(indices, share, self.request.position))

    def _collate(self, samples: Any, collating: Context = nullcontext) -> Any:
        reseed(Draw.FETCH, *self.request.position)
        with collating():
            return self.loader.collate_fn(copied(samples) if type(samples) is list else samples)


class WholeBatch(NamedTuple):
    """A batch of a loader that runs whole on every rank."""

    batch: Any
    form: Form
    seen: tuple[Any, Any] | None

    def parts(self, shares: Sequence[Share], collating: Context = nullcontext) -> list[Any]:
        return [copied([self.batch if s.rows == s.total else self.form.take(self.batch, s)])[0] for s in shares]

    def examples(self) -> tuple[Any, Any] | None:
        return copy.deepcopy(self.seen)
