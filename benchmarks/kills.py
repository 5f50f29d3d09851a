"""Kills real runs at random moments, resumes them, and compares their weights with an unbroken run's, bit for bit.

Each strategy and kind of checkpoint gets one run, which is killed several times on its way. It saves after every step.
The victim is the first rank, the last rank or all of them. One kill of each run lands in a save that is half done.
"""

import itertools
import random
import subprocess
import tempfile
import time
from argparse import Namespace, _ArgumentGroup
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import harness

REPEATS = 1
JOB = """
name: job
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model: {class_path: lightning_app.models.MLP, init_args: {sizes: [64, 256, 256, 256, 1]}}
    scheduler: {class_path: lightning_app.schedules.WarmupCosine, init_args: {warmup: 0.3}}
    scheduler_interval: step
data: {class_path: lightning_app.data.SyntheticDataModule, init_args: {rows: 100, features: 64, batch_size: 16}}
last_checkpoint: {every_n_steps: 1}
"""
CHECKPOINTS = Path("runs/job/version_0/checkpoints")
EPOCHS_A_KILL = 3


class Outcome(NamedTuple):
    kills: int
    during_saves: int
    slowest_exit: float
    identical: bool


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--kills", type=harness.positive, default=5, help="for each of the six runs (default: 5)")


def run(options: Namespace) -> None:
    draws, rows = random.Random(0), []
    for strategy, kind in itertools.product(("ddp", "fsdp", "pipeline"), ("file", "folder")):
        victims = ["all, saving", *draws.choices(["first", "last", "all"], k=options.kills - 1)]
        with tempfile.TemporaryDirectory(prefix="kills-") as folder:
            outcome = trial(Path(folder), strategy, kind == "folder", victims, draws, options)
        rows.append((strategy, kind, *outcome[:2], f"{outcome.slowest_exit:.1f}", "yes" if outcome.identical else "NO"))
    harness.print_table(["Strategy", "Checkpoint", "Kills", "During a save", "Slowest exit, s", "Identical"], rows)
    if any(row[-1] == "NO" for row in rows):
        raise harness.BenchmarkError("A resumed run ended with other weights than the unbroken one.")


def trial(
    folder: Path, strategy: str, sharded: bool, victims: list[str], draws: random.Random, options: Namespace
) -> Outcome:
    """Run the job once unbroken, and once with a kill for each of ``victims``.

    A victim is "first", "last" or "all". With ", saving" after "first" or "all", the kill cuts a save short.
    """
    from lightning_app.checkpoints import read_weights

    layout = ("--trainer.strategy", strategy, "--trainer.strategy.sharded_checkpoints", sharded)
    devices = ("--trainer.accelerator", options.accelerator, "--trainer.devices", options.devices)
    length = ("--trainer.max_epochs", EPOCHS_A_KILL * (len(victims) + 1))
    command = harness.python("lightning_app", "fit", "--config", JOB, *layout, *devices, *length, "--ckpt_path", "last")

    whole, broken = _Run(command, folder / "whole"), _Run(command, folder / "broken")
    stretch = whole.finish() / (len(victims) + 1)
    during_saves, exits = 0, []
    for victim in victims:
        exits.append(broken.kill(victim, after=draws.uniform(0, 0.7 * stretch)))
        during_saves += broken.is_saving()
        if victim.endswith("saving") and not broken.is_saving():
            raise harness.BenchmarkError("A kill that was aimed at a save has cut none short.")
        read_weights(broken.checkpoints / "last.ckpt")
    broken.finish()
    expected, actual = (read_weights(one.checkpoints / "last.ckpt") for one in (whole, broken))
    if broken.is_saving():
        raise harness.BenchmarkError("What a killed save left behind is still there at the end of the run.")
    return Outcome(len(exits), during_saves, max(exits), all(actual[name].equal(expected[name]) for name in expected))


class _Run:
    def __init__(self, command: harness.Command, folder: Path) -> None:
        self.command, self.folder, self.checkpoints = command, folder, folder / CHECKPOINTS
        folder.mkdir()

    def finish(self) -> float:
        """Run to the end. Returns the seconds from the first save to the last."""
        process = self._start()
        first = self._saved_at()
        output, _ = process.communicate(timeout=300)
        if process.returncode:
            raise harness.BenchmarkError(f"A run failed:\n{output}")
        return self._saved_at() - first

    def kill(self, victim: str, after: float) -> float:
        """Run on, and kill ``after`` seconds past the first new save. Returns the seconds until no rank is left."""
        process = self._start()
        ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        time.sleep(after)
        if victim.endswith("saving"):
            self._freeze_while_saving(process, ranks[0])
        for rank in {"first": ranks[:1], "last": ranks[-1:]}.get(victim.partition(",")[0], ranks):
            rank.kill()
        start = time.monotonic()
        output, _ = process.communicate(timeout=30)  # The pipe stays open as long as any rank lives.
        if process.returncode == 0:
            raise harness.BenchmarkError(f"A killed run reported success:\n{output}")
        return time.monotonic() - start

    def is_saving(self) -> bool:
        """Whether a save has written some bytes and has not finished. After a kill: whether one was cut short."""
        with suppress(OSError):  # A live run renames what this looks at.
            partials = list(self.checkpoints.glob(".*partial"))
            files = [*partials, *(path for partial in partials for path in partial.glob("*/*"))]
            # A folder gets its new tensors beside the old ones, which go once the index names the new.
            tensors = [one for one in self.checkpoints.glob("last.ckpt/tensors-*") if any(one.iterdir())]
            return len(tensors) > 1 or any(path.is_file() and path.stat().st_size for path in files)
        return False

    def _freeze_while_saving(self, process: subprocess.Popen[str], first: psutil.Process) -> None:
        """Leave the first rank, which completes each save, stopped within one. A save is too short to aim at."""
        while process.poll() is None:
            if self.is_saving():
                first.suspend()
                while first.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    time.sleep(0.0001)
                if self.is_saving():
                    return
                first.resume()
            time.sleep(0.0001)
        raise harness.BenchmarkError("The run ended before a save could be cut short.")

    def _start(self) -> subprocess.Popen[str]:
        """Start the command, and wait until it has saved."""
        before = self._saved_at()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(self.command, cwd=self.folder, text=True, **pipes)
        while self._saved_at() == before:
            if process.poll() is not None:
                raise harness.BenchmarkError(f"A run ended without saving:\n{process.communicate()[0]}")
            time.sleep(0.005)
        return process

    def _saved_at(self) -> float:
        last = self.checkpoints / "last.ckpt"
        index = last / "checkpoint.pt" if last.is_dir() else last
        return index.stat().st_mtime if index.exists() else 0.0
