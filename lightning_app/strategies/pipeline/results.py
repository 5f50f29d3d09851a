"""Merging what the last stage logged and returned for each microbatch, so that every stage can report the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_app.strategies.exact_logging import Entry, Weight, log_exactly
from lightning_app.strategies.records import Additions, add_empty_updates, set_step_value, step_value, without_rows
from lightning_app.strategies.rows import join_rows, map_tensors


class Microresult(NamedTuple):
    output: Any
    entries: list[Entry]
    rows: int
    fraction: float
    """Its part of the weight of this replica's share."""


class _MetricValue(NamedTuple):
    """Stands for a logged torchmetric, whose state stays on the last stage until the ranks sync it."""

    attribute: str
    value: Any


class Report(NamedTuple):
    """A batch's results, on the CPU and ready to be sent."""

    output: Any
    entries: list[Entry]
    additions: Additions


def portable(module: LightningModule, entry: Entry) -> Entry:
    if isinstance(entry.value, Metric):
        attribute = next(name for name, child in module.named_modules() if child is entry.value)
        return entry._replace(value=_MetricValue(attribute, _to_cpu(step_value(entry.value))))
    return entry._replace(value=torch.as_tensor(entry.value).detach().cpu())


def merge(results: Sequence[Microresult], additions: Additions, step: str) -> Report:
    outputs = [_to_cpu(result.output) for result in results]
    output = join_rows(outputs, [result.rows for result in results], squeezed=step == "predict_step")
    if step == "training_step" and output is not None:
        losses = (loss_of(own) * r.fraction for own, r in zip(outputs, results, strict=True) if r.fraction)
        loss = sum(losses, torch.zeros_like(loss_of(output)))
        output = {**output, "loss": loss} if isinstance(output, dict) else loss
    by_name: dict[str, list[tuple[Entry, float]]] = {}
    for result in results:
        for entry in result.entries:
            by_name.setdefault(entry.name, []).append((entry, result.fraction))
    entries = [_merge_entries(parts) for parts in by_name.values()]
    return Report(output, entries, _to_cpu(Additions(additions.lists, without_rows(additions.metrics))))


def replay(module: LightningModule, report: Report, weight: Weight, is_last: bool) -> Any:
    """Log the batch on this stage, and return its output."""
    output, entries, additions = map_tensors(lambda tensor: tensor.to(module.device), report)
    if not is_last:
        add_empty_updates(module, additions.metrics)
        for name, items in additions.lists.items():
            getattr(module, name).extend(items)
    for entry in entries:
        if isinstance(entry.value, _MetricValue):
            metric = module.get_submodule(entry.value.attribute)
            set_step_value(metric, entry.value.value)
            entry = entry._replace(value=metric)
        log_exactly(module, weight._replace(counted=weight.counted and is_last), entry)
    return output


def loss_of(output: Any) -> Tensor:
    return output["loss"] if isinstance(output, dict) else output


def _merge_entries(parts: list[tuple[Entry, float]]) -> Entry:
    first = parts[0][0]
    values = [entry.value for entry, _ in parts]
    weights = [float(entry.options.get("batch_size") or fraction) for entry, fraction in parts]
    if isinstance(first.value, _MetricValue):
        known = all(isinstance(value.value, Tensor) for value in values)
        return first._replace(
            value=first.value._replace(value=_mean([v.value for v in values], weights) if known else None)
        )
    options = first.options
    if options.get("batch_size") is not None:
        options = {**options, "batch_size": sum(entry.options["batch_size"] for entry, _ in parts)}
    reduce: Any = {"sum": torch.sum, "max": torch.max, "min": torch.min}.get(first.reduction)
    return Entry(first.name, reduce(torch.stack(values)) if reduce else _mean(values, weights), options)


def _mean(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    terms = [value * (weight / sum(weights)) for value, weight in zip(values, weights, strict=True) if weight]
    return torch.stack(terms).sum(0) if terms else values[0]


def _to_cpu(nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().cpu(), nested)
