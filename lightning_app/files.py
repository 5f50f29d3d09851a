"""Writing a file so that a reader sees the old contents or the new, never a part; locks; and cache folders."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from lightning_app.console import say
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
def write_atomically(path: Location, private: bool = False, is_result: bool = False) -> Iterator[BinaryIO]:
    """Open a binary file that replaces ``path`` once the block has ended without an error.

    A local file that is ``private`` can be read only by its owner, and any other keeps the permissions of the file that
    it replaces. A file that ``is_result`` replaces none with other contents: that one is ``set_aside``.
    """
    target = location(path)
    partial = partial_path(target)
    with as_os_errors(target):
        make_folder(target.parent)
        with nullcontext() if is_remote(target) else one_writer(target.with_name(f".{target.name}.lock")):
            try:
                remove(partial)  # A kill may have cut short an earlier save under this name.
                if not is_remote(target) and (private or target.is_file()):
                    partial.touch(0o600)
                with partial.open("wb") as file:
                    yield file
                    if not is_remote(target):
                        file.flush()
                        os.fsync(file.fileno())
                if not (is_remote(target) or private) and target.is_file():
                    shutil.copymode(target, partial)
                if is_result and target.exists() and target.read_bytes() != partial.read_bytes():
                    set_aside(target)
                move(partial, target)
            except BaseException as error:
                with suppress(Exception):
                    remove(partial)
                if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError):
                    raise error.__context__ from None  # torch.save wraps the error of the file.
                raise


def set_aside(path: Path) -> None:
    """Move an outdated result into the folder ``earlier`` beside it, under the next free number."""
    if path.exists():
        make_folder(folder := path.parent / "earlier")
        names = (folder / f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
        move(path, target := next(name for name in names if not name.exists()))
        say(f"The earlier {path.name} is now {target}.")


class NoLocks(OSError):
    """The file cannot be locked, by this system or by this user."""


def locked(path: Path, wait: bool) -> AbstractContextManager[object]:
    """Take the lock of the file ``path``, until the end of a ``with`` block or of this process.

    Raises:
        BlockingIOError: If another holds the lock, and ``wait`` is false.
        NoLocks: If there is no lock to be had.
    """
    try:
        # A soft lock would outlast a killed process.
        return FileLock(path, thread_local=False, fallback_to_soft=False).acquire(blocking=wait)
    except Timeout:
        raise BlockingIOError from None
    except OSError as error:
        raise NoLocks(error.strerror) from error


@contextmanager
def one_writer(lock: Path) -> Iterator[None]:
    """Let processes take turns, where there are locks. The file ``lock`` exists only meanwhile."""
    with ExitStack() as stack:
        with suppress(NoLocks):
            stack.enter_context(locked(lock, wait=True))
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
