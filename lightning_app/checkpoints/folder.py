"""A checkpoint as a folder, written by all ranks through ``torch.distributed.checkpoint``.

    last.ckpt/
        checkpoint.pt     Lightning's dictionary, with a placeholder for each model and optimizer tensor
        tensors-ID/       the shards

``checkpoint.pt`` names its shards and is replaced last, so one rename moves from the old checkpoint to the new.
"""

import pickle
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_app.errors import UserError
from lightning_app.files import partial_path, write_atomically

INDEX = "checkpoint.pt"
_SHARDS = "shards"


class InFolder:
    """A tensor that is still on disk."""

    def __init__(self, shards: Path, key: str, placeholder: Tensor) -> None:
        self.shards, self.key, self.shape, self.dtype = shards, key, placeholder.shape, placeholder.dtype


def fill(pairs: Iterable[tuple[Tensor, Tensor | InFolder]]) -> None:
    """Copy each stored tensor into its target. A sharded target reads only its own part, and no ranks talk."""
    wanted: dict[str, Tensor] = {}
    shards = None
    for target, stored in pairs:
        if isinstance(stored, InFolder):
            wanted[stored.key], shards = target, stored.shards
        elif isinstance(target, DTensor):
            part = distribute_tensor(stored, target.device_mesh, target.placements, src_data_rank=None)
            target.to_local().copy_(part.to_local())
        else:
            target.copy_(stored)
    if shards is None:
        return
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(wanted, storage_reader=_Reader(shards), no_dist=True)
    except dcp.CheckpointException:
        raise _damaged(shards.parent, "a shard cannot be read") from None


def load_whole(entries: Any) -> Any:
    """``entries``, however nested, with each ``InFolder`` read into a whole tensor."""
    pairs: list[tuple[Tensor, InFolder]] = []

    def allocate(stored: InFolder) -> Tensor:
        pairs.append((torch.empty(stored.shape, dtype=stored.dtype), stored))
        return pairs[-1][0]

    loaded = apply_to_collection(entries, InFolder, allocate)
    fill(pairs)
    return loaded


def write_folder(checkpoint: dict[str, Any], path: Path, order: Iterable[str] = ()) -> None:
    """Write this rank's entries of ``checkpoint``. All ranks call it; ``path`` must be on a disk that they share.

    ``order`` is that of the weights' names, for when no rank has them all.
    """
    tensors: dict[str, Tensor] = {}

    def set_aside(key: str, tensor: Tensor) -> Tensor:
        tensors[key] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    index = _map_tensors(checkpoint, set_aside)
    staging = partial_path(path)
    together = dist.is_initialized()
    first = not together or dist.get_rank() == 0
    if first:
        _remove(staging)
    parts: list[Any] = [(index["state_dict"], index.get("optimizer_states", []))]
    if together:
        mine, parts = parts[0], [None] * dist.get_world_size()
        dist.all_gather_object(parts, mine)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
            dcp.save(tensors, checkpoint_id=staging / _SHARDS, planner=planner, no_dist=not together)
        if first:
            for weights, optimizers in parts:
                index["state_dict"].update(weights)
                for merged, part in zip(index.get("optimizer_states", []), optimizers, strict=True):
                    merged["state"].update(part["state"])
            names = index["state_dict"]
            names.update({name: names.pop(name) for name in order if name in names})
            _commit(index, staging, path)
    except dcp.CheckpointException as failure:
        raise next(iter(failure.failures.values()))[0] from None
    finally:
        if first:
            _remove(staging)


def attach_tensors(index: dict[str, Any], path: Path) -> dict[str, Any]:
    """Check that the folder is whole, and turn the placeholders of its ``index`` into handles."""
    shards = path / Path(str(index.pop(_SHARDS, _SHARDS))).name
    _check_shards(shards, path)
    return _map_tensors(index, lambda key, placeholder: InFolder(shards, key, placeholder))


def _map_tensors(checkpoint: dict[str, Any], change: Callable[[str, Tensor], Any]) -> dict[str, Any]:
    """A copy of ``checkpoint`` with ``change(key, tensor)`` for each tensor of the model and the optimizers."""

    def visit(key: str, entries: dict[Any, Any]) -> dict[Any, Any]:
        changed = entries.copy()
        for name, value in entries.items():
            if isinstance(value, Tensor):
                changed[name] = change(f"{key}/{name}", value)
            elif isinstance(value, dict):
                changed[name] = visit(f"{key}/{name}", value)
        return changed

    result = {**checkpoint, "state_dict": visit("model", checkpoint["state_dict"])}
    if "optimizer_states" in checkpoint:
        result["optimizer_states"] = [
            {**optimizer, "state": visit(f"optimizer{number}", optimizer["state"])}
            for number, optimizer in enumerate(checkpoint["optimizer_states"])
        ]
    return result


def _commit(index: dict[str, Any], staging: Path, path: Path) -> None:
    _check_shards(staging / _SHARDS, path, " Folder checkpoints need a disk that all machines share.")
    home = path if path.is_dir() else staging
    name = f"tensors-{uuid.uuid4().hex[:8]}"
    (staging / _SHARDS).rename(home / name)
    with write_atomically(home / INDEX) as file:
        torch.save({**index, _SHARDS: name}, file)
    if home is staging:
        replace_other_kind(staging, path)
    for old in path.glob("tensors-*"):
        if old.name != name:
            _remove(old)


def replace_other_kind(new: Path, path: Path) -> None:
    """Rename ``new`` to ``path``. No single rename swaps a file and a folder, so the old one steps aside first."""
    aside = path.with_name(f"{path.name}.previous")
    if path.exists():
        _remove(aside)
        path.rename(aside)
    new.rename(path)
    _remove(aside)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def _check_shards(shards: Path, path: Path, remedy: str | None = None) -> None:
    try:
        pieces = list(_Reader(shards).read_metadata().storage_data.values())
    except Exception:  # A damaged pickle can raise nearly anything.
        raise _damaged(path, f"{shards.name}/.metadata is missing or cannot be read", remedy) from None
    ends: dict[str, int] = {}
    for piece in pieces:
        ends[piece.relative_path] = max(ends.get(piece.relative_path, 0), piece.offset + piece.length)
    for name, end in ends.items():
        if not (shards / name).exists():
            raise _damaged(path, f"the shard {name} is missing", remedy)
        if (shards / name).stat().st_size < end:
            raise _damaged(path, f"the shard {name} is cut short", remedy)


def _damaged(path: Path, cause: str, remedy: str | None = None) -> UserError:
    remedy = remedy or " Copy the whole folder again, or use an earlier checkpoint."
    return UserError(f"The checkpoint {path} is damaged: {cause}.{remedy}")


class _MetadataUnpickler(pickle.Unpickler):
    """Admits the record types of torch's ``.metadata`` file, which torch itself reads with a plain ``pickle.load``."""

    _RECORDS = "torch.distributed.checkpoint.metadata"
    _OTHERS = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    )

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return PurePosixPath
        if module in (self._RECORDS, "torch") or (module, name) in self._OTHERS:
            found = super().find_class(module, name) if "." not in name else None
            record = isinstance(found, type) and found.__module__ == self._RECORDS
            if record or isinstance(found, torch.dtype) or (module, name) in self._OTHERS:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in checkpoint metadata")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()
