"""Collectives that gradients pass through. Each backward pass is built from the others, so second derivatives work.

Every function that communicates saves a tensor. Under activation checkpointing, that makes all ranks recompute the
same stretch at the same point, whatever else they have saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.group import Group


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        ctx.save_for_backward(torch.empty(0))
        return group.all_reduce(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.saved_tensors  # noqa: B018
        return SumOverRanks.apply(gradient, ctx.group), None


class AddDependency(torch.autograd.Function):
    """Makes a backward pass that reaches the first tensor go on to the others, even where nothing depends on them."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *others: Tensor) -> Tensor:
        ctx.others = len(others)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.others


def concatenate(own: Tensor, dimension: int, sizes: Sequence[int], group: Group) -> Tensor:
    """All ranks' tensors, of ``sizes`` along ``dimension``. Each gets the sum of the ranks' gradients for its part."""
    return _Concatenate.apply(own, dimension, tuple(sizes), group)


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, dimension: int, sizes: tuple[int, ...], group: Group) -> Tensor:
        ctx.part, ctx.group = (dimension, sum(sizes[: group.rank]), sizes[group.rank]), group
        ctx.save_for_backward(torch.empty(0))
        whole = group.concatenate(own.movedim(dimension, 0), sizes)
        return whole.movedim(0, dimension).clone(memory_format=torch.contiguous_format) if dimension else whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018
        return SumOverRanks.apply(gradient, ctx.group).narrow(*ctx.part), None, None, None
