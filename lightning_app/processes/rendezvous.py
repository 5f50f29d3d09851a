"""Joining and leaving torch's default process group."""

import atexit
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_app.errors import UserError
from lightning_app.processes import liveness

if TYPE_CHECKING:
    import torch

# With a FileStore in this folder, the ranks need no port, and nothing listens on the network.
STORE_FOLDER = "LIGHTNING_APP_STORE_FOLDER"

_kept: dict[Any, dict[Any, Any]] = {}
_stores: list[Any] = []
_store_numbers = itertools.count()
_failed = False


def join(
    rank: int,
    size: int,
    address: Callable[[], tuple[str, int]],
    device: "torch.device",
    timeout: timedelta,
    machines: int = 1,
) -> None:
    """Create the default process group, unless an earlier Trainer has. ``address`` gives rank 0's host and port."""
    import torch.distributed as dist

    if dist.is_initialized():
        if dist.get_world_size() == size:
            return _require_backends(dist.get_backend_config(), device.type)
        leave()
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        # Flags, pickled objects and offloaded shards are CPU tensors, which NCCL cannot carry.
        # No device_id: DeviceMesh would then split this group, and torch 2.11 names the later parts differently on
        # ranks that an earlier part has left out.
        options = {"backend": "cpu:gloo,cuda:nccl"}
    if size == 1:
        options["store"] = dist.HashStore()
    elif STORE_FOLDER in os.environ:
        options["store"] = dist.FileStore(str(Path(os.environ[STORE_FOLDER]) / "store"), -1)
    else:
        options["store"] = _network_store(rank, size, address(), timeout)
    dist.init_process_group(rank=rank, world_size=size, timeout=timeout, **options)
    atexit.register(lambda: None if _failed else leave())
    if machines > 1:
        liveness.watch(options["store"], rank, address()[0])


def gather_before_joining(value: str, rank: int, size: int, address: tuple[str, int]) -> list[str]:
    """Every rank's ``value``, for ranks that a launcher has started and that have no process group yet."""
    _stores.append(store := _network_store(rank, size, address, timedelta(minutes=30)))
    store.set(str(rank), value)
    values = [item.decode() for item in store.multi_get([str(other) for other in range(size)])]
    store.set(f"{rank} has read", "")
    if rank == 0:  # The store may end with this process.
        store.wait([f"{other} has read" for other in range(size)])
    return values


def _network_store(rank: int, size: int, address: tuple[str, int], timeout: timedelta) -> Any:
    import torch.distributed as dist

    os.environ.update(MASTER_ADDR=address[0], MASTER_PORT=str(address[1]))
    store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
    # torchrun keeps its store across restarts, with the dead workers' addresses in it.
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{next(_store_numbers)}", store)


def _require_backends(config: str, device_type: str) -> None:
    """``config`` is torch's list of a group's back ends, such as ``cpu:gloo,cuda:nccl``."""
    served = {pair.partition(":")[0] for pair in config.split(",")}
    if lacking := ({"cpu", device_type} & {"cpu", "cuda"}) - served:
        raise UserError(
            f"The process group that this program has made ({config}) cannot carry {min(lacking)} tensors. Leave "
            'init_process_group to the strategy, or give it backend="cpu:gloo,cuda:nccl".'
        )


def kept_with(default_group: Any) -> dict[Any, Any]:
    """A cache that lasts as long as the default group, so that later Trainers open no new connections."""
    if default_group not in _kept:  # The user's code may have made a new one.
        _kept.clear()
    return _kept.setdefault(default_group, {})


def leave() -> None:
    import torch.distributed as dist

    _kept.clear()  # A reference would keep a group's connections open.
    if dist.is_initialized():
        dist.destroy_process_group()
        # A DeviceMesh keeps its groups' threads alive. One that still waits for the GIL, to free its last tensor,
        # aborts the process if the interpreter begins to exit first.
        time.sleep(0.1)


@contextmanager
def running() -> Iterator[None]:
    """Around a run. After one that has failed, the process exits without waiting for the other ranks."""
    global _failed
    _failed = True
    yield
    _failed = False


def has_failed() -> bool:
    return _failed
