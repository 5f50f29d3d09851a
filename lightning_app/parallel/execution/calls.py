"""Stepping in where a step calls one of the module's networks."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.planning.blocks import intercept
from lightning_app.parallel.torch_internals import is_in_backward, is_in_transform


class CallHandler:
    """Gets each call of a layer with weights. If it leaves one alone, it gets the calls of that layer's children."""

    def __init__(self, module: nn.Module, repeats: bool = False) -> None:
        self.module, self.repeats = module, repeats
        self.layers: dict[str, nn.Module] = {}
        self.is_inside = False
        self._handled: set[str] = set()

    def install(self, patches: Patches, for_backward: bool) -> None:
        """Activation checkpointing calls layers again in the backward pass, where they must be treated as before."""
        if not for_backward:
            names = {layer: name for name, layer in reversed(list(_weighted_layers(self.module, "")))}
            self._handled, self.layers = set(), {name: layer for layer, name in names.items()}
        intercept(self.layers, self._enter, patches)

    def handle(self, name: str, forward: Callable[..., Any], inputs: Packed, kind: Hashable) -> tuple[Any] | None:
        """The call's output in a tuple, or None to leave it alone. Calls of one ``kind`` can be treated alike."""
        raise NotImplementedError

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Calls within the block are not handled."""
        before, self.is_inside = self.is_inside, True
        try:
            yield
        finally:
            self.is_inside = before

    def _enter(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_left_alone = self.is_inside or is_in_transform() or (is_in_backward() and name not in self._handled)
        if is_left_alone or not (inputs := pack((args, kwargs), self.repeats)):
            return forward(*args, **kwargs)
        self._handled.add(name)
        options = tuple(map(_kind_of, (*args, *kwargs.values())))
        tensors = tuple((tensor.ndim, tensor.dtype) for tensor in inputs.tensors)
        kind = (self.layers[name], self.layers[name].training, torch.is_grad_enabled(), *kwargs, options, tensors)
        output = self.handle(name, forward, inputs, kind)
        return forward(*args, **kwargs) if output is None else output[0]


def _kind_of(argument: Any) -> object:
    """A number that is 0 often switches something off."""
    if isinstance(argument, int | float):
        return bool(argument)
    return argument if isinstance(argument, str) else type(argument)


def call_with(forward: Callable[..., Any], inputs: Packed, tensors: list[Tensor]) -> Any:
    args, kwargs = inputs.unpack(tensors)
    return forward(*args, **kwargs)


def _weighted_layers(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if not isinstance(child, Metric) and next(child.parameters(), None) is not None:
            yield prefix + name, child
            yield from _weighted_layers(child, f"{prefix}{name}.")
