"""Activation checkpointing that leaves a layer's buffers and arguments as one forward pass would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import buffer_table, is_in_backward

_PLAIN = (Tensor, tuple, int, float, str, type(None))
_LARGEST_STATE = 1 << 16  # Elements. A larger buffer is taken for a constant, such as a causal mask.


def recompute(layer: nn.Module, patches: Patches) -> None:
    """The second pass runs on copies of the buffers from before the first, or BatchNorm would count a batch twice.

    It also gets a copy of any object among its arguments, since it may append to a key-value cache.
    """
    tables = [table for table in map(buffer_table, layer.modules()) if table]

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier = [
            {n: b.clone() for n, b in own.items() if b is not None and b.numel() <= _LARGEST_STATE} for own in tables
        ]

        has_object = not all(isinstance(value, _PLAIN) for value in (*args, *kwargs.values()))
        arguments = pack((args, kwargs), stays_here=True) if has_object and torch.is_grad_enabled() else None

        def any_pass(*args: Any, **kwargs: Any) -> Any:
            if arguments and is_in_backward():
                args, kwargs = arguments.unpack(arguments.tensors)
            with Patches() as swapped:
                for table, buffers in zip(tables, earlier, strict=True) if is_in_backward() else ():
                    swapped.on_undo(lambda table=table, now=dict(table): table.update(now))  # type: ignore[misc]
                    table.update({name: buffer.clone() for name, buffer in buffers.items()})
                return forward(*args, **kwargs)

        return checkpoint(any_pass, *args, use_reentrant=False, **kwargs)

    patches.wrap(layer, "forward", run)
