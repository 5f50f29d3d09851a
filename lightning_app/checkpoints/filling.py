"""Copying stored tensors into a module, also into one that was built on the meta device."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.checkpoints.folder import InFolder, fill
from lightning_app.parallel.torch_internals import unsaved_buffers

_HUGGING_FACE = "_init_weights"  # The method that every model of transformers has to define.


def shape_of(value: Any) -> tuple[int, ...] | None:
    lazy = nn.parameter.is_lazy(value)
    return tuple(value.shape) if isinstance(value, Tensor | InFolder) and not lazy else None


def own_entries(module: nn.Module) -> dict[str, Any]:
    """The state dict, with the module's own parameter objects."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # The user's own state_dict may take no arguments.
        own = dict((*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)))
        return {key: own.get(key, value) for key, value in module.state_dict().items()}


@torch.no_grad()
def fill_module(module: nn.Module, stored: Mapping[str, Tensor | InFolder]) -> dict[str, Any]:
    """Copy entries of the right shapes in place, and return the module's state dict with its own parameter objects.

    Giving those entries to ``load_state_dict`` then runs the module's hooks and checks, and copies nothing.
    """
    current = own_entries(module)
    fill((current[key], value) for key, value in stored.items() if not current[key].is_meta)
    if on_meta := {id(current[key]): key for key in stored if current[key].is_meta}:
        filled: dict[int, Tensor] = {}
        for identity, key in on_meta.items():
            values = torch.empty_like(current[key], device="cpu")
            fill([(values, stored[key])])
            is_parameter = isinstance(current[key], nn.Parameter)
            filled[identity] = nn.Parameter(values, current[key].requires_grad) if is_parameter else values
            del values  # A parameter that shares its memory cannot spill.
        for layer in module.modules():
            for name, tensor in (*layer.named_parameters("", False, False), *layer.named_buffers("", False, False)):
                if id(tensor) in filled:
                    setattr(layer, name, filled[id(tensor)])
        _compute_unsaved_buffers(module, [])
    return own_entries(module)


def _compute_unsaved_buffers(layer: nn.Module, outer: list[nn.Module]) -> None:
    """No file has a buffer such as a rotary embedding's frequencies. One that cannot be computed stays on meta."""
    empty = {name: buffer for name, buffer in unsaved_buffers(layer).items() if buffer is not None and buffer.is_meta}
    # Hugging Face's models initialise their layers, and torch's layers themselves.
    owner = next((one for one in reversed([*outer, layer]) if hasattr(one, _HUGGING_FACE)), None)
    if empty and (owner or hasattr(layer, "reset_parameters")):
        # A twin is initialised, which has no values but those buffers, since the layer's own weights must stay.
        marks = {name: _mark(buffer) for name, buffer in empty.items()}
        memo = {id(t): nn.Parameter(t.to("meta"), False) for t in layer.parameters()}
        memo |= {id(t): t.to("meta") for t in layer.buffers()}  # type: ignore[misc]
        twin: Any = copy.deepcopy(layer, memo)
        for name, mark in marks.items():
            setattr(twin, name, mark.clone())
        getattr(owner, _HUGGING_FACE)(twin) if owner else twin.reset_parameters()
        for name, mark in marks.items():
            if not (getattr(twin, name).is_meta or getattr(twin, name).eq(mark).any()):
                setattr(layer, name, getattr(twin, name))
    for child in layer.children():
        _compute_unsaved_buffers(child, [*outer, layer])


def _mark(buffer: Tensor) -> Tensor:
    """Values that no initialiser would choose. For a mask there are none, and it counts as unwritten if any is true."""
    if buffer.dtype == torch.bool or buffer.is_complex():
        return torch.full_like(buffer, 1 if buffer.dtype == torch.bool else 12345j, device="cpu")
    limits = torch.finfo(buffer.dtype) if buffer.is_floating_point() else torch.iinfo(buffer.dtype)
    return torch.full_like(buffer, limits.max // 3, device="cpu")
