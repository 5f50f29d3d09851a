"""Activation checkpointing that leaves a layer's state and arguments as one forward pass would."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from lightning_app.errors import UserError
from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.torch_internals import (
    buffer_table,
    is_in_backward,
    parameter_table,
    without_modes,
    write_count,
)

_PLAIN = (Tensor, tuple, int, float, str, type(None))
_SMALL = 1 << 16  # Elements.
TableKey = tuple[int, str]  # The number of a table of buffers or parameters, and a name in it.


def recompute(layer: nn.Module, patches: Patches, has_values: bool = True) -> None:
    patches.wrap(layer, "forward", _Recomputed(layer, has_values))


class _Recomputed:
    """The second pass runs on copies of the state from before the first, or BatchNorm would count a batch twice.

    The state is the small buffers, and those large ones and frozen weights that the layer's first call has changed. The
    second pass also gets a copy of any object among its arguments, since it may append to a key-value cache.
    """

    def __init__(self, layer: nn.Module, has_values: bool) -> None:
        self.name, layers = type(layer).__name__.removeprefix("FSDP"), list(layer.modules())
        self._tables = [table for one in layers for table in (buffer_table(one), parameter_table(one)) if table]
        self._has_values = has_values
        self._state: set[TableKey] | None = None

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        with without_modes():
            tensors = self._untrained()
            earlier = {key: one.detach().clone() for key, one in tensors.items() if self._is_state(key, one)}
            counts = {key: write_count(one) for key, one in tensors.items() if key not in earlier}
        has_object = not all(isinstance(value, _PLAIN) for value in (*args, *kwargs.values()))
        arguments = pack((args, kwargs), stays_here=True) if has_object else None

        def any_pass(*args: Any) -> Any:
            if not is_in_backward():
                return forward(*args, **kwargs)
            given, named = arguments.unpack(arguments.tensors) if arguments else (args, kwargs)
            with Patches() as swapped:
                for (number, name), copy in earlier.items():
                    table = self._tables[number]
                    swapped.on_undo(partial(table.__setitem__, name, table[name]))
                    table[name] = copy.clone()
                return forward(*given, **named)

        output = checkpoint(any_pass, *args, use_reentrant=False)
        with without_modes():
            if self._state is None:
                now = self._untrained()
                compared = earlier if self._has_values else {}
                self._state = {key for key, copy in compared.items() if not same(copy, now.get(key))}
                for key in [key for key in earlier if not self._is_state(key, tensors[key])]:
                    del earlier[key]
            if name := next((key[1] for key, count in counts.items() if write_count(tensors[key]) != count), None):
                raise UserError(
                    f"{self.name} has begun to change its {name}, which a recomputation would change once more. Move "
                    "that update into the step or a hook, or leave activation_checkpointing out."
                )
        return output

    def _is_state(self, key: TableKey, tensor: Tensor) -> bool:
        is_small_buffer = not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL
        return self._state is None or is_small_buffer or key in self._state

    def _untrained(self) -> dict[TableKey, Tensor]:
        keyed = (((number, name), one) for number, table in enumerate(self._tables) for name, one in table.items())
        return {key: one for key, one in keyed if not (one is None or isinstance(one, DTensor) or one.requires_grad)}
