"""A checkpoint as a folder, written by all ranks through ``torch.distributed.checkpoint``.

    last.ckpt/
        checkpoint.pt     Lightning's dictionary, with a placeholder for each model and optimizer tensor
        tensors-ID/       the shards

``checkpoint.pt`` names its shards and is replaced last, so one rename moves from the old checkpoint to the new.
"""

import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_app.checkpoints.archives import Damaged
from lightning_app.checkpoints.shards import Shards, checksum_of_complete
from lightning_app.errors import UserError
from lightning_app.files import partial_path, write_atomically
from lightning_app.locations import as_os_errors, is_remote, location, move, remove
from lightning_app.parallel.group import Group
from lightning_app.parallel.sharding.spilling import note_whole
from lightning_app.parallel.trees import map_instances, map_with_paths

INDEX = "checkpoint.pt"
_SHARDS = "shards"
_CHECKSUM = "shards_checksum"
_IF_DAMAGED = "If a running job has just saved it, try again. Otherwise copy the whole folder, or use an earlier one."


class InFolder:
    """A tensor that is still on disk."""

    def __init__(self, shards: Shards, key: str, placeholder: Tensor) -> None:
        self.shards, self.key, self.shape, self.dtype = shards, key, placeholder.shape, placeholder.dtype


def fill(pairs: Iterable[tuple[Tensor, Tensor | InFolder]]) -> None:
    """Copy each stored tensor into its target. A sharded target reads only its own part, and no ranks talk."""
    wanted: dict[str, Tensor] = {}
    handle = None
    for target, stored in pairs:
        if isinstance(stored, InFolder):
            wanted[stored.key], handle = target, stored
        elif isinstance(target, DTensor):
            part = distribute_tensor(stored, target.device_mesh, target.placements, src_data_rank=None)
            target.to_local().copy_(part.to_local())
        else:
            target.copy_(stored)
    if handle is not None:
        with _damage_of(handle.shards.folder.parent):
            handle.shards.load(wanted)


def load_whole(entries: Any) -> Any:
    """``entries``, however nested, with each ``InFolder`` read into a whole tensor."""

    def read(stored: InFolder) -> Tensor:
        whole = torch.empty(stored.shape, dtype=stored.dtype)
        fill([(whole, stored)])
        return note_whole(whole)

    return map_instances(InFolder, read, entries)


def write_folder(checkpoint: dict[str, Any], path: Path, order: Iterable[str] = (), world: Group | None = None) -> None:
    """Write this rank's entries of ``checkpoint``. All ranks call it; ``path`` must be on a disk that they share.

    ``order`` is that of the weights' names, for when no rank has them all. Another thread than the main one needs a
    ``world`` of its own.
    """
    tensors: dict[str, Tensor] = {}

    def set_aside(key: str, tensor: Tensor) -> Tensor:
        tensors[key] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    index = _map_tensors(checkpoint, set_aside)
    world = world or Group.world()
    first = world.rank == 0
    # A new local folder gets its name once it is whole. An object store would have to copy the shards for that.
    home = path if path.is_dir() or (is_remote(path) and not path.exists()) else partial_path(path)
    if first:
        remove(partial_path(path))
    parts = world.all_gather_object((index["state_dict"], index.get("optimizer_states", [])))
    shards = location(world.broadcast_object(str(home / f"tensors-{uuid.uuid4().hex[:8]}")))
    try:
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        group, target = world.process_group, str(shards) if is_remote(shards) else shards
        if not group:  # For good, since only one thread can restore the filters safely.
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.save(tensors, checkpoint_id=target, planner=planner, process_group=group, no_dist=not group)
        if first:
            for weights, optimizers in parts:
                index["state_dict"].update(weights)
                for merged, part in zip(index.get("optimizer_states", []), optimizers, strict=True):
                    # A rank that has merely looked for a weight's state has an empty one.
                    own = part.get("state", {}).items()
                    merged.get("state", {}).update((k, v) for k, v in own if not isinstance(v, dict) or v)
            names = index["state_dict"]
            names.update({name: names.pop(name) for name in order if name in names})
            _write_index(index, shards)
    except (Exception, dcp.CheckpointException) as error:
        if first:
            with suppress(Exception):
                remove(shards if home == path else home)
        if isinstance(error, dcp.CheckpointException):
            with as_os_errors(path):
                raise next(iter(error.failures.values()))[0] from None
        raise
    if first:
        if home != path:
            replace_other_kind(home, path)
        for old in list(path.glob("tensors-*")):
            if old.name != shards.name:
                remove(old)


def is_checkpoint(path: Path) -> bool:
    """A folder whose first save was cut short has no index."""
    return (path / INDEX).exists() if path.is_dir() else path.exists()


def attach_tensors(index: dict[str, Any], path: Path, check_tensors: bool) -> dict[str, Any]:
    """Check that the folder is whole, and turn the placeholders of its ``index`` into handles."""

    def handle(key: str, placeholder: Tensor) -> InFolder | Tensor:
        if not placeholder.is_meta:  # Format 1 has the tensors that lie in lists in its index.
            return placeholder
        shards.require(key, placeholder)
        return InFolder(shards, key, placeholder)

    with _damage_of(path):
        shards = Shards(path / Path(str(index.pop(_SHARDS, _SHARDS))).name, index.pop(_CHECKSUM, None))
        if check_tensors:
            shards.check_bytes()
        return _map_tensors(index, handle)


def _map_tensors(checkpoint: dict[str, Any], change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
    """A copy of ``checkpoint`` with ``change(key, tensor)`` for each tensor of the model and the optimizers."""

    def visit(key: str, entries: dict[Any, Any]) -> dict[Any, Any]:
        def leaf(path: tuple[Any, ...], tensor: Tensor) -> Any:
            return change("/".join(map(str, path)), tensor)

        return map_with_paths(leaf, entries, is_leaf=torch.is_tensor, path=(key,))

    result = {**checkpoint, "state_dict": visit("model", checkpoint["state_dict"])}
    if "optimizer_states" in checkpoint:
        result["optimizer_states"] = [
            {**optimizer, "state": visit(f"optimizer{number}", optimizer["state"])}
            if "state" in optimizer
            else optimizer
            for number, optimizer in enumerate(checkpoint["optimizer_states"])
        ]
    return result


def _write_index(index: dict[str, Any], shards: Path) -> None:
    with _damage_of(shards.parent, "Folder checkpoints need a disk that all machines share."):
        checksum = checksum_of_complete(shards)
    with write_atomically(shards.parent / INDEX) as file:
        torch.save({**index, _SHARDS: shards.name, _CHECKSUM: checksum}, file)


def replace_other_kind(new: Path, path: Path) -> None:
    """Rename ``new`` to ``path``. No single rename swaps a file and a folder, so the old one steps aside first."""
    aside = path.with_name(f"{path.name}.previous")
    if path.exists():
        remove(aside)
        move(path, aside)
    move(new, path)
    remove(aside)


@contextmanager
def _damage_of(path: Path, remedy: str = _IF_DAMAGED) -> Iterator[None]:
    try:
        yield
    except Damaged as cause:
        raise UserError(f"The checkpoint {path} is damaged: {cause}. {remedy}") from None
