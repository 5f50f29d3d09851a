"""What a step or hook leaves behind: the states of torchmetrics, counters, and items appended to lists."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lightning_app.parallel.metric_internals import set_update_count
from lightning_app.parallel.snapshot import Change, Snapshot
from lightning_app.parallel.trees import map_tensors, tensors_in

MetricUpdates = dict[str, dict[str, list[Any]]]
"""For each metric that was updated, the items appended to each of its list states, with no rows."""


class StepSnapshot(Snapshot):
    """A snapshot that is cheap enough for every step."""

    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots, largest_array=1 << 16, by_value=False)
        self._counts = {path: metric.update_count for path, metric in self.metrics.items()}
        self._lengths = {
            path: {key: len(state) for key, state in metric.metric_state.items() if isinstance(state, list)}
            for path, metric in self.metrics.items()
        }

    def metric_updates(self) -> MetricUpdates:
        return {
            path: {key: _without_rows(getattr(metric, key)[old:]) for key, old in self._lengths[path].items()}
            for path, metric in self.metrics.items()
            if metric.update_count > self._counts[path]
        }

    def empty_metric_updates(self, updates: MetricUpdates, kept: Collection[str] = ()) -> None:
        """Take back what went into the metrics, and mark those in ``updates`` as updated with no samples.

        To sync a list state, all ranks need entries of one type and number.
        """
        undone = {id(metric) for path, metric in self.metrics.items() if path not in kept}
        for change in self.changes():
            if id(change.place.metric) in undone and change.undo:
                change.undo()
        for path, states in ((path, states) for path, states in updates.items() if path not in kept):
            metric = self.metrics[path]
            set_update_count(metric, metric.update_count + 1)
            for key, items in states.items():
                getattr(metric, key).extend(map_tensors(lambda t: t.to(metric.device), items))  # noqa: B023

    def undo_filler(self, kept: Collection[str] = ()) -> None:
        """Undo what a filler sample has added to metrics, lists and counters, except at the paths in ``kept``.

        Tensors with no rows stay in lists, so that ``torch.cat`` of a rank's list still works.
        """
        self.empty_metric_updates(self.metric_updates(), kept)
        for change in self.changes():
            if change.place.metric is not None or change.place.path in kept or not change.undo:
                continue
            if isinstance(change.target, list) and len(change.after) > len(change.before):
                change.undo()
                added = change.after[len(change.before) :]
                change.target.extend(_without_rows(item) for item in added if _all_rows(item))
            elif _is_total(change):
                change.undo()


def _without_rows(nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().reshape(-1, *tensor.shape[1:])[:0].clone(), nested)


def _all_rows(item: Any) -> bool:
    tensors = tensors_in(item)
    return bool(tensors) and all(tensor.ndim for tensor in tensors)


def _is_total(change: Change) -> bool:
    """Whether it may be a sum over samples: a number or an array of the same size as before, and no layer's buffer."""
    if isinstance(change.before, Tensor) and isinstance(change.after, Tensor):
        is_layers = change.place.is_buffer and "." in change.place.path
        return change.before.shape == change.after.shape and not is_layers
    return type(change.before) in (int, float) and not change.place.path.rpartition(".")[2].startswith("_")
