"""How the ranks come to exist and find each other."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import ClusterEnvironment

from lightning_app.errors import UserError
from lightning_app.processes import MEETING_PLACE, PROCESSES, Ranks, describe_exit, exit_with_parent
from lightning_app.standby import own_command

# How long rank 0 gets to report an error of its own, or the command that resumes, after another rank has failed.
_GRACE_SECONDS = 10
_groups: dict[tuple[tuple[int, ...], timedelta], Any] = {}


class Launcher:
    """Unless torchrun, SLURM or ``launch`` has started the ranks, rank 0 runs its own command again for the others.

    It differs from Lightning's launcher in that a failure on either side ends all ranks, and in that it opens no port.
    """

    is_interactive_compatible = True

    def __init__(self, environment: ClusterEnvironment, processes: int, nodes: int) -> None:
        self.environment, self.processes, self.nodes = environment, processes, nodes

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        exit_with_parent()
        started = int(os.environ.get(PROCESSES, os.environ.get("LOCAL_WORLD_SIZE", self.processes)))
        if started != self.processes:
            raise UserError(
                f"{started} processes were started on this machine, but the trainer has devices={self.processes}. "
                f"Set --trainer.devices {started}."
            )
        self.environment.validate_settings(num_devices=self.processes, num_nodes=self.nodes)
        if self.processes > 1 and not self.environment.creates_processes_externally:
            _Supervisor.current = _Supervisor(self.processes, self.nodes)
        if self.processes > 1 and "OMP_NUM_THREADS" not in os.environ:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            torch.set_num_threads(max(1, cores // self.processes))
        _Supervisor.failed = True
        result = function(*args, **kwargs)
        _Supervisor.failed = False
        return result

    def kill(self, signum: int) -> None:
        """Signals need no forwarding: the ranks tell each other between steps."""


def end_other_ranks() -> None:
    """End the processes that this one started. For a program that fails outside a ``Trainer`` call."""
    if _Supervisor.current:
        _Supervisor.current.end()


class _Supervisor:
    """Rank 0's watch over the other ranks of its machine. They serve every Trainer of the program."""

    current: "_Supervisor | None" = None
    failed = False

    def __init__(self, processes: int, nodes: int) -> None:
        command = own_command()
        if command is None:
            raise UserError(
                f"A notebook or prompt cannot be run again for each of {processes} processes. Build the Trainer "
                f"in a function, and call lightning_app.launch(function, {processes})."
            )
        self.ranks = Ranks(processes, one_machine=nodes == 1)
        self.ending = threading.Lock()
        os.environ.update(self.ranks.environment, LOCAL_RANK="0")
        self.ranks.start(command, range(1, processes))
        atexit.register(self._at_exit)
        threading.Thread(target=self._watch, daemon=True).start()

    def end(self) -> None:
        if self.ending.acquire(blocking=False):
            for rank, child in self.ranks.children.items():
                if (child.poll() or 0) < 0:
                    print(describe_exit(rank, child.returncode), file=sys.stderr, flush=True)
            self.ranks.end()

    def _watch(self) -> None:
        if self.ranks.wait() and not self.ending.locked():
            time.sleep(_GRACE_SECONDS)
            self._abort()

    def _at_exit(self) -> None:
        if not (self.failed or self.ending.locked() or hasattr(sys, "last_value")):
            _leave_group()  # A rank that still waits for this one now fails instead.
            if self.ranks.wait():
                self._abort()
        self.end()

    def _abort(self) -> None:
        self.end()
        sys.stdout.flush()
        os._exit(1)


def join_group(environment: ClusterEnvironment, device: torch.device, timeout: timedelta) -> None:
    """Create the default process group, unless an earlier Trainer has."""
    rank, size = environment.global_rank(), environment.world_size()
    if dist.is_initialized():
        if dist.get_world_size() == size:
            return
        _leave_group()
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        # Flags, pickled objects and offloaded shards are CPU tensors, which NCCL cannot carry.
        options = {"backend": "cpu:gloo,cuda:nccl", "device_id": device}
    if size == 1:
        options["store"] = dist.HashStore()
    elif MEETING_PLACE in os.environ:
        options["store"] = dist.FileStore(str(Path(os.environ[MEETING_PLACE]) / "store"), -1)
    else:
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        # torchrun keeps its store across restarts, with the dead workers' addresses in it.
        options["store"] = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    dist.init_process_group(rank=rank, world_size=size, timeout=timeout, **options)
    _groups.clear()
    _groups[tuple(range(size)), timeout] = dist.group.WORLD
    atexit.register(_leave_group_after_success)


def group_of(ranks: tuple[int, ...], timeout: timedelta) -> dist.ProcessGroup:
    """A process group that later Trainers use too. All ranks ask for the same groups in the same order."""
    if dist.group.WORLD not in _groups.values():  # The user's code has made the default group.
        _groups.clear()
        _groups[(), timeout] = dist.group.WORLD
    if (ranks, timeout) not in _groups:
        _groups[ranks, timeout] = dist.new_group(list(ranks), timeout=timeout)
    return _groups[ranks, timeout]


def _leave_group_after_success() -> None:
    if not _Supervisor.failed:
        _leave_group()


def _leave_group() -> None:
    _groups.clear()  # A reference would keep a group's connections open.
    if dist.is_initialized():
        dist.destroy_process_group()
        # A DeviceMesh keeps its groups' threads alive. One that still waits for the GIL, to free its last tensor,
        # aborts the process if the interpreter begins to exit first.
        time.sleep(0.1)
