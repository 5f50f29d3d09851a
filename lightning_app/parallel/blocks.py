"""Blocks: the submodules that a pipeline treats as indivisible, and the shape of what they return."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_app.parallel.patches import Patches

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class TensorSpec:
    """The form of one tensor that a block returns, its order in memory included, since ``view`` depends on that."""

    def __init__(self, tensor: Tensor, number: int) -> None:
        self.number, self.shape, self.dtype = number, tensor.shape, tensor.dtype
        self.is_cpu = tensor.is_cpu
        self.order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)

    def flatten(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self.order).reshape(-1)

    def unflatten(self, values: Tensor) -> Tensor:
        stored = values.view([self.shape[dimension] for dimension in self.order])
        return stored.permute([self.order.index(dimension) for dimension in range(len(self.order))])

    def home(self, device: torch.device) -> torch.device:
        """Some outputs, such as the lengths of a packed sequence, stay on the CPU."""
        return torch.device("cpu") if self.is_cpu else device

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=self.home(device))

    def zeros(self, device: torch.device) -> Tensor:
        return self.unflatten(torch.zeros(self.shape.numel(), dtype=self.dtype, device=self.home(device)))


class Output(NamedTuple):
    """Tensor ``number`` of what the step's ``call``-th block returned."""

    call: int
    number: int


def is_within(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.") or not parent


def ancestors(names: Collection[str]) -> set[str]:
    """The modules that must be opened to reach ``names``. The LightningModule itself is ``""``."""
    parts = [name.split(".") for name in names]
    return {".".join(path[:depth]) for path in parts for depth in range(len(path))} | {""}


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def has_forward(module: nn.Module) -> bool:
    """A container such as a ModuleList has none, and is never called."""
    return type(module).forward is not nn.Module.forward


def repeated_layers(module: nn.Module) -> dict[nn.Module, None]:
    """The outermost blocks that a list holds several of, in order. One of torch's single layers is no block."""
    found: dict[nn.Module, None] = {}
    kinds = Counter(map(type, module.children() if isinstance(module, _LISTS) else ()))
    for child in filter(has_parameters, module.children()):
        is_block = any(map(has_parameters, child.children())) or not type(child).__module__.startswith("torch.")
        found |= {child: None} if kinds[type(child)] > 1 and is_block and has_forward(child) else repeated_layers(child)
    return found


def worth_opening(module: nn.Module, stages: int, within: str = "") -> set[str]:
    """The modules inside which a cut of the submodule ``within`` may fall.

    An entry of a list, such as a residual block, is opened only if it is too large for one stage, because a cut
    between entries sends one tensor and a cut inside one sends several.
    """
    limit = count_parameters(module.get_submodule(within)) / stages
    opened = {""}

    def visit(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            divisible = any(count_parameters(inner) for inner in child.children())
            holds_list = not isinstance(parent, _LISTS) and any(isinstance(inner, _LISTS) for inner in child.modules())
            large = count_parameters(child) > limit
            if divisible and (parent is module or isinstance(child, _LISTS) or holds_list or large):
                opened.add(prefix + name)
                visit(child, f"{prefix}{name}.")

    visit(module, "")
    if within not in opened:
        opened |= ancestors([within]) | {within}
        visit(module.get_submodule(within), f"{within}.")
    return opened


def intercept(modules: Mapping[str, nn.Module], handler: Callable[..., Any], patches: Patches) -> None:
    """Send a call of one of ``modules`` to ``handler(name, its forward, *args, **kwargs)``."""
    for name, module in modules.items():
        patches.wrap(module, "forward", partial(handler, name))
