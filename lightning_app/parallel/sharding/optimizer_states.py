"""An optimizer's state, of any shape, between its place on the ranks and the form that it has in one process."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, empty
from torch.optim import Optimizer

from lightning_app.parallel.group import local
from lightning_app.parallel.sharding.remote import RemoteParameter
from lightning_app.parallel.trees import map_instances, map_with_paths, tensors_in

Gather = Callable[[Mapping[Any, Any]], dict[Any, Any]]

REPLICATED, PLAIN = "replicated", "plain"
"""How a tensor of state is laid out, if it is not sharded along some dimension."""


_trained_remotely: WeakKeyDictionary[Optimizer, set[int]] = WeakKeyDictionary()


def note_other_stages(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """The state of those ``parameters`` stays on their stages, also once the module is whole again."""
    _trained_remotely[optimizer] = set(map(id, parameters))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """In the order of their indices in a state dict."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def portable(state: dict[str, Any], optimizer: Optimizer, gather: Gather, keeps_shards: bool) -> dict[str, Any]:
    """The state dict of one process, on rank 0. With ``keeps_shards``, each rank keeps its own part of ``state``."""
    parameters, result = parameters_of(optimizer), dict(state)
    # What a rank has for the weight of another stage is empty, or as old as the checkpoint that it came from.
    remote = _trained_remotely.get(optimizer) or {id(one) for one in parameters if isinstance(one, RemoteParameter)}
    others = {at for at, parameter in enumerate(parameters) if id(parameter) in remote}
    for key, value in state.items():
        if isinstance(value, dict):  # The state, or what a wrapper such as Lookahead keeps beside it.
            own = {at: entry for at, entry in value.items() if at not in others}
            own = map_instances(DTensor, _without_partial_sums, own) if keeps_shards and key == "state" else gather(own)
            result[key] = {at: own[at] for at in sorted(own, key=lambda at: at if isinstance(at, int) else -1)}
        elif type(value) in (list, tuple) and len(value) == len(parameters) and key != "param_groups":
            own = gather({at: entry for at, entry in enumerate(value) if at not in others})
            result[key] = type(value)(own[at] for at in sorted(own))
        elif key != "param_groups" or any(isinstance(tensor, DTensor) for tensor in tensors_in(value)):
            result[key] = gather({key: value}).get(key, value)
    return result


def _without_partial_sums(tensor: DTensor) -> DTensor:
    return tensor.redistribute(placements=[Replicate() if one.is_partial() else one for one in tensor.placements])


def sharded_dimensions(optimizer: Optimizer) -> dict[tuple[Any, ...], int | str]:
    """How the tensors of the sharded weights' state are laid out, by their paths, where that is not the usual way."""
    found: dict[tuple[Any, ...], int | str] = {}
    for at, parameter in enumerate(parameters_of(optimizer)):
        if isinstance(parameter, DTensor) and parameter in optimizer.state and not _is_split(parameter):
            tensors: dict[tuple[Any, ...], Tensor] = {}
            map_with_paths(tensors.setdefault, optimizer.state[parameter], is_leaf=torch.is_tensor, path=(at,))
            found |= {p: _dimension(t) for p, t in tensors.items() if _dimension(t) != _usual(parameter, t.shape, p)}
    return found


def _is_split(parameter: DTensor) -> bool:
    """Under tensor parallelism, state is laid out like its weight, or is whole."""
    return "tensor" in (parameter.device_mesh.mesh_dim_names or ())


def _dimension(tensor: Tensor) -> int | str:
    if not isinstance(tensor, DTensor):
        return PLAIN
    return last.dim if isinstance(last := tensor.placements[-1], Shard) else REPLICATED


def _usual(parameter: Tensor, shape: torch.Size, path: tuple[Any, ...]) -> int | str:
    """State that is computed from a gradient is sharded as that is, if it still has the gradient's rows."""
    if not shape and (parameter.shape or path[-1:] == ("step",)):
        return PLAIN
    return _dimension(parameter) if shape[:1] == parameter.shape[:1] else REPLICATED


def empty_state(
    parameter: Tensor, shape: torch.Size, dtype: torch.dtype, path: tuple[Any, ...], dimensions: Mapping[Any, Any]
) -> Tensor:
    """Room for the tensor at ``path`` of ``parameter``'s state. ``dimensions`` is from ``sharded_dimensions``."""
    is_alike = shape == parameter.shape and len(shape) > 0
    if not isinstance(parameter, DTensor):
        return torch.empty_like(parameter, dtype=dtype) if is_alike else torch.empty(shape, dtype=dtype)
    dimension = dimensions.get(path, _usual(parameter, shape, path))
    is_split = _is_split(parameter)
    if is_alike and (is_split or dimension in (PLAIN, _dimension(parameter))):
        return torch.empty_like(parameter, dtype=dtype)
    if is_split or dimension == PLAIN:
        return torch.empty(shape, dtype=dtype)
    placements = [*parameter.placements[:-1], Shard(dimension) if isinstance(dimension, int) else Replicate()]
    tensor = empty(shape, dtype=dtype, device_mesh=parameter.device_mesh, placements=placements)
    return tensor.to(local(parameter).device)
