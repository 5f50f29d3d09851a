"""The jobs whose files the releases wrote, and what is asked of them: of a release once, and of today's code."""

import csv
import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

STORED = Path(__file__).with_name("stored")

CLASSIFIER = """
seed_everything: 5
trainer: {max_epochs: 3, accelerator: cpu, log_every_n_steps: 1}
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model: {class_path: lightning_app.models.MLP, init_args: {sizes: [5, 7, 4, 2]}}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.2, momentum: 0.9}}
    scheduler: {class_path: lightning_app.schedules.WarmupCosine, init_args: {warmup: 0.3}}
    scheduler_interval: step
data: {class_path: lightning_app.data.SyntheticDataModule, init_args: {rows: 22, features: 5, batch_size: 6}}
"""
BLOOD_PRESSURE = """
seed_everything: 5
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1}
model:
  class_path: lightning_app.tasks.BloodPressureRegressor
  init_args:
    model: {class_path: lightning_app.models.BloodPressureLSTM, init_args: {strides: [8, 4], width: 4, hidden: 3, layers: 1}}
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.01}}
data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args: {simulated: 5, step_seconds: 35, batch_size: 5, cache_dir: cache}
"""  # noqa: E501
LANGUAGE = """
seed_everything: 5
trainer: {max_epochs: 2, accelerator: cpu, log_every_n_steps: 1, limit_train_batches: 3}
model:
  class_path: lightning_app.tasks.LanguageModel
  init_args: {model: tiny, lora_rank: 2, optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.9}}}
data:
  class_path: lightning_app.data.TextDataModule
  init_args: {data_dir: play.txt, sequence_length: 16, batch_size: 4, val_split: 0.1, test_split: 0.1, cache_dir: tokens}
"""  # noqa: E501
FSDP = "--trainer.devices 2 --trainer.strategy fsdp --trainer.strategy.min_params 1"
FOLDER = f"{FSDP} --trainer.strategy.sharded_checkpoints true"

# For each job: its config, its layout, and the step after which SIGTERM stopped it. An epoch has 4 steps, or 3.
RELEASES = {
    "0ed2699": {
        "file": (CLASSIFIER, "--trainer.devices 1", 4),
        "mid_epoch": (CLASSIFIER, "--trainer.devices 2", 6),
        "folder": (CLASSIFIER, FOLDER, 5),
        "pipeline": (CLASSIFIER, "--trainer.devices 2 --trainer.strategy pipeline", 8),
        "blood_pressure": (BLOOD_PRESSURE, "--trainer.devices 1", 3),
    },
    "5ae9dab": {
        "whole_batch": (CLASSIFIER, "--trainer.devices 2 --trainer.strategy.whole_batch true", 6),
        "folder_2": (CLASSIFIER, FOLDER, 4),
        "pipeline_2": (CLASSIFIER, "--trainer.devices 2 --trainer.strategy pipeline", 7),
        "blood_pressure_2": (BLOOD_PRESSURE, "--trainer.devices 1 --data.cache_dir windows", 3),
        "lora": (LANGUAGE, "--trainer.devices 1", 4),
    },
}
JOBS = {name: job for jobs in RELEASES.values() for name, job in jobs.items()}
FOLDERS = ("runs", "cache", "windows", "tokens", "tiny")


def run_folder(job):
    return Path("runs", job, "version_0")


def last(job):
    return run_folder(job) / "checkpoints" / "last.ckpt"


def command(line, status=0):
    from lightning_app.cli import main

    try:
        found = main(line.split())
    except SystemExit as stop:
        found = stop.code
    assert found == status, line


@contextmanager
def stopped_after(steps):
    """Sends SIGTERM during a step, and leaves no callback in the run's config."""
    from lightning_app.tasks import Task

    def on_before_zero_grad(self, optimizer):
        if self.trainer.global_step == steps - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Task, "on_before_zero_grad", on_before_zero_grad):
        yield


def copy_stored():
    """Put the releases' runs, their caches and the language model's inputs into the current folder."""
    for name in FOLDERS:
        shutil.copytree(STORED / name, name)
    shutil.copy(STORED / "play.txt", "play.txt")


def predictions(job):
    """The columns of the job's predictions.csv that hold the network's outputs."""
    rows = list(csv.DictReader((run_folder(job) / "predictions.csv").read_text(encoding="utf-8-sig").splitlines()))
    names = ("sbp", "dbp") if job.startswith("blood_pressure") else ("prediction", "probability_0", "probability_1")
    return {name: [float(row[name]) for row in rows] for name in names}


def metrics(job):
    return json.loads((run_folder(job) / "metrics.json").read_text())


def weights(job):
    from lightning_app.checkpoints import read_weights

    return {name: tensor.tolist() for name, tensor in read_weights(last(job)).items()}


def expected(job):
    return json.loads((STORED / f"{job}.json").read_text())


def assert_close(found, wanted):
    """Numbers by name, equal up to float32's rounding."""
    tensors = ({name: torch.tensor(values) for name, values in each.items()} for each in (found, wanted))
    torch.testing.assert_close(*tensors, rtol=1e-5, atol=1e-5)
