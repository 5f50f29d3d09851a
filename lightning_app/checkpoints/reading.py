"""Reading either kind of checkpoint without running any code from it."""

import argparse
import os
import pickle
import re
import reprlib
from pathlib import Path, PosixPath
from typing import Any

import torch
from lightning.fabric.utilities import AttributeDict
from torch import Tensor

from lightning_app.checkpoints.archives import Damaged, check_file, is_legacy, pinned_path
from lightning_app.checkpoints.folder import INDEX, attach_tensors, load_whole
from lightning_app.checkpoints.limits import Unacceptable, check_sharing
from lightning_app.errors import AS_WEIGHTS, UserError

KEY = "lightning_app"
"""The entry that holds what this package adds to Lightning's checkpoint, the format version first."""

FORMAT = 1

# Inert containers that stock Lightning checkpoints often have among their hyperparameters.
_HARMLESS: list[Any] = [argparse.Namespace, AttributeDict, PosixPath]


def read_checkpoint(
    path: str | os.PathLike[str], weights_only: bool = True, check_tensors: bool = True
) -> dict[str, Any]:
    """Open a checkpoint file or folder. A file's tensors are memory-mapped; a folder's are ``InFolder`` handles.

    Args:
        path: The checkpoint. A running job may replace it meanwhile.
        weights_only: Whether to refuse Python objects, which could run code.
        check_tensors: Whether to compare the tensors' bytes with their checksums too, which reads them all, once in a
            process. Turn it off only to look at the other entries, or where another process checks the same files.
    """
    path = Path(path)
    while True:
        before = _version_of(path / INDEX)
        try:
            return _read(path, weights_only, check_tensors)
        except UserError:
            # A job that saves a folder again deletes the shards that the index named a moment ago.
            if _version_of(path / INDEX) == before:
                raise


def _version_of(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _read(path: Path, weights_only: bool, check_tensors: bool) -> dict[str, Any]:
    if not path.exists():
        raise UserError(f"The checkpoint {path} does not exist. Look for it in the run's checkpoints/ folder.")
    file = path / INDEX if path.is_dir() else path
    if not file.exists():
        raise UserError(f"The folder {path} is not a checkpoint: it has no {INDEX}. Name a .ckpt file or folder.")
    checkpoint = _load(file, weights_only, check_tensors or path.is_dir())
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise UserError(f"{path} is not a Lightning checkpoint: it has no state_dict entry. {AS_WEIGHTS}")
    ours = checkpoint.get(KEY, {})
    version = ours.get("format", FORMAT) if isinstance(ours, dict) else None
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(
            f"The checkpoint {path} has format {reprlib.repr(version):.40}, and this release reads formats up to "
            f"{FORMAT}. Upgrade lightning-parallel to a newer release."
        )
    try:
        # The settings have limits of their own, which apply only where they are used.
        added = [value for name, value in ours.items() if name != "settings"]
        check_sharing(
            [checkpoint["state_dict"], checkpoint.get("optimizer_states"), checkpoint.get("global_step"), added]
        )
    except Unacceptable as cause:
        raise UserError(f"The checkpoint {path} was refused: {cause}. Use another checkpoint.") from None
    return attach_tensors(checkpoint, path, check_tensors) if path.is_dir() else checkpoint


def read_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The whole ``state_dict`` of a checkpoint file or folder, on the CPU."""
    return load_whole(read_checkpoint(path)["state_dict"])


def _load(file: Path, weights_only: bool, check_tensors: bool) -> Any:
    try:
        with file.open("rb") as stream, torch.serialization.safe_globals(_HARMLESS):
            if is_legacy(stream):
                raise UserError(
                    f"{file} is in torch's legacy format, which has no checksums and cannot be mapped into memory. "
                    f"Save it again with torch.save(torch.load(OLD), NEW). {AS_WEIGHTS}"
                )
            check_file(stream, check_tensors)
            # torch opens the file twice, and both times it must be the one that was checked.
            same_file = pinned_path(stream.fileno(), file)
            return torch.load(same_file, map_location="cpu", weights_only=weights_only, mmap=True)
    except UserError:
        raise
    except Damaged as cause:
        raise UserError(f"The checkpoint {file} is damaged: {cause}. Copy it again, or use an earlier one.") from None
    except PermissionError as error:
        raise UserError(f"The checkpoint {file} cannot be read: {error.strerror}. Check its permissions.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise UserError(
                f"The checkpoint {file} holds a Python object ({refused[1]}), and opening it could run code. "
                f"If you trust it, pass weights_only=False in Python. {AS_WEIGHTS}"
            ) from None
        raise UserError(
            f"The checkpoint {file} is damaged, cut short or not a checkpoint. Copy it again, or use an earlier one."
        ) from None
