"""Autograd nodes that move tensors between a pipeline's stages, and their gradients back."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.parallel.blocks import TensorSpec
from lightning_app.parallel.group import Group
from lightning_app.parallel.torch_internals import without_modes

Tensors = Sequence[Tensor | None]
"""None stands for the gradient of something unused, which must not become zeros: an optimizer would act on those."""


class _Moved(NamedTuple):
    tensors: Tensors = ()
    differentiable: Sequence[bool] = ()


Move = Callable[[Tensors], _Moved]


class ExchangeChain:
    """The exchanges of one call. Each node depends on the one before, so all ranks run all of them, in reverse order.

    A node's backward pass is another node of the chain, so higher derivatives work too.

    Args:
        group: The ranks of the pipeline.
        anchor: An empty tensor that requires a gradient, and on which the first node depends.
    """

    def __init__(self, group: Group, anchor: Tensor) -> None:
        self.group, self.anchor, self.device = group, anchor, anchor.device
        self._latest = anchor

    def close(self) -> None:
        """The nodes refer to the chain, and it refers to the latest of them."""
        self._latest = self.anchor

    def enter(self, tensors: Tensors) -> list[Any]:
        """For tensors that all ranks have. Each gets the sum of the ranks' gradients."""
        return self.add(_keep, self._sum, tensors)

    def enter_on(self, owner: int, tensors: Tensors) -> list[Any]:
        """For tensors that all ranks have and only ``owner`` uses. Each gets that rank's gradient."""
        return self.add(_keep, partial(self._broadcast, owner), tensors)

    def keep(self, tensors: Tensors) -> list[Any]:
        """A backward pass that reaches the results goes through all exchanges so far."""
        return self.add(_keep, _keep, tensors)

    def on_backward(self, action: Callable[[], None]) -> None:
        """Call ``action`` when a backward pass gets to this point."""

        def back(nothing: Tensors) -> _Moved:
            action()
            return _Moved()

        if torch.is_grad_enabled():
            self.add(_keep, back, ())

    def send(self, tensors: Tensors, target: int) -> None:
        self.add(partial(self._send, target), partial(self._receive, target), tensors)

    def receive(self, source: int) -> list[Any]:
        return self.add(partial(self._receive, source), partial(self._send, source), ())

    def broadcast(self, tensors: Tensors, source: int) -> list[Any]:
        """All ranks must then compute the same from them, since only the source's gradients count."""
        back = _keep if self.group.rank == source else lambda gradients: _Moved()
        return self.add(partial(self._broadcast, source), back, tensors if self.group.rank == source else ())

    def add(self, move: Move, back: Move, tensors: Tensors) -> list[Any]:
        with without_modes():
            latest, *moved = _Exchange.apply(self, move, back, self._latest, *tensors)
            self._latest = latest if latest.requires_grad else self._latest
        return moved

    def _send(self, target: int, tensors: Tensors) -> _Moved:
        self.group.post(about := _describe(tensors), _memory(self._copies(about, tensors)), target)
        return _Moved()

    def _receive(self, source: int, nothing: Tensors) -> _Moved:
        moved = self._copies(self.group.await_post(source))
        for memory in _memory(moved):
            self.group.send(memory, source, self.group.rank)
        return moved

    def _broadcast(self, source: int, tensors: Tensors) -> _Moved:
        about = self.group.all_gather_checked("sending tensors to all stages", _describe(tensors))[source]
        moved = self._copies(about, tensors if self.group.rank == source else ())
        self.group.broadcast(_memory(moved), source)
        return moved

    def _sum(self, tensors: Tensors) -> _Moved:
        by_tensor = zip(
            *self.group.all_gather_checked("adding up the gradients of a call's inputs", _describe(tensors)),
            strict=True,
        )
        about = [max(filter(None, ranks), key=lambda one: one[1], default=None) for ranks in by_tensor]
        moved = self._copies(about, tensors)
        for given, total in zip(tensors, moved.tensors, strict=True):
            if total is not None:
                self.group.all_reduce(TensorSpec(total, 0).flatten(total.zero_() if given is None else total))
        return moved

    def _copies(self, about: Sequence[tuple[TensorSpec, bool] | None], values: Tensors = ()) -> _Moved:
        tensors = [one and one[0].empty(self.device) for one in about]
        for tensor, value in zip(tensors, values, strict=False):
            if tensor is not None and value is not None:
                tensor.copy_(value)
        return _Moved(tensors, [bool(one and one[1]) for one in about])


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: ExchangeChain, move: Move, back: Move, before: Tensor, *tensors: Tensor | None) -> Any:
        ctx.chain, ctx.moves = chain, (back, move)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0))  # So that all ranks recompute alike under activation checkpointing.
        moved = move(tensors)
        ctx.mark_non_differentiable(*(t for t, flag in zip(*moved, strict=True) if t is not None and not flag))
        return before.new_empty(0), *moved.tensors

    @staticmethod
    def backward(ctx: Any, _: Any, *gradients: Tensor | None) -> Any:
        ctx.saved_tensors  # noqa: B018
        moved = zip(ctx.chain.add(*ctx.moves, gradients), ctx.needs_input_grad[4:], strict=True)
        return None, None, None, None, *(gradient if is_needed else None for gradient, is_needed in moved)


def _keep(tensors: Tensors) -> _Moved:
    return _Moved(
        [t if t is None else t.detach() for t in tensors], [t is not None and t.requires_grad for t in tensors]
    )


def _describe(tensors: Tensors) -> list[tuple[TensorSpec, bool] | None]:
    return [None if tensor is None else (TensorSpec(tensor, 0), tensor.requires_grad) for tensor in tensors]


def _memory(moved: _Moved) -> list[Tensor]:
    filled = (tensor for tensor in moved.tensors if tensor is not None and tensor.numel())
    return [TensorSpec(tensor, 0).flatten(tensor).view(torch.uint8) for tensor in filled]
