"""Reading either kind of checkpoint without running any code from it."""

import pickle
import re
import reprlib
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_app.checkpoints import unpickling
from lightning_app.checkpoints.archives import Damaged, check_archive, check_once, local_copy, pinned_path
from lightning_app.checkpoints.folder import INDEX, attach_tensors, load_whole
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.locations import Location, location

KEY = "lightning_app"
"""The entry that holds what this package adds to Lightning's checkpoint, the format version first."""

FORMAT = 2

BEFORE_EARLY_END = "lightning_app_before_early_end"
"""The entry that holds what the end of an unfinished epoch has changed, as it was before."""

_LEGACY_START = b"\x80\x02\x8a\x0a"  # The pickled magic number of torch before 1.6.
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "datamodule_hparams_type")
_FOR_TRAINING = ("loops", "optimizer_states", "lr_schedulers", BEFORE_EARLY_END)


def read_checkpoint(path: Location, weights_only: bool = True, check_tensors: bool = True) -> dict[str, Any]:
    """Open a checkpoint file or folder. A file's tensors are memory-mapped; a folder's are ``InFolder`` handles.

    Args:
        path: The checkpoint's path or URL. Once it is open, a running job may replace a local one.
        weights_only: Whether to build no Python objects, which could run code. Those among the hyperparameters and in
            the state of training are then only described, and any others are refused.
        check_tensors: Whether to compare the tensors' bytes with their checksums too, which reads them all, once in a
            process. Turn it off only to look at the other entries, or where another process checks the same files.
    """
    path = location(path)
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
    _require_built([item for item in checkpoint.items() if item[0] not in _HYPERPARAMETERS + _FOR_TRAINING], path)
    return attach_tensors(checkpoint, path, check_tensors) if path.is_dir() else checkpoint


def require_resumable(checkpoint: dict[str, Any], path: Location) -> None:
    """Training needs the whole state of its optimizers, schedulers and loaders."""
    _require_built([checkpoint.get(key) for key in _FOR_TRAINING], path)


def _require_built(entries: Any, path: Location) -> None:
    if unbuilt := unpickling.first_unbuilt(entries):
        raise _holds_object(path, unbuilt.name)


def _holds_object(path: Location, name: str) -> UserError:
    return UserError(
        f"The checkpoint {path} holds a Python object ({name:.200}), and building it could run code. If you trust it, "
        f"pass weights_only=False in Python. {AS_WEIGHTS}"
    )


def step_of(path: Location) -> int | None:
    """The step at which a checkpoint was saved, or None if it cannot be read."""
    try:
        step = read_checkpoint(path, check_tensors=False).get("global_step")
    except UserError:
        return None
    return step if isinstance(step, int) else None


def read_weights(path: Location) -> dict[str, Tensor]:
    """The whole ``state_dict`` of a checkpoint file or folder, on the CPU."""
    return load_whole(read_checkpoint(path)["state_dict"])


def _load(file: Path, weights_only: bool, check_tensors: bool) -> Any:
    try:
        with (local := local_copy(file)).open("rb") as stream:
            if stream.read(4) == _LEGACY_START:
                raise UserError(
                    f"{file} is in torch's legacy format, which has no checksums and cannot be mapped into memory. "
                    f"Save it again with torch.save(torch.load(OLD), NEW). {AS_WEIGHTS}"
                )
            check = partial(check_archive, stream, check_tensors)
            check_once(stream, check) if check_tensors else check()
            # torch opens the file twice, and both times it must be the one that was checked.
            same_file = pinned_path(stream.fileno(), local)
            if weights_only:
                return unpickling.load(same_file)
            return torch.load(same_file, map_location="cpu", weights_only=False, mmap=True)
    except UserError:
        raise
    except Damaged as cause:
        raise UserError(f"The checkpoint {file} is damaged: {cause}. Copy it again, or use an earlier one.") from None
    except PermissionError as error:
        raise UserError(f"The checkpoint {file} cannot be read: {error.strerror}. Check its permissions.") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refused = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if refused:
            raise _holds_object(file, refused[1]) from None
        raise UserError(
            f"The checkpoint {file} is damaged, cut short or not a checkpoint. Copy it again, or use an earlier one."
        ) from None
