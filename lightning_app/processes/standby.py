"""Ranks that are started before they are needed, so that they import torch while the first rank does.

Lightning starts the others only once the first has built its Trainer, so a command would wait for the imports twice.
"""

import atexit
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_STANDBY = "LIGHTNING_APP_STANDBY"
_waiting: dict[int, subprocess.Popen[bytes]] = {}


def own_command() -> list[str] | None:
    """The command that runs this program again, or None for a notebook or prompt."""
    main = sys.modules["__main__"]
    if not hasattr(main, "__file__"):
        return None
    program = ["-m", main.__spec__.name] if main.__spec__ else [str(Path(sys.argv[0]).absolute())]
    return [sys.executable, *program, *sys.argv[1:]]


def start(processes: int) -> None:
    """Run this program again for each further rank, unless a launcher has. It must then call ``await_call``."""
    command = own_command()
    if command and not {"LOCAL_RANK", "SLURM_NTASKS"} & os.environ.keys():
        atexit.register(_kill_unused)
        for rank in range(1, processes):
            environment = {**os.environ, "LOCAL_RANK": str(rank), _STANDBY: "1"}
            _waiting[rank] = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)


def await_call() -> None:
    """In a rank on standby: wait for the first rank's environment, or exit if that has ended without sending it."""
    if os.environ.pop(_STANDBY, None):
        os.environ.update(json.loads(sys.stdin.read() or os._exit(0)))


def activate(rank: int, command: list[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes] | None:
    """Let ``rank`` go on in ``environment``, if it is standing by with ``command``."""
    child = _waiting.get(rank)
    if child is None or child.stdin is None or child.args != command or child.poll() is not None:
        return None
    with child.stdin:
        child.stdin.write(json.dumps(environment).encode())
    return _waiting.pop(rank)


def _kill_unused() -> None:
    for child in _waiting.values():
        child.kill()
        child.wait()
