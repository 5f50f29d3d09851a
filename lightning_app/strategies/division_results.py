"""Comparing what a step gave for some samples with what it gave for parts of them."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import MeanMetric, Metric, SumMetric

from lightning_app.parallel.batches.shares import join_rows
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.entries import Entry
from lightning_app.parallel.metric_internals import step_value
from lightning_app.parallel.snapshot import Change, Snapshot, same
from lightning_app.parallel.trees import leaves
from lightning_app.parallel.trials import tolerance_for
from lightning_app.strategies.division_watch import MetricState

LOSS = "the loss"
_ROUNDING = 1e-6  # Of a value near zero.


class Seen(NamedTuple):
    """What one run of the step gave."""

    weight: float
    rows: int
    loss: Tensor | None
    logs: list[Entry]
    totals: dict[str, tuple[Tensor, Tensor | None]]
    """What it added to each ``MeanMetric`` and ``SumMetric``."""
    changes: dict[str, Change]
    losses: list[tuple[float, Tensor]]
    metrics: dict[str, MetricState]
    """The other metrics that it updated."""
    stopped: list[Tensor]
    """The detached scalars that its loss is computed from."""
    logger_calls: list[Any]
    draws: Any
    """Where Python's and NumPy's generators stood afterwards."""
    scalars: list[Any]
    """The single numbers that it returned, besides a training loss."""


def with_step_value(entry: Entry, step: Step) -> Entry:
    """A metric's value for the epoch comes from its states. Its value for the step is merged like any other."""
    if not isinstance(entry.value, Metric):
        return entry
    on_step = step.trains if entry.options.get("on_step") is None else entry.options["on_step"]
    return entry._replace(value=step_value(entry.value) if on_step else None)


def totals_of(state: Snapshot) -> dict[str, tuple[Tensor, Any]]:
    """These metrics are often given a batch's mean, where others are given its samples."""
    totals: dict[str, tuple[Tensor, Tensor | None]] = {}
    for path, metric in state.metrics.items():
        if isinstance(metric, MeanMetric):
            totals[path] = metric.mean_value.clone(), metric.weight.clone()
        elif isinstance(metric, SumMetric):
            totals[path] = metric.sum_value.clone(), None
    return totals


def pooled(whole: Seen, parts: list[Seen]) -> Seen:
    """``whole`` with the cross-entropies that replicas would compute together.

    Those are not the whole's own if a sample's logits depend on other samples, as in a contrastive loss.
    """
    losses = list(whole.losses)
    for index, calls in enumerate(zip(whole.losses, *(part.losses for part in parts), strict=False)):
        (total, value), *own = calls
        mean = _mean([mean.detach() for _, mean in own], [count for count, _ in own])
        if not _matches(mean, value.detach()):
            losses[index] = total, torch.full_like(value, mean)
    return whole._replace(losses=losses)


def differences(whole: Seen, parts: list[Seen], unscaled: list[Seen] | None = None) -> list[str]:
    """The loss, logged values and metrics whose merged parts are not the whole.

    ``unscaled`` are the same parts without a scaled cross-entropy, which tells the values that were scaled.
    """
    found = []
    weights = [part.weight for part in parts]
    if whole.loss is not None and not (
        _matches(_mean([part.loss for part in parts], weights), whole.loss)
        and all(same(part.stopped, whole.stopped, 1e-3) for part in parts)
    ):
        found.append(LOSS)
    for name in dict.fromkeys(entry.name for entry in whole.logs):
        expected, *entries = ([entry for entry in seen.logs if entry.name == name] for seen in (whole, *parts))
        if len(expected) == 1 and all(len(own) <= 1 for own in entries) and _is_number(expected[0].value):
            values = [own[0].value if own else None for own in entries]
            plain = [next((e.value for e in seen.logs if e.name == name), None) for seen in unscaled or parts]
            merged = _merged(
                values, [own[0] if own else expected[0] for own in entries], parts, not same(values, plain)
            )
            if not _matches(merged, expected[0].value):
                found.append(f"the logged value {name}")
    for path, (total, weight) in whole.totals.items():
        added, added_weight = (sum(part.totals[path][i] or 0 for part in parts) for i in (0, 1))
        if (weight is None and not _matches(added, total)) or (
            weight and added_weight and not _matches(added / added_weight, total / weight)
        ):
            found.append(f"the metric {path}")
    for path, state in whole.metrics.items():
        if not state.is_merged_from([part.metrics[path] for part in parts if path in part.metrics]):
            found.append(f"the metric {path}")
    return found


def scalars_in(output: Any, step: Step) -> list[Any]:
    if step.trains:
        output = {key: value for key, value in output.items() if key != "loss"} if isinstance(output, dict) else None
    found = leaves(output, lambda item: isinstance(item, Real) or (isinstance(item, Tensor) and not item.ndim))
    return [item.detach().cpu() if isinstance(item, Tensor) else item for item in found]


def returned(whole: Seen, parts: list[Seen]) -> list[str]:
    """Whether a pipeline would give a batch-end hook other numbers than the whole returns, such as a mean of counts."""
    if any(len(part.scalars) != len(whole.scalars) for part in parts):
        return []  # A list with a number for each sample.
    joined = join_rows([dict(enumerate(part.scalars)) for part in parts], [part.rows for part in parts])
    is_right = all(_matches(float(joined[index]), value * 1.0) for index, value in enumerate(whole.scalars))
    return [] if is_right else ["a number that it returns"]


def kept(whole: Seen, parts: list[Seen]) -> list[str]:
    """The lists and totals that the step fills from its samples. Each replica would have only its own."""
    found = [
        f"self.{path}"
        for path, change in whole.changes.items()
        if _is_kept(change, [part.changes.get(path) for part in parts])
    ]
    expected, first = (leaves(seen.logger_calls, _is_number) for seen in (whole, parts[0]))  # Only rank 0 writes.
    return found + ["what it gives to the logger"] * (not same(first, expected, 1e-4))


def _is_kept(whole: Change, parts: list[Change | None]) -> bool:
    if all(is_alike(whole, part) for part in parts):
        return False
    after, before, first = whole.after, whole.before, parts[0]
    if not (isinstance(after, Tensor) and after.ndim and whole.target is None):
        return accumulates(whole)
    if isinstance(before, Tensor) and before.ndim and len(before) < len(after) and same(after[: len(before)], before):
        return True
    # A tensor with a row for each sample is rightly a replica's own. So is a copy of the first few, for a plot.
    has_rows = any(part and getattr(part.after, "shape", None) != after.shape for part in parts)
    return not before.numel() if has_rows and isinstance(before, Tensor) else not (has_rows or is_alike(whole, first))


def is_alike(one: Change, other: Change | None) -> bool:
    return other is not None and same(one.after, other.after, 1e-4)


def accumulates(change: Change) -> bool:
    """A tensor with a row for each sample, such as a carried state or a copy for a plot, is rightly a replica's own."""
    if (
        isinstance(change.after, Tensor)
        and change.target is None
        and change.after.ndim
        and isinstance(change.before, Tensor | None)
    ):
        return change.before is not None and (change.before.shape == change.after.shape or not change.before.numel())
    return not isinstance(change.target, torch.Generator) and (
        change.target is not None or not isinstance(change.after, Tensor | tuple) or _is_number(change.after)
    )


def _merged(values: list[Any], entries: list[Entry], parts: list[Seen], is_weighed: bool) -> Any:
    reduction = entries[0].options.get("reduce_fx", "mean")
    reduce: Any = {"sum": sum, "max": max, "min": min}.get(str(getattr(reduction, "__name__", reduction)).lower())
    if reduce:
        return reduce([float(value) for value in values if value is not None] or [float("nan")])
    stated = [entry.options.get("batch_size") for entry in entries]
    by_size = None not in stated and stated != [part.rows for part in parts] and len(set(map(float, stated))) > 1  # type: ignore[arg-type]
    return _mean(
        values, [float(size or 0) for size in stated] if by_size and not is_weighed else [part.weight for part in parts]
    )


def _mean(values: list[Any], weights: list[float]) -> float:
    pairs = [
        (float(value), weight) for value, weight in zip(values, weights, strict=True) if value is not None and weight
    ]
    return (
        sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs) if pairs else float("nan")
    )


def _matches(found: Any, expected: Any) -> bool:
    expected = torch.as_tensor(expected)
    limit = tolerance_for(expected) * abs(float(expected)) + _ROUNDING
    return not expected.isfinite() or abs(float(found) - float(expected)) <= limit


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
