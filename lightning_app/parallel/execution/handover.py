"""The way of tensors into a block that one rank runs for all, and out of it, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.group import Group
from lightning_app.parallel.planning.blocks import Slot


class Handover:
    """One call of a block. All ranks build the same two autograd nodes around it, and only the owner has any between.

    Each node's backward pass is the other node, so higher derivatives work too.
    """

    def __init__(self, group: Group, owner: int, anchor: Tensor) -> None:
        self.group, self.owner, self.anchor = group, owner, anchor
        self.ties: list[Tensor] = []
        """Empty tensors that link each output to the earlier inputs, so that the backward pass visits those on every
        rank. They refer back to this object, so its maker has to clear them."""

    def to_owner(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """All ranks have these. Their gradients will come from the owner."""
        result = list(tensors)
        numbers = [i for i, tensor in enumerate(tensors) if tensor.requires_grad] if torch.is_grad_enabled() else []
        if numbers:
            tie, *entered = _ToOwner.apply(self, self.anchor, *(tensors[i] for i in numbers))
            self.ties.append(tie)
            for number, tensor in zip(numbers, entered, strict=True):
                result[number] = tensor
        return result

    def from_owner(self, tensors: Sequence[Tensor] | None, slots: Sequence[tuple[Slot, bool]]) -> Sequence[Tensor]:
        """The owner's ``tensors`` on all ranks. ``slots`` has the form of each, and whether it is differentiable."""
        return _FromOwner.apply(self, slots, len(self.ties), self.anchor, *self.ties, *tensors or ())


class _ToOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, handover: Handover, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.handover = handover
        return anchor.new_empty(0), *(tensor.clone() for tensor in tensors)  # The block may change them in place.

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        handover: Handover = ctx.handover
        # The same order in memory on all ranks, whatever that of the owner's gradient.
        slots = [(Slot(torch.empty_like(g, memory_format=torch.contiguous_format), 0), True) for g in gradients]
        return None, None, *handover.from_owner(gradients if handover.group.rank == handover.owner else None, slots)


class _FromOwner(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, handover: Handover, slots: Any, ties: int, anchor: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.handover, ctx.ties, ctx.differentiable = handover, ties, [flag for _, flag in slots]
        ctx.save_for_backward(anchor.new_empty(0))  # So that all ranks recompute alike under activation checkpointing.
        outputs = [slot.empty(anchor.device) for slot, _ in slots]
        for output, tensor in zip(outputs, tensors[ties:], strict=False):
            output.copy_(tensor)
        memory = (slot.flatten(output) for (slot, _), output in zip(slots, outputs, strict=True))
        handover.group.broadcast([values.view(torch.uint8) for values in memory if values.numel()], handover.owner)
        ctx.mark_non_differentiable(*(o for o, flag in zip(outputs, ctx.differentiable, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018
        handover: Handover = ctx.handover
        entered = handover.to_owner(gradients)
        own = [gradient if flag else None for gradient, flag in zip(entered, ctx.differentiable, strict=True)]
        return (None,) * (4 + ctx.ties) + (tuple(own) if handover.group.rank == handover.owner else ())
