"""Stepping in where a step calls one of the module's networks."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_app.parallel.batch.trials import Trial
from lightning_app.parallel.blocks import intercept
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import is_in_backward, is_in_transform


class LayerCall(NamedTuple):
    name: str
    layer: nn.Module
    forward: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: Packed
    """The same arguments, with their tensors taken out."""
    kind: Hashable
    """Calls of one kind can be treated alike."""

    @property
    def title(self) -> str:
        return self.name or "the module's forward"

    def with_tensors(self, tensors: list[Tensor]) -> "LayerCall":
        return self._replace(inputs=self.inputs._replace(tensors=tensors))

    def input_like(self, output: Tensor) -> int | None:
        """For an output of a subclass of Tensor, the number of an input of that class."""
        kinds = [type(tensor) for tensor in self.inputs.tensors]
        return kinds.index(type(output)) if type(output) is not Tensor and type(output) in kinds else None

    def like_input(self, output: Tensor, number: int | None) -> Tensor:
        """Tensors travel between ranks as plain ones. A subclass notes something of each sample, as its input does."""
        if number is not None:
            output = output.as_subclass(type(given := self.inputs.tensors[number]))
            vars(output).update(vars(given))
        return output

    def run(self) -> Any:
        args, kwargs = self.inputs.unpack(self.inputs.tensors)
        return self.forward(*args, **kwargs)


class CallHandler:
    """Gets each call of a layer with weights. If it leaves one alone, it gets the calls of that layer's children.

    Attributes:
        is_active: Whether a step or its backward pass is running. Activation checkpointing calls layers again in the
            backward pass, where they must be treated as before.
    """

    takes_own_forward = False

    def __init__(self, module: nn.Module, repeats: bool = False) -> None:
        self.module, self.repeats = module, repeats
        self.is_active = self.is_inside = False
        self.outer: CallHandler | None = None
        """The handler that gets each call before this one."""
        self._layers: dict[str, nn.Module] = {}
        self._handled: set[str] = set()

    def install(self, patches: Patches) -> None:
        names = {layer: name for name, layer in reversed(list(_weighted_layers(self.module, "")))}
        self._layers = {name: layer for layer, name in names.items()}
        if self.takes_own_forward and _is_own_network(self.module):
            self._layers[""] = self.module
        intercept(self._layers, self._enter, patches)

    def begin_step(self) -> None:
        self._handled = set()

    def handle(self, call: LayerCall) -> tuple[Any] | None:
        """The call's output in a tuple, or None to leave it alone."""
        raise NotImplementedError

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Calls within the block are not handled, here or by ``outer``."""
        before, self.is_inside = self.is_inside, True
        try:
            with self.outer.inside() if self.outer else nullcontext():
                yield
        finally:
            self.is_inside = before

    def _enter(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (
            self.is_inside
            or not self.is_active
            or is_in_transform()
            or (is_in_backward() and name not in self._handled)
        ):
            return forward(*args, **kwargs)
        if not (inputs := pack((args, kwargs), self.repeats)):
            return forward(*args, **kwargs)
        if not Trial.running:
            self._handled.add(name)
        layer, options = self._layers[name], tuple(map(_kind_of, (*args, *kwargs.values())))
        tensors = tuple((tensor.ndim, tensor.dtype, tensor.shape[:1] == (1,)) for tensor in inputs.tensors)
        kind = (layer, layer.training, torch.is_grad_enabled(), *kwargs, options, tensors)
        output = self.handle(LayerCall(name, layer, forward, (args, kwargs), inputs, kind))
        return forward(*args, **kwargs) if output is None else output[0]


def _kind_of(argument: Any) -> object:
    """A number that is 0 often switches something off."""
    return bool(argument) if isinstance(argument, int | float) else type(argument)


def _is_own_network(module: nn.Module) -> bool:
    """Whether only the module's own forward joins most of its layers, and no submodule's."""

    def is_network(layer: nn.Module) -> bool:
        return type(layer).forward is not nn.Module.forward and next(_weighted_layers(layer, ""), None) is not None

    in_networks = {parameter for child in module.children() if is_network(child) for parameter in child.parameters()}
    return 2 * len(in_networks) < len(list(module.parameters()))


def _weighted_layers(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in parent.named_children():
        if not isinstance(child, Metric) and next(child.parameters(), None) is not None:
            yield prefix + name, child
            yield from _weighted_layers(child, f"{prefix}{name}.")
