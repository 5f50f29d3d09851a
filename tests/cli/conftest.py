import logging
import os
import resource
import shutil
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from lightning_app.cli import main

JOB = """
name: job
seed_everything: 3
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1}
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model: {class_path: lightning_app.models.MLP, init_args: {sizes: [8, 6, 1]}}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.01}}
data:
  class_path: lightning_app.data.SyntheticDataModule
  init_args: {rows: 20, features: 8, batch_size: 8}
"""

OWN = """
name: own
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1}
model: {class_path: mine.Regression, init_args: {width: 5}}
data: {class_path: mine.Points, init_args: {rows: 11}}
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str
    warnings: list


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A user's working folder, with job.yaml for our classes, and own.yaml for those of mine.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(Path(__file__).with_name("own_code.py"), "mine.py")
    Path("job.yaml").write_text(JOB)
    Path("own.yaml").write_text(OWN)
    environment = dict(os.environ)
    loggers = [logging.getLogger(name) for name in ("lightning", "lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    yield tmp_path
    sys.modules.pop("mine", None)
    os.environ.clear()
    os.environ.update(environment)
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.fixture
def cli(folder, capsys):
    """Runs a command line in this process, and checks its exit status."""

    def run(line, *more, status=0):
        with warnings.catch_warnings(record=True) as caught:
            try:
                code = main([*line.split(), *more])
            except SystemExit as stop:
                code = stop.code
        result = Result(code, *capsys.readouterr(), [str(warning.message) for warning in caught])
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture
def capped():
    """Leaves the test 1 GB of address space, so that a limit which fails raises before it can harm the machine."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture
def refused(cli):
    """Runs a command line that must end with one short message, and returns that."""

    def run(line, *more):
        error = cli(line, *more, status=1).err
        assert error.startswith("Error: ") and error.count("Error: ") == 1
        assert "Traceback" not in error and len(error) < 1500
        return error

    return run
