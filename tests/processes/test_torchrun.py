"""Several machines, played by two torchrun agents on loopback, each in a working folder of its own."""

import json
import socket
from pathlib import Path

import pytest

from lightning_app.checkpoints import read_weights
from tests.strategies.harness import assert_same_weights

pytestmark = pytest.mark.slow

LAST = "runs/job/version_0/checkpoints/last.ckpt"
STRATEGIES = ["ddp", "fsdp", "pipeline"]
# The commands share their processes, whose imports take longer than the jobs.
EACH_STRATEGY = f"""
from lightning_app.cli import main

for strategy in {STRATEGIES}:
    assert main(["fit", "--config", "job.yaml", "--trainer.strategy", strategy]) == 0
"""


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"torch.distributed.run --master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"


def test_two_nodes_under_each_strategy(start, torchrun, one_process):
    for node in (0, 1):
        Path(f"node{node}").mkdir()
        Path(f"node{node}/each.py").write_text(EACH_STRATEGY)
    nodes = [start(f"{torchrun} --nnodes 2 --node-rank {node} each.py", folder=f"node{node}") for node in (0, 1)]
    (first, errors), (second, _) = (node.communicate(timeout=200) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], errors
    assert second == ""
    for version, strategy in enumerate(STRATEGIES):
        assert f"Layout: {strategy} on 2 CPU processes" in first
        assert_same_weights(read_weights(f"node0/runs/job/version_{version}/checkpoints/last.ckpt"), one_process)
    assert [Path(f"node{node}/prepared.txt").read_text() for node in (0, 1)] == ["once\n" * 3] * 2
    assert [path.parts[0] for path in Path().rglob("events.*")] == ["node0"] * 3
    assert not Path("node1/runs").exists()


def test_a_restart_after_a_killed_worker_resumes_from_the_last_checkpoint(start, torchrun, one_process):
    death = json.dumps({"class_path": "troubled.Trouble", "init_args": {"kind": "die_once", "rank": 1}})
    job = "-m lightning_app fit --config job.yaml --trainer.strategy fsdp --last_checkpoint.every_n_steps 1"
    run = start(f"{torchrun} --nproc-per-node 2 --max-restarts 1 {job} --ckpt_path last --trainer.callbacks+", death)
    output, errors = run.communicate(timeout=300)
    assert run.returncode == 0, errors
    assert "starting afresh" in output and f"Resuming from {LAST}" in output
    assert_same_weights(read_weights(LAST), one_process)


def test_tasks_that_slurm_started_find_each_other(start, torchrun, one_process, monkeypatch):
    settings = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "NNODES": 1, "NODEID": 0, "JOB_ID": 1, "JOB_NAME": "job"}
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", torchrun.split()[-1])
    tasks = []
    for task in (0, 1):
        for name, value in (settings | {"PROCID": task, "LOCALID": task}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        tasks.append(start("lightning_app fit --config job.yaml --trainer.devices 2 --ckpt_path last"))
    (first, errors), (second, _) = (task.communicate(timeout=200) for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0], errors
    assert first.endswith("runs/job/version_0\n") and second == ""
    assert_same_weights(read_weights(LAST), one_process)
