"""Tensor parallelism on fake weights: the run's own code, over ranks that are not there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.group import Group
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.tensor import layers
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.parallel.tensor.splitting import TensorParallel


class AbsentRanks(Group):
    """The first of ``size`` ranks. Its collectives only count what a ring would send."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sent, self.collectives = size, 0.0, 0

    def all_gather_checked(self, activity: str, payload: Any = None) -> list[Any]:
        return [payload]

    def all_reduce(self, tensor: Tensor, operation: str = "sum") -> Tensor:
        self._count(2 * tensor.nbytes)
        return tensor

    def concatenate(self, own: Tensor, sizes: Any) -> Tensor:
        self._count(own.nbytes * self.size)
        return own.new_empty(sum(sizes), *own.shape[1:])

    def reduce_scatter(self, total: Tensor, rows: Tensor) -> None:
        self._count(rows.nbytes)

    def _count(self, nbytes: int) -> None:
        self.sent, self.collectives = self.sent + nbytes * (self.size - 1) / self.size, self.collectives + 1


class _FakeAxis(Axis):
    def scatter(self, whole: Tensor, at: int) -> Tensor:
        """A run has a weight's part at hand."""
        is_weight = isinstance(whole, nn.Parameter)
        return _PartOfWeight.apply(whole, at, self.span(whole.shape[at])) if is_weight else super().scatter(whole, at)


class _PartOfWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, at: int, span: tuple[int, int]) -> Tensor:
        ctx.weight = weight
        return weight.narrow(at, *span)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.zeros_like(ctx.weight), None, None  # The recorder takes that for the weight's gradient.


class Examined(BaseException):
    """Leaves the step once each kind of block has been examined. The rest of it would show nothing new."""


class FakeTensorParallel(TorchFunctionMode):
    """Around a step. It does for the vocabulary what ``GatherOnAccess`` does in a run."""

    def __init__(self, module: nn.Module, degree: int, returns_logits_split: bool) -> None:
        super().__init__()
        self.module, self.group = module, AbsentRanks(degree)
        self.tensor = TensorParallel(_FakeAxis(self.group), returns_logits_split, has_values=False)
        self.tensor.is_undisturbed = lambda: True
        self.tensor.survey(module)
        self._tables = {id(layer.weight) for layer in self.tensor.vocabulary.values()}

    def install(self, patches: Patches) -> None:
        self.group.sent, self.group.collectives = 0.0, 0
        self.tensor.install_layers(patches)
        self.tensor.install_calls(self.module, (), False, patches)
        patches.wrap(self.tensor, "adopt", self._adopt)

    def in_present_mode(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that the backward pass will recompute."""
        mode = self.tensor.axis.mode

        def recompute(*args: Any, **kwargs: Any) -> Any:
            with self, self.tensor.axis.in_mode(mode):
                return function(*args, **kwargs)

        return recompute

    def _adopt(self, adopt: Callable[..., None], findings: Any) -> None:
        adopt(findings)
        if len(self.tensor.findings) == len(self.tensor.kinds):
            raise Examined

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, axis = kwargs or {}, self.tensor.axis
        if func is F.linear and id(args[1]) in self._tables:
            return layers.head(args[0], args[1], (*args, None)[2], "columns", axis)
        if func is F.embedding and id(args[1]) in self._tables:
            return axis.summed(F.embedding(args[0] * 0, axis.scatter(args[1], -2)))
        return func(*args, **kwargs)
