"""Starting the ranks of a run on one machine, and ending them all when it ends or fails."""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar

from lightning_app.errors import UserError
from lightning_app.processes import rendezvous, scratch, standby
from lightning_app.processes.rendezvous import STORE_FOLDER

PROCESSES = "LIGHTNING_APP_PROCESSES"
_PARENT = "LIGHTNING_APP_PARENT"
# How long rank 0 gets to report an error of its own, or the command that resumes, after another rank has failed.
UNFINISHED_WRITES: set[futures.Future[None]] = set()
"""Of checkpoints. The failure of another rank does not end this one before they are done."""
_WRITE_SECONDS = 1800
_GRACE_SECONDS = 10


class Ranks:
    """The supervisor of child processes that all run one command. If one of them fails, it ends them all.

    The parent either waits for them, as ``launch`` does, or takes part as rank 0 through ``start_others``.
    """

    of_this_process: ClassVar["Ranks | None"] = None
    """The ranks that this process has started as their rank 0. They serve every Trainer of the program."""

    def __init__(self, processes: int, one_machine: bool = True) -> None:
        if sys.platform == "win32" and processes > 1:
            raise UserError(f"{processes} processes cannot start on Windows. Run under WSL, or use one device.")
        self.children: dict[int, subprocess.Popen[Any]] = {}
        self._removal = ExitStack()
        self.folder = self._removal.enter_context(scratch.temporary_folder(parent=Path(tempfile.gettempdir())))
        self.ending = threading.Lock()
        self.environment = {PROCESSES: str(processes)}
        if one_machine:
            loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
            self.environment[STORE_FOLDER] = str(self.folder)
            if loopback:
                self.environment |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}

    @classmethod
    def start_others(cls, processes: int, nodes: int) -> None:
        """Run this program again for each further rank of this machine, and watch them until the program ends."""
        command = standby.own_command()
        if command is None:
            raise UserError(
                f"A notebook or prompt cannot be run again for each of {processes} processes. Build the Trainer "
                f"in a function, and call lightning_app.launch(function, {processes})."
            )
        cls.of_this_process = ranks = cls(processes, one_machine=nodes == 1)
        os.environ.update(ranks.environment, LOCAL_RANK="0")
        ranks.start(command, range(1, processes))
        atexit.register(ranks._at_exit)
        threading.Thread(target=ranks._watch, daemon=True).start()

    @classmethod
    def end_others(cls) -> None:
        """End what ``start_others`` has started, and name any rank that was killed."""
        ranks = cls.of_this_process
        if ranks and ranks.ending.acquire(blocking=False):
            for rank, child in ranks.children.items():
                if (child.poll() or 0) < 0:
                    print(describe_exit(rank, child.returncode), file=sys.stderr, flush=True)
            ranks.end()

    def start(self, command: list[str], ranks: Iterable[int], **options: Any) -> None:
        for rank in ranks:
            environment = {**os.environ, **self.environment, "LOCAL_RANK": str(rank), _PARENT: str(os.getpid())}
            self.children[rank] = standby.activate(rank, command, environment) or subprocess.Popen(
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
        self._removal.close()

    def _watch(self) -> None:
        if self.wait() and not self.ending.locked():
            time.sleep(_GRACE_SECONDS)
            self._abort()

    def _at_exit(self) -> None:
        if not (rendezvous.has_failed() or self.ending.locked() or hasattr(sys, "last_value")):
            rendezvous.leave()  # A rank that still waits for this one now fails instead.
            if self.wait():
                self._abort()
        self.end_others()

    def _abort(self) -> None:
        futures.wait(list(UNFINISHED_WRITES), _WRITE_SECONDS)
        self.end_others()
        sys.stdout.flush()
        os._exit(1)


def describe_exit(rank: int, status: int) -> str:
    if status >= 0:
        return f"Rank {rank} exited with status {status}."
    hint = " If nobody killed it, the machine may have run out of memory." if status == -9 else ""
    return f"Rank {rank} was killed by signal {-status}.{hint}"


def exit_with_parent() -> None:
    """In a child of ``Ranks``: exit as soon as the parent is gone, even if it was killed without warning."""
    parent = os.environ.pop(_PARENT, None)

    def watch() -> None:
        while str(os.getppid()) == parent:
            time.sleep(0.2)
        shutil.rmtree(os.environ.get(STORE_FOLDER, ""), ignore_errors=True)
        os._exit(1)

    if parent:
        threading.Thread(target=watch, daemon=True).start()
