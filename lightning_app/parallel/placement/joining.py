"""Bringing together weights that are split into stages and shards."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_app.errors import UserError
from lightning_app.parallel.group import Group, unsharded
from lightning_app.parallel.placement.elsewhere import Elsewhere, bring_back
from lightning_app.parallel.trees import map_tensors

_left_split: WeakKeyDictionary[nn.Module, tuple[Mapping[str, nn.Parameter], dict[str, int]]] = WeakKeyDictionary()


def leave_split(module: nn.Module, originals: Mapping[str, nn.Parameter], buffers: dict[str, int]) -> None:
    """Note for the next run the user's own parameter objects, and the rank that has each buffer's latest values."""
    _left_split[module] = originals, buffers


def join_what_was_left(module: nn.Module, world: Group, device: torch.device) -> None:
    """For a module that a failed run has left split."""
    if module in _left_split and is_split(module):
        originals, buffers = _left_split[module]
        make_whole(module, world, device, originals)
        for name, buffer in module.named_buffers():
            world.broadcast([buffer], min(buffers.get(name, 0), world.size - 1))
    _left_split.pop(module, None)


def is_split(module: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor | Elsewhere) for parameter in module.parameters())


def make_whole(module: nn.Module, world: Group, device: torch.device, originals: Mapping[str, nn.Parameter]) -> None:
    """Give every rank all parameters, on the CPU. A shard gives way to its namesake in ``originals``, if any."""
    slots: dict[int, tuple[str, list[tuple[nn.Module, str]]]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        slots.setdefault(id(parameter), (name, []))[1].append((module.get_submodule(owner), attribute))
    held = world.all_gather_object({name for name, p in module.named_parameters() if not isinstance(p, Elsewhere)})
    shards = (p.device_mesh.size() for p in module.parameters() if isinstance(p, DTensor))
    if max(shards, default=1) > world.size or not {name for name, _ in slots.values()} <= set().union(*held):
        raise UserError(
            "A run that did not finish has left this module split over other processes than these. Build a fresh one, "
            "and give it that run's checkpoint."
        )
    for name, places in slots.values():  # One at a time, so that each shard is freed as its weight comes.
        parameter = getattr(*places[0])
        if isinstance(parameter, Elsewhere):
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


def gather_entries(own: Mapping[Any, Any], order: list[Any], world: Group, device: torch.device) -> dict[Any, Any]:
    """Bring each rank's ``own`` entries to rank 0, whole and on the CPU. The other ranks get an empty dictionary."""
    owners: dict[Any, int] = {}
    for rank, keys in enumerate(world.all_gather_object(list(own))):
        owners |= {key: rank for key in keys if key not in owners}
    gathered = {}
    for key, owner in owners.items():  # One at a time, so that no device holds more than one whole tensor.
        whole = map_tensors(lambda tensor: unsharded(tensor.detach(), device), own.get(key))
        sent = world.send_object(map_tensors(torch.Tensor.cpu, whole) if world.rank == owner else None, owner, 0)
        if world.rank == 0:
            gathered[key] = sent
    return {key: gathered[key] for key in order if key in gathered} | gathered
