"""Dividing a replica's share into the microbatches that pass through a pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_app.parallel.batches.shares import Share, take_rows
from lightning_app.parallel.layout import Layout

_FOR_EACH_RANK = 4


class Microbatch(NamedTuple):
    data: Any
    rows: int
    fraction: float
    """Its part of the weight of this replica's share."""


def divide(batch: Any, share: Share, layout: Layout, weigh: Callable[[Any], float] | None) -> list[Microbatch]:
    """``weigh`` says what a microbatch counts for, if not its samples. A short batch leaves the last ones empty."""
    assert layout.pipeline is not None
    rows = most = fewest = max(share.rows, 1)
    if layout.sharding:  # Replicas that share weights gather them together, so they run equally many microbatches.
        most, fewest = -(-share.total // layout.replicas), max(share.total // layout.replicas, 1)
    ranks = layout.pipeline_ranks
    count = layout.pipeline.microbatches or ranks * min(max(most // ranks, 1), _FOR_EACH_RANK)
    shares = [Share.of(rows, index, min(count, fewest)) for index in range(min(count, fewest))]
    parts = [take_rows(batch, part) for part in shares]
    weights = [weigh(part) for part in parts] if weigh else [float(part.rows) for part in shares]
    total = sum(weights) or 1.0
    filled = [Microbatch(data, part.rows, w / total) for data, part, w in zip(parts, shares, weights, strict=True)]
    return filled + [Microbatch(None, 0, 0.0)] * (count - len(filled))
