"""Running a case, and noting all that a user would see of it. It uses none of the package's code."""

import functools
import inspect
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from unittest import mock

import lightning as L
from lightning.pytorch.loggers import Logger


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        self.rows = {}

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.rows.setdefault(name, []).append((step, float(value)))


@contextmanager
def counting(case):
    """Counts the calls of the steps and hooks that the case has."""
    calls = Counter()

    def counted(name, method):
        @functools.wraps(method)
        def call(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name, default in inspect.getmembers(L.LightningModule, inspect.isfunction):
            if (name.startswith("on_") or name.endswith("_step")) and (method := getattr(case, name)) is not default:
                stack.enter_context(mock.patch.object(case, name, counted(name, method)))
        yield calls


def observe(case, **layout):
    """What the run gave, what it printed, and how far it moved the weights."""
    L.seed_everything(0, verbose=False)
    module, logger = case(), Memory()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 2, "log_every_n_steps": 1, "logger": logger, **quiet, **case.trainer_options}
    trainer = L.Trainer(**options, **layout)
    with redirect_stdout(StringIO()) as printed, counting(case) as calls:
        returned = module.run(trainer)
    result = {
        "weights and buffers": dict(module.state_dict()),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "logged": logger.rows,
        "returned": returned,
        "steps": trainer.global_step,
        "calls": dict(calls),
    }
    moved = max((module.state_dict()[name] - value).abs().max().item() for name, value in before.items())
    return result, printed.getvalue(), moved
