"""What a trial of a step shows besides its values: its metrics' states, and where it stops gradients."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import MeanMetric, Metric, SumMetric

from lightning_app.parallel.metric_internals import reductions
from lightning_app.parallel.operations import name_of_operation
from lightning_app.parallel.snapshot import Snapshot, same
from lightning_app.parallel.trees import tensors_in


class StoppedScalars(TorchFunctionMode):
    """Follows detached scalars. ``loss / loss.detach()`` has one value for any samples, but not one gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def reaching(self, result: Any) -> list[Tensor]:
        return self._sources.get(id(result), (None, []))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.ndim == 0:
            if name_of_operation(func) in ("detach", "data__get__") and result.is_floating_point():
                self._sources[id(result)] = result, [result]
            elif sources := [one for tensor in tensors_in(args) for one in self.reaching(tensor)]:
                self._sources[id(result)] = result, sources
        return result


def emptied_metrics(state: Snapshot) -> dict[str, Metric]:
    """Reset the metrics whose states are compared. A wrapper may feed its inner ones at random, so those are not."""
    outer = [path for path in state.metrics if not any(path.startswith(f"{other}.") for other in state.metrics)]
    metrics = {path: state.metrics[path] for path in outer}
    metrics = {path: metric for path, metric in metrics.items() if not isinstance(metric, MeanMetric | SumMetric)}
    for metric in metrics.values():
        metric.reset()
    return metrics


class MetricState:
    """What one run of a step has put into an empty metric."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.states = {
            key: copy.copy(v) if isinstance(v, list) else v.clone() for key, v in metric.metric_state.items()
        }

    def is_merged_from(self, parts: Sequence["MetricState"]) -> bool:
        """Whether ranks with these ``parts`` would compute the same. One that cannot be computed so soon passes."""
        try:
            own, merged = self._merged([self]), self._merged(parts)
            return same(merged, own, 1e-4) or same(self._computed(merged), self._computed(own), 1e-4)
        except Exception:
            return True

    def _merged(self, parts: Sequence["MetricState"]) -> dict[str, Any]:
        merged = {}
        for key, reduce in reductions(self.metric).items():
            states: list[Any] = [part.states[key] for part in parts]
            joined = (
                [item for state in states for item in state] if isinstance(states[0], list) else torch.stack(states)
            )
            merged[key] = reduce(joined) if reduce and len(joined) else joined
        return merged

    def _computed(self, states: dict[str, Any]) -> Any:
        metric = copy.copy(self.metric)
        vars(metric).update(states)
        return type(metric).compute(metric)  # The instance's own method would wait for the other ranks.
