"""Merging what the last stage logged and returned for each microbatch, so that every stage can report the batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_app.parallel.batch.shares import join_rows
from lightning_app.parallel.batch.step import returned_loss
from lightning_app.parallel.entries import Entry, LoggedMetric
from lightning_app.parallel.metric_internals import step_value
from lightning_app.parallel.metric_snapshot import MetricUpdates
from lightning_app.parallel.trees import map_tensors, tensors_in


class Microresult(NamedTuple):
    output: Any
    rows: int
    fraction: float
    """Its part of the weight of this replica's share."""


class Report(NamedTuple):
    """A batch's results, on the CPU and ready to be sent."""

    output: Any
    metrics: MetricUpdates


def frozen(module: LightningModule, entry: Entry) -> Entry:
    """``entry`` with a torchmetric's value for this microbatch, which the next one would replace."""
    names = (name for name, child in module.named_modules() if child is entry.value)
    if isinstance(entry.value, Metric) and (attribute := next(names, None)):
        return entry._replace(value=LoggedMetric(attribute, step_value(entry.value)))
    return entry


def merge(results: Sequence[Microresult], metrics: MetricUpdates, step: str) -> Report:
    outputs = [map_tensors(Tensor.detach, result.output) for result in results]
    rows, predicts = [result.rows for result in results], step == "predict_step"
    output = join_rows(outputs, rows, squeezed=predicts)
    if step == "training_step" and output is not None:
        losses = (returned_loss(own) * r.fraction for own, r in zip(outputs, results, strict=True) if r.fraction)
        loss = sum(losses, torch.zeros_like(returned_loss(output)))
        output = {**output, "loss": loss} if isinstance(output, dict) else loss
    output, metrics = _to_cpu((output, metrics))
    return Report(output, metrics)


def output_of(report: Report, device: torch.device, trains: bool) -> Any:
    output = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), report.output)
    if not trains:
        return output
    with torch.enable_grad():  # Lightning goes on to call its backward method.
        loss = returned_loss(output).requires_grad_().clone()
    return {**output, "loss": loss} if isinstance(output, dict) else loss


def _to_cpu(nested: Any) -> Any:
    """A device makes its copies in order, so it is enough to wait for one more."""
    copies = map_tensors(lambda tensor: tensor.detach().to("cpu", non_blocking=True), nested)
    for device in {tensor.device for tensor in tensors_in(nested) if not tensor.is_cpu}:
        torch.zeros(1, device=device).cpu()
    return copies
