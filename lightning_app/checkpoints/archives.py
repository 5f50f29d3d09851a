"""Checking the bytes of what ``torch.save`` wrote. It stores a CRC-32 for each record, and never looks at one again."""

import io
import os
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO

from lightning_app.errors import UserError
from lightning_app.locations import as_os_errors, is_remote, version_of
from lightning_app.processes import scratch

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_CHUNK = 1 << 20
# Some file systems keep times to 2 seconds, so a file that is younger could change again without a trace.
_SETTLED_NS = 2_000_000_000

_whole: set[Hashable] = set()


class Damaged(Exception):
    """Holds the cause."""


def is_legacy(file: IO[bytes]) -> bool:
    """Whether ``file`` has the format of torch before 1.6, which is no archive and has no checksums."""
    file.seek(0)
    return _LEGACY_MAGIC in file.read(32)


def pinned_path(descriptor: int, path: Path) -> Path:
    """A path that leads to the open file even after a running job has replaced or deleted ``path``, on Linux."""
    pinned = Path(f"/proc/self/fd/{descriptor}")
    return pinned if sys.platform == "linux" and pinned.exists() else path


def local_copy(file: Path) -> Path:
    """``file`` itself, or the download of a remote one, which can be mapped into memory."""
    if not is_remote(file):
        return file
    try:
        with as_os_errors(file):
            copy = _download(file, version_of(file))
    except OSError as error:
        raise UserError(
            f"{file} cannot be downloaded: {error.strerror or error}. Check the connection, and the room in "
            f"{scratch.location()}."
        ) from None
    return pinned_path(copy.fileno(), Path(str(copy.name)))


@lru_cache(maxsize=1)
def _download(file: Path, version: Hashable) -> IO[bytes]:
    """A command opens its checkpoint several times. On Linux the copy has no name, so no kill leaves it behind."""
    create = tempfile.TemporaryFile if sys.platform == "linux" else tempfile.NamedTemporaryFile
    copy = create(dir=scratch.location())
    with file.open("rb") as source:
        shutil.copyfileobj(source, copy, _CHUNK)
    copy.flush()
    return copy


def check_file(stream: IO[bytes], check_tensors: bool = True) -> None:
    """Raise ``Damaged`` unless the open file, which ``torch.save`` wrote, has its checksums."""
    if check_tensors:
        check_once(stream, partial(check_archive, stream))
    else:
        check_archive(stream, tensors=False)


def check_archive(file: IO[bytes], tensors: bool = True) -> None:
    """Raise ``Damaged`` unless each record has its checksum. Without ``tensors``, those of tensors are left out."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            # torch would map such records as they lie, or pass over them, and give tensors of other numbers.
            if any(r.compress_type or r.compress_size != r.file_size or r.external_attr & 0x10 for r in records):
                raise Damaged("its records are compressed or marked as folders, which torch.save never does")
            if sum(record.file_size for record in records) > file.seek(0, os.SEEK_END):
                raise Damaged("its records are larger than the file")
            if not any(record.CRC for record in records):
                return  # Saved after torch.serialization.set_crc32_options(False).
            for record in records:
                if tensors or "/data/" not in record.filename:
                    _read_through(archive, record)
    except Damaged:
        raise
    except Exception:  # A damaged table of contents can raise nearly anything.
        raise Damaged("it is cut short, or is not a file that torch.save wrote") from None


def _read_through(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> None:
    try:
        with archive.open(record) as stream:
            while stream.read(_CHUNK):
                pass
    except zipfile.BadZipFile:
        raise Damaged("its bytes do not match the checksums that were saved with them") from None


def check_once(file: IO[bytes], check: Callable[[], None]) -> None:
    """Call ``check``, unless ``file`` has passed in this process and has not changed since."""
    status, now = os.fstat(file.fileno()), time.time_ns()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if identity not in _whole:
        check()
        if now - status.st_ctime_ns > _SETTLED_NS:
            _whole.add(identity)


class Section(io.RawIOBase):
    """A stretch of a file, as a file. A shard is a row of archives, one for each piece of a tensor."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
