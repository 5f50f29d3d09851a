"""How the ranks find each other: joining and leaving torch's default process group."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# The ranks meet through a file in this folder, so they need no port and nothing listens on the network.
MEETING_PLACE = "LIGHTNING_APP_MEETING_PLACE"

_kept: dict[Any, dict[Any, Any]] = {}
_failed = False


def join(
    rank: int, size: int, address: Callable[[], tuple[str, int]], device: "torch.device", timeout: timedelta
) -> None:
    """Create the default process group, unless an earlier Trainer has. ``address`` gives rank 0's host and port."""
    import torch.distributed as dist

    if dist.is_initialized():
        if dist.get_world_size() == size:
            return
        leave()
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        # Flags, pickled objects and offloaded shards are CPU tensors, which NCCL cannot carry.
        options = {"backend": "cpu:gloo,cuda:nccl", "device_id": device}
    if size == 1:
        options["store"] = dist.HashStore()
    elif MEETING_PLACE in os.environ:
        options["store"] = dist.FileStore(str(Path(os.environ[MEETING_PLACE]) / "store"), -1)
    else:
        host, port = address()
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        # torchrun keeps its store across restarts, with the dead workers' addresses in it.
        options["store"] = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(rank=rank, world_size=size, timeout=timeout, **options)
    atexit.register(lambda: None if _failed else leave())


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
