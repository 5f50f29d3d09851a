"""Setting a private name that a library has dropped raises nothing, so these tests look for each one."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import jsonargparse
import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torchmetrics import Metric

import lightning_app
from tests.strategies.harness import stock_trainer

PACKAGE = Path(lightning_app.__file__).parent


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
        ("fit_loop", "_data_source", "setup_data"),
        ("precision_plugin", "clip_grad_by_norm", "clip_gradients"),
    ],
)
def test_lightning_still_uses_what_we_replace(owner, name, user):
    target = stock_trainer()
    for part in owner.split("."):
        target = getattr(target, part)
    source = "".join(inspect.getsource(kind) for kind in type(target).__mro__[:-1])
    assert f"self.{name}" in re.search(rf"def {user}\(.*?(?=\n    def |\Z)", source, re.DOTALL)[0]


def source_of(*owners):
    """Of modules, and of those that define classes and their bases."""
    parts = [part for owner in owners for part in (owner.__mro__ if isinstance(owner, type) else [owner])]
    files = (getattr(inspect.getmodule(part), "__file__", "") for part in parts)
    return "".join(Path(file).read_text() for file in files if file.endswith(".py") and "site-packages" in file)


def lightnings_source():
    trainer = stock_trainer()
    loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.test_loop, trainer.predict_loop)
    connectors = (trainer._signal_connector, trainer._logger_connector, trainer._accelerator_connector)
    return source_of(
        type(trainer._checkpoint_connector),
        L.pytorch.utilities.parsing,
        L.pytorch.loggers.TensorBoardLogger,
        L.pytorch.strategies.DDPStrategy,
        L.Trainer,
        L.LightningModule,
        CombinedLoader,
        *map(type, (*loops, *connectors)),
    )


def torchs_source():
    from torch.distributed import _composable_state
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.fsdp._fully_shard import _fsdp_state, _fully_shard
    from torch.nn.modules import batchnorm

    modules = (_composable_state, filesystem, batchnorm, torch.serialization, torch.nn.modules.module, torch._tensor)
    modules += (torch.autograd, torch.amp.GradScaler, _fsdp_state, _fully_shard)
    modules += (torch.utils.checkpoint, torch.nn.utils.parametrize, torch.optim.Optimizer)
    return source_of(*modules, torch._ops.OpOverload, torch.nn.LSTM, torch.distributed.distributed_c10d) + " ".join(
        [
            *dir(torch.Tensor),
            *dir(torch.utils),
            *dir(torch),
            *dir(torch._C),
            *dir(torch._C._autograd),
            *dir(torch.UntypedStorage),
            *dir(torch.overrides),
            *dir(torch.ones(1, requires_grad=True).clone().grad_fn),
        ]
    )


SOURCES = {
    "strategies/internals.py": lightnings_source,
    "parallel/torch_internals.py": torchs_source,
    "parallel/metric_internals.py": lambda: source_of(Metric),
    "tasks/causal/transformers_internals.py": lambda: " ".join(dir(import_module("transformers").PreTrainedConfig)),
    "config/parser_internals.py": lambda: " ".join(dir(jsonargparse)),
}


def private_names(path):
    """The attributes, strings and imports in one of our files that begin with one underscore."""
    for node in ast.walk(ast.parse((PACKAGE / path).read_text())):
        words = [getattr(node, "attr", ""), getattr(node, "value", "")]
        if isinstance(node, ast.ImportFrom):
            words = [alias.name for alias in node.names]
        yield from (w for w in words if isinstance(w, str) and re.fullmatch(r"_[A-Za-z]\w*", w) and w != "_getframe")


@pytest.mark.parametrize("path", SOURCES)
def test_a_library_still_has_each_private_name_that_we_use(path):
    names = set(private_names(path))
    assert names and names - set(re.findall(r"\w+", SOURCES[path]())) == set()


def test_every_file_of_private_names_is_checked():
    assert {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*internals.py")} == set(SOURCES)


def test_no_other_file_imports_a_private_name():
    """ruff's rule SLF001 does the same for attributes."""
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / name for name in SOURCES}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                assert names[0].startswith("lightning_app") or not re.search(r"\._[A-Za-z]", ".".join(["", *names])), (
                    path
                )


def test_the_parser_still_copies_where_we_spare_it():
    assert re.search(r"deepcopy\(adapt_kwargs\)", inspect.getsource(jsonargparse._typehints))
