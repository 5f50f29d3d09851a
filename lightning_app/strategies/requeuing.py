"""SLURM's requeue signal: the job saves and is queued again, and its next start resumes from that checkpoint.

A note in the root folder names the checkpoint. The note's own name holds the job, the command line and which of the
program's runs it is, so that no other run finds it.
"""

import os
import subprocess
import sys
import zlib
from pathlib import Path

from lightning_app.console import say
from lightning_app.files import write_atomically
from lightning_app.locations import Location, location, remove

_fits_finished = 0


def job() -> str | None:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def checkpoint_of_job(root: Location) -> str | None:
    """What this run saved when it was last requeued."""
    return _note(root).read_text(encoding="utf-8") if job() and _note(root).exists() else None


def own_checkpoint(root: Location) -> Path:
    """Where a run without ``LastCheckpoint`` saves."""
    return _note(root).with_name(f"{_note(root).name[1:]}.ckpt")


def requeue(root: Location, checkpoint: Path | None) -> None:
    """On rank 0, once ``checkpoint`` is written."""
    if checkpoint is not None:
        with write_atomically(_note(root)) as file:
            file.write(str(checkpoint).encode())
    try:
        subprocess.run(["scontrol", "requeue", str(job())], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        say(f"SLURM job {job()} could not be requeued ({error}). Submit it again with --ckpt_path {checkpoint}.")


def finish(root: Location, is_first_rank: bool) -> None:
    """All ranks call it when a run has trained to its end."""
    global _fits_finished
    if job() and is_first_rank:
        remove(_note(root))
    _fits_finished += 1


def _note(root: Location) -> Path:
    run = zlib.crc32(repr((Path(sys.argv[0]).name, sys.argv[1:], _fits_finished)).encode())
    return location(root) / f".slurm-{job()}-{run:08x}"
