"""Trainers for the tests, and the plain PyTorch loop that they are compared with."""

import lightning as L
import pytest
import torch

from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.pretend_device.device import PretendAccelerator
from tests.strategies.modules import Base

LAYOUTS = ["ddp", "fsdp", "pipeline"]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_kind = pytest.mark.parametrize("sharded", [False, True], ids=["file", "folder"])
folder_first = pytest.mark.parametrize(
    "sharded", [pytest.param(False, marks=pytest.mark.slow), True], ids=["file", "folder"]
)


def on_ranks(*counts):
    """Run a test inside each rank of a real launch, once for each number of processes. See tests/ranks.py.

    Where a test has several, those above two are slow.
    """
    cases = [pytest.param(n, marks=[pytest.mark.slow] * (n > max(2, counts[0]))) for n in counts]
    return lambda test: pytest.mark.parametrize("processes", cases)(pytest.mark.ranks(test))


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def trainer_for(layout, devices, strategy_options=None, **options):
    kind = {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}[layout]
    # The models are too small for the default to make units. A hang fails its test when the timeout is up.
    units = {"min_params": 1} if layout == "fsdp" and "layer_classes" not in (strategy_options or {}) else {}
    strategy = kind(**{"timeout": 90, **units, **(strategy_options or {})})
    return stock_trainer(**{"strategy": strategy, "devices": devices, **options})


def stock_trainer(device="cpu", **options):
    accelerator = PretendAccelerator() if device == "pretend" else device
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return L.Trainer(**{"accelerator": accelerator, "devices": 1, **quiet, **options})


def init_process_group(processes):
    """Make sure that the ranks have a process group."""
    trainer_for("ddp", processes).validate(Base(), Base().loader(), verbose=False)


def weights_of(trainer):
    """The whole weights, on every rank."""
    return trainer.strategy.broadcast(trainer.strategy.full_state_dict())


def plain_fit(module, batches, accumulate=1, clip_norm=None, clip_value=None):
    """The reference: an ordinary loop in one process. Returns the loss of each batch."""
    optimizer = module.configure_optimizers()
    losses = []
    for epoch in batches:
        for index, batch in enumerate(epoch):
            loss = module.loss(batch)
            (loss / accumulate).backward()
            losses.append(loss.item())
            if (index + 1) % accumulate == 0 or index + 1 == len(epoch):
                if clip_norm:
                    torch.nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
                if clip_value:
                    torch.nn.utils.clip_grad_value_(module.parameters(), clip_value)
                optimizer.step()
                optimizer.zero_grad()
    return losses


def plainly_trained(module_class, epochs=3, **loop):
    """A fresh module after ``epochs`` of the reference loop."""
    module = module_class()
    plain_fit(module, [list(module.loader())] * epochs, **loop)
    return module


def assert_same_weights(actual, expected, tolerance=1e-5):
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)
