"""Reading a private name that a library has dropped raises. Setting one does not, so these tests look for those."""

import ast
import re
from operator import attrgetter
from pathlib import Path

import pytest

import lightning_app
from tests.strategies.harness import stock_trainer

PACKAGE = Path(lightning_app.__file__).parent


@pytest.mark.parametrize(
    "name",
    [
        "_signal_connector._sigterm_notifier_fn",
        "fit_loop.epoch_loop._broadcast_sigterm_tensor",
        "fit_loop.epoch_loop._batches_that_stepped",
        "fit_loop._last_train_dl_reload_epoch",
        "fit_loop._data_fetcher",
        "fit_loop._data_source",
        "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch",
        "_logger_connector._callback_metrics",
        "_accelerator_connector.use_distributed_sampler",
        "test_loop.inference_mode",
        "predict_loop.inference_mode",
    ],
)
def test_a_stock_trainer_has_what_we_replace(name):
    owner, _, attribute = name.rpartition(".")
    assert hasattr(attrgetter(owner)(stock_trainer()), attribute)


def test_no_other_file_imports_a_private_name():
    """ruff's rule SLF001 does the same for attributes."""
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.rglob("*internals.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert names[0].startswith("lightning_app") or not re.search(r"\._[A-Za-z]", ".".join(["", *names])), (
                    path
                )
