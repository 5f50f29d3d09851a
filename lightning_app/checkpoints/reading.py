"""Reading either kind of checkpoint without running any code from it."""

import argparse
import os
import pickle
import re
from pathlib import Path, PosixPath
from typing import Any

import torch
from lightning.fabric.utilities import AttributeDict
from torch import Tensor

from lightning_app.checkpoints.folder import INDEX, attach_tensors, load_whole
from lightning_app.errors import UserError

KEY = "lightning_app"
"""The entry that holds what this package adds to Lightning's checkpoint, the format version first."""

FORMAT = 1

# Inert containers that stock Lightning checkpoints often have among their hyperparameters.
_HARMLESS: list[Any] = [argparse.Namespace, AttributeDict, PosixPath]


def read_checkpoint(path: str | os.PathLike[str], weights_only: bool = True) -> dict[str, Any]:
    """Open a checkpoint file or folder. A file's tensors are memory-mapped; a folder's are ``InFolder`` handles."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"The checkpoint {path} does not exist. Look for it in the run's checkpoints/ folder.")
    file = path / INDEX if path.is_dir() else path
    if not file.exists():
        raise UserError(f"The folder {path} is not a checkpoint: it has no {INDEX}. Name a .ckpt file or folder.")
    checkpoint = _load(file, weights_only)
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise UserError(
            f"{path} is not a Lightning checkpoint: it has no state_dict entry. "
            "If it holds bare weights, give it as --model.pretrained."
        )
    ours = checkpoint.get(KEY, {})
    version = ours.get("format", FORMAT) if isinstance(ours, dict) else None
    if not isinstance(version, int) or version > FORMAT:
        raise UserError(
            f"The checkpoint {path} has format {version}, and this release reads formats up to {FORMAT}. "
            "Upgrade lightning-parallel to a newer release."
        )
    return attach_tensors(checkpoint, path) if path.is_dir() else checkpoint


def read_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The whole ``state_dict`` of a checkpoint file or folder, on the CPU."""
    return load_whole(read_checkpoint(path)["state_dict"])


def _load(file: Path, weights_only: bool) -> Any:
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
    except PermissionError as error:
        raise UserError(f"The checkpoint {file} cannot be read: {error.strerror}. Check its permissions.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise UserError(
                f"The checkpoint {file} holds a Python object ({refused[1]}), and opening it could run code. "
                "If you trust it, give its weights as --model.pretrained, or pass weights_only=False in Python."
            ) from None
        raise UserError(
            f"The checkpoint {file} is damaged, cut short or not a checkpoint. Copy it again, or use an earlier one."
        ) from None
