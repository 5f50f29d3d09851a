import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from lightning_app.models import MLP
from tests.processes.troubled import Prepared

JOB = """
name: job
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1}
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model: {class_path: lightning_app.models.MLP, init_args: {sizes: [8, 6, 6, 1]}}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.1, momentum: 0.9}}
data: {class_path: troubled.Prepared}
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
def one_process():
    """The job's weights from a plain loop, with no Trainer, strategy or task."""
    torch.manual_seed(0)
    network = MLP([8, 6, 6, 1])
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    loader = Prepared().train_dataloader()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for rows, labels in loader:
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(network(rows)[:, 0], labels.float()).backward()
            optimizer.step()
    return network.state_dict(prefix="model.")
