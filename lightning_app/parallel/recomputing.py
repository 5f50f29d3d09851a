"""Activation checkpointing that leaves a layer's buffers as one forward pass would."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import buffer_table, is_in_backward

_LARGEST_STATE = 1 << 16  # Elements. A larger buffer is taken for a constant, such as a causal mask.


def recompute(layer: nn.Module, patches: Patches) -> None:
    """The second pass runs on copies of the buffers from before the first, or BatchNorm would count a batch twice."""
    tables = [table for table in map(buffer_table, layer.modules()) if table]

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier = [
            {n: b.clone() for n, b in own.items() if b is not None and b.numel() <= _LARGEST_STATE} for own in tables
        ]

        def any_pass(*args: Any, **kwargs: Any) -> Any:
            with Patches() as swapped:
                for table, buffers in zip(tables, earlier, strict=True) if is_in_backward() else ():
                    swapped.on_undo(lambda table=table, now=dict(table): table.update(now))  # type: ignore[misc]
                    table.update({name: buffer.clone() for name, buffer in buffers.items()})
                return forward(*args, **kwargs)

        return checkpoint(any_pass, *args, use_reentrant=False, **kwargs)

    patches.wrap(layer, "forward", run)
