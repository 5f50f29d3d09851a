"""Lightning's checkpoint plug-in, with atomic saves and safe loads."""

import os
from collections import Counter
from typing import Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_app.checkpoints.folder import replace_other_kind
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.errors import UserError
from lightning_app.files import write_atomically
from lightning_app.locations import is_url, location
from lightning_app.parallel.group import Group
from lightning_app.parallel.trees import map_instances

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, Counter, set)


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, so a kill or a full disk leaves the previous file whole.

    Where there is a process group, all ranks must load together, as they do in a Trainer.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = location(path)
        target = path.with_name(f".{path.name}.new") if path.is_dir() else path
        with write_atomically(target) as file:
            torch.save(checkpoint, file)
        if target != path:
            replace_other_kind(target, path)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        if (world := Group.world()).size > 1:
            return _read_together(path, weights_only is not False, world)
        return read_checkpoint(path, weights_only=weights_only is not False)


def _read_together(path: Any, weights_only: bool, world: Group) -> dict[str, Any]:
    """Each machine's first rank checks the tensors' bytes, and what any rank finds wrong stops them all."""
    first_here = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"
    paths = world.all_gather_object(str(path) if is_url(path) else os.path.realpath(path))
    checks = first_here or len(set(paths)) > 1  # No rank can vouch for another file than its own.
    checkpoint, problem = {}, None
    try:
        checkpoint = read_checkpoint(path, weights_only, check_tensors=checks)
    except UserError as error:
        problem = str(error)
    reports = world.all_gather_object((problem, str(checkpoint.get("global_step"))))
    if problem := next((problem for problem, _ in reports if problem), None):
        raise UserError(problem)
    if len(steps := {step for _, step in reports}) > 1:
        raise UserError(
            f"The ranks found different checkpoints at {path}, of the steps {', '.join(sorted(steps))}. If a running "
            "job has just replaced it, run the command again. On several machines, put it on a shared disk."
        )
    return checkpoint


def plain_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """``checkpoint`` with Python's numbers for NumPy's in rates and schedules, as ``weights_only=True`` wants them."""
    result = dict(checkpoint)
    if "optimizer_states" in result:
        result["lr_schedulers"] = _without_numpy(result.get("lr_schedulers", []))
        result["optimizer_states"] = [
            {key: _without_numpy(value) if key == "param_groups" else value for key, value in state.items()}
            for state in result["optimizer_states"]
        ]
    return result


def _without_numpy(nested: Any) -> Any:
    return map_instances(np.generic, np.generic.item, nested)


def is_plain(value: Any) -> bool:
    """Whether ``weights_only=True`` accepts ``value``."""
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in (*_PLAIN, torch.Tensor)
