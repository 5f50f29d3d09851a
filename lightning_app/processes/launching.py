"""Running a function on several processes from a notebook."""

import importlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any, TypeVar

import cloudpickle

from lightning_app import aliasing
from lightning_app.errors import UserError
from lightning_app.processes.ranks import Ranks, describe_exit, exit_with_parent
from lightning_app.processes.tuning import quick_imports

Result = TypeVar("Result")


def launch(function: Callable[[], Result], processes: int) -> Result:
    """Call ``function`` on each of ``processes`` fresh interpreters, and return the first one's result.

    The function travels by cloudpickle, with the classes and values that it refers to, so they may be defined in
    notebook cells. It should build a ``Trainer`` with ``devices=processes``. Nothing is forked: a fork of a process
    that has already run a backward pass can hang.

    If a rank raises, the others are ended, and the earliest error is raised here with its traceback as a note.
    """
    if processes < 1:
        raise UserError(f"launch needs at least one process, not {processes}.")
    ranks = Ranks(processes)
    try:
        with (ranks.folder / "function").open("wb") as file:
            (pickler := _Pickler(file)).dump(function)
            pickler.dump(dict(pickler.of_main))
        ranks.environment |= {
            "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path),
            "PYTHONUNBUFFERED": "1",
            # Lightning's own strategies need a port.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(_free_port()),
        }
        command = [sys.executable, "-m", __name__, str(ranks.folder), *["alias"] * aliasing.is_aliased()]
        ranks.start(command, range(processes), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        relays = [threading.Thread(target=_relay, args=(c.stdout,), daemon=True) for c in ranks.children.values()]
        for relay in relays:
            relay.start()
        failure = ranks.wait()
        if failure:
            raise _first_error(ranks.folder, *failure)
        for relay in relays:
            relay.join(timeout=5)
        return pickle.loads((ranks.folder / "result").read_bytes())
    finally:
        ranks.end()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.of_main: dict[str, Any] = {}
        """The notebook's own classes and functions that have been pickled, by name."""

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, type | FunctionType)
            and vars(sys.modules["__main__"]).get(name := value.__name__) is value
        ):
            self.of_main[name] = value
        # cloudpickle knows only plain modules, and such ones as torch.backends.cudnn have a class of their own.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _relay(stream: IO[bytes]) -> None:
    """Pass a child's output on through ``sys.stdout``, which is where a notebook shows it."""
    with stream:
        while chunk := os.read(stream.fileno(), 65536):
            sys.stdout.write(chunk.decode(errors="replace"))
            sys.stdout.flush()


def _first_error(folder: Path, rank: int, status: int) -> BaseException:
    reports = sorted(folder.glob("error-*"))
    if status < 0 or not reports:
        return RuntimeError(describe_exit(rank, status))
    text, stored = pickle.loads(reports[0].read_bytes())
    try:
        error = pickle.loads(stored)
    except Exception:  # Not every exception survives pickling; its text does.
        return RuntimeError(text)
    error.add_note(text)
    return error


def _serve(folder: Path) -> None:
    exit_with_parent()
    rank = int(os.environ["LOCAL_RANK"])
    try:
        with quick_imports(), (folder / "function").open("rb") as file:
            function = (unpickler := pickle.Unpickler(file)).load()
            for name, value in unpickler.load().items():  # A checkpoint stores an object's class by that name.
                vars(sys.modules["__main__"]).setdefault(name, value)
        result: Any = function()
        if rank == 0:
            (folder / "result").write_bytes(cloudpickle.dumps(result))
    except Exception as error:
        name = f"error-{time.time_ns()}-{rank}"
        text = f"On rank {rank}:\n{traceback.format_exc()}"
        try:
            stored = cloudpickle.dumps(error)
        except Exception:
            stored = b""
        (folder / f".{name}").write_bytes(pickle.dumps((text, stored)))
        (folder / f".{name}").rename(folder / name)
        os._exit(1)  # An orderly exit could wait for ranks that are waiting for this one.


if __name__ == "__main__":
    if "alias" in sys.argv[2:]:
        aliasing.alias_pytorch_lightning()
    _serve(Path(sys.argv[1]))
