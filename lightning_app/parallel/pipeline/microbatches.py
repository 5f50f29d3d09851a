"""Dividing a replica's share into the microbatches that pass through a pipeline."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_app.parallel.batch.shares import Share
from lightning_app.parallel.batch.step import Step
from lightning_app.parallel.layout import Layout

_FOR_EACH_RANK = 4


class Microbatch(NamedTuple):
    data: Any
    rows: int
    fraction: float
    """Its part of the weight of this replica's share."""


def divide(
    batch: Any, step: Step, layout: Layout, weigh: Callable[[Any], float] | None, least: int = 1
) -> list[Microbatch] | None:
    """None if the batch cannot be cut. A short batch leaves the last microbatches empty.

    Args:
        batch: This replica's share.
        step: Its step.
        layout: A pipeline's layout.
        weigh: Says what a microbatch counts for, if not its samples.
        least: The fewest samples in a microbatch, unless their number was chosen.
    """
    if not (rows := step.form.rows(batch)):
        return None
    count, filled = count_microbatches(rows, step.share.total, layout, least)
    if rows < filled:
        return None
    shares = [Share.of(rows, index, filled) for index in range(filled)]
    parts = [step.form.take(batch, part) for part in shares]
    weights = [weigh(part) for part in parts] if weigh else [float(part.rows) for part in shares]
    total = sum(weights) or 1.0
    result = [Microbatch(data, part.rows, w / total) for data, part, w in zip(parts, shares, weights, strict=True)]
    return result + [Microbatch(None, 0, 0.0)] * (count - filled)


def count_microbatches(rows: int, total: int, layout: Layout, least: int) -> tuple[int, int]:
    """How many a share of ``rows`` out of ``total`` samples makes, and how many of those get any samples."""
    assert layout.pipeline is not None
    most = fewest = rows
    if layout.sharding:  # Replicas that share weights gather them together, so they run equally many microbatches.
        most, fewest = -(-total // layout.replicas), max(total // layout.replicas, 1)
    ranks, chosen = layout.pipeline_ranks, layout.pipeline.microbatches
    count = chosen or ranks * min(max(most // (ranks * least), 1), _FOR_EACH_RANK)
    return count, min(count, fewest if chosen else max(fewest // least, 1))
