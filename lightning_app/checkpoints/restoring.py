"""Loading whole tensors from a checkpoint into whatever part of them a rank holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_app.checkpoints import InFolder, fill, load_whole
from lightning_app.checkpoints.filling import fill_module, fitting_entries, shape_of
from lightning_app.console import say
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.parallel.torch_internals import copy_layer_versions

# These say how a step is computed on this machine, not what is computed.
_IMPLEMENTATION = ("fused", "foreach", "capturable")
# Optimizers saved by an older torch lack these.
_NEWER = ("differentiable", "maximize", "decoupled_weight_decay")


@torch.no_grad()
def load_weights(module: nn.Module, stored: dict[str, Any], strict: bool, source: str) -> None:
    fitting = fitting_entries(module, stored)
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
    optimizer.load_state_dict({"state": {}, "param_groups": groups})


@torch.no_grad()
def load_state(optimizer: Optimizer, stored: Mapping[str, Any]) -> None:
    """Load the state of each parameter that is not empty on this rank, laid out like that parameter."""
    numbers = [number for group in stored["param_groups"] for number in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Any]] = {}
    pairs = []
    for index, (number, parameter) in enumerate(zip(numbers, parameters, strict=True)):
        if number not in stored["state"] or parameter.numel() == 0:
            continue
        state[index] = entries = dict(stored["state"][number])
        for key, value in entries.items():
            if shape_of(value) is not None:
                alike = key != "step" and value.shape == parameter.shape
                entries[key] = torch.empty_like(parameter) if alike else torch.empty(value.shape, dtype=value.dtype)
                pairs.append((entries[key], value))
    fill(pairs)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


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
