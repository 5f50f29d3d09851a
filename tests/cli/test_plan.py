import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from lightning_app.tasks import Classifier

PLAN = "plan --config job.yaml"


def test_the_overlay_is_one_that_fit_takes_and_no_run_is_made(cli):
    out = cli(f"{PLAN} --devices 1 --memory 80GB --output layout.yaml").out
    assert "1 CPU process of 80 GB" in out and "Batch: 8 samples" in out and "Recommended: ddp" in out
    assert not Path("runs").exists()
    cli("fit --config job.yaml --trainer.strategy pipeline --config layout.yaml")
    stored = yaml.safe_load(Path("runs/job/version_0/config.yaml").read_text())
    assert stored["trainer"]["strategy"]["class_path"].endswith("DDPStrategy")


def test_a_module_of_ones_own_is_planned_for_machines_that_are_not_here(cli):
    machines = "--trainer.accelerator gpu --trainer.num_nodes 2 --trainer.devices 2"
    out = cli(f"plan --config own.yaml {machines} --memory 24GiB").out
    assert "2 machines, each with 2 GPUs" in out and "fsdp in each machine" in out


def test_if_nothing_fits_the_status_is_1_and_no_overlay_is_written(cli):
    line = f"{PLAN} --model.model.sizes [8,2000,2000,2000,1] --devices 2 --memory 40MB --output layout.yaml"
    out = cli(line, "--trainer.accelerator", "cpu", status=1).out
    assert "Nothing fits" in out and "Larger devices" in out and not Path("layout.yaml").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--devices 2 --memory 80", "with its unit, such as 80GB"),
        ("--devices 2", "such as --memory 80GB"),
        ("--memory 80GB", "such as --devices 8"),
        ("--devices 0 --memory 80GB", "--devices must be a whole number of at least 1"),
        ("--devices 17 --memory 80GB", "8 samples, fewer than the 17 replicas"),
        ("--devices 2 --memory 80GB --output job.yaml", "exists, and plan did not write it"),
    ],
)
def test_bad_input(refused, options, message):
    assert message in refused(f"{PLAN} {options}")


def test_running_out_of_device_memory_gives_a_plan_command_that_works(cli):
    def training_step(self, batch):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with mock.patch.object(Classifier, "training_step", training_step):
        error = cli("fit --config job.yaml --data.batch_size 5", status=1).err
    program, *arguments = shlex.split(error.splitlines()[-1])
    assert program == "lightning-app" and "Traceback" not in error
    assert "Batch: 5 samples" in cli("", *arguments).out
