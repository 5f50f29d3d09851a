"""The worker processes of a DataLoader: how they take signals, and how a stream inside them is seeded."""

import copy
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from lightning_app.strategies.seeds import reseed


class StandIn:
    """Wraps a data set, and takes its place in ``get_worker_info()``."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _SeededStream(StandIn, IterableDataset[Any]):
    """Seeds each pass from a number in shared memory. torch seeds persistent workers only once."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        vars(self)["_pass_seed"] = torch.zeros((), dtype=torch.int64).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        reseed(int(self._pass_seed), worker.id if worker else 0)
        return iter(self._dataset)


class WholeLoader:
    """Runs a loader whose batches cannot be fetched in parts, with workers that are prepared like ours."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.stream = loader, None
        self.has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
        dataset = loader.dataset if self.has_workers and type(loader) is DataLoader else None
        if isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe):
            self.loader, self.stream = copy.copy(loader), _SeededStream(dataset)
            vars(self.loader).update(dataset=self.stream, _iterator=None)

    def __iter__(self) -> Iterator[Any]:
        if not self.has_workers:
            return iter(self.loader)
        if self.stream is not None:
            self.stream._pass_seed.random_()
        users_function = self.loader.worker_init_fn
        self.loader.worker_init_fn = partial(start_worker, users_function)
        try:
            return iter(self.loader)
        finally:
            self.loader.worker_init_fn = users_function


def start_worker(users_function: Callable[[int], None] | None, worker: int) -> None:
    """Let a worker outlive a signal to the whole job, so that its rank can finish the step and save."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_obey_only_parent, args=(os.getppid(),), daemon=True).start()
    if users_function:
        users_function(worker)


def _obey_only_parent(parent: int) -> None:
    """SIGTERM cannot simply be ignored: it is how a rank ends its workers when it exits."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)
