"""Starting the ranks of a run on one machine, and seeing to it that none outlives the run."""

import gc
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_app import standby
from lightning_app.errors import UserError

# The ranks meet through a file in this folder, so they need no port and nothing listens on the network.
MEETING_PLACE = "LIGHTNING_APP_MEETING_PLACE"
PROCESSES = "LIGHTNING_APP_PROCESSES"
_PARENT = "LIGHTNING_APP_PARENT"


class Ranks:
    """Child processes that all run one command, and the settings by which they find each other."""

    def __init__(self, processes: int, one_machine: bool = True) -> None:
        if sys.platform == "win32" and processes > 1:
            raise UserError(f"{processes} processes cannot start on Windows. Run under WSL, or use one device.")
        self.children: dict[int, subprocess.Popen[Any]] = {}
        self.folder = Path(tempfile.mkdtemp(prefix="lightning-app-"))
        self.environment = {PROCESSES: str(processes)}
        if one_machine:
            loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
            self.environment[MEETING_PLACE] = str(self.folder)
            if loopback:
                self.environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}

    def start(self, command: list[str], ranks: Iterable[int], **options: Any) -> None:
        for rank in ranks:
            environment = {**os.environ, **self.environment, "LOCAL_RANK": str(rank), _PARENT: str(os.getpid())}
            self.children[rank] = standby.call(rank, command, environment) or subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, **options
            )

    def wait(self) -> tuple[int, int] | None:
        """Wait until all have ended well, or return the rank and exit status of the first that has not."""
        while True:
            statuses = {rank: child.poll() for rank, child in self.children.items()}
            failures = [(rank, status) for rank, status in statuses.items() if status]
            if failures:
                return min(failures, key=lambda failure: failure[1])  # A signal is a cause, an exit often its effect.
            if None not in statuses.values():
                return None
            time.sleep(0.05)

    def end(self) -> None:
        for child in self.children.values():
            child.kill()
        for child in self.children.values():
            child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def describe_exit(rank: int, status: int) -> str:
    if status >= 0:
        return f"Rank {rank} exited with status {status}."
    hint = " If nobody killed it, the machine may have run out of memory." if status == -9 else ""
    return f"Rank {rank} was killed by signal {-status}.{hint}"


@contextmanager
def quick_imports() -> Iterator[None]:
    """Imports make millions of objects that live to the end. Keep the garbage collector from ever visiting them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def exit_with_parent() -> None:
    """In a child of ``Ranks``: exit as soon as the parent is gone, even if it was killed without warning."""
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.2)
        shutil.rmtree(os.environ.get(MEETING_PLACE, ""), ignore_errors=True)
        os._exit(1)

    if parent:
        threading.Thread(target=watch, daemon=True).start()
