"""Global batches: every layout sees the same batches, and each data-parallel rank takes its share of each."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_app.parallel.batch.fetching import Position, Request, Samples, ShareFetcher, Source, WholeBatch
from lightning_app.parallel.batch.fingerprints import fingerprint
from lightning_app.parallel.batch.forms import Form, learn_form
from lightning_app.parallel.batch.seeds import RNGStream, derive, reseed
from lightning_app.parallel.batch.shares import Share
from lightning_app.parallel.batch.stateful import LoaderState, is_stateful
from lightning_app.parallel.batch.workers import Collated, WholeLoader, WorkerSignalGuard

_SHUFFLES = {kind.__iter__ for kind in (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)}


class LoadedBatch:
    """What a ``SharedLoader`` yields: a replica's samples, together with which of the batch's samples they are."""

    def __init__(
        self, batch: Any, share: Share, loader: "SharedLoader", fingerprint: int | None, source: Source
    ) -> None:
        self.batch, self.share, self.loader = batch, share, loader
        self.fingerprint = fingerprint
        """For the first batch of a pass, a checksum of it before it was divided."""
        self.source = source
        """Gives other parts of the same batch."""


class SharedLoader:
    """Yields one replica's share of each of ``loader``'s batches, and otherwise stands in for ``loader``.

    With a map-style data set only the share is fetched. Any other loader is run whole, and its batches are cut.
    A batch with fewer samples than replicas is delivered whole.

    Args:
        loader: The user's loader.
        replica: Whose share to yield.
        replicas: Among how many a batch is divided.
        position: Says where the next pass begins.
        siblings: Gives the shared loaders of the same loop, in their order. Each is shuffled and augmented differently.
        for_joining: Whether the step is to see the whole batch. A share is then a ``Piece``, and nothing is cut.
            Otherwise a loader with its own ``DistributedSampler`` has divided the data already, and is left alone.
        keeps_samples: Whether a whole batch is a ``Piece`` too, so that a pipeline's stages can collate parts of it.
    """

    def __init__(
        self,
        loader: Any,
        replica: int,
        replicas: int,
        position: Callable[[], Position],
        siblings: Callable[[], Sequence[Any]] = tuple,
        for_joining: bool = False,
        keeps_samples: bool = False,
    ) -> None:
        self.loader, self.replica, self.replicas = loader, replica, replicas
        self.position, self.siblings, self.keeps_samples = position, siblings, keeps_samples
        self.for_joining, self.own_sampler = for_joining, None if for_joining else own_sampler(loader)
        self.state: LoaderState | None = None
        """For a training loader that has a state of its own."""
        self.form_on_device: Form | None = None
        """Which dimension of each tensor holds the samples after the transfer hooks. None until it is known."""
        self._fingerprint: int | None = None
        self._form = Form()
        self._finished: _Walk | None = None
        self._examples: tuple[Any, Any] | None = None
        self._requests = _Requests()
        self._fetcher: Any = None
        self._guard: WorkerSignalGuard | None = None

    def __getattr__(self, name: str) -> Any:
        # Lightning would save the state after a batch that it has only fetched, and load it too early.
        if name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(self.position())

    def end_workers(self) -> None:
        """Persistent workers that are left to the garbage collector make it wait five seconds for each."""
        if self._guard:
            self._guard.lower()
        self._fetcher = self._guard = None

    def _earlier(self) -> Sequence[Any]:
        siblings = self.siblings()
        return siblings[: next((number for number, loader in enumerate(siblings) if loader is self), 0)]

    def _batches(self, start: Position) -> Iterator[LoadedBatch]:
        if earlier := self._earlier():
            start = start._replace(seed=derive(start.seed, len(earlier)))
        resumes = bool(self.state and self.state.stored) and self._finished is None
        walk, self._finished = _Walk(start, self._finished), None
        if self._guard is None and isinstance(self.loader, DataLoader) and self.loader.num_workers:
            self._guard = WorkerSignalGuard()
        if not is_indexed(self.loader):
            if self._fetcher is None:
                self._fetcher = WholeLoader(self.loader, self._guard, shows_samples=not self.for_joining)
            whole, state = self._fetcher, self.state
            if state and state.stored:  # No batches are run through to get to the start.
                walk.number = start.batch
            items = walk.items(lambda _: state.batches(whole, resumes, not start.batch) if state else whole)
            batches = (self._cut(batch) for _, batch in self._noting_first(items))
        else:
            # Equally seeded generators keep two loaders in step, whereas one generator for both does not.
            uses = sum(_generator_of(other) is _generator_of(self.loader) for other in earlier)
            order = self._noting_first(walk.items(partial(_index_order, self.loader, start.epoch, uses)))
            self._requests.items = (self._request(indices, position) for position, indices in order)
            if self._fetcher is None:
                shares = ShareFetcher(self.loader.dataset, self.loader.collate_fn, self.for_joining, self.keeps_samples)
                self._fetcher = _fetcher(self.loader, shares, self._requests, self._guard)
            batches = ((batch, request.share, Samples(self.loader, request)) for batch, request in self._fetcher)
        for batch, share, source in batches:
            first, self._fingerprint = self._fingerprint, None
            yield LoadedBatch(batch, share, self, first, source)
        self._finished = walk

    def _noting_first(self, items: Iterator[tuple[Position, Any]]) -> Iterator[tuple[Position, Any]]:
        for position, item in islice(items, 1):
            item = list(item) if is_indexed(self.loader) else item
            if self.own_sampler is None:
                self._fingerprint = fingerprint(item.batch if isinstance(item, Collated) else item)
            yield position, item
        yield from items

    def _share(self, rows: int) -> Share:
        if self.own_sampler is None:
            return Share.of(rows, self.replica, self.replicas) if rows >= self.replicas else Share(0, rows, rows)
        return Share(0, rows, rows * self.replicas)

    def _request(self, indices: Iterable[Any], position: Position) -> Request:
        indices = list(indices)
        return Request(indices, self._share(len(indices)), position)

    def _cut(self, batch: Any) -> tuple[Any, Share, Source]:
        if isinstance(batch, Collated):
            if batch.examples and self._examples is None:
                self._examples, self._form = batch.examples, learn_form(*batch.examples)
            batch = batch.batch
        rows, source = self._form.rows(batch), WholeBatch(batch, self._form, self._examples)
        if self.own_sampler is not None:
            return batch, self._share(rows or 1), source
        if self.for_joining or not rows:
            return batch, Share(0, rows or 1, rows or 1), source
        share = self._share(rows)
        return batch if share.rows == rows else self._form.take(batch, share), share, source


class _Walk:
    """A pass over a loader. An epoch has several, called laps, when Lightning cycles the shorter of two loaders.

    A pass goes on where the one ``before`` it ended, if that was in the same epoch. Otherwise, as after a resume, it
    runs through the earlier batches and laps to get to ``start``.
    """

    def __init__(self, start: Position, before: "_Walk | None") -> None:
        self.start, self.lap, self.number = start, 0, 0
        if before and before.start.epoch == start.epoch and before.start.batch < start.batch:
            self.lap, self.number = before.lap + 1, before.number

    def items(self, source: Callable[[int], Iterable[Any]]) -> Iterator[tuple[Position, Any]]:
        """Those of ``source(lap)`` from the start to the end of that lap, each drawn from its own seed."""
        start = self.start
        while True:
            reseed(start.seed, RNGStream.ORDER, start.epoch, self.number)
            first = self.number
            for item in source(self.lap):
                if self.number >= start.batch:
                    yield start._replace(batch=self.number), item
                self.number += 1
                reseed(start.seed, RNGStream.ORDER, start.epoch, self.number)
            if self.number > start.batch or self.number == first:
                return
            self.lap += 1


def _index_order(loader: DataLoader[Any], epoch: int, earlier_uses: int, lap: int) -> Iterable[Any]:
    """The batch sampler, with any generator of its own set from the epoch instead of from how far it has been used."""
    batch_sampler: Any = loader.batch_sampler
    generator = _generator_of(loader)
    # A sampler of the user's own may count its passes, which a copy would forget.
    is_torchs = isinstance(batch_sampler, BatchSampler) and type(batch_sampler.sampler).__iter__ in _SHUFFLES
    if is_torchs and isinstance(generator, torch.Generator):
        batch_sampler = copy.copy(batch_sampler)
        batch_sampler.sampler = sampler = copy.copy(batch_sampler.sampler)
        seed = derive(generator.initial_seed() + (earlier_uses << 32), epoch, lap)
        sampler.generator = torch.Generator(generator.device).manual_seed(seed)
    return batch_sampler


def _generator_of(loader: Any) -> Any:
    return getattr(getattr(getattr(loader, "batch_sampler", None), "sampler", None), "generator", None)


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
        and not is_stateful(loader)
    )


class _Requests:
    """A sampler whose contents change from epoch to epoch, so that persistent workers can stay."""

    items: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.items


class _InProcess:
    def __init__(self, shares: ShareFetcher, requests: _Requests) -> None:
        self.shares, self.requests = shares, requests

    def __iter__(self) -> Iterator[tuple[Any, Request]]:
        return map(self.shares.__getitem__, self.requests)


def _fetcher(loader: DataLoader[Any], shares: Any, requests: _Requests, guard: WorkerSignalGuard | None) -> Any:
    if not loader.num_workers and not loader.pin_memory:
        return _InProcess(shares, requests)
    kept = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers")
    return DataLoader(
        shares,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        worker_init_fn=guard.starter(loader.worker_init_fn) if guard else None,
        **{name: getattr(loader, name) for name in kept},
    )


def _unchanged(item: Any) -> Any:
    return item
