"""Global batches: every layout sees the same batches, and each data-parallel rank takes its rows of them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

from lightning_app.errors import UserError
from lightning_app.parallel.batches.fingerprints import fingerprint
from lightning_app.parallel.batches.seeds import Draw, derive, get_random_state, has_drawn_since, reseed
from lightning_app.parallel.batches.shares import Share, count_rows, take_rows
from lightning_app.parallel.batches.workers import Shield, StandIn, WholeLoader


class Position(NamedTuple):
    """Where a pass over a loader begins. Order and augmentation are derived from it."""

    seed: int
    epoch: int
    batch: int


class _Request(NamedTuple):
    indices: list[Any]
    share: Share
    position: Position


class Delivery:
    """What a ``SharedLoader`` yields: a replica's samples, together with which of the batch's samples they are."""

    def __init__(self, batch: Any, share: Share, loader: "SharedLoader", fingerprint: int | None) -> None:
        self.batch, self.share, self.loader = batch, share, loader
        self.fingerprint = fingerprint
        """For the first batch of a pass, a checksum of it before it was divided."""


class SharedLoader:
    """Yields one replica's share of each of ``loader``'s batches, and otherwise stands in for ``loader``.

    With a map-style data set only the share is fetched. Any other loader is run whole, and its batches are cut.
    A loader with its own ``DistributedSampler`` has divided the data already, and its batches are left alone.

    Args:
        loader: The user's loader.
        replica: Whose share to yield.
        replicas: Among how many a batch is divided.
        position: Says where the next pass begins.
        wants_shares: Asked at the start of a pass. If it says no, the pass is that of ``loader`` itself.
    """

    def __init__(
        self,
        loader: Any,
        replica: int,
        replicas: int,
        position: Callable[[], Position],
        wants_shares: Callable[[], bool] = lambda: True,
    ) -> None:
        self.loader, self.replica, self.replicas = loader, replica, replicas
        self.position, self.wants_shares = position, wants_shares
        self.own_sampler = own_sampler(loader)
        self.passes_checked = 0
        self.begun: tuple[Position, Iterator[Delivery]] | None = None
        """A pass that ``peek`` has begun. The next pass from the same position continues it."""
        self._fingerprint: int | None = None
        self._requests = _Requests()
        self._fetcher: Any = None
        self._shield: Shield | None = None

    def __getattr__(self, name: str) -> Any:
        # The position comes from the trainer's count, so a loader's own saved state must stay out of it.
        if name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if not self.wants_shares():
            return iter(self.loader)
        start, begun, self.begun = self.position(), self.begun, None
        return begun[1] if begun and begun[0] == start else self._batches(start)

    def peek(self) -> list[Delivery]:
        """The first delivery of the next pass, if it has one. That pass will still yield it."""
        start = self.position()
        rest = self._batches(start)
        first = list(islice(rest, 1))
        self.begun = start, chain(first, rest)
        return first

    def end_workers(self) -> None:
        """Persistent workers that are left to the garbage collector make it wait five seconds for each."""
        if self._shield:
            self._shield.lower()
        self._fetcher = self._shield = self.begun = None

    def _batches(self, start: Position) -> Iterator[Delivery]:
        if self._shield is None and isinstance(self.loader, DataLoader) and self.loader.num_workers:
            self._shield = Shield()
        if not is_indexed(self.loader):
            if self._fetcher is None:
                self._fetcher = WholeLoader(self.loader, self._shield)
            whole = self._fetcher
            batches = (self._cut(batch) for _, batch in self._noting_first(_walk(lambda _: whole, start)))
        else:
            order = self._noting_first(_walk(partial(_index_order, self.loader.batch_sampler, start.epoch), start))
            self._requests.items = (self._request(indices, position) for position, indices in order)
            if self._fetcher is None:
                self._fetcher = _fetcher(self.loader, self._requests, self._shield)
            batches = iter(self._fetcher)
        for batch, share in batches:
            first, self._fingerprint = self._fingerprint, None
            yield Delivery(batch, share, self, first)

    def _noting_first(self, items: Iterator[tuple[Position, Any]]) -> Iterator[tuple[Position, Any]]:
        for position, item in islice(items, 1):
            item = list(item) if is_indexed(self.loader) else item
            if self.own_sampler is None:
                self._fingerprint = fingerprint(item)
            yield position, item
        yield from items

    def _share(self, rows: int) -> Share:
        if self.own_sampler is None:
            return Share.of(rows, self.replica, self.replicas)
        return Share(0, rows, rows * self.replicas)

    def _request(self, indices: Iterable[Any], position: Position) -> _Request:
        indices = list(indices)
        share = self._share(len(indices))
        return _Request(indices[share.span], share, position)

    def _cut(self, batch: Any) -> tuple[Any, Share]:
        rows = count_rows(batch)
        if rows is None and self.replicas > 1 and self.own_sampler is None:
            raise UserError(
                f"A batch of type {type(batch).__name__} has no rows to divide among {self.replicas} ranks. Make it "
                "of tensors whose first dimension is the batch, or use a DataLoader over a map-style data set."
            )
        share = self._share(rows or 1)
        return batch if self.own_sampler is not None else take_rows(batch, share), share


def _walk(source: Callable[[int], Iterable[Any]], start: Position) -> Iterator[tuple[Position, Any]]:
    """The items of ``source(lap)`` from number ``start.batch`` to the end of that lap, each drawn from its own seed.

    There are several laps in an epoch when Lightning cycles the shorter of two loaders.
    """
    number = 0
    for lap in count():
        reseed(start.seed, Draw.ORDER, start.epoch, number)
        first = number
        for item in source(lap):
            if number >= start.batch:
                yield start._replace(batch=number), item
            number += 1
            reseed(start.seed, Draw.ORDER, start.epoch, number)
        if number > start.batch or number == first:
            return


def _index_order(batch_sampler: Any, epoch: int, lap: int) -> Iterable[Any]:
    """``batch_sampler``, with any generator of its own set from the epoch instead of from how far it has been used."""
    generator = getattr(getattr(batch_sampler, "sampler", None), "generator", None)
    if isinstance(batch_sampler, BatchSampler) and isinstance(generator, torch.Generator):
        batch_sampler = copy.copy(batch_sampler)
        batch_sampler.sampler = sampler = copy.copy(batch_sampler.sampler)
        seed = derive(generator.initial_seed(), epoch, lap)
        sampler.generator = torch.Generator(generator.device).manual_seed(seed)
    return batch_sampler


def own_sampler(loader: Any) -> DistributedSampler[Any] | None:
    samplers = (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    return next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def is_indexed(loader: Any) -> bool:
    """Whether single samples of the loader's batches can be fetched."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )


class _Requests:
    """A sampler whose contents change from epoch to epoch, so that persistent workers can stay."""

    items: Iterator[_Request]

    def __iter__(self) -> Iterator[_Request]:
        return self.items


class _Shares(StandIn):
    """A data set whose items are whole shares. A sample is augmented alike whichever rank or worker fetches it."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        super().__init__(dataset)
        vars(self).update(_collate=collate, _one_by_one=False)

    def __getitem__(self, request: _Request) -> tuple[Any, Share]:
        dataset: Any = self._dataset
        indices = request.indices
        while type(dataset) is Subset:
            indices = [dataset.indices[index] for index in indices]
            dataset = dataset.dataset
        batched = hasattr(dataset, "__getitems__")
        samples = self._fetch_together(dataset, indices, request) if batched and not self._one_by_one else None
        if samples is None:
            samples = []
            for row, index in enumerate(indices, request.share.span.start):
                if type(dataset) is not TensorDataset:
                    reseed(Draw.FETCH, *request.position, row)
                samples.append(dataset.__getitems__([index])[0] if batched else dataset[index])
        return self._collate(samples), request.share

    def _fetch_together(self, dataset: Any, indices: list[Any], request: _Request) -> Any:
        """The result of ``__getitems__``, or None if it is a list of samples that were drawn from one seed."""
        # A data set that collates its samples itself can say that it draws by index, and so needs one seed a batch.
        by_index = getattr(dataset, "draws_by_index", False)
        reseed(Draw.FETCH, *request.position, 0 if by_index else request.share.start)
        before = get_random_state() if vars(self).get("_gives_lists", not by_index) else None
        samples = dataset.__getitems__(indices)
        vars(self)["_gives_lists"] = type(samples) is list and len(samples) == len(indices)
        if before and self._gives_lists and has_drawn_since(before):
            vars(self)["_one_by_one"] = len(dataset.__getitems__(indices[:1])) == 1
        return None if self._one_by_one else samples


class _InProcess:
    def __init__(self, shares: _Shares, requests: _Requests) -> None:
        self.shares, self.requests = shares, requests

    def __iter__(self) -> Iterator[tuple[Any, Share]]:
        return map(self.shares.__getitem__, self.requests)


def _fetcher(loader: DataLoader[Any], requests: _Requests, shield: Shield | None) -> Any:
    shares: Any = _Shares(loader.dataset, loader.collate_fn)
    if not loader.num_workers and not loader.pin_memory:
        return _InProcess(shares, requests)
    kept = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")
    return DataLoader(
        shares,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        worker_init_fn=shield.starter(loader.worker_init_fn) if shield else None,
        **{name: getattr(loader, name) for name in kept},
    )


def _unchanged(item: Any) -> Any:
    return item
