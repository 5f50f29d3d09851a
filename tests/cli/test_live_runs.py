"""A run folder has one training run at a time, and its checkpoint can be read while that run goes on."""

import json
import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_app import UserError
from lightning_app.callbacks.run_logger import LOCK
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.folder import load_whole, write_folder
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.cli import main
from lightning_app.files import locked, write_atomically
from lightning_app.tasks import Classifier
from tests.release import jobs
from tests.strategies.harness import init_process_group, on_ranks

RUN = Path("runs/job/version_0")
RESUME = "fit --config job.yaml --ckpt_path last"


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and "events" not in path.name}


@pytest.mark.parametrize("resumed", [False, True])
def test_a_second_run_is_refused_while_test_and_predict_work(cli, refused, resumed):
    if resumed:
        cli("fit --config job.yaml --trainer.max_epochs 1")
    seen = []

    def meanwhile(module, batch, batch_idx):
        if module.global_step == 4 and not seen:
            seen.append(True)
            before = files_of(RUN), sorted(RUN.iterdir())
            seen.append(refused(f"{RESUME} --trainer.max_epochs 9"))
            assert (files_of(RUN), sorted(RUN.iterdir())) == before
            for command in ("test", "predict"):
                cli(f"{command} --name job --ckpt_path last")
            cli(f"fit --ckpt_path {RUN}/checkpoints/last.ckpt --name other")

    with mock.patch.object(Classifier, "on_train_batch_start", meanwhile):
        cli(RESUME)
    assert f"Another run is still training in {RUN}" in seen[1]
    assert json.loads((RUN / "metrics.json").read_text()).keys() >= {"Loss/train", "Loss/test"}
    assert cli(f"{RESUME} --trainer.max_epochs 3").out.endswith(f"{RUN}\n")


def test_a_failed_run_frees_its_folder(cli):
    cli("fit --config own.yaml --last_checkpoint.every_n_steps 1 --model.fail_on_rank 0", status=1)
    assert cli("fit --config own.yaml --ckpt_path last --model.fail_on_rank 7").out.endswith("runs/own/version_0\n")


def hold_and_fork(path, pipe):
    with locked(path, wait=False):
        if os.fork() == 0:  # as a loader's worker
            pipe.send(os.getpid())
        time.sleep(60)
        os._exit(0)


def test_a_killed_run_frees_its_folder_although_its_workers_live(tmp_path):
    ours, theirs = multiprocessing.Pipe()
    run = multiprocessing.get_context("fork").Process(target=hold_and_fork, args=(tmp_path / LOCK, theirs))
    run.start()
    worker = ours.recv()
    try:
        with pytest.raises(BlockingIOError), locked(tmp_path / LOCK, wait=False):
            pass
        run.kill()
        run.join()
        with locked(tmp_path / LOCK, wait=False):
            os.kill(worker, 0)
    finally:
        run.kill()
        os.kill(worker, signal.SIGKILL)


def test_a_disk_without_locks_and_a_read_only_run_still_serve(cli):
    cli("fit --config job.yaml --trainer.max_epochs 1")
    with mock.patch("fcntl.flock", side_effect=OSError(38, "Function not implemented")):
        assert "cannot be locked" in cli(RESUME).out
    before = files_of(RUN)
    with mock.patch(
        "lightning_app.cli.job.os.access", lambda path, mode, **_: Path(path) != RUN and os.path.lexists(path)
    ):
        assert cli(f"{RESUME} --trainer.max_epochs 3").out.endswith("runs/job/version_1\n")
    assert files_of(RUN) == before


@on_ranks(2)
def test_all_ranks_of_a_second_run_stop(processes):
    init_process_group(processes)
    arguments = ["fit", "--ckpt_path", str(jobs.last("file")), "--trainer.devices", "2"]
    if dist.get_rank() == 0:
        jobs.copy_stored()
    dist.barrier()
    with (
        locked(jobs.run_folder("file") / LOCK if dist.get_rank() else Path("other"), wait=False),
        mock.patch("lightning_app.cli.reporting._explain", return_value=("", -2.5 * dist.get_rank())) as explain,
        mock.patch.dict(os.environ),
    ):
        dist.barrier()
        assert main(arguments) == 1
    assert "Another run is still training" in str(explain.call_args.args[0])


def test_two_writers_of_one_file_take_turns(tmp_path):
    def write(letter):
        with write_atomically(tmp_path / "file") as file:
            for _ in range(5):
                file.write(letter * 10_000)
                time.sleep(0.001)
        return (tmp_path / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write, [b"a", b"b"] * 10)) <= {b"a" * 50_000, b"b" * 50_000}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("leftover", [".file.partial", ".file.partial/shard"])
def test_what_a_killed_save_of_either_kind_left_is_replaced(tmp_path, leftover):
    (tmp_path / leftover).parent.mkdir(exist_ok=True)
    (tmp_path / leftover).write_text("longer than the new contents")
    with write_atomically(tmp_path / "file") as file:
        file.write(b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"new"}


def test_a_folder_checkpoint_is_read_whole_although_its_run_saves_again(tmp_path):
    def save(value):
        write_folder({"state_dict": {"weight": torch.full((2,), value)}}, tmp_path / "last.ckpt")

    save(1)
    opened = read_checkpoint(tmp_path / "last.ckpt")
    save(2)
    assert load_whole(opened["state_dict"])["weight"].tolist() == [1, 1]

    load, pending = torch.load, [3]

    def load_and_save(*arguments, **options):
        index = load(*arguments, **options)
        while pending:
            save(pending.pop())
        return index

    with mock.patch("torch.load", load_and_save), pytest.raises(UserError, match="has just saved it, try again"):
        read_weights(tmp_path / "last.ckpt")
    assert read_weights(tmp_path / "last.ckpt")["weight"].tolist() == [3, 3]
