"""Scratch files that a machine's processes share: the same bytes are stored once, whoever stores them.

Each process has a folder of hard links, named by their contents. A file's space is free again once its last link and
its last mapping are gone.
"""

import atexit
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lightning_app.files import NoLocks, locked

PREFIX = "lightning-app-weights-"
IS_AVAILABLE = os.name == "posix"
_ANY_PREFIX, _IN_USE = "lightning-app-", ".in-use"


class Scratch:
    """This process's folder, which exists only while it has files."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._cleaner: subprocess.Popen[bytes] | None = None
        self._users: Counter[Path] = Counter()
        self._process = os.getpid()
        self._removal = ExitStack()

    def store(self, data: memoryview) -> Path:
        """A file with these bytes, which nobody may change. Give it to ``release`` when it is no longer needed."""
        name = hashlib.sha256(data).hexdigest()
        path = self._own_folder() / name
        self._users[path] += 1
        try:
            with _locked(folders := _own_folders(path.parent.parent, PREFIX)):
                if not (path.exists() or any(_link(folder / name, path) for folder in folders)):
                    partial = path.with_suffix(".partial")
                    try:
                        partial.write_bytes(data)
                        partial.rename(path)
                    finally:
                        partial.unlink(missing_ok=True)
        except BaseException:
            self.release(path)
            raise
        return path

    def release(self, path: Path) -> None:
        if path in self._users and os.getpid() == self._process:  # A loader's forked worker has a copy of this object.
            self._users[path] -= 1
            if not self._users[path]:
                del self._users[path]
                path.unlink(missing_ok=True)
            if not self._users:
                self.clear()

    def clear(self) -> None:
        """Remove all links. What has been mapped stays readable."""
        if self._folder and self._cleaner and os.getpid() == self._process:
            cleaner, self._folder = self._cleaner, None
            self._users.clear()
            self._removal.close()
            cleaner.kill()
            cleaner.communicate()
            atexit.unregister(self.clear)

    def _own_folder(self) -> Path:
        if self._process != os.getpid():
            self._folder, self._users, self._process = None, Counter(), os.getpid()
        if self._folder is None:
            remove_abandoned()
            folder = self._removal.enter_context(temporary_folder(PREFIX))
            # Its input closes when this process ends, even by SIGKILL.
            self._cleaner = subprocess.Popen(
                ["sh", "-c", 'read _; rm -rf -- "$0"', folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._folder = folder
            atexit.register(self.clear)
        return self._folder


SCRATCH = Scratch()


def location() -> Path:
    """``TMPDIR``. Without it, ``/var/tmp`` comes first, since many systems keep ``/tmp`` in memory."""
    if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return Path("/var/tmp")
    return Path(os.environ.get("TMPDIR") or tempfile.gettempdir())


@contextmanager
def temporary_folder(prefix: str = _ANY_PREFIX, parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default in ``location()``. If this process is killed, ``remove_abandoned`` deletes it."""
    folder, owner = Path(tempfile.mkdtemp(prefix=prefix, dir=parent or location())), os.getpid()
    with ExitStack() as stack:
        stack.callback(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
        with suppress(NoLocks):  # The file gets its name once it is locked, so no other run takes it for abandoned.
            stack.enter_context(locked(folder / ".new", wait=True))
            (folder / ".new").rename(folder / _IN_USE)
        yield folder


def remove_abandoned() -> None:
    """Delete this user's temporary folders whose processes have been killed."""
    for parent in {location(), Path(tempfile.gettempdir())} if IS_AVAILABLE else ():
        for folder in _own_folders(parent, _ANY_PREFIX):
            with suppress(OSError):
                if (folder / _IN_USE).exists():
                    with locked(folder / _IN_USE, wait=False):
                        shutil.rmtree(folder)


def is_mapped_file(address: int) -> bool:
    """Whether memory that torch did not allocate is a file's. Where the system does not tell, that is the likelier."""
    with suppress(OSError), Path("/proc/self/maps").open() as regions:
        for region in regions:
            start, end = region.partition(" ")[0].split("-")
            if int(start, 16) <= address < int(end, 16):
                return region.split()[4] != "0"
    return True


def _own_folders(parent: Path, prefix: str) -> list[Path]:
    """Those of this user's processes. Anyone could have made the others."""
    folders = []
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                folders.append(folder)
    return sorted(folders)


@contextmanager
def _locked(folders: list[Path]) -> Iterator[None]:
    """Ranks reach the same weight at the same time, and only one is to write it. A failed lock only wastes space."""
    import fcntl

    descriptor = None
    with suppress(OSError, IndexError):
        descriptor = os.open(folders[0], os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _link(source: Path, target: Path) -> bool:
    with suppress(OSError):
        os.link(source, target)
        return True
    return False
