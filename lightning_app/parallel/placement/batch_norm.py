"""BatchNorm whose statistics cover all replicas."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.parallel.patches import Patches


def hide_filler_from_batch_norm(module: nn.Module, is_filler: Callable[[], bool], patches: Patches) -> None:
    """Keep a filler sample out of the statistics that SyncBatchNorm takes over all ranks."""

    def forward(layer: nn.Module, normalise: Any, inputs: Tensor) -> Tensor:
        if not (layer.training and is_filler()):
            return normalise(inputs)
        # The empty output stays in the graph, since the other ranks wait for its backward pass.
        # Its weights get gradients too, which FSDP expects of all ranks.
        return torch.cat([normalise(inputs[:0]), inputs]) + sum(0 * weight.sum() for weight in layer.parameters())

    for layer in module.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            patches.wrap(layer, "forward", partial(forward, layer))
