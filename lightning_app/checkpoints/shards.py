"""The shards of a folder checkpoint: opening them safely, checking them, and reading from them."""

import io
import math
import os
import pickle
import pickletools
import warnings
import weakref
import zlib
from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from lightning_app.checkpoints.archives import Damaged, check_archive, check_once, pinned_path
from lightning_app.locations import is_remote
from lightning_app.parallel.torch_internals import PICKLED_IN_FOLDER_METADATA, FsspecReader

METADATA = ".metadata"
_MOST_HELD_OPEN = 128  # well below the usual limit of 1,024 open files


class Shards:
    """A ``tensors-ID`` folder. Its files are held open, so they stay readable when a running job saves again.

    Args:
        folder: Where the shards are.
        checksum: The CRC-32 that the metadata must have. Some folders of format 1 have none.

    Raises:
        Damaged: If the metadata cannot be right, or a shard is missing or cut short.
    """

    def __init__(self, folder: Path, checksum: int | None = None) -> None:
        self.folder = folder
        self._pieces: dict[str, list[tuple[int, int]]] = defaultdict(list)
        try:
            raw = (folder / METADATA).read_bytes()
            _ensure(checksum in (None, zlib.crc32(raw)))
            self._metadata = _unpickle(raw, verified=checksum is not None)
            tensors: dict[str, Any] = self._metadata.state_dict_metadata
            self._forms = {key: (stored.size, stored.properties.dtype) for key, stored in tensors.items()}
            for piece in self._metadata.storage_data.values():
                _ensure(Path(piece.relative_path).name == piece.relative_path)
                self._pieces[piece.relative_path].append((piece.offset, piece.length))
            if checksum is None:
                self._check_unverified_metadata()
        except Exception:  # A damaged pickle can raise nearly anything.
            raise Damaged(f"{folder.name}/{METADATA} is missing or cannot be read") from None
        self._paths = {name: self._open(name, hold=n < _MOST_HELD_OPEN) for n, name in enumerate(self._pieces)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Shards":
        return self  # A copy would not keep the files open.

    def require(self, key: str, placeholder: Tensor) -> None:
        """Raise ``Damaged`` unless the shards hold a tensor like ``placeholder`` under ``key``."""
        if self._forms.get(key) != (placeholder.shape, placeholder.dtype):
            raise Damaged(f"its shards do not hold {key} with the shape {tuple(placeholder.shape)}")

    def check_bytes(self) -> None:
        """Raise ``Damaged`` unless each piece of each shard has its checksums."""
        for name, pieces in self._pieces.items():
            try:
                with self._paths[name].open("rb") as file:
                    check = partial(_check_pieces, file, pieces)
                    check() if is_remote(self.folder) else check_once(file, check)
            except (Damaged, OSError):
                raise Damaged(f"the bytes of the shard {name} do not match their checksums") from None

    def load(self, targets: dict[str, Tensor]) -> None:
        """Fill each of ``targets`` with its part of the tensor that is stored under its key."""
        is_local = not is_remote(self.folder)
        reader: Any = dcp.FileSystemReader(self.folder) if is_local else FsspecReader(str(self.folder))
        reader.read_metadata = lambda *args, **kwargs: self._with_open_paths if is_local else self._metadata
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(targets, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException:
            raise Damaged("a shard cannot be read") from None

    @cached_property
    def _with_open_paths(self) -> dcp.Metadata:
        places = {
            index: replace(piece, relative_path=str(self._paths[piece.relative_path].absolute()))
            for index, piece in self._metadata.storage_data.items()
        }
        return replace(self._metadata, storage_data=places)

    def _open(self, name: str, hold: bool) -> Path:
        path = self.folder / name
        if not path.is_file():
            raise Damaged(f"the shard {name} is missing")
        try:
            if hold and not is_remote(path):
                descriptor = os.open(path, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                path = pinned_path(descriptor, path)
            if path.stat().st_size < max(map(sum, self._pieces[name])):
                raise Damaged(f"the shard {name} is cut short")
        except OSError as error:
            raise Damaged(f"the shard {name} cannot be read ({error.strerror})") from None
        return path

    def _check_unverified_metadata(self) -> None:
        """``dcp.load`` would leave a gap unfilled. Folders without a checksum divide their tensors by rows only."""
        for pieces in self._pieces.values():
            _ensure_contiguous(pieces)
        for stored in cast(dict[str, Any], self._metadata.state_dict_metadata).values():
            chunks = [chunk for chunk in stored.chunks if math.prod(chunk.sizes)]
            _ensure(sum(math.prod(chunk.sizes) for chunk in chunks) == math.prod(stored.size))
            _ensure(all(chunk.sizes[1:] == stored.size[1:] and not any(chunk.offsets[1:]) for chunk in chunks))
            _ensure_contiguous([(chunk.offsets[0], chunk.sizes[0]) for chunk in chunks if chunk.sizes])


def checksum_of_complete(folder: Path) -> int:
    """The checksum of the metadata of shards that have just been written. Raises ``Damaged`` if one is not there."""
    try:
        checksum = zlib.crc32((folder / METADATA).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{folder.name}/{METADATA} is missing") from None
    Shards(folder, checksum)
    return checksum


def _ensure(condition: bool) -> None:
    if not condition:
        raise ValueError


def _ensure_contiguous(spans: list[tuple[int, int]]) -> None:
    end = 0
    for start, length in sorted(spans):
        _ensure(start == end)
        end += length


def _check_pieces(file: IO[bytes], pieces: list[tuple[int, int]]) -> None:
    """A shard is a row of archives, one for each piece of a tensor. ``dcp.load`` holds one at a time too."""
    for start, length in pieces:
        file.seek(start)
        check_archive(io.BytesIO(file.read(length)))


def _unpickle(raw: bytes, verified: bool) -> dcp.Metadata:
    # One wrong byte can ask the unpickler for a memo of gigabytes.
    for operation, argument, _ in [] if verified else pickletools.genops(raw):
        _ensure(not operation.name.endswith("PUT") or cast(int, argument) <= len(raw))
    return _MetadataUnpickler(io.BytesIO(raw)).load()


class _MetadataUnpickler(pickle.Unpickler):
    """Admits the record types of torch's ``.metadata`` file, which torch itself reads with a plain ``pickle.load``."""

    _RECORDS = "torch.distributed.checkpoint.metadata"
    _OTHERS = (
        ("torch", "Size"),
        *PICKLED_IN_FOLDER_METADATA,
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        if module in (self._RECORDS, "torch") or (module, name) in self._OTHERS:
            found = super().find_class(module, name) if "." not in name else None
            record = isinstance(found, type) and found.__module__ == self._RECORDS
            if record or isinstance(found, torch.dtype) or (module, name) in self._OTHERS:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in checkpoint metadata")
