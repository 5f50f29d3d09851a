"""What makes a job a rehearsal: short epochs, and no checkpoint, log or report on disk."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, callbacks
from lightning.pytorch.loggers.logger import DummyLogger

_ONLY_REPORT = (
    callbacks.Checkpoint,
    callbacks.BasePredictionWriter,
    callbacks.ProgressBar,
    callbacks.ModelSummary,
    callbacks.DeviceStatsMonitor,
    callbacks.ThroughputMonitor,
    callbacks.Timer,
    # These two write a checkpoint, and train for many steps of their own.
    callbacks.LearningRateFinder,
    callbacks.BatchSizeFinder,
)
_FIXED = {
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "profiler": None,
    "barebones": False,
    "fast_dev_run": False,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
    "min_epochs": None,
    "min_steps": None,
    "max_time": None,
}
_FROM_JOB = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "overfit_batches",
    "reload_dataloaders_every_n_epochs",
)


def common_options(job: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """The Trainer's arguments that both runs have. An epoch has at most ``steps`` steps, and so has a validation."""
    options = {name: job[name] for name in _FROM_JOB if name in job} | _FIXED
    if options.get("max_epochs") is None and options.get("max_steps", -1) == -1:
        options["max_epochs"] = 1000  # As Lightning would, but with a warning.
    batches = {"limit_train_batches": steps * job.get("accumulate_grad_batches", 1), "limit_val_batches": steps}
    for name, count in batches.items():
        own = job.get(name)
        options[name] = min(own, count) if isinstance(own, int) or own == 0 else count
    return options


def training_callbacks(given: Any) -> list[Callback]:
    """Those of one or several callbacks that may affect training. The package's own only report."""
    listed = [given] if isinstance(given, Callback) else given or []
    return [
        callback
        for callback in listed
        if not isinstance(callback, _ONLY_REPORT)
        and not any(kind.__module__.startswith("lightning_app.callbacks.") for kind in type(callback).__mro__)
    ]


def fresh_copies(given: list[Callback]) -> list[Callback]:
    """Each run gets its own callbacks, and the user's stay as they are. One that cannot be copied is left out."""
    copies = []
    seen: dict[int, Any] = {}  # Callbacks may refer to one another.
    for callback in given:
        try:
            copies.append(copy.deepcopy(callback, seen))
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock, an open file or a tensor with a graph.
            seen.clear()
    return copies


class MemoryLogger(DummyLogger):
    """Keeps the logged numbers, each with its step, and ignores whatever else a hook asks of a logger."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder
        self.step = 0
        self.values: dict[str, list[tuple[int, float]]] = {}

    @property
    def save_dir(self) -> str:
        return self.folder

    log_dir = save_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            try:
                number = float(value)
            except (TypeError, ValueError, RuntimeError):  # Some loggers take text and images too.
                continue
            if name != "epoch":
                self.values.setdefault(name, []).append((self.step, number))
