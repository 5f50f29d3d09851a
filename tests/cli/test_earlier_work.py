"""No command destroys what an earlier one has made."""

import bz2
import errno
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.verification.sandbox import sandboxed
from tests.strategies.harness import init_process_group, on_ranks

RUN = Path("runs/own/version_0")
LAST = RUN / "checkpoints/last.ckpt"
CODE = """
import shutil
from pathlib import Path
import h5py, numpy as np
from safetensors.torch import save_file

class Writes(Regression):
    def __init__(self):
        super().__init__()
        Path("built.txt").write_text(str(os.urandom(8)))

    def on_fit_start(self):
        if self.global_rank == 0:
            shutil.rmtree("samples", ignore_errors=True)
            os.makedirs("samples")
            Path("history.csv").write_text("step")
        self.trainer.strategy.barrier()
        assert Path("history.csv").read_text() == "step"
        self.trainer.strategy.barrier()

    def on_train_batch_end(self, *args):
        step = torch.tensor(self.global_step)
        if self.global_rank == 0:
            with open("history.csv", "a") as file:
                file.write(f",{self.global_step}")
            np.save(f"samples/{self.global_step}", step)
            if os.path.exists("step.pt"):
                os.replace("step.pt", "previous.pt")
            torch.save(step, "step.pt")
            assert torch.load("step.pt") == step
            save_file({"step": step}, "step.safetensors")
            with h5py.File("step.h5", "w") as file:
                file["step"] = step.numpy()

class Uploads(L.Callback):
    def on_train_end(self, trainer, module):
        raise BrokenPipeError("the upload failed")
"""


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def code(folder):
    Path("mine.py").write_text(Path("mine.py").read_text() + CODE)


@pytest.mark.parametrize("command", ["verify", "plan --devices 2 --memory 8GB"])
def test_verify_and_plan_leave_the_files_of_a_modules_hooks(cli, code, command):
    job = "--model mine.Writes --data mine.Points --trainer.max_epochs 3"
    cli(f"fit {job}")
    before = files()
    cli(f"{command} {job}")
    assert files() == before and Path("history.csv").read_text().count(",") == 9


@on_ranks(2)
def test_under_verify_a_rank_reads_what_another_has_written(processes):
    from lightning_app.strategies import DDPStrategy
    from lightning_app.verification import verify

    names = {"__name__": "mine"}
    exec(Path(__file__).with_name("own_code.py").read_text() + CODE, names)
    Path("history.csv").write_text("an earlier run's")
    init_process_group(processes)
    assert verify(lambda: (names["Writes"](), names["Points"]()), DDPStrategy(), devices=2, accelerator="cpu").passed
    assert Path("history.csv").read_text() == "an earlier run's"


def test_what_a_rehearsal_removes_is_gone_for_it_alone(folder):
    Path("kept").mkdir()
    for name in "abc":
        Path("kept", name).write_text(name)
    before = files()
    with sandboxed():
        for left in (2, 1, 0):
            min(Path("kept").glob("*")).unlink()
            assert len(list(Path("kept").iterdir())) == left and not Path("kept/a").exists()
        Path("kept").rmdir()
        assert not Path("kept").exists()
        Path("kept").mkdir()
        with Path("kept/a").open("a") as file:
            file.write("new")
        assert [path.read_text() for path in Path("kept").iterdir()] == ["new"]
    assert files() == before


def test_a_rehearsal_leaves_archives_databases_and_links(folder):
    def write(text):
        with bz2.open("log.bz2", "wt") as file, zipfile.ZipFile("all.zip", "a") as archive:
            file.write(text)
            archive.writestr(text, text)
        (database := sqlite3.connect("runs.db")).execute(f"create table {text} (x)")
        database.close()
        with tarfile.open("all.tar", "w") as bundle:
            Path("note.txt").write_text(text[-3:] * (20 - len(text)))
            bundle.add("note.txt")
        Path("latest").unlink(missing_ok=True)
        Path("latest").symlink_to(text)

    write("earlier")
    before = files()
    with sandboxed():
        write("rehearsed")
    assert files() == before and Path("latest").readlink() == Path("earlier")


def test_a_function_that_was_imported_in_a_rehearsal_writes_as_usual_afterwards(folder):
    with sandboxed():
        from os import remove
    remove("mine.py")  # noqa: PTH107
    assert not Path("mine.py").exists()


def test_an_error_in_a_hook_after_training_keeps_its_traceback_and_the_checkpoint(cli, code):
    errors = cli("fit --config own.yaml --trainer.callbacks+=mine.Uploads", status=1).err
    assert "in on_train_end" in errors and "BrokenPipeError: the upload failed" in errors
    assert read_checkpoint(LAST)["global_step"] == 6


def test_resuming_from_an_earlier_checkpoint_leaves_the_run_as_it_is(cli):
    keeper = '{"class_path": "ModelCheckpoint", "init_args": {"filename": "{epoch}", "save_top_k": -1}}'
    cli("fit --config own.yaml --trainer.max_epochs 3 --trainer.callbacks+", keeper)
    before = files()
    said = cli(f"fit --ckpt_path {RUN}/checkpoints/epoch=0.ckpt --trainer.max_steps 4 --trainer.callbacks+", keeper).out
    assert said.endswith("runs/own/version_1\n") and files().items() >= before.items()
    assert read_checkpoint("runs/own/version_1/checkpoints/last.ckpt")["global_step"] == 4
    assert cli(f"fit --ckpt_path {RUN}/checkpoints/epoch=2.ckpt --trainer.max_epochs 4").out.endswith(f"{RUN}\n")


@pytest.mark.parametrize("kind", ["pth", "safetensors", pytest.param("onnx", marks=pytest.mark.slow)])
def test_an_export_that_finds_no_room_keeps_the_earlier_file(cli, refused, kind):
    cli("fit --config own.yaml --model.width 3000 --trainer.max_steps 1")
    Path(f"net.{kind}").write_text("earlier")
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        assert os.strerror(errno.EFBIG) in refused(f"export --ckpt_path {LAST} --output net.{kind}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files() == before


def test_safetensors_that_are_damaged_or_hold_nan_are_refused(cli, refused):
    cli("fit --config job.yaml --trainer.max_steps 1")
    cli("export --ckpt_path last --output net.safetensors")
    job = "test --config job.yaml --model.pretrained"
    cli(f"{job} net.safetensors")
    save_file({name: torch.full_like(t, torch.nan) for name, t in load_file("net.safetensors").items()}, "nan.st")
    Path("zeroed.st").write_bytes(Path("net.safetensors").read_bytes()[:-100] + bytes(100))
    assert "holds NaN" in refused(f"{job} nan.st")
    assert "do not match the checksum" in refused(f"{job} zeroed.st")


KILLED = """
import os, signal
from lightning_app.processes import scratch
with scratch.temporary_folder(scratch.PREFIX) as folder:
    (folder / "weights").write_text("large")
    print(folder, flush=True)
    input()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_run_removes_the_scratch_files_of_a_killed_one_and_not_those_of_a_live_one(cli, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    with subprocess.Popen([sys.executable, "-c", KILLED], stdin=-1, stdout=-1, text=True) as other:
        scratch = Path(other.stdout.readline().strip())
        cli("fit --config own.yaml --trainer.max_steps 1")
        assert (scratch / "weights").exists()
        other.communicate("\n")
    assert other.returncode == -signal.SIGKILL
    cli("fit --config own.yaml --trainer.max_steps 1")
    assert not scratch.exists()
