"""Safetensors files. The format has no checksum, so those that this package writes have one in their metadata."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor

from lightning_app.checkpoints.archives import Damaged
from lightning_app.checkpoints.folder import InFolder, load_whole
from lightning_app.errors import UserError

_CHECKSUM = "lightning_app_crc32"


def write_safetensors(weights: Mapping[str, Any], metadata: Mapping[str, str], file: BinaryIO) -> None:
    """The library needs all tensors at once and refuses tied ones, so it supplies only the names of the dtypes."""
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor | InFolder)]:
        raise UserError(f"safetensors holds only tensors, and {others[0]} is not one. Export to .pth instead.")
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # which keeps every tensor aligned
    table: dict[str, Any] = {"__metadata__": {**metadata, _CHECKSUM: _checksum(map(weights.get, names))}}
    end = 0
    for name in names:
        dtype, shape = weights[name].dtype, weights[name].shape
        entry = json.loads(safetensors.torch.save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]
        start, end = end, end + shape.numel() * dtype.itemsize
        table[name] = entry | {"shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    for name in names:
        file.write(bytes_of(weights[name]))


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """Raises ``Damaged`` if the file has a checksum, and its tensors do not match that."""
    with safetensors.safe_open(path, "pt") as file:
        checksum = (file.metadata() or {}).get(_CHECKSUM)
    if checksum is not None:
        with path.open("rb") as stream:
            stream.seek(int.from_bytes(stream.read(8), "little"), 1)
            found = 0
            while chunk := stream.read(1 << 20):
                found = zlib.crc32(chunk, found)
        if str(found) != checksum:
            raise Damaged(f"its tensors do not match the checksum {_CHECKSUM} in its metadata")
    return safetensors.torch.load_file(path)


def bytes_of(stored: Tensor | InFolder) -> memoryview:
    tensor = load_whole(stored).detach().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _checksum(tensors: Iterable[Any]) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return str(checksum)
