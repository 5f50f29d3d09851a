"""Checksums of batches, by which ranks can tell whether they have loaded the same samples."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_app.parallel.trees import children


def fingerprint(batch: Any) -> int:
    """A checksum of a batch's arrays. Its other values count only if it has none, since they may be times or IDs."""
    leaves, checksum = list(_leaves(batch, depth=8)), 0
    for leaf in [leaf for leaf in leaves if isinstance(leaf, np.ndarray)] or leaves:
        checksum = zlib.crc32(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode(), checksum)
    return checksum


def _leaves(item: Any, depth: int) -> Iterator[Any]:
    if isinstance(item, Tensor):
        dense = item.detach() if item.layout == torch.strided and not item.is_nested else _stored_values(item)
        yield (
            dense.cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        )
    elif isinstance(item, str | PurePath):
        yield PurePath(item).name  # Machines may keep the same file in different folders.
    elif isinstance(item, bytes | int | float | np.generic) or (isinstance(item, np.ndarray) and item.dtype != object):
        yield item
    elif depth:
        contents = children(item) or getattr(item, "__dict__", {})
        # Keys that came from a set have another order in each process.
        for key in sorted(contents, key=str) if isinstance(item, Mapping) else contents:
            yield from _leaves(contents[key], depth - 1)


def _stored_values(tensor: Tensor) -> Tensor:
    return (tensor.coalesce() if tensor.is_sparse else tensor).values().detach()
