"""What a step leaves behind in its module: torchmetrics states, counters, and items appended to lists."""

import copy
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics import Metric

from lightning_app.parallel.metric_internals import set_update_count
from lightning_app.parallel.trees import map_tensors, tensors_in


class Additions(NamedTuple):
    lists: dict[str, list[Any]]
    """The items appended to each list attribute of the module, such as ``self.outputs``."""
    metrics: dict[str, dict[str, list[Any]]]
    """For each metric that was updated, the items appended to each of its list states."""


class Records:
    """A snapshot of a module's records, to find what a step adds to them and to take that back."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.lengths = {name: len(value) for name, value in vars(module).items() if type(value) is list}
        self.counters = {name: copy.deepcopy(value) for name, value in vars(module).items() if _is_counter(name, value)}
        self.metrics = {name: child for name, child in module.named_modules() if isinstance(child, Metric)}
        self.counts = {name: metric.update_count for name, metric in self.metrics.items()}
        self.states = {
            name: {key: len(s) if isinstance(s, list) else s.clone() for key, s in metric.metric_state.items()}
            for name, metric in self.metrics.items()
        }

    def additions(self) -> Additions:
        lists = {name: getattr(self.module, name)[length:] for name, length in self.lengths.items()}
        metrics = {
            name: {key: getattr(metric, key)[old:] for key, old in self.states[name].items() if isinstance(old, int)}
            for name, metric in self.metrics.items()
            if metric.update_count > self.counts[name]
        }
        return Additions({name: items for name, items in lists.items() if items}, metrics)

    def undo(self) -> None:
        vars(self.module).update(copy.deepcopy(self.counters))
        for name, length in self.lengths.items():
            del getattr(self.module, name)[length:]
        for name, metric in self.metrics.items():
            set_update_count(metric, self.counts[name])
            for key, old in self.states[name].items():
                setattr(metric, key, getattr(metric, key)[:old] if isinstance(old, int) else old.clone())

    def undo_filler(self) -> None:
        """Take a filler row back. Zero-row tensors stay, so that ``torch.cat`` of a rank's list still works."""
        lists, metrics = self.additions()
        self.undo()
        for name, items in lists.items():
            getattr(self.module, name).extend(without_rows(item) for item in items if _all_rows(item))
        add_empty_updates(self.module, metrics)


def without_rows(nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().reshape(-1, *tensor.shape[1:])[:0].clone(), nested)


def add_empty_updates(module: LightningModule, metrics: dict[str, dict[str, list[Any]]]) -> None:
    """Mark metrics as updated with no samples. To sync a list state, all ranks need entries of one type and number."""
    for name, states in metrics.items():
        metric = module.get_submodule(name)
        assert isinstance(metric, Metric)
        set_update_count(metric, metric.update_count + 1)
        for key, items in states.items():
            getattr(metric, key).extend(without_rows(items))


def _all_rows(item: Any) -> bool:
    tensors: list[Tensor] = tensors_in(item)
    return bool(tensors) and all(tensor.ndim for tensor in tensors)


def _is_counter(name: str, value: Any) -> bool:
    number = isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad
    return number or (type(value) in (int, float) and not name.startswith("_"))
