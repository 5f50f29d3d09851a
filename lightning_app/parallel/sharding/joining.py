"""Bringing together weights that are split into stages and shards."""

import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_app.errors import UserError
from lightning_app.parallel.group import Group, unsharded
from lightning_app.parallel.sharding.remote import REMEDY, RemoteParameter, View, bring_back, current_view
from lightning_app.parallel.sharding.spilling import bytes_of, can_spill, note_whole, note_written, spilling
from lightning_app.parallel.trees import map_tensors, tensors_in
from lightning_app.processes.scratch import SCRATCH


class _Left(NamedTuple):
    originals: Mapping[str, nn.Parameter]
    """The user's own parameter objects."""
    buffers: dict[str, int]
    """The rank that has each buffer's latest values."""
    guards: list[RemovableHandle]


_left_split: WeakKeyDictionary[nn.Module, _Left] = WeakKeyDictionary()


def leave_split(module: nn.Module, originals: Mapping[str, nn.Parameter], buffers: dict[str, int]) -> None:
    """Keep what the next run needs to join the module. Until then its sharded layers refuse to run or to be saved."""
    guards = []
    for layer in module.modules():
        if any(isinstance(parameter, DTensor) for parameter in layer.parameters(recurse=False)):
            guards += [layer.register_forward_pre_hook(_refuse), layer.register_state_dict_pre_hook(_refuse)]
    _left_split[module] = _Left(originals, buffers, guards)


def join_what_was_left(module: nn.Module, world: Group, device: torch.device) -> None:
    """For a module that an earlier run has left split."""
    if (left := _left_split.get(module)) is None:
        return
    if is_split(module):
        make_whole(module, world, device, left.originals)
        for name, buffer in module.named_buffers():
            world.broadcast([buffer], min(left.buffers.get(name, 0), world.size - 1))
    for guard in _left_split.pop(module).guards:
        guard.remove()


def _refuse(*hook_arguments: Any) -> None:
    if current_view() is not View.EMPTY:
        raise UserError(f"The module is split, and this rank has only a shard of it. {REMEDY}")


def copy_first_rank(module: nn.Module, world: Group) -> None:
    """Give all ranks the first one's weights. Large ones mostly agree, and writing would unshare their memory."""
    tensors = [*module.parameters(), *module.buffers()]
    large = [tensor for tensor in module.parameters() if can_spill(tensor)] if world.size > 1 else []
    world.broadcast(tensor for tensor in tensors if not (isinstance(tensor, nn.Parameter) and can_spill(tensor)))
    checksums = world.all_gather_object([zlib.crc32(bytes_of(tensor)) for tensor in large])
    with spilling(), torch.no_grad():
        for tensor, own in zip(large, zip(*checksums, strict=True), strict=True):
            if len(set(own)) > 1:
                world.broadcast([tensor])
                note_written(tensor)


def is_split(module: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor | RemoteParameter) for parameter in module.parameters())


def make_whole(module: nn.Module, world: Group, device: torch.device, originals: Mapping[str, nn.Parameter]) -> None:
    """Give every rank all parameters, on the CPU. A shard gives way to its namesake in ``originals``, if any."""
    entries: dict[int, tuple[str, list[tuple[nn.Module, str]]]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        entries.setdefault(id(parameter), (name, []))[1].append((module.get_submodule(owner), attribute))
    held = world.all_gather_object(
        {name for name, p in module.named_parameters() if not isinstance(p, RemoteParameter)}
    )
    shards = (p.device_mesh.size() for p in module.parameters() if isinstance(p, DTensor))
    if max(shards, default=1) > world.size or not {name for name, _ in entries.values()} <= set().union(*held):
        raise UserError(
            "An earlier run has left this module split over other processes than these. Build a fresh one, "
            "and give it that run's checkpoint."
        )
    with spilling():
        for name, places in entries.values():  # One at a time, so that each shard is freed as its weight comes.
            parameter = getattr(*places[0])
            if isinstance(parameter, RemoteParameter):
                bring_back(parameter, torch.device("cpu"))
            elif isinstance(parameter, DTensor):
                whole: Any = originals.get(name, nn.Parameter()).requires_grad_(False)
                whole.data = unsharded(parameter.detach(), device).to("cpu", copy=True)
                parameter = whole.requires_grad_(parameter.requires_grad)
                for layer, attribute in places:
                    setattr(layer, attribute, parameter)
            parameter.grad, parameter.data = None, parameter.data.cpu()
            if not all(name in names for names in held):
                world.broadcast([parameter], next(rank for rank, names in enumerate(held) if name in names))
    world.barrier()
    SCRATCH.clear()


def gather_entries(own: Mapping[Any, Any], order: list[Any], world: Group, device: torch.device) -> dict[Any, Any]:
    """Bring each rank's ``own`` entries to rank 0, whole and on the CPU. The other ranks get an empty dictionary."""
    owners: dict[Any, int] = {}
    # What a rank has for the weight of another stage is empty.
    ranks = world.all_gather_object({key: sum(t.numel() for t in tensors_in(value)) for key, value in own.items()})
    for rank, sizes in enumerate(ranks):
        owners |= {key: rank for key, size in sizes.items() if key not in owners or size > ranks[owners[key]][key]}
    gathered = {}

    def fetch(is_sent: bool, tensor: torch.Tensor) -> torch.Tensor:
        whole = unsharded(tensor.detach(), device)
        return whole.to("cpu", copy=isinstance(tensor, DTensor)) if is_sent else whole  # A view could not spill.

    for key, owner in owners.items():  # One at a time, so that no device holds more than one whole tensor.
        sent = world.send_object(map_tensors(partial(fetch, world.rank == owner), own.get(key)), owner, 0)
        if world.rank == 0:
            gathered[key] = map_tensors(note_whole, sent)
    return {key: gathered[key] for key in order if key in gathered} | gathered
