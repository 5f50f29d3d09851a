"""Lightning's checkpoint plug-in, with atomic saves and safe loads."""

import argparse
import enum
import os
from collections import Counter
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_app.checkpoints.folder import replace_other_kind
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.errors import UserError
from lightning_app.files import write_atomically
from lightning_app.parallel.group import Group
from lightning_app.parallel.trees import map_leaves

_ATTEMPTS = 10  # A running job may save between the moments at which two ranks open its checkpoint.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, Counter, set)


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, so a kill or a full disk leaves the previous file whole.

    Where there is a process group, all ranks must load together, as they do in a Trainer. URLs such as ``s3://`` are
    left to Lightning.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if _is_url(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        path = Path(path)
        target = path.with_name(f".{path.name}.new") if path.is_dir() else path
        with write_atomically(target) as file:
            torch.save(checkpoint, file)
        if target != path:
            replace_other_kind(target, path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if _is_url(path):
            return super().load_checkpoint(path, weights_only=weights_only is not False)
        if (world := Group.world()).size > 1:
            return _read_together(path, weights_only is not False, world)
        return read_checkpoint(path, weights_only=weights_only is not False)


def _read_together(path: Any, weights_only: bool, world: Group) -> dict[str, Any]:
    """Each machine's first rank checks the tensors' bytes, and what any rank finds wrong stops them all."""
    first_here = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
    paths = world.all_gather_object(os.path.realpath(path))
    checks = first_here or len(set(paths)) > 1  # No rank can vouch for another file than its own.
    for _ in range(_ATTEMPTS):
        checkpoint, problem = {}, None
        try:
            checkpoint = read_checkpoint(path, weights_only, check_tensors=checks)
        except UserError as error:
            problem = str(error)
        reports = world.all_gather_object((problem, str(checkpoint.get("global_step"))))
        if problem := next((problem for problem, _ in reports if problem), None):
            raise UserError(problem)
        steps = {step for _, step in reports}
        if len(steps) == 1:
            return checkpoint
    raise UserError(
        f"The ranks found different checkpoints at {path}, of the steps {', '.join(sorted(steps))}. If a running job "
        "keeps replacing it, use a copy. On several machines, put it on a shared disk."
    )


def plain_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """``checkpoint`` in a form that ``weights_only=True`` accepts.

    Hyperparameters that are objects, such as a network or a loss, are left out, and NumPy numbers in rates and
    schedules become Python's. What a module or callback stored by itself stays as it is.
    """
    result = dict(checkpoint)
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in result:
            settings = {name: _simplify(value) for name, value in result[key].items()}
            result[key] = {name: value for name, value in settings.items() if is_plain(value)}
    if "optimizer_states" in result:
        result["lr_schedulers"] = _simplify(result.get("lr_schedulers", []))
        result["optimizer_states"] = [
            {**state, "param_groups": _simplify(state["param_groups"])} for state in result["optimizer_states"]
        ]
    return result


def _simplify(nested: Any) -> Any:
    def simplify(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, enum.Enum):
            return _simplify(value.value)
        if isinstance(value, argparse.Namespace):
            return _simplify(vars(value))
        return _simplify(dict(value)) if isinstance(value, dict) and not isinstance(value, Counter) else value

    return map_leaves(simplify, nested, is_leaf=lambda value: type(value) not in (dict, list, tuple))


def is_plain(value: Any) -> bool:
    """Whether ``weights_only=True`` accepts ``value``."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in (*_PLAIN, torch.Tensor)


def _is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)
