"""Small tensors exchanged through shared memory, between CPU ranks on one machine.

A gloo collective passes through sockets and two threads of its own, which costs milliseconds when the ranks occupy all
cores. For a model of LeNet's size that is a third of a step.
"""

import mmap
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lightning_app.processes.machine import available_cores

CAPACITY = 1 << 20  # The most bytes that a rank can send at once.
_MOST_RANKS = 8  # Each rank reads every other's tensor. Beyond that, gloo's ring does less work.
_BUSY_WAIT = 0.005  # Seconds. A core that has gone to sleep wakes late and with cold caches.


class SharedMemory:
    """Each rank writes its tensor into its own slot, and then sends a byte down a pipe to every other rank.

    There are two sets of slots, used in turn: a rank can be one exchange ahead of another, but never two.
    """

    capacity = CAPACITY

    def __init__(self, folder: Path, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout, self.turn = rank, size, timeout, 0
        self.busy_wait = _BUSY_WAIT if size <= available_cores() else 0.0
        self.others = [other for other in range(size) if other != rank]
        with FileIO(folder / "slots", "r+") as file:  # Under verify, open() would give each rank a copy.
            self.memory = mmap.mmap(file.fileno(), 0)
        self.slots = torch.frombuffer(self.memory, dtype=torch.uint8).view(2, size, CAPACITY)
        self.inbox = [os.open(folder / f"{other}-{self.rank}", os.O_RDONLY | os.O_NONBLOCK) for other in self.others]
        self.outbox: list[int] = []

    @classmethod
    def connect(
        cls, rank: int, size: int, all_gather_object: Callable[[Any], list[Any]], timeout: float
    ) -> Self | None:
        """All ranks call it. They get None unless each of them can open the same files."""
        if not hasattr(os, "mkfifo") or size > _MOST_RANKS:
            return None
        folder, shared = all_gather_object(_make_files(size) if rank == 0 else None)[0], None
        if folder is None:
            return None
        with suppress(OSError):
            shared = cls(folder, rank, size, timeout)
        # Also, a pipe can be opened for writing only once it has its reader.
        failed = any(all_gather_object(shared is None))
        if shared and failed:
            shared.close()
        elif shared:
            shared.outbox = [os.open(folder / f"{rank}-{other}", os.O_WRONLY) for other in shared.others]
        all_gather_object(None)
        if rank == 0:
            shutil.rmtree(folder)
        return None if failed else shared

    def carries(self, vector: Tensor) -> bool:
        # Reading a subclass may take a collective of its own.
        return type(vector) is Tensor and vector.is_cpu and vector.nbytes <= CAPACITY

    def gather(self, vector: Tensor) -> Tensor:
        """Every rank's ``vector`` or matrix, stacked. The result is valid until the next call."""
        self.turn = 1 - self.turn
        rows = self.slots[self.turn, :, : vector.nbytes].view(vector.dtype).unflatten(1, vector.shape)
        rows[self.rank] = vector
        self._wait_for_all()
        return rows

    def gather_bytes(self, packet: bytes) -> list[bytes]:
        """Every rank's ``packet``. All must be of one length."""
        self.turn = 1 - self.turn
        starts = [(self.turn * self.size + rank) * CAPACITY for rank in range(self.size)]
        self.memory[starts[self.rank] : starts[self.rank] + len(packet)] = packet
        self._wait_for_all()
        return [self.memory[start : start + len(packet)] for start in starts]

    def close(self) -> None:
        while self.inbox or self.outbox:
            os.close((self.inbox or self.outbox).pop())

    def _wait_for_all(self) -> None:
        for pipe in self.outbox:
            with suppress(BrokenPipeError):  # Reading from that rank reports it.
                os.write(pipe, b".")
        for other, pipe in zip(self.others, self.inbox, strict=True):
            self._wait(other, pipe)

    def _wait(self, other: int, pipe: int) -> None:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        deadline = time.perf_counter() + self.busy_wait
        while not poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        if not poller.poll(min(1000 * self.timeout, 2**31 - 1)):
            raise RuntimeError(f"Timed out waiting {self.timeout:g} s for rank {other}.")
        if not os.read(pipe, 1):
            raise RuntimeError(f"Connection closed by peer: rank {other} has left the run.")


def _make_files(size: int) -> Path | None:
    ranks = range(size)
    with suppress(OSError):
        folder = Path(tempfile.mkdtemp(prefix="lightning-app-", dir="/dev/shm" if Path("/dev/shm").is_dir() else None))
        try:
            # Written in full: a write to a sparse mapping on a full disk would kill the process.
            (folder / "slots").write_bytes(bytes(2 * len(ranks) * CAPACITY))
            for name in (f"{sender}-{receiver}" for sender in ranks for receiver in ranks):
                os.mkfifo(folder / name)
            return folder
        except OSError:
            shutil.rmtree(folder)
    return None
