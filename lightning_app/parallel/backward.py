"""Every backward pass of a training step, whoever starts it: Lightning, ``manual_backward`` or ``loss.backward()``."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.operations import graph_nodes
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import RUN_BACKWARD

RunBackward = Callable[[list[Tensor], Callable[[list[Tensor]], None]], None]
"""Takes the tensors that a backward pass starts from, and a function that runs the pass from such tensors."""


class InterceptBackward(TorchFunctionMode):
    """Hands each backward pass to ``run``."""

    is_idle = True  # No layer starts one.

    def __init__(self, run: RunBackward) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.backward:
            return self.run([args[0]], lambda roots: func(roots[0], *args[1:], **kwargs))
        if func is torch.autograd.backward and all(isinstance(root, Tensor) for root in args[0]):
            return self.run(list(args[0]), lambda roots: func(roots, *args[1:], **kwargs))
        return func(*args, **kwargs)


def keep_backward_in_calling_thread(patches: Patches) -> None:
    """Collectives inside a backward pass must come in the same order on all ranks.

    Autograd runs the latest node first, by a number that each thread counts for itself. In a GPU's own thread, the
    nodes of ``create_graph=True`` would sort among those of the forward pass differently on each rank. The switch is
    set for each pass, since ``torch.inference_mode(False)`` resets it.
    """

    def run(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return backward(*args, **kwargs)

    patches.wrap(torch.autograd, RUN_BACKWARD, run)


def without_nan_gradients(roots: Sequence[Tensor]) -> ExitStack:
    """For a per-rank batch whose loss scale is 0. Its loss may be 0 / 0, and scaling that by zero still gives NaN.

    The backward pass cannot be skipped, since the other ranks wait in its collectives. The result is a context
    manager that ends the effect, which otherwise lasts as long as the graph.
    """

    def clean(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(g.nan_to_num(0, 0, 0) if type(g) is Tensor and not g.is_sparse else g for g in gradients)

    hooks = ExitStack()
    for node in graph_nodes(roots):
        if node.next_functions:
            hooks.callback(node.register_hook(clean).remove)
    return hooks
