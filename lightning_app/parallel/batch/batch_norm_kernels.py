"""Normalising a rank's samples by the statistics of all ranks' samples. Each function takes (N, C, ...)."""

from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.batch.autograd import SumOverRanks
from lightning_app.parallel.group import Group


def batch_statistics(values: Tensor, group: Group) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean and biased variance, and its number of elements. Only with gradients on do they have one."""
    count = values.numel() // values.shape[1]
    if torch.is_grad_enabled() or count < 2 or values.device.type not in ("cpu", "cuda"):
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
    else:
        mean, variance = torch.batch_norm_update_stats(values, None, None, 0.0)
    # In float64, since the variance is found as a difference of squares.
    own = torch.cat([mean.double(), variance.double() + mean.double().square(), mean.new_ones(1).double()])
    sums = SumOverRanks.apply(own * count if count else own.nan_to_num(0, 0, 0) * 0, group)
    total = sums[-1].detach()
    mean, squares = (sums[:-1] / total).chunk(2)
    return mean.to(values.dtype), (squares - mean.square()).clamp(min=0).to(values.dtype), total


class Normalise(torch.autograd.Function):
    """Through torch's kernels for given statistics, which keep nothing but the input for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, statistics: Any, eps: float, group: Group
    ) -> Any:
        ctx.save_for_backward(values, weight)
        ctx.statistics, ctx.eps, ctx.group = statistics, eps, group
        return _affine(values, weight, bias, statistics[0], statistics[1], eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (values, weight), (mean, variance, total), eps = ctx.saved_tensors, ctx.statistics, ctx.eps
        if torch.is_grad_enabled():  # For a second derivative, the statistics are functions of the values.
            mean, variance, _ = batch_statistics(values, ctx.group)
        inverse, others = (variance + eps).rsqrt(), [0, *range(2, values.ndim)]  # (C)
        if torch.is_grad_enabled() or not values.numel() or values.device.type not in ("cpu", "cuda"):
            for_bias = gradient.sum(others)
            for_weight = (gradient * (values - _spread(mean, values))).sum(others) * inverse
        else:
            _, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, values, weight, mean, variance, mean, inverse, True, eps, [False, True, True]
            )
        slope, offset = (SumOverRanks.apply(torch.stack([for_weight, for_bias]), ctx.group) / total).to(values.dtype)
        scale = weight * inverse
        # scale * (gradient - offset - slope * normalised values)
        rest = _affine(values, -scale * slope, -scale * offset, mean, variance, eps)
        return rest.addcmul_(gradient, _spread(scale, values)), for_weight, for_bias, None, None, None


def _affine(values: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    if torch.is_grad_enabled() or not values.numel():
        return (values - _spread(mean, values)) * _spread(weight * (variance + eps).rsqrt(), values) + _spread(
            bias, values
        )
    return torch.native_batch_norm(values, weight, bias, mean, variance, False, 0.0, eps)[0]


def _spread(channels: Tensor, like: Tensor) -> Tensor:
    return channels.view(-1, *[1] * (like.ndim - 2))
