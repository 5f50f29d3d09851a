"""Dividing a batch's samples, and putting the parts together again. A batch may be nested in any usual way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_app.parallel.trees import leaves, map_leaves


class Share(NamedTuple):
    """The samples ``start`` to ``stop`` of a batch of ``total``."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, total: int, part: int, parts: int) -> "Share":
        """One of ``parts`` consecutive shares. The first ones take one sample more where the batch does not divide."""
        size, extra = divmod(total, parts)
        start = part * size + min(part, extra)
        return cls(start, start + size + (part < extra), total)

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)


def share_sizes(total: int, parts: int) -> tuple[int, ...]:
    return tuple(Share.of(total, part, parts).rows for part in range(parts))


def count_rows(batch: Any) -> int | None:
    """The length of the batch's first array, or else of its first list of plain values."""
    found = leaves(batch, _is_array) or leaves(batch, _is_plain_list)
    return len(found[0]) if found else None


def take_rows(batch: Any, share: Share) -> Any:
    """Cut everything in ``batch`` that has a row for each sample down to ``share``."""
    if share.rows == share.total:
        return batch
    return map_leaves(lambda leaf: leaf[share.span], batch, is_leaf=lambda item: _has_rows(item, share.total))


def join_rows(parts: Sequence[Any], rows: Sequence[int], squeezed: bool = False) -> Any:
    """The inverse of ``take_rows``, for parts of ``rows`` rows each.

    A float or scalar tensor is taken to be a mean. With ``squeezed``, such a tensor may also be the value of a part's
    only sample. Anything else that has no row for each sample is taken from the first part.
    """

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], float):
            return leaves[0] if len(set(leaves)) == 1 else float(np.average(leaves, weights=rows))
        if not isinstance(leaves[0], Tensor | np.ndarray):
            return type(leaves[0])(item for leaf in leaves for item in leaf)
        dimensions = max(leaf.ndim for leaf in leaves)
        if dimensions == 0 and squeezed and max(rows) == 1:
            return torch.stack(leaves)
        if dimensions == 0:
            return sum(leaf * count for leaf, count in zip(leaves, rows, strict=True)) / sum(rows)
        # A share of one sample loses its batch dimension to squeeze().
        leaves = tuple(leaf if leaf.ndim == dimensions else leaf[None] for leaf in leaves)
        if len({leaf.shape[1:] for leaf in leaves}) > 1:
            return [row for leaf in leaves for row in leaf]  # Each share was padded to a length of its own.
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) else np.concatenate(leaves)

    if len(parts) == 1:
        return parts[0]
    return map_leaves(join, *parts, is_leaf=lambda x: isinstance(x, Tensor | float) or _has_rows(x, rows[0], True))


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.ndim > 0


def _is_plain_list(item: Any) -> bool:
    return type(item) in (list, tuple) and len(item) > 0 and all(isinstance(x, str | bytes | int | float) for x in item)


def _has_rows(item: Any, rows: int, any_array: bool = False) -> bool:
    if _is_array(item):
        return any_array or len(item) == rows
    if type(item) not in (list, tuple) or len(item) != rows:
        return False
    # A list as long as the batch is either its fields, [inputs, labels], or its samples, such as ragged sequences.
    return _is_plain_list(item) or not any(count_rows(entry) == rows for entry in item) or _is_ragged(item)


def _is_ragged(items: Sequence[Any]) -> bool:
    """Whether ``items`` are arrays of one kind that differ in length, as no two fields of a batch do."""
    kinds = {(item.dtype, item.shape[1:]) if _is_array(item) else None for item in items}
    return len(kinds) == 1 and None not in kinds and len({len(item) for item in items}) > 1
