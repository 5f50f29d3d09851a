"""Paths that may be URLs. A remote one has the methods of a ``Path``, and raises where it is taken for a local one."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_app.errors import UserError

Location = str | os.PathLike[str]


def is_url(value: Location) -> bool:
    """``Path`` turns the two slashes of a URL into one."""
    return re.match(r"(\w+::)*[a-zA-Z][\w+]+:/", str(value)) is not None


def location(value: Location) -> Path:
    """A local path, or a URL of any file system that fsspec knows."""
    text = str(value)
    if not is_url(text):
        return Path(text).expanduser()
    if text.startswith("file:"):
        return Path(text.removeprefix("file:").removeprefix("//")).expanduser()
    if "://" not in text:
        raise UserError(f"{text} is a URL that pathlib.Path has changed. Pass the URL as a string.")
    from upath import UPath

    try:
        path: Any = UPath(text)
        path.fs.invalidate_cache()  # Another process may have written there.
        path.exists()
    except Exception as error:  # Each file system's library has errors of its own.
        raise UserError(
            f"{text} cannot be reached: {error}. Check the URL and the credentials, and install fsspec's package for "
            "it, such as s3fs or gcsfs."
        ) from None
    return path


def local_path(value: Location, option: str) -> Path:
    """For an ``option`` that cannot serve a URL."""
    if is_url(value) and not str(value).startswith("file:"):
        raise UserError(f"{option} must be a path on this machine, and {value} is a URL. Use a local or mounted one.")
    return location(value)


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


@contextmanager
def as_os_errors(path: Path) -> Iterator[None]:
    """What a remote file system raises, such as for a lost connection, becomes an ``OSError``."""
    try:
        yield
    except (OSError, UserError):
        raise
    except Exception as error:
        if is_remote(path):
            raise OSError(0, str(error), str(path)) from error
        raise


def make_folder(path: Path) -> None:
    """An object store would also create the bucket of a mistyped URL."""
    if not is_remote(path) or path.with_segments(path.anchor).exists():  # type: ignore[attr-defined]
        path.mkdir(parents=True, exist_ok=True)


def move(source: Any, target: Any) -> None:
    """Rename a file or folder. An object store copies each file, which appears whole or not at all."""
    if is_remote(source):
        source.fs.mv(source.path, target.path, recursive=source.is_dir())
    else:
        source.replace(target)


def remove(path: Any) -> None:
    """Delete a file or a folder, if it is there."""
    if is_remote(path):
        if path.exists():
            path.fs.rm(path.path, recursive=True)
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
