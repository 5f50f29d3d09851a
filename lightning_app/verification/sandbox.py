"""Keeping a rehearsal from changing the files that a module's hooks wrote in an earlier run.

The user's code gets a copy of such a file when it writes to it, and reads that copy from then on. The original is never
touched, so a kill loses nothing either.
"""

import builtins
import bz2
import errno
import hashlib
import io
import os
import shutil
import sqlite3
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from lightning.pytorch.core.hooks import DataHooks

from lightning_app.parallel.patches import Patches
from lightning_app.processes import scratch

LARGEST_COPY = 256 * 2**20
"""Bytes. A data set may be opened for update and only read, as by NumPy's ``memmap``, and be far too large to copy."""
_stat = os.stat


class Sandbox:
    """Copy-on-write for the file functions of Python, torch, safetensors, h5py and SQLite. New files are real ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Has the copies."""
        self._paused = False
        self._created: set[str] = set()
        self._removed: set[str] = set()
        self._copied: set[str] = set()
        self._links: dict[Path, Path] = {}

    def unguarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        paused, self._paused = self._paused, True
        try:
            return function(*args, **kwargs)
        finally:
            self._paused = paused

    def share(self, folder: Path) -> None:
        """Keep the copies in another rank's ``folder`` from now on, if that is on this machine."""
        if folder != self.folder and folder.is_dir():
            for copy in self.folder.glob("[!.]*"):
                if not (folder / copy.name).exists():
                    self.unguarded(shutil.move, copy, folder)
            self.folder = folder

    def close(self) -> None:
        """A module that was imported meanwhile may have kept one of the guarded functions."""
        self._paused = True
        self._removed.clear()
        for link, target in self._links.items():
            with suppress(OSError):
                link.unlink(missing_ok=True)
                link.symlink_to(target)

    def _is_earlier(self, path: Any) -> bool:
        """An empty file, such as a lock, has nothing to lose."""
        real = Path(os.path.realpath(os.fsdecode(path)))
        if str(real) in self._created or real.is_relative_to(self.folder):
            return False
        try:
            status = _stat(real)
        except OSError:
            return False
        return stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)

    def _is_removed(self, path: Any) -> bool:
        if self._paused or not self._removed or not isinstance(path, str | bytes | os.PathLike):
            return False
        return os.path.realpath(os.fsdecode(path)) in self._removed

    def _for_update(self, path: Any) -> Any:
        try:
            is_small = _stat(path).st_size <= LARGEST_COPY
        except (OSError, TypeError):
            is_small = False
        return self._redirect(path, is_small, appends=True)

    def _copy_of(self, path: Any) -> Path:
        return self._copy_of_real(os.path.realpath(os.fsdecode(path)))

    def _copy_of_real(self, real: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(real)).hexdigest()[:16]}-{Path(real).name[-100:]}"

    def _redirect(self, path: Any, writes: bool = True, appends: bool = False) -> Any:
        if self._paused or not isinstance(path, str | bytes | os.PathLike):
            return path
        if (copy := self._copy_of(path)).exists():
            return str(copy)
        if not writes:
            return path
        was_removed = self._is_removed(path)
        self._removed.discard(os.path.realpath(os.fsdecode(path)))
        if not self._is_earlier(path):
            self._created.add(os.path.realpath(os.fsdecode(path)))
            return path
        if appends and not was_removed:
            self.unguarded(shutil.copyfile, path, copy)
        self._copied.add(os.path.realpath(os.fsdecode(path)))
        return str(copy)

    def open(self, as_usual: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # That decides what is opened.
            return as_usual(file, mode, *args, **kwargs)
        target = (
            self._for_update(file) if {"r", "+"} <= set(mode) else self._redirect(file, "r" not in mode, "a" in mode)
        )
        return as_usual(target, mode, *args, **kwargs)

    def connect(self, as_usual: Callable[..., Any], database: Any, *args: Any, **kwargs: Any) -> Any:
        return as_usual(self._for_update(database), *args, **kwargs)

    def stat(self, as_usual: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
        if self._is_removed(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return self.lstat(as_usual, path, **kwargs)

    def lstat(self, as_usual: Callable[..., Any], path: Any, **kwargs: Any) -> Any:
        """A file has the size of its copy. ``realpath`` calls this, so links are not followed."""
        is_name = self._copied and not self._paused and isinstance(path, str | os.PathLike)
        if is_name and (real := os.path.abspath(path)) in self._copied:  # noqa: PTH100
            with suppress(FileNotFoundError):
                return as_usual(self._copy_of_real(real), **kwargs)
        return as_usual(path, **kwargs)

    def listdir(self, as_usual: Callable[..., Any], path: Any = ".") -> Any:
        if not self._removed or not isinstance(path, str | os.PathLike):
            return as_usual(path)
        return [name for name in as_usual(path) if not self._is_removed(Path(path, name))]

    def scandir(self, as_usual: Callable[..., Any], path: Any = ".") -> Any:
        if not self._removed or isinstance(path, int):
            return as_usual(path)
        with as_usual(path) as entries:
            return _Entries([entry for entry in entries if not self._is_removed(entry.path)])

    def os_open(self, as_usual: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        makes = bool(flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND))
        if kwargs.get("dir_fd") is None:
            updates = not makes and flags & (os.O_WRONLY | os.O_RDWR)
            path = self._for_update(path) if updates else self._redirect(path, makes, not flags & os.O_TRUNC)
        return as_usual(path, flags, *args, **kwargs)

    def save(self, as_usual: Callable[..., Any], contents: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return as_usual(contents, self._redirect(f), *args, **kwargs)

    def open_hdf5(
        self, as_usual: Callable[..., None], file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        target = self._for_update(name) if mode == "r+" else self._redirect(name, mode in ("w", "a"), mode == "a")
        as_usual(file, target, mode, *args, **kwargs)

    def rename(self, as_usual: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if self._paused or not (self._is_earlier(src) or self._is_earlier(dst)):
            self._redirect(dst)
            return as_usual(src, dst, **kwargs)
        source, target = self._redirect(src, writes=False), self._redirect(dst)
        is_folder = Path(os.fsdecode(source)).is_dir()
        self.unguarded(partial(shutil.copytree, dirs_exist_ok=True) if is_folder else shutil.copyfile, source, target)
        return shutil.rmtree(src) if is_folder else os.unlink(src)  # noqa: PTH108

    def remove(self, as_usual: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._paused and kwargs.get("dir_fd") is None and (link := Path(os.fsdecode(path))).is_symlink():
            self._links.setdefault(link.absolute(), link.readlink())
        if self._paused or kwargs.get("dir_fd") is not None or os.path.islink(path) or not self._is_earlier(path):  # noqa: PTH114
            return as_usual(path, *args, **kwargs)
        real = Path(os.path.realpath(os.fsdecode(path)))
        for gone in (real, *real.rglob("*")):
            self._removed.add(str(gone))
            if self._copy_of(gone).is_file():
                self.unguarded(self._copy_of(gone).unlink)
        return None

    def make_folder(self, as_usual: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if (real := os.path.realpath(os.fsdecode(path))) not in self._removed:
            as_usual(path, *args, **kwargs)
            self._created.add(real)
        self._removed.discard(real)


class _Entries:
    """What ``os.scandir`` returns, for a list."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    __enter__ = __iter__

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *error: object) -> None:
        """Nothing is open."""

    __exit__ = close


_active: list[Sandbox] = []


@contextmanager
def sandboxed() -> Iterator[Sandbox]:
    """An inner block shares the outer one's sandbox."""
    if _active:
        yield _active[0]
        return
    with scratch.temporary_folder() as folder, ExitStack() as undo:
        _active.append(box := Sandbox(folder.resolve()))
        undo.callback(_active.clear)
        undo.callback(box.close)
        guards: list[tuple[Any, tuple[str, ...], Callable[..., Any]]] = [
            (builtins, ("open",), box.open),
            (io, ("open",), box.open),
            (os, ("open",), box.os_open),
            (os, ("rename", "replace"), box.rename),
            (os, ("remove", "unlink", "rmdir"), box.remove),
            (os, ("stat",), box.stat),
            (os, ("lstat",), box.lstat),
            (os, ("listdir",), box.listdir),
            (os, ("scandir",), box.scandir),
            (bz2, ("_builtin_open",), box.open),
            (tarfile, ("bltn_open",), box.open),
            (sqlite3, ("connect",), box.connect),
            (torch.jit, ("save",), box.save),
            (os, ("mkdir",), box.make_folder),
            (shutil, ("rmtree",), box.remove),
            (torch, ("save",), box.save),
            (safetensors.torch, ("serialize_file",), box.save),
        ]
        for owner, names, guard in guards:
            for name in names:
                undo.callback(setattr, owner, name, function := getattr(owner, name))
                setattr(owner, name, wraps(function)(partial(guard, function)))
        with suppress(ImportError):
            import h5py

            undo.callback(setattr, h5py.File, "__init__", initialise := h5py.File.__init__)
            h5py.File.__init__ = lambda *args, **kwargs: box.open_hdf5(initialise, *args, **kwargs)
        yield box


def let_data_be_prepared(box: Sandbox, owners: Iterable[Any], patches: Patches) -> None:
    """``prepare_data`` is there to write files, and writes the same ones as under ``fit``."""
    for owner in owners:
        if isinstance(owner, DataHooks):
            patches.wrap(owner, "prepare_data", box.unguarded)
