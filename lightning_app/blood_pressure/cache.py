"""Prepared windows on disk, written once and memory-mapped by every process.

An entry is a folder: ``inputs.f32`` (the usable windows), ``index.bin`` (a row for every window), ``copies.bin``
(the windows that overlap) and ``about.json``.
"""

import hashlib
import json
import mmap
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from lightning_app.blood_pressure.quality import REASONS
from lightning_app.blood_pressure.recordings import DEMOGRAPHICS
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.errors import UserError
from lightning_app.files import file_state, partial_path

# Raise it whenever the same files and settings would give other windows: it is part of every entry's name, so
# an entry of another version is neither served nor touched.
VERSION = 3
INDEX = np.dtype(
    [
        *[("record", "<i4"), ("start_s", "<f8"), ("sbp", "<f4"), ("dbp", "<f4"), ("digest", "<i8"), ("rejected", "u1")],
        *[("heart_rate", "<f4"), ("quality", "<f4"), ("reading", "<i8")],
    ]
)
# Two usable windows that show the same moment, which is `shift_s` later by the second's record than by the first's.
COPY = np.dtype([("first", "<i8"), ("second", "<i8"), ("shift_s", "<f8")])
INPUTS_FILE, INDEX_FILE, COPIES_FILE, ABOUT_FILE = "inputs.f32", "index.bin", "copies.bin", "about.json"
RESIDENT_BYTES = 256 << 20


class PreparedWindows:
    """A finished entry.

    Attributes:
        preparation: What was done to the signals.
        records: A row for each record: ``record``, ``subject`` (or None), and if known demographics and ``started``.
        skipped: A line for each file or record that could not be used.
        notes: What a reader of the results should know about these data.
        copies: An array of ``COPY``.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / ABOUT_FILE).read_text(encoding="utf-8"))
        self.preparation = Preparation(**about["preparation"])
        self.records = pd.DataFrame(about["records"])
        self.skipped: list[str] = about["skipped"]
        self.notes: list[str] = about["notes"]
        self.counts: dict[str, int] = about["counts"]
        self.copies = np.fromfile(folder / COPIES_FILE, COPY)
        self.shape = (self.counts[""], self.preparation.channels, self.preparation.samples)
        sizes = {INPUTS_FILE: 4 * np.prod(self.shape), INDEX_FILE: INDEX.itemsize * sum(self.counts.values())}
        if about["version"] != VERSION or any((folder / name).stat().st_size != sizes[name] for name in sizes):
            raise ValueError(f"{folder} is damaged")
        # Mapped now, so that this run keeps its data even if another replaces the entry.
        self._inputs, self._index = _map(folder / INPUTS_FILE), _map(folder / INDEX_FILE)

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader's worker maps the file again; it is not sent a copy.
        return type(self), (self.folder,)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Copy the given usable windows into a (rows, channels, time) array."""
        inputs = np.ndarray(self.shape, "<f4", self._inputs)
        if len(self._inputs) <= RESIDENT_BYTES or not hasattr(mmap, "MADV_DONTNEED"):
            return inputs[rows]
        # The kernel maps many pages around each one that is read, and counts them as this process's. They are handed
        # back as we go, and stay in its file cache for as long as there is room.
        batch = np.empty((len(rows), *self.shape[1:]), np.float32)
        for first in range(0, len(rows), 64):
            batch[first : first + 64] = inputs[rows[first : first + 64]]
            self._inputs.madvise(mmap.MADV_DONTNEED)
        return batch

    def table(self, with_rejected: bool = False) -> pd.DataFrame:
        """A row for each window, with names as categories. A record with no known subject is its own subject."""
        index = self._columns(with_rejected, *(key for key in INDEX.names or () if key != "reading"))
        names = {"record": self.records["record"], "subject": self.records["subject"].fillna(self.records["record"])}
        columns: dict[str, Any] = {key: pd.Categorical(values)[index["record"]] for key, values in names.items()}
        columns |= {key: index[key] for key in ("start_s", "sbp", "dbp", "digest")}
        for key in DEMOGRAPHICS:
            if key in self.records:
                columns[key] = self.records[key].to_numpy(np.float32)[index["record"]]
        columns |= {key: index[key] for key in ("heart_rate", "quality")}
        if with_rejected:
            columns["rejected"] = pd.Categorical.from_codes(index["rejected"], REASONS)
        return pd.DataFrame(columns, copy=False)

    def readings(self) -> np.ndarray:
        """What labels each usable window, as in ``Windows.reading``."""
        return self._columns(False, "reading")["reading"]

    def _columns(self, with_rejected: bool, *keys: str) -> dict[str, np.ndarray]:
        """Copy some columns out of the index, and hand its pages back, so that it is in memory only once."""
        index = np.frombuffer(self._index, INDEX)
        rows = (index["rejected"] == 0) | with_rejected
        columns = {key: index[key][rows] for key in keys}
        if hasattr(mmap, "MADV_DONTNEED"):
            self._index.madvise(mmap.MADV_DONTNEED)
        return columns


def cached(cache_dir: Path, settings: Any, files: Iterable[Path], write: Callable[[Path], None]) -> PreparedWindows:
    """The entry for these settings and files, which ``write`` fills in first if there is none.

    A lock makes a second process wait for the first. An entry gets its name only when it is complete, so a killed run
    leaves nothing that could be mistaken for one.
    """
    family = f"v{VERSION}-{_hash(settings)}"
    states = [(path, file_state(path)) for path in files]
    folder = cache_dir / f"{family}-{_hash(states)}"
    try:
        cache_dir.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(cache_dir / f"{family}.lock"):
            try:
                return PreparedWindows(folder)
            except (OSError, ValueError, KeyError):
                pass  # Missing or damaged.
            # Entries for earlier states of the same files, and what killed runs left.
            for stale in cache_dir.glob(f"*{family}-*"):
                shutil.rmtree(stale, ignore_errors=True)
            partial = partial_path(folder)
            try:
                partial.mkdir()
                write(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return PreparedWindows(folder)
    except OSError as error:
        raise UserError(
            f"Cannot write prepared windows to {cache_dir}: {error.strerror or error}. Set --data.cache_dir to a "
            "writable folder with enough room."
        ) from error


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]
