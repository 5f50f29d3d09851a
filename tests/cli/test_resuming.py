import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from lightning_app.callbacks.run_logger import claim_folder
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.cli.runs import newest_checkpoint

RUN = Path("runs/own/version_0")
LAST = RUN / "checkpoints/last.ckpt"

STOPPER = """
import os, signal
import lightning as L

class Stop(L.Callback):
    def on_before_backward(self, trainer, *args):
        if trainer.global_step == 3:  # during the fourth step
            os.kill(os.getpid(), signal.SIGTERM)
"""


def test_last_starts_afresh_and_then_continues_one_curve_in_the_same_folder(cli):
    assert "starting afresh" in cli("fit --config own.yaml --ckpt_path last --trainer.max_steps 2").out
    shutil.copy(LAST, "step2.ckpt")
    cli("fit --config own.yaml --ckpt_path last --trainer.max_steps 5")
    shutil.copy("step2.ckpt", LAST)  # As if the run had been killed after logging step 5 but before saving it.
    resumed = cli("fit --config own.yaml --ckpt_path last")
    assert (resumed.warnings, resumed.out.splitlines()[-1]) == ([], str(RUN))

    for tag in ("loss", "LearningRate/train"):
        assert [event.step for event in event_accumulator.EventAccumulator(str(RUN)).Reload().Scalars(tag)] == [
            *range(6)
        ]
    served = plugin_event_accumulator.EventAccumulator(str(RUN)).Reload()
    assert [event.step for event in served.Tensors("loss")] == [*range(6)]
    cli("fit --config own.yaml")
    torch.testing.assert_close(read_weights(LAST), read_weights("runs/own/version_1/checkpoints/last.ckpt"))


def test_a_signal_prints_the_command_that_resumes(cli):
    Path("stopper.py").write_text(STOPPER)
    lines = cli("fit --config own.yaml --trainer.callbacks+=stopper.Stop", status=143).out.splitlines()
    assert (read_checkpoint(LAST)["global_step"], lines[-1]) == (4, str(RUN))
    program, *arguments = shlex.split(lines[-2])
    assert program == "lightning-app"
    cli("", *arguments)
    assert read_checkpoint(LAST)["global_step"] == 6


def test_the_checkpoint_alone_resumes_with_its_recipe_and_the_command_line_wins(cli):
    cli("fit --config own.yaml --trainer.max_steps 1 --trainer.accumulate_grad_batches 2 --trainer.precision 64-true")
    cli(f"fit --ckpt_path {LAST} --trainer.max_epochs 3")
    checkpoint = read_checkpoint(LAST)
    assert checkpoint["global_step"] == 6  # three epochs of three batches, in twos
    assert checkpoint["state_dict"]["net.0.weight"].dtype == torch.float64


@pytest.mark.parametrize(
    ("command", "is_kept"),
    [
        ("fit", True),
        ("test --trainer.strategy fsdp", True),
        ("validate --config job.yaml --trainer.strategy pipeline", True),
        ("fit --trainer.strategy.whole_batch false", False),
        ("test --trainer.strategy auto", False),
    ],
)
def test_a_checkpoint_brings_the_options_that_decide_what_its_step_sees(cli, command, is_kept):
    cli("fit --config job.yaml --trainer.strategy.whole_batch true --trainer.sync_batchnorm true")
    config = cli(f"{command} --name job --ckpt_path last --print_config").out
    assert ("whole_batch: true" in config) == is_kept
    assert ("sync_batchnorm: true" in config) == command.startswith("fit")


def test_a_resume_keeps_its_reloading_and_seed_and_drops_the_results_of_earlier_weights(cli):
    cli("fit --config job.yaml --trainer.reload_dataloaders_every_n_epochs 1")
    metrics = Path("runs/job/version_0/metrics.json")
    metrics.write_text('{"Accuracy/test": 0.5}')
    said = cli("fit --name job --ckpt_path last --trainer.max_epochs 3 --seed_everything 4").out
    assert "keeps the order and noise of its own seed, 3" in said
    assert "reload_dataloaders_every_n_epochs: 1" in metrics.with_name("config_fit.yaml").read_text()
    assert "Loss/train" in metrics.read_text() and "Accuracy/test" not in metrics.read_text()


def test_the_cosine_goes_on_from_the_same_point_with_another_batch_size(cli):
    job = "fit --config job.yaml --model.scheduler lightning_app.schedules.WarmupCosine --model.scheduler_interval step"
    cli(f"{job} --data.batch_size 2 --data.rows 16")
    said = cli(f"{job} --data.batch_size 8 --data.rows 16 --ckpt_path last --trainer.max_epochs 4").out
    (schedule,) = read_checkpoint("runs/job/version_0/checkpoints/last.ckpt")["lr_schedulers"]
    assert "an epoch now has 2 optimizer steps instead of 8" in said
    assert schedule["last_epoch"] == schedule["_total"] == 8


def test_another_name_or_root_starts_a_folder_of_its_own(cli):
    cli("fit --config own.yaml --data.run_name a")
    assert cli("test --config own.yaml --data.run_name a --ckpt_path last").out.endswith("runs/own_a/version_0\n")
    source = "--ckpt_path runs/own_a/version_0/checkpoints/last.ckpt"
    assert cli(f"test {source} --name other").out.endswith("runs/other_a/version_0\n")
    assert cli(f"test {source} --trainer.default_root_dir away").out.endswith("away/own_a/version_0\n")


def test_checkpoints_every_few_steps_survive_a_crash(cli):
    cli("fit --config own.yaml --last_checkpoint.every_n_steps 1 --model.fail_on_rank 0", status=1)
    assert read_checkpoint(LAST)["global_step"] == 1


def test_runs_that_start_together_get_a_folder_each(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(claim_folder, [tmp_path / "job"] * 40))
    assert {folder.name for folder in folders} == {f"version_{number}" for number in range(40)}


@pytest.mark.parametrize(("saved", "newest"), [([2, 10], 10), ([9], 9)])
def test_the_newest_run_is_the_highest_version_with_a_checkpoint(tmp_path, saved, newest):
    for version in range(12):
        (tmp_path / f"job/version_{version}/checkpoints").mkdir(parents=True)
    for version in reversed(saved):
        (tmp_path / f"job/version_{version}/checkpoints/last.ckpt").touch()
    assert newest_checkpoint(tmp_path, "job").parts[-3] == f"version_{newest}"


def test_a_bare_resume_leaves_a_run_ended_that_early_stopping_ended(cli):
    stopper = '{"class_path": "EarlyStopping", "init_args": {"monitor": "Loss/train", "min_delta": 9, "patience": 1}}'
    cli("fit --config job.yaml --trainer.max_epochs 4 --trainer.callbacks+", stopper)
    assert "Notice: early stopping ended the run" in cli("fit --ckpt_path last").out
    assert torch.load("runs/job/version_0/checkpoints/last.ckpt")["global_step"] == 6
    assert "It goes on" in cli("fit --ckpt_path last --trainer.max_epochs 3").out
    assert torch.load("runs/job/version_0/checkpoints/last.ckpt")["global_step"] == 9
