"""BatchNorm with the statistics of all replicas' samples, on any device, with uneven and empty shares."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batch.batch_norm_kernels import Normalise, batch_statistics
from lightning_app.parallel.group import Group
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import BatchNorm, never_compiled


def training_batch_norms(module: nn.Module) -> dict[nn.Module, str]:
    """The layers that take their statistics from the batch at the moment, with their names."""
    layers = ((layer, name) for name, layer in module.named_modules() if isinstance(layer, BatchNorm))
    return {layer: name for layer, name in layers if _uses_batch(layer)}


def synchronise(module: nn.Module, group: Group, is_divided: Callable[[nn.Module], bool], patches: Patches) -> None:
    """The layers keep their class and their own ``forward``. Only their call of ``batch_norm`` is replaced.

    Args:
        module: Has the BatchNorm layers.
        group: The replicas.
        is_divided: Asked at each call, whether the layer is given a share of the samples.
        patches: Undoes it.
    """

    @never_compiled
    def run(name: str, layer: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (_uses_batch(layer) and is_divided(layer)):
            return forward(*args, **kwargs)
        group.all_gather_checked(f"calling the BatchNorm layer {name}, which needs all ranks' samples")
        with _OverReplicas(group):
            return forward(*args, **kwargs)

    for name, layer in module.named_modules():
        if isinstance(layer, BatchNorm):
            patches.wrap(layer, "forward", partial(run, name, layer))


def _uses_batch(layer: nn.Module) -> bool:
    return layer.training or not layer.track_running_stats


class _OverReplicas(TorchFunctionMode):
    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **kwargs or {})

    def _normalise(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        with torch.no_grad():
            statistics = mean, variance, total = batch_statistics(values, self.group)
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * (total / (total - 1).clamp(min=1))).to(running_var.dtype), momentum)
        weight = torch.ones_like(mean) if weight is None else weight.to(values.dtype)
        bias = torch.zeros_like(mean) if bias is None else bias.to(values.dtype)
        return Normalise.apply(values, weight, bias, statistics, eps, self.group).to(input.dtype)
