"""``self.log`` and torchmetrics with the values of one process, although a step sees only some of the rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_app.strategies import internals

_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


class Entry(NamedTuple):
    """One call of ``self.log``."""

    name: str
    value: Any
    options: dict[str, Any]

    @property
    def reduction(self) -> str:
        function = self.options.get("reduce_fx", "mean")
        name = function.lower() if isinstance(function, str) else getattr(function, "__name__", "")
        return "mean" if name == "avg" else name


class Weight(NamedTuple):
    """What a rank's part of a batch counts for."""

    scale: float
    """Its fraction of the batch times the number of replicas, so that a mean over ranks is the batch's mean."""
    total_rows: int
    counted: bool
    """False for a filler row, and for a pipeline stage that only repeats what the last stage logged."""


@contextmanager
def diverted_log(module: LightningModule, receive: Callable[[Entry], None]) -> Iterator[None]:
    """Inside the block, this module's ``log`` and ``log_dict`` go to ``receive``."""

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        receive(Entry(name, value, {**dict(zip(_LOG_OPTIONS, args, strict=False)), **options}))

    vars(module)["log"] = log
    try:
        yield
    finally:
        del vars(module)["log"]


def log_exactly(module: LightningModule, weight: Weight, entry: Entry) -> None:
    """Log ``entry`` so that Lightning's reduction over ranks and steps gives the value of one process."""
    name, value, options = entry
    if isinstance(value, Tensor | int | float) and not options.get("rank_zero_only"):
        options = {**options, "sync_dist": True}
        value = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value), device=module.device)
        if value.dtype != torch.float64:
            value = value.float()
        if entry.reduction == "mean":
            scale, options["batch_size"] = _mean_weight(weight, options.get("batch_size"))
            value = value * scale if scale else torch.zeros_like(value)
            if value.ndim == 0 and internals.add_to_epoch_value(module, name, value, options["batch_size"]):
                return
        elif entry.reduction == "sum" and not weight.counted:
            value = torch.zeros_like(value)
    type(module).log(module, name, value, **options)


def _mean_weight(weight: Weight, stated: Any) -> tuple[float, int]:
    """The factor for this rank's value, and the size of the global batch, which is the same on every rank."""
    if stated is None:
        return weight.scale, weight.total_rows
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return 1.0, stated
    own = float(stated) if weight.counted else 0.0
    total = torch.tensor(own, dtype=torch.float64)
    dist.all_reduce(total)
    return own * dist.get_world_size() / (total.item() or 1.0), round(total.item())
