from pathlib import Path

import pytest
import torch

from lightning_app import UserError
from lightning_app.cli.devices import choose_devices
from lightning_app.cli.job import JobCLI

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize(
    ("gpus", "devices", "chosen", "notice"),
    [
        (0, "auto", ("cpu", 1), "no CUDA GPUs"),
        (1, 2, ("cpu", 2), "1 CUDA GPU, not 2"),
        (2, 2, ("cuda", 2), None),
        (4, "auto", ("cuda", "auto"), None),
        (2, [1, 3], ("cpu", 2), "2 CUDA GPUs, not 4"),
    ],
)
def test_auto_takes_gpus_if_there_are_enough(monkeypatch, gpus, devices, chosen, notice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    options, notices = choose_devices({"accelerator": "auto", "devices": devices, "num_nodes": 1})
    assert (options["accelerator"], options["devices"]) == chosen
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_torchrun_decides_the_number_of_processes(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "3", "WORLD_SIZE": "6"}.items():
        monkeypatch.setenv(name, value)
    options, notices = choose_devices({"accelerator": "cpu", "devices": 2, "num_nodes": 1})
    assert (options["devices"], options["num_nodes"], len(notices)) == (3, 2, 1)


@pytest.mark.parametrize("devices", [4, "auto"])
def test_a_slurm_task_that_sees_only_its_own_gpu_does_not_train_on_the_cpu(monkeypatch, devices):
    for name, value in {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_JOB_NAME": "job"}.items():
        monkeypatch.setenv(name, value)

    def chosen(gpus, accelerator):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return choose_devices({"accelerator": accelerator, "devices": devices, "num_nodes": 2})[0]["accelerator"]

    for accelerator in ("auto", "gpu"):
        with pytest.raises(UserError, match=r"sees 1 CUDA GPU\. .* use --gpus-per-node=4"):
            chosen(1, accelerator)
    assert [chosen(4, "auto"), chosen(0, "auto"), chosen(1, "cpu")] == ["cuda", "cpu", "cpu"]


def on_one_gpu(monkeypatch, command, job, options=""):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    cli = JobCLI(command, ["--config", str(CONFIGS / f"{job}.yaml"), *options.split()])
    cli.build_modules()
    chosen = cli.trainer_options()
    return chosen["accelerator"], chosen["devices"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "pipeline"])
def test_a_machine_with_one_gpu_runs_a_shipped_job_on_it(monkeypatch, capsys, strategy):
    assert on_one_gpu(monkeypatch, "fit", "digits", f"--trainer.strategy {strategy}") == ("cuda", 1)
    assert "For 2 CPU processes, set --trainer.accelerator cpu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "job", "options", "environment"),
    [
        ("verify", "digits", "", {}),
        ("fit", "synthetic_pipeline", "", {}),
        ("fit", "digits", "--trainer.strategy fsdp --trainer.strategy.shard_size 2", {}),
        ("fit", "digits", "--trainer.strategy ddp_spawn", {}),
        ("fit", "digits", "--trainer.devices [0,1]", {}),
        ("fit", "digits", "--trainer.num_nodes 2", {}),
        ("fit", "digits", "", {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "interactive"}),
        ("fit", "digits", "", {"LIGHTNING_APP_PROCESSES": "2"}),
    ],
)
def test_a_job_that_needs_its_processes_keeps_them(monkeypatch, command, job, options, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert on_one_gpu(monkeypatch, command, job, options) == ("cpu", 2)
