"""Fetching some samples of a batch: a replica's share, or any other part."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_app.parallel.batch.exchange import is_joinable
from lightning_app.parallel.batch.forms import Form
from lightning_app.parallel.batch.seeds import RNGStream, get_random_state, has_drawn_since, reseed
from lightning_app.parallel.batch.shares import Share
from lightning_app.parallel.batch.workers import DatasetProxy, copied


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


class Piece(NamedTuple):
    """A replica's part of a batch that the ranks have yet to join. It has one of the two."""

    collated: Any = None
    samples: list[Any] | None = None


class ShareFetcher(DatasetProxy):
    """A data set whose items are whole shares. A sample is augmented alike whichever rank or worker fetches it.

    With ``for_joining``, an item is a ``Piece``, or the whole batch if the data set collates in a way of its own.
    With ``keeps_samples`` that holds even for a share that is the whole batch, if ``collate`` is the user's.
    """

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], for_joining: bool = False, keeps_samples: bool = False
    ) -> None:
        super().__init__(dataset)
        vars(self).update(_collate=collate, _one_by_one=False, _for_joining=for_joining, _fetches_all=False)
        vars(self)["_keeps_samples"] = keeps_samples and collate is not default_collate

    def __getitem__(self, request: Request) -> tuple[Any, Request]:
        total = request.share.total
        if self._for_joining and request.share.rows < total:
            if not self._fetches_all and (piece := self._piece(request)):
                return piece, request
            vars(self)["_fetches_all"], request = True, request._replace(share=Share(0, total, total))
        samples = self.samples(request)
        if self._keeps_samples and type(samples) is list and len(samples) == total:
            return Piece(samples=samples), request
        return self.collate(samples, request), request

    def collate(self, samples: Any, request: Request) -> Any:
        if self._collate is not default_collate and type(samples) is list:
            reseed(RNGStream.COLLATE, *request.position, request.share.start)
        return self._collate(samples)

    def samples(self, request: Request) -> Any:
        dataset, indices = self._unwrapped(request.indices[request.share.span])
        batched = hasattr(dataset, "__getitems__")
        samples = self._fetch_together(dataset, indices, request) if batched and not self._one_by_one else None
        if samples is None:
            samples = []
            for row, index in enumerate(indices, request.share.start):
                if type(dataset) is not TensorDataset:
                    reseed(RNGStream.FETCH, *request.position, row)
                samples.append(dataset.__getitems__([index])[0] if batched else dataset[index])
        return samples

    def _piece(self, request: Request) -> Piece | None:
        samples, rows = self.samples(request), request.share.rows
        is_list = type(samples) is list and len(samples) == rows
        by_index = not is_list and getattr(self._unwrapped([])[0], "draws_by_index", False)
        if (by_index or (is_list and self._collate is default_collate)) and is_joinable(
            share := self._collate(samples), rows
        ):
            return Piece(collated=share)
        return Piece(samples=samples) if is_list else None

    def _unwrapped(self, indices: list[Any]) -> tuple[Any, list[Any]]:
        dataset: Any = self._dataset
        while type(dataset) is Subset:
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        return dataset, indices

    def _fetch_together(self, dataset: Any, indices: list[Any], request: Request) -> Any:
        """Fetch with ``__getitems__``. None if it drew random numbers, so that each sample needs its own seed."""
        # A data set that collates its samples itself can say that it draws by index, and so needs one seed a batch.
        by_index = getattr(dataset, "draws_by_index", False)
        reseed(RNGStream.FETCH, *request.position, 0 if by_index else request.share.start)
        before = get_random_state() if vars(self).get("_gives_lists", not by_index) else None
        samples = dataset.__getitems__(indices)
        vars(self)["_gives_lists"] = type(samples) is list and len(samples) == len(indices)
        if before and self._gives_lists and has_drawn_since(before):
            vars(self)["_one_by_one"] = len(dataset.__getitems__(indices[:1])) == 1
        return None if self._one_by_one else samples


class Source(Protocol):
    """Where one batch came from."""

    def part(self, share: Share) -> Any:
        """As the loader would deliver it."""

    def examples(self) -> tuple[Any, Any] | None:
        """Batches that hold one sample two times and three times, if the loader shows its samples."""


class Samples(NamedTuple):
    """A batch of a map-style data set, whose samples can be fetched again."""

    loader: DataLoader[Any]
    request: Request

    def part(self, share: Share) -> Any:
        return self.collate(self._fetch(self.request.indices, share), share)

    def examples(self) -> tuple[Any, Any]:
        first = self.request.indices[:1]
        samples = self._fetch(first, Share(0, 1, 1))
        is_list = type(samples) is list and len(samples) == 1
        two, three = (
            self.collate(copied(samples * n) if is_list else self._fetch(first * n, Share(0, n, n)), Share(0, n, n))
            for n in (2, 3)
        )
        return two, three

    def collate(self, samples: Any, share: Share) -> Any:
        return self._fetcher().collate(samples, self.request._replace(share=share))

    def _fetch(self, indices: list[Any], share: Share) -> Any:
        return self._fetcher().samples(Request(indices, share, self.request.position))

    def _fetcher(self) -> ShareFetcher:
        return ShareFetcher(self.loader.dataset, self.loader.collate_fn)


class WholeBatch(NamedTuple):
    """A batch of a loader that runs whole on every rank."""

    batch: Any
    form: Form
    seen: tuple[Any, Any] | None

    def part(self, share: Share) -> Any:
        return copied([self.batch if share.rows == share.total else self.form.take(self.batch, share)])[0]

    def examples(self) -> tuple[Any, Any] | None:
        return copy.deepcopy(self.seen)
