"""The worker processes of a DataLoader: how they take signals, and how a stream inside them is seeded."""

import copy
import os
import signal
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from lightning_app.parallel.batch.seeds import remember_random_state, reseed
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.trees import map_tensors


class DatasetProxy:
    """Wraps a data set, and takes its place in ``get_worker_info()``."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _SeededStream(DatasetProxy, IterableDataset[Any]):
    """Seeds each pass from a number in shared memory. torch seeds persistent workers only once."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        vars(self)["_pass_seed"] = torch.zeros((), dtype=torch.int64).share_memory_()

    def draw_seed(self) -> None:
        self._pass_seed.random_()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        reseed(int(self._pass_seed), worker.id if worker else 0)
        return iter(self._dataset)


class Collated(NamedTuple):
    batch: Any
    examples: tuple[Any, Any] | None
    """With the first batch of each worker: one of its samples, collated two times and three times."""


class _ShowsSamples:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate, self.has_shown = collate, False

    def __call__(self, samples: list[Any]) -> Collated:
        examples = None
        if not self.has_shown:
            self.has_shown, state = True, Snapshot(self.collate)
            restore_random_state = remember_random_state()
            with suppress(Exception):  # The batch is then cut along its first dimension.
                examples = self.collate(copied(samples[:1] * 2)), self.collate(copied(samples[:1] * 3))
            restore_random_state()
            state.restore()
        return Collated(self.collate(samples), examples)


def copied(samples: list[Any]) -> list[Any]:
    """For a ``collate_fn`` or hook that changes what it is given. A deep copy of a view would copy all of its base."""
    return [map_tensors(torch.clone, sample) for sample in samples]


class WholeLoader:
    """Runs a loader whose batches cannot be fetched in parts, with workers that are prepared like ours."""

    def __init__(self, loader: Any, guard: "WorkerSignalGuard | None", shows_samples: bool) -> None:
        self.loader, self.guard, self.stream = loader, guard, None
        dataset = loader.dataset if type(loader) is DataLoader else None
        if isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe):
            self.loader, self.stream = copy.copy(loader), _SeededStream(dataset) if guard else None
            vars(self.loader).update(dataset=dataset if self.stream is None else self.stream, _iterator=None)
            if shows_samples and loader.batch_size is not None:
                self.loader.collate_fn = _ShowsSamples(loader.collate_fn)

    def __iter__(self) -> Iterator[Any]:
        if not self.guard:
            return iter(self.loader)
        if self.stream is not None:
            self.stream.draw_seed()
        users_function = self.loader.worker_init_fn
        self.loader.worker_init_fn = self.guard.starter(users_function)
        try:
            return iter(self.loader)
        finally:
            self.loader.worker_init_fn = users_function


class WorkerSignalGuard:
    """Lets workers outlive a signal to the whole job, so that their rank can finish the step and save.

    SIGTERM cannot simply be ignored, since it is how a rank ends its workers when it exits.
    """

    def __init__(self) -> None:
        self._raised = torch.ones((), dtype=torch.bool).share_memory_()
        self.lower = weakref.finalize(self, _lower, self._raised, os.getpid())

    def starter(self, users_function: Callable[[int], None] | None) -> Callable[[int], None]:
        """A ``worker_init_fn``."""
        return partial(_start_worker, self._raised, users_function)


def _lower(raised: torch.Tensor, owner: int) -> None:
    if os.getpid() == owner:
        raised.fill_(False)


def _start_worker(shielded: torch.Tensor, users_function: Callable[[int], None] | None, worker: int) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()
        # Handlers, since a program that the worker starts would inherit an ignored or blocked signal.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda *_: None if shielded else os._exit(0))
    if users_function:
        users_function(worker)
