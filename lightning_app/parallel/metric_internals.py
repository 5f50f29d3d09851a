"""Every private name of torchmetrics that the package relies on."""

from typing import Any

from torchmetrics import Metric


def set_update_count(metric: Metric, count: int) -> None:
    metric._update_count = count
    metric._computed = None


def step_value(metric: Metric) -> Any:
    """What the metric's last call returned. Lightning logs that as the value of the step."""
    return metric._forward_cache


def set_step_value(metric: Any, value: Any) -> None:
    metric._forward_cache = value


def merge_metric_state(metric: Metric, state: dict[str, Any]) -> None:
    """``merge_state`` does the same, but refuses such metrics as MaxMetric."""
    metric._reduce_states(state)
