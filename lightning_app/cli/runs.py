"""Finding the run folders and checkpoints of earlier commands."""

import re
from pathlib import Path

from lightning_app.callbacks.run_logger import versions

LAST = Path("checkpoints", "last.ckpt")


def newest_checkpoint(root: Path, name: str | None) -> Path | None:
    """The last checkpoint of the newest run that has one: of the job ``name``, or with None of any job."""
    if name is None:
        return max(root.glob(f"*/version_*/{LAST}"), key=lambda path: path.stat().st_mtime, default=None)
    candidates = (folder / LAST for _, folder in sorted(versions(root / name).items(), reverse=True))
    return next((path for path in candidates if path.exists()), None)


def folder_of(checkpoint: Path) -> Path | None:
    """The run folder that ``checkpoint`` lies in, if it lies in one."""
    parents = (checkpoint if len(checkpoint.parts) > 3 else checkpoint.resolve()).parents
    found = (parent.parent for parent in parents if parent.name == "checkpoints")
    return next((folder for folder in found if re.fullmatch(r"version_\d+", folder.name)), None)
