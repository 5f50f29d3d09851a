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
        ("fit_loop", "on_advance_start", "run"),
        ("fit_loop", "on_advance_end", "run"),
        ("fit_loop", "setup_data", "on_advance_start"),
        ("fit_loop", "_last_train_dl_reload_epoch", "setup_data"),
        ("fit_loop", "_data_fetcher", "advance"),
        ("fit_loop.epoch_loop.val_loop", "_last_val_dl_reload_epoch", "setup_data"),
        ("test_loop", "setup_data", "run"),
        ("predict_loop", "setup_data", "run"),
        ("_logger_connector", "_callback_metrics", "on_batch_end"),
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
    source = "".join(inspect.getsource(kind) for kind in type(target).__mro__[:-1])
    assert f"self.{name}" in re.search(rf"def {user}\(.*?(?=\n    def |\Z)", source, re.DOTALL)[0]


def test_adam_still_makes_the_check_that_we_skip():
    optimizer = torch.optim.Adam([torch.zeros(1)])
    internals.skip_graph_check(optimizer)
    called = re.findall(r"self\.(\w*graph_capture\w*)\(\)", inspect.getsource(torch.optim.Adam.step))
    assert called and set(called) <= vars(optimizer).keys()


def test_modules_and_metrics_still_keep_what_we_set():
    assert "_device" in vars(L.LightningModule())
    assert {"_update_count", "_computed", "_forward_cache"} <= vars(MeanMetric()).keys()
