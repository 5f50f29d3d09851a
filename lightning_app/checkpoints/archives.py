"""Checking the bytes of what ``torch.save`` wrote. It stores a CRC-32 for each record, and never looks at one again."""

import os
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Hashable
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from lightning_app.errors import UserError
from lightning_app.locations import as_os_errors, is_remote
from lightning_app.processes import scratch

# Some file systems keep times to 2 seconds, so a file that is younger could change again without a trace.
_SETTLED_NS = 2_000_000_000

_whole: set[Hashable] = set()


class Damaged(Exception):
    """Holds the cause."""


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
            remote: Any = file
            remote.fs.invalidate_cache()
            copy = _download(file, remote.fs.ukey(remote.path))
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
        shutil.copyfileobj(source, copy)
    copy.flush()
    return copy


def check_archive(file: IO[bytes], tensors: bool = True) -> None:
    """Raise ``Damaged`` unless each record has its checksum. Without ``tensors``, those of tensors are left out."""
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            # torch would map such records as they lie, or pass over them, and give tensors of other numbers.
            if any(r.compress_type or r.compress_size != r.file_size or r.external_attr & 0x10 for r in records):
                raise Damaged("its records are compressed or marked as folders, which torch.save never does")
            archive.filelist = [record for record in records if tensors or "/data/" not in record.filename]
            # After torch.serialization.set_crc32_options(False), all checksums are 0.
            if any(record.CRC for record in records) and archive.testzip():
                raise Damaged("its bytes do not match the checksums that were saved with them")
    except Damaged:
        raise
    except Exception:  # A damaged table of contents can raise nearly anything.
        raise Damaged("it is cut short, or is not a file that torch.save wrote") from None


def check_once(file: IO[bytes], check: Callable[[], None]) -> None:
    """Call ``check``, unless ``file`` has passed in this process and has not changed since.

    A command opens its checkpoint several times, and each check reads all of it.
    """
    status, now = os.fstat(file.fileno()), time.time_ns()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if identity not in _whole:
        check()
        if now - status.st_ctime_ns > _SETTLED_NS:
            _whole.add(identity)
