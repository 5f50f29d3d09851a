"""Runs that fail, stall, collide or are killed. A run's pipes stay open as long as any of its ranks lives."""

import ipaddress
import json
import random
import time
from argparse import Namespace
from pathlib import Path

import pytest

from benchmarks import kills
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import read_checkpoint
from tests.strategies.harness import assert_same_weights

pytestmark = pytest.mark.slow

FIT = "lightning_app fit --config job.yaml --trainer.devices 2"


def trouble(kind, rank=0):
    return "--trainer.callbacks+=" + json.dumps(
        {"class_path": "troubled.Trouble", "init_args": {"kind": kind, "rank": rank}}
    )


def seconds_since_the_trouble():
    return time.time() - float(Path("began.txt").read_text())


@pytest.mark.parametrize(("strategy", "rank"), [("ddp", 0), ("fsdp", 1), ("pipeline", 0)])
def test_an_exception_on_any_rank_is_what_the_user_sees(start, strategy, rank):
    run = start(f"{FIT} --trainer.strategy {strategy}", trouble("fail", rank))
    _, errors = run.communicate(timeout=200)
    assert run.returncode == 1
    assert errors.count("Traceback") == errors.count("ZeroDivisionError: a bug of my own") == 1
    assert seconds_since_the_trouble() < 30


@pytest.mark.parametrize(("strategy", "rank"), [pytest.param("pipeline", 0, marks=pytest.mark.exhaustive), ("fsdp", 1)])
def test_a_stuck_rank_ends_the_run_after_the_timeout(start, strategy, rank):
    run = start(f"{FIT} --trainer.strategy {strategy} --trainer.strategy.timeout 8", trouble("stall", rank))
    _, errors = run.communicate(timeout=200)
    assert run.returncode == 1
    assert "did not answer in time" in errors and "Traceback" not in errors
    assert seconds_since_the_trouble() < 8 + 30


def test_ctrl_c_to_all_ranks_finishes_the_step_and_saves(start):
    run = start(f"{FIT} --trainer.strategy fsdp", trouble("ctrl_c"))
    output, errors = run.communicate(timeout=200)
    assert (run.returncode, errors) == (130, "")
    assert output.count("To resume:") == 1
    assert read_checkpoint("runs/job/version_0/checkpoints/last.ckpt")["global_step"] == 3


def test_two_runs_at_once_share_neither_port_nor_folder_and_listen_on_loopback_only(start, one_process):
    runs = [start(f"{FIT} --trainer.strategy {name}", trouble("meet")) for name in ("ddp", "pipeline")]
    folders = [run.communicate(timeout=200)[0].splitlines()[-1] for run in runs]
    assert sorted(folders) == ["runs/job/version_0", "runs/job/version_1"]
    for folder in folders:
        assert_same_weights(read_weights(Path(folder, "checkpoints/last.ckpt")), one_process)
    addresses = [address for path in Path().glob("listening-*") for address in json.loads(path.read_text())]
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


@pytest.mark.parametrize(
    ("strategy", "sharded", "victims"),
    [
        ("fsdp", True, ["all, saving"]),
        pytest.param("pipeline", False, ["first, saving", "last"], marks=pytest.mark.exhaustive),
    ],
)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, strategy, sharded, victims):
    options = Namespace(accelerator="cpu", devices=2)
    outcome = kills.trial(tmp_path, strategy, sharded, victims, random.Random(0), options)
    assert (outcome.kills, outcome.identical) == (len(victims), True)
    assert outcome.during_saves >= 1
