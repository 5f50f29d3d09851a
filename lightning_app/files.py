"""Writing a file so that a reader sees the old contents or the new, never a part; locks; and cache folders."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import BinaryIO

from lightning_app.locations import Location, as_os_errors, is_remote, location, make_folder, move, remove


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_app" / name


def file_state(path: Path) -> tuple[int, ...]:
    """What shows that a file has changed. The change time catches an edit that put the modification time back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def partial_path(path: Path) -> Path:
    """Where ``path`` is built: beside it, since a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def write_atomically(path: Location, private: bool = False) -> Iterator[BinaryIO]:
    """Open a binary file that replaces ``path`` once the block has ended without an error.

    A local file that is ``private`` can be read only by its owner.
    """
    target = location(path)
    partial = partial_path(target)
    with as_os_errors(target):
        make_folder(target.parent)
        if partial.is_dir() or private:  # A kill has cut short an earlier save under this name.
            remove(partial)
        with ExitStack() as turn:
            try:
                with partial.open("wb") if is_remote(target) else _open_in_turn(partial, private, turn) as file:
                    yield file
                move(partial, target)
            except BaseException as error:
                with suppress(Exception):
                    remove(partial)
                if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
                    raise error.__context__ from None  # torch.save wraps the error of the file.
                raise


@contextmanager
def _open_in_turn(path: Path, private: bool, turn: ExitStack) -> Iterator[BinaryIO]:
    """Two writers of one file take turns, since they would fill the same partial file."""
    if private:
        path.touch(0o600)
    destination: Path | int = path
    with suppress(NoLocks):
        # SMB lets only the descriptor that holds a lock write to the file.
        destination = os.dup(turn.enter_context(locked(path, wait=True)))
    if private:
        path.chmod(0o600)  # Another writer may have taken the first file away.
    with open(destination, "wb") as file:  # noqa: PTH123
        file.truncate()
        yield file
        file.flush()
        os.fsync(file.fileno())


class NoLocks(OSError):
    """The file cannot be locked, by this system or by this user."""


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[int]:
    """Hold the lock of the file ``path``, which is made if need be. However this process ends, the lock ends with it.

    Yields:
        The file's descriptor.

    Raises:
        BlockingIOError: If another holds the lock, and ``wait`` is false.
        NoLocks: If there is no lock to be had.
    """
    if sys.platform == "win32":
        raise NoLocks("Windows has no flock")
    import fcntl

    while True:
        with ExitStack() as stack:
            try:
                file = stack.enter_context(FileIO(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w"))
                _held.add(file)
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue  # The last holder has renamed the file.
            except BlockingIOError:
                raise
            except OSError as error:
                if isinstance(error, FileNotFoundError) and path.parent.is_dir() and not path.is_symlink():
                    continue
                raise NoLocks(error.strerror) from error
            yield file.fileno()
            return


def _leave_locks_to_the_parent() -> None:
    """A forked process, such as a loader's worker, shares its parent's locks, and outlives a killed parent."""
    for file in list(_held):
        file.close()


_held: weakref.WeakSet[FileIO] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_locks_to_the_parent)
