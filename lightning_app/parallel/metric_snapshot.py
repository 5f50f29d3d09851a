"""Under ``whole_batch: false`` torchmetrics add up the ranks' states, so a rank that repeats samples must keep none."""

from typing import Any

from lightning_app.parallel.metric_internals import set_update_count
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.trees import map_tensors

MetricUpdates = dict[str, dict[str, list[Any]]]
"""For each metric that was updated, the items appended to each of its list states, with no rows."""


class MetricSnapshot(Snapshot):
    def __init__(self, *roots: Any) -> None:
        super().__init__(*roots, by_value=False)
        self._counts = {path: metric.update_count for path, metric in self.metrics.items()}
        self._lengths = {
            path: {key: len(state) for key, state in metric.metric_state.items() if isinstance(state, list)}
            for path, metric in self.metrics.items()
        }

    def updates(self) -> MetricUpdates:
        return {
            path: {key: _without_rows(getattr(metric, key)[old:]) for key, old in self._lengths[path].items()}
            for path, metric in self.metrics.items()
            if metric.update_count > self._counts[path]
        }

    def drop_samples(self, updates: MetricUpdates) -> None:
        """Take out what went into the metrics, and mark those in ``updates`` as updated with no samples.

        To sync a list state, all ranks need entries of one type and number.
        """
        for change in self.changes():
            if change.place.metric is not None and change.undo:
                change.undo()
        for path, states in updates.items():
            metric = self.metrics[path]
            set_update_count(metric, metric.update_count + 1)
            for key, items in states.items():
                getattr(metric, key).extend(map_tensors(lambda t: t.to(metric.device), items))  # noqa: B023


def _without_rows(nested: Any) -> Any:
    return map_tensors(lambda tensor: tensor.detach().reshape(-1, *tensor.shape[1:])[:0].clone(), nested)
