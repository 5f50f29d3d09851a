"""Loading whole tensors from a checkpoint into whatever part of them a rank holds."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.checkpoints.filling import fill_module, own_entries, shape_of
from lightning_app.checkpoints.folder import InFolder, fill, load_whole
from lightning_app.console import say
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.parallel.sharding.optimizer_states import empty_state, parameters_of
from lightning_app.parallel.torch_internals import copy_layer_versions
from lightning_app.parallel.trees import map_instances, map_with_paths

_USUAL = ("state", "param_groups")
# These say how a step is computed on this machine, not what is computed.
_IMPLEMENTATION = ("fused", "foreach", "capturable")
# Optimizers saved by an older torch lack these.
_NEWER = ("differentiable", "maximize", "decoupled_weight_decay")


def restore_module(module: LightningModule, checkpoint: dict[str, Any], source: str, strict: bool = True) -> None:
    """Load ``checkpoint`` as a Trainer would, where there is none: the module's hook first, and then the weights."""
    checkpoint["state_dict"] = load_whole(checkpoint["state_dict"])
    module.on_load_checkpoint(checkpoint)
    load_weights(module, checkpoint["state_dict"], strict and module.strict_loading, source)


@torch.no_grad()
def load_weights(module: nn.Module, stored: dict[str, Any], strict: bool, source: str) -> None:
    """``load_state_dict`` for a module that may be sharded or on the meta device, from tensors that may be on disk."""
    shapes = {key: shape for key, value in own_entries(module).items() if (shape := shape_of(value)) is not None}
    fitting = {key: value for key, value in stored.items() if key in shapes and shape_of(value) == shapes[key]}
    current = fill_module(module, fitting)
    state = stored.copy()
    state.update({key: current[key] for key in fitting})
    state.update(load_whole({key: value for key, value in state.items() if isinstance(value, InFolder | dict)}))
    copy_layer_versions(stored, state)
    try:
        module.load_state_dict(state, strict=strict)
    except RuntimeError as error:
        raise UserError(
            f"The checkpoint {source} is of another model.\n{_differences(current, stored) or error}\n"
            "Use the model settings that it was trained with."
        ) from None


def load_settings(optimizer: Optimizer, stored: Mapping[str, Any], source: str) -> None:
    """Load the optimizer's learning rates and other settings, but none of its state."""
    if not _has_usual_form(stored):
        return
    sizes = [[len(group["params"]) for group in groups] for groups in (stored["param_groups"], optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise UserError(
            f"The optimizer in {source} has groups of {sizes[0]} parameters, and this one of {sizes[1]}. Resume with "
            f"the same optimizer and frozen layers. {AS_WEIGHTS}"
        )
    groups, overridden = [], {}
    for saved, own in zip(stored["param_groups"], optimizer.param_groups, strict=True):
        if lacking := set(optimizer.defaults) - {*saved, *_IMPLEMENTATION, *_NEWER}:
            raise UserError(
                f"The optimizer in {source} is not a {type(optimizer).__name__}: it has no {min(lacking)}. Resume "
                f"with the same optimizer. {AS_WEIGHTS}"
            )
        groups.append({**own, **saved, **{key: own[key] for key in _IMPLEMENTATION if key in own}})
        # A schedule moves lr, and may move the momentum too.
        scheduled = {"lr", "momentum", "betas"} if "max_momentum" in own else {"lr"} if "initial_lr" in own else set()
        for key in sorted(own.keys() & saved.keys() - {"params", *_IMPLEMENTATION, *scheduled}):
            if _as_list(own[key]) != _as_list(saved[key]):
                overridden[key.removeprefix("initial_")] = f"{saved[key]} (not {own[key]})"
    if overridden:
        settings = ", ".join(f"{key}={text}" for key, text in overridden.items())
        say(f"Notice: a resumed optimizer keeps its saved settings: {settings}.")
    optimizer.load_state_dict({**stored, "state": {}, "param_groups": groups})


@torch.no_grad()
def load_state(optimizer: Optimizer, stored: Mapping[str, Any], dimensions: Mapping[Any, Any]) -> None:
    """Load the state of each parameter that is not empty on this rank. ``dimensions`` says how it was sharded."""
    parameters, pairs = parameters_of(optimizer), []
    sharded = {parameter.shape: parameter for parameter in parameters if isinstance(parameter, DTensor)}

    def room(parameter: Tensor, path: tuple[Any, ...], value: Tensor | InFolder) -> Tensor:
        if isinstance(value, Tensor) and value.layout != torch.strided:
            return value
        pairs.append((empty_state(parameter, value.shape, value.dtype, path, dimensions), value))
        return pairs[-1][0]

    def like_a_weight(value: Tensor | InFolder) -> Tensor:
        return room(sharded[value.shape], (), value) if value.shape in sharded else load_whole(value)

    # What a wrapper such as Lookahead keeps beside the state, or an optimizer for all weights together.
    loaded = map_instances((Tensor, InFolder), like_a_weight, {k: v for k, v in stored.items() if k not in _USUAL})
    if _has_usual_form(stored):
        numbers = [number for group in stored["param_groups"] for number in group["params"]]
        state = load_whole({key: stored["state"][key] for key in stored["state"].keys() - set(numbers)})
        for index, (number, parameter) in enumerate(zip(numbers, parameters, strict=True)):
            if number in stored["state"] and parameter.numel():
                own = stored["state"][number]
                state[index] = map_with_paths(partial(room, parameter), own, is_leaf=_is_tensor, path=(index,))
        loaded |= {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}
    fill(pairs)
    optimizer.load_state_dict({**stored, **loaded})


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor | InFolder)


def _has_usual_form(stored: Mapping[str, Any]) -> bool:
    """A wrapper of several optimizers may nest their state dicts."""
    return all(key in stored for key in _USUAL)


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _differences(current: Mapping[str, Any], stored: Mapping[str, Any]) -> str:
    lines = [
        f"  {key}: {shape_of(stored[key])} in the checkpoint, {shape_of(value)} in the model"
        for key, value in current.items()
        if key in stored and shape_of(stored[key]) != shape_of(value)
    ]
    lines += [f"  {key}: {shape_of(value)} only in the model" for key, value in current.items() if key not in stored]
    lines += [
        f"  {key}: {shape_of(value)} only in the checkpoint" for key, value in stored.items() if key not in current
    ]
    return "\n".join(lines[:20] + ([f"  and {len(lines) - 20} more"] if len(lines) > 20 else []))
