"""Timing a block, and tracing a model that is still whole."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_app.parallel.packing import Packed
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.pipeline.tracing import Call, Tracer
from lightning_app.parallel.torch_internals import swap_parameters
from lightning_app.parallel.trees import map_leaves, map_tensors, tensors_in


class LocalTracer(Tracer):
    """Traces the whole model on one rank. One block at a time visits the device, and is timed there if asked."""

    def __init__(self, module: LightningModule, opened: Collection[str], device: torch.device, timed: bool) -> None:
        super().__init__(module, opened, device)
        self.timed = timed

    def compute(self, call: Call, run: Callable[[], Packed], arguments: tuple[Any, Any]) -> Packed:
        block = self.modules[call.name]
        # A coarse block can be a whole stage, but no more.
        homes = {parameter: parameter.data for parameter in block.parameters()}
        for parameter in homes:
            parameter.data = parameter.data.to(self.device)
        try:
            if self.timed:
                call.seconds += time_block(block, arguments, len(self.trace.calls) == 1, self.device)
            return run()
        finally:
            for parameter, data in homes.items():
                parameter.data = data


def time_block(block: nn.Module, arguments: tuple[Any, Any], is_first: bool, device: torch.device) -> float:
    """Seconds for a forward and a backward pass, on copies of the arguments, and with no hook of a weight."""
    arguments = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point() and not is_first), arguments)
    with Patches() as patches, torch.enable_grad(), _training_rnns(block):
        swap_parameters(block, lambda weight: weight.detach().requires_grad_(weight.requires_grad), patches)
        leaves = [tensor for tensor in (*tensors_in(arguments), *block.parameters()) if tensor.requires_grad]
        args, kwargs = map_leaves(_spare, arguments, is_leaf=lambda item: not isinstance(item, tuple | list | dict))
        start = _now(device)
        outputs = [tensor for tensor in tensors_in(block(*args, **kwargs)) if tensor.requires_grad]
        if outputs and leaves:
            torch.autograd.grad(outputs, leaves, [torch.ones_like(out) for out in outputs], allow_unused=True)
        return _now(device) - start


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


@contextmanager
def _training_rnns(block: nn.Module) -> Iterator[None]:
    """cuDNN has no backward pass for an RNN in evaluation mode."""
    switched = [layer.train() for layer in block.modules() if isinstance(layer, nn.RNNBase) and not layer.training]
    try:
        yield
    finally:
        for layer in switched:
            layer.eval()


def _spare(argument: Any) -> Any:
    """A copy for a block to use up. It may change a tensor in place, or append to a key-value cache."""
    if isinstance(argument, Tensor):
        return argument.clone()
    return argument if callable(argument) else copy.deepcopy(argument)
