"""The way of tensors into a block that one rank runs for all, and out of it, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.group import Group
from lightning_app.parallel.planning.blocks import Slot


class Handover:
    """One call of a block. All ranks build the same two autograd nodes around it, and only the owner has any between.

    Each node's backward pass is the other node, so second derivatives work too.
    """

    def __init__(self, group: Group, owner: int, anchor: Tensor, ties: Sequence[Tensor] = ()) -> None:
        self.route, self.anchor = (group, owner), anchor
        self.ties = list(ties)
        """Empty tensors, by which a backward pass that reaches the outputs goes on to the inputs on every rank."""
        self.later_ties: list[Tensor] = []
        """Those of the outputs' gradients, in a backward pass that builds a graph."""

    def to_owner(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """All ranks have these. Their gradients will come from the owner."""
        result = list(tensors)
        numbers = [i for i, tensor in enumerate(tensors) if tensor.requires_grad] if torch.is_grad_enabled() else []
        if numbers:
            tie, *entered = _ToOwner.apply(self.route, self.later_ties, self.anchor, *(tensors[i] for i in numbers))
            self.ties.append(tie)
            for number, tensor in zip(numbers, entered, strict=True):
                result[number] = tensor
        return result

    def from_owner(self, tensors: Sequence[Tensor] | None, slots: Sequence[tuple[Slot, bool]]) -> Sequence[Tensor]:
        """The owner's ``tensors`` on all ranks. ``slots`` has the form of each, and whether it is differentiable."""
        return _FromOwner.apply(
            self.route, self.later_ties, slots, len(self.ties), self.anchor, *self.ties, *tensors or ()
        )


class _ToOwner(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Any, later_ties: list[Tensor], anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.later_ties, ctx.anchor, tie = route, later_ties, anchor, anchor.new_empty(0)
        ctx.save_for_backward(tie)
        return tie, *(tensor.clone() for tensor in tensors)  # Copies, since the block may change them in place.

    @staticmethod
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        handover = Handover(*ctx.route, ctx.anchor, [*ctx.saved_tensors, *ctx.later_ties])
        ctx.later_ties.clear()
        slots = [(Slot(gradient.contiguous(), number), True) for number, gradient in enumerate(gradients)]
        return None, None, None, *handover.from_owner(gradients if ctx.route[0].rank == ctx.route[1] else None, slots)


class _FromOwner(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, route: Any, later_ties: list[Tensor], slots: Any, ties: int, anchor: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        group, owner = ctx.route = route
        ctx.later_ties, ctx.anchor, ctx.ties = later_ties, anchor, ties
        ctx.differentiable = [flag for _, flag in slots]
        ctx.save_for_backward(anchor.new_empty(0))  # So that all ranks recompute alike under activation checkpointing.
        outputs = [slot.empty(anchor.device) for slot, _ in slots]
        for output, tensor in zip(outputs, tensors[ties:], strict=False):
            output.copy_(tensor)
        memory = (slot.flatten(output) for (slot, _), output in zip(slots, outputs, strict=True))
        group.broadcast([values.view(torch.uint8) for values in memory if values.numel()], owner)
        ctx.mark_non_differentiable(*(o for o, flag in zip(outputs, ctx.differentiable, strict=True) if not flag))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018
        handover = Handover(*ctx.route, ctx.anchor)
        entered = handover.to_owner(gradients)
        ctx.later_ties += handover.ties
        own = [gradient if flag else None for gradient, flag in zip(entered, ctx.differentiable, strict=True)]
        return (None,) * (5 + ctx.ties) + (tuple(own) if ctx.route[0].rank == ctx.route[1] else ())
