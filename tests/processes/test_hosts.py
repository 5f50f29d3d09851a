"""Two hosts in network namespaces, each with a working folder that the other cannot see. It needs root."""

import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

from tests.processes.conftest import JOB

pytestmark = pytest.mark.slow

# The commands share their processes, whose imports take longer than the jobs.
COMMANDS = """
import ctypes, os, sys
import lightning as L
from lightning_app.cli import main
from lightning_app.processes import liveness
from lightning_app.strategies import machines

liveness.SILENCE, machines._SECONDS = 9, 0

class Slow(L.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        if trainer.is_global_zero and trainer.global_step == 1:
            ctypes.PyDLL(None).sleep(12)  # No other thread of this process runs meanwhile.

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 2:
            open("training", "w").close()

for line in [
    "--trainer.max_epochs 1",
    "--ckpt_path last",
    "--ckpt_path runs/job/version_0/checkpoints/last.ckpt",
    "--trainer.strategy fsdp --trainer.strategy.gather_limit 1e-9",
    "--trainer.max_epochs -1 --trainer.callbacks+=__main__.Slow --last_checkpoint.every_n_steps 1",
]:
    print("status", main(["fit", "--config", "job.yaml", *line.split()]), file=sys.stderr)
"""


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"lightning-app-{uuid.uuid4().hex[:8]}-{number}" for number in (0, 1)]
    try:
        ip(f"netns add {names[0]}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs root and iproute2 to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add e0 type veth peer name e0 netns {names[1]}")
        for number, name in enumerate(names, 1):
            for line in (f"addr add 10.77.0.{number}/24 dev e0", "link set e0 up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "del", name], check=False)


def start(host, rank, folder):
    """With the variables that torchrun would set."""
    folder.mkdir()
    (folder / "job.yaml").write_text(JOB)
    (folder / "commands.py").write_text(COMMANDS)
    shutil.copy(Path(__file__).with_name("troubled.py"), folder)
    place = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    place |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "e0", "TORCHELASTIC_RUN_ID": "a"}
    environment = os.environ | {name: str(value) for name, value in place.items()} | {"OMP_NUM_THREADS": "1"}
    with (folder / "errors").open("w") as errors:
        command = ["ip", "netns", "exec", host, sys.executable, "commands.py"]
        return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors)


def test_unshared_folders_are_named_a_slow_save_is_waited_for_and_a_lost_host_ends_the_run(hosts, tmp_path):
    folders = [tmp_path / "0", tmp_path / "1"]
    ranks = [start(host, rank, folders[rank]) for rank, host in enumerate(hosts)]
    try:
        while not (folders[1] / "training").exists() and all(rank.poll() is None for rank in ranks):
            time.sleep(0.1)
        ip(f"-n {hosts[1]} addr flush dev e0")  # To each host, the other is now as silent as one without power.
        statuses = [rank.wait(120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for folder, other in zip(folders, ("10.77.0.2", "10.77.0.1"), strict=True):
        text = (folder / "errors").read_text()
        lines = [line for line in text.splitlines() if line.startswith(("status", "Error"))]
        assert lines[0:7:2] == ["status 0", "status 1", "status 1", "status 1"], text
        assert all("Only some of the nodes can see the checkpoint: rank 0 does" in line for line in lines[1:4:2])
        assert "rank 1 cannot see rank 0's" in lines[5]
        assert len(lines) == 8 and f"the machine {other} has not answered" in lines[7]
    assert statuses == [1, 1] and (folders[1] / "training").exists()
