"""Running a case, and noting all that a user would see of it. It uses none of the package's code."""

import functools
import inspect
from collections import Counter
from contextlib import redirect_stdout
from io import StringIO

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


def counting(case, calls):
    """A subclass that counts the calls of the steps and hooks which the case has."""

    def counted(name):
        @functools.wraps(method := getattr(case, name))
        def call(*args, **kwargs):
            calls[name] += 1
            return method(*args, **kwargs)

        return call

    names = [name for name in dir(L.LightningModule) if name.startswith("on_") or name.endswith("_step")]
    own = [n for n in names if inspect.isfunction(one := getattr(case, n)) and one is not getattr(L.LightningModule, n)]
    return type(f"_{case.__name__}", (case,), {name: counted(name) for name in own})


def observe(case, **layout):
    """What the run gave, what it printed, and how far it moved the weights."""
    L.seed_everything(0, verbose=False)
    calls = Counter()
    module, logger = counting(case, calls)(), Memory()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 2, "log_every_n_steps": 1, "logger": logger, **quiet, **case.trainer_options}
    trainer = L.Trainer(**options, **layout)
    with redirect_stdout(StringIO()) as printed:
        returned = module.run(trainer)
    result = {
        "weights and buffers": dict(module.state_dict()),
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "logged": logger.rows,
        "returned": returned,
        "steps": trainer.global_step,
        "calls": dict(calls),
    }
    moved = max((value - before[name]).abs().max().item() for name, value in module.state_dict().items())
    return result, printed.getvalue(), moved
