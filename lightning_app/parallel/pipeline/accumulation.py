"""Adding each microbatch's gradient of a large weight straight into the sum.

Autograd would make a tensor of the weight's size for each microbatch, only to add it and free it again.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.parallel import torch_internals

_LARGE = 1 << 18  # Elements. For a smaller weight, a function in Python costs more than it saves.


def large_weights(parameters: Iterable[Tensor]) -> set[int]:
    """The ``id`` of each trainable weight of this rank that is large enough for in-place accumulation."""
    own = (p for p in parameters if type(p) is torch.nn.Parameter and p.requires_grad and p.is_floating_point())
    return {id(p) for p in own if p.ndim == 2 and p.numel() >= _LARGE}


class AddingInPlace(TorchFunctionMode):
    """Around a forward pass. ``weights`` are from ``large_weights``."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.weights = weights

    @classmethod
    def of(cls, weights: set[int]) -> AbstractContextManager[Any]:
        return cls(weights) if weights and torch.is_grad_enabled() else nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func is F.linear or func is F.embedding) and len(args) > 1 and self._is_plain(*args[:2]):
            if func is F.linear and not kwargs:
                return _Linear.apply(*args[:2], args[2] if len(args) > 2 else None)
            options = {name for name, value in kwargs.items() if value}
            # A GPU adds the rows in no fixed order, so a resumed run would differ.
            if func is F.embedding and args[1].is_cpu and options <= {"padding_idx", "norm_type"}:
                return _Embedding.apply(*args[:2], kwargs.get("padding_idx"))
        return func(*args, **kwargs)

    def _is_plain(self, input: Tensor, weight: Tensor) -> bool:
        """Activation checkpointing would compute the layer again outside this mode, and save other tensors."""
        return (
            not torch.compiler.is_compiling()
            and id(weight) in self.weights
            and weight.requires_grad
            and type(input) is Tensor
            and input.layout == torch.strided
            and not (input.is_nested or torch.is_autocast_enabled(weight.device.type))
            and not (torch_internals.has_saved_tensor_hooks() or torch_internals.is_in_transform())
            and not torch_internals.has_gradient_hooks(weight)
        )


def _sum_of(weight: Tensor) -> Tensor:
    if weight.grad is None or weight.grad.is_sparse:
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
    return weight.grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.bias_shape = None if bias is None else bias.shape
        return F.linear(input, weight, bias).detach()  # As a view, it could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), (for_input, _, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        factors, own = (gradient.reshape(-1, len(weight)).T, input.reshape(-1, weight.shape[1])), None
        if _is_wanted(ctx) and torch.is_grad_enabled():
            own = torch.mm(*factors)
        elif _is_wanted(ctx):
            _sum_of(weight).addmm_(*factors)
        return gradient @ weight if for_input else None, own, gradient.sum_to_size(ctx.bias_shape) if for_bias else None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.weight, ctx.padding = weight, -1 if padding is None else padding % len(weight)
        return F.embedding(indices, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, None]:
        (indices,), own = ctx.saved_tensors, None
        counted = indices != ctx.padding
        if _is_wanted(ctx) and torch.is_grad_enabled():
            own = torch.zeros_like(ctx.weight).index_add(0, indices[counted], gradient[counted])
        elif _is_wanted(ctx):
            _sum_of(ctx.weight).index_add_(0, indices[counted], gradient[counted])
        return None, own, None


def _is_wanted(ctx: Any) -> bool:
    """Not in a backward pass that goes only to some other tensors, as for a gradient penalty."""
    return torch_internals.will_be_accumulated(ctx.next_functions[1][0])
