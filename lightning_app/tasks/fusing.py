"""Switching an optimizer to its fused kernel, which updates all parameters in one call."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW, Optimizer


def fuse(optimizer: Optimizer, module: nn.Module) -> None:
    """Fuse ``optimizer`` if it and the parameters of ``module`` allow it and its maker did not choose a kernel.

    The groups are switched after construction. That serves any factory, a lambda too, and leaves unscaling to the
    gradient scaler, so Lightning still allows clipping under mixed precision.
    """
    if type(optimizer) not in (Adam, AdamW, SGD) or any(getattr(part, "sparse", False) for part in module.modules()):
        return
    for group in optimizer.param_groups:
        chosen = group["fused"] is not None or group["foreach"] is not None or group["differentiable"]
        if not chosen and all(_has_kernel(optimizer, parameter) for parameter in group["params"]):
            group["fused"] = True
    optimizer.register_load_state_dict_post_hook(_match_strides)


def _has_kernel(optimizer: Optimizer, parameter: torch.Tensor) -> bool:
    if isinstance(optimizer, SGD) and isinstance(parameter, DTensor):
        return False  # Sharded tensors have fused kernels for Adam only.
    if isinstance(optimizer, SGD) and parameter.is_cpu and parameter.element_size() == 2:
        return False  # In torch 2.11 that kernel updates only the last few elements.
    return parameter.is_floating_point() and parameter.device.type in ("cpu", "cuda")


def _match_strides(optimizer: Optimizer) -> None:
    """Lay loaded moments out as their parameters are (channels-last, say): the kernel walks both by address."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
