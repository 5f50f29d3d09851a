import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

JOB = """
name: job
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1}
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model: {class_path: lightning_app.models.MLP, init_args: {sizes: [8, 6, 6, 1]}}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1, momentum: 0.9}}
data: {class_path: troubled.Prepared, init_args: {rows: 21, features: 8, batch_size: 5}}
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts ``python -m LINE`` in a user's folder, which has job.yaml and troubled.py."""
    monkeypatch.chdir(tmp_path)
    started = []

    def popen(line, *more, folder="."):
        Path(folder).mkdir(exist_ok=True)
        if not Path(folder, "job.yaml").exists():
            Path(folder, "job.yaml").write_text(JOB)
            shutil.copy(Path(__file__).with_name("troubled.py"), folder)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", *line.split(), *more]
        started.append(subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes))
        return started[-1]

    yield popen
    for process in started:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(timeout=40)


@pytest.fixture(scope="package")
def one_process(tmp_path_factory):
    """The job's weights from a stock Trainer, with the order of the batches that the seed gives."""
    import lightning as L
    import torch

    from lightning_app.data import SyntheticDataModule
    from lightning_app.models import MLP
    from lightning_app.tasks import Classifier
    from tests.strategies.harness import trainer_for

    L.seed_everything(0, verbose=False)
    task = Classifier(MLP([8, 6, 6, 1]), lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9))
    trainer_for("ddp", 1, max_epochs=2).fit(task, SyntheticDataModule(rows=21, features=8, batch_size=5))
    return task.state_dict()
