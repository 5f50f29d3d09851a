"""Setting a private name that a library has dropped raises nothing, so these tests look for each one."""

import inspect
import re

import lightning as L
import pytest
import torch
from torchmetrics import MeanMetric

from lightning_app.strategies import internals
from tests.strategies.harness import stock_trainer


@pytest.mark.parametrize(
    ("owner", "name", "user"),
    [
        ("_signal_connector", "_sigterm_notifier_fn", "register_signal_handlers"),
        ("fit_loop.epoch_loop", "_broadcast_sigterm_tensor", "advance"),
        ("fit_loop.epoch_loop", "_batches_that_stepped", "on_advance_end"),
        ("fit_loop.epoch_loop", "reset", "run"),
        ("_accelerator_connector", "use_distributed_sampler", "__init__"),
        ("test_loop", "inference_mode", "__init__"),
        ("predict_loop", "inference_mode", "__init__"),
        ("precision_plugin", "clip_grad_by_norm", "clip_gradients"),
    ],
)
def test_lightning_still_uses_what_we_replace(owner, name, user):
    target = stock_trainer()
    for part in owner.split("."):
        target = getattr(target, part)
    assert f"self.{name}" in inspect.getsource(getattr(target, user))


def test_adam_still_makes_the_check_that_we_skip():
    optimizer = torch.optim.Adam([torch.zeros(1)])
    internals.skip_graph_check(optimizer)
    called = re.findall(r"self\.(\w*graph_capture\w*)\(\)", inspect.getsource(torch.optim.Adam.step))
    assert called and set(called) <= vars(optimizer).keys()


def test_modules_and_metrics_still_keep_what_we_set():
    assert "_device" in vars(L.LightningModule())
    assert {"_update_count", "_computed", "_forward_cache"} <= vars(MeanMetric()).keys()
