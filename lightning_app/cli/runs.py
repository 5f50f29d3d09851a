"""Finding the run folders and checkpoints of earlier commands."""

import re
from pathlib import Path

from lightning_app.callbacks.last_checkpoint import FINAL, LAST
from lightning_app.callbacks.run_logger import versions
from lightning_app.checkpoints.folder import INDEX, is_checkpoint
from lightning_app.checkpoints.reading import read_checkpoint, step_of
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.locations import location

_CHECKPOINTS = "checkpoints"


def newest_checkpoint(root: Path, name: str | None, final: bool = False) -> Path | None:
    """The last checkpoint of the newest run that has one: of the job ``name``, or with None of any job.

    With ``final``, it is that run's ``final.ckpt`` if there is one.
    """
    if name is None:
        found = max(filter(is_checkpoint, root.glob(f"*/version_*/{_CHECKPOINTS}/{LAST}")), key=_modified, default=None)
    else:
        folders = (folder for _, folder in sorted(versions(root / name).items(), reverse=True))
        found = next(filter(is_checkpoint, (folder / _CHECKPOINTS / LAST for folder in folders)), None)
    return found.with_name(FINAL) if final and found and is_checkpoint(found.with_name(FINAL)) else found


def best_checkpoint(last: Path) -> Path:
    """That of the first ``ModelCheckpoint`` that monitors a value, in the run of the checkpoint ``last``."""
    awaits_a_value = False
    # After a kill, a later checkpoint than the last may have replaced the best one that the last knows.
    for path in sorted(filter(is_checkpoint, last.parent.glob("*.ckpt")), key=_modified, reverse=True):
        states = read_checkpoint(path, check_tensors=False).get("callbacks", {}).values()
        state = next(
            (one for one in states if isinstance(one, dict) and one.get("monitor") and "best_model_path" in one), {}
        )
        awaits_a_value = awaits_a_value or (bool(state) and not state["best_model_path"])
        if best := state.get("best_model_path"):
            for found in filter(is_checkpoint, (last.with_name(location(best).name), location(best))):
                return found  # The first is there also if the run has been moved.
    if awaits_a_value:
        say("The run ended before its first validation, so its best checkpoint is its last.")
        return last
    raise UserError(
        f"--ckpt_path best: the run of {last} has kept no best checkpoint. Train with a ModelCheckpoint that has a "
        "monitor, or use --ckpt_path last."
    )


def _modified(checkpoint: Path) -> float:
    return (checkpoint / INDEX if checkpoint.is_dir() else checkpoint).stat().st_mtime


def folder_of(checkpoint: Path) -> Path | None:
    """The run folder that ``checkpoint`` lies in, if it lies in one."""
    parents = (checkpoint if len(checkpoint.parts) > 3 else checkpoint.resolve()).parents
    found = (parent.parent for parent in parents if parent.name == _CHECKPOINTS)
    return next((folder for folder in found if re.fullmatch(r"version_\d+", folder.name)), None)


def has_later_state(folder: Path, checkpoint: Path, step: int) -> bool:
    """Whether the run in ``folder`` went on beyond ``checkpoint``, which is of ``step``."""
    last = folder / _CHECKPOINTS / LAST
    return last.resolve() != checkpoint.resolve() and is_checkpoint(last) and (step_of(last) or 0) > step
