"""The collectives of tensor parallelism, with their backward passes.

Every rank has the true gradient of a whole tensor, and its own part of the true gradient of a split one.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.parallel.group import Group


class Mode(NamedTuple):
    """What a split layer returns."""

    keeps_split: bool = False
    """A ``SplitTensor``, which holds this rank's columns. Otherwise all outputs are whole."""
    splits_sequence: bool = False
    """Of a large sum over the ranks, only this rank's part of the sequence."""
    is_plain: bool = False
    """This rank's columns as an ordinary tensor, which is what torch.compile gets."""


class Axis:
    """The ranks that split each layer. A dimension is divided as ``torch.chunk`` would, and counts from the end.

    Attributes:
        gathers: While it is a list, each gather of a split tensor is noted in it.
        has_drawn: Whether dropout has drawn a mask for a split tensor.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size
        self.mode, self.has_drawn = Mode(), False
        self.gathers: list[Any] | None = None
        self.inputs: deque[tuple[Tensor, Any, Tensor]] = deque(maxlen=4)
        """The latest inputs of layers that are split by columns, so that q, k and v share one all-reduce."""

    @contextmanager
    def in_mode(self, mode: Mode) -> Iterator[None]:
        before, self.mode = self.mode, mode
        try:
            yield
        finally:
            self.mode = before
            self.inputs.clear()

    def sizes(self, total: int) -> list[int]:
        each = -(-total // self.size)
        return [max(min(each, total - rank * each), 0) for rank in range(self.size)]

    def span(self, total: int) -> tuple[int, int]:
        """The start and the length of this rank's part."""
        sizes = self.sizes(total)
        return sum(sizes[: self.rank]), sizes[self.rank]

    def gather(self, part: Tensor, at: int, total: int) -> Tensor:
        return _apply(part, partial(self._concatenate, at, total), partial(self._take, at))

    def scatter(self, whole: Tensor, at: int) -> Tensor:
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole.narrow(at, *self.span(whole.shape[at]))
        return _apply(whole, partial(self._take, at), partial(self._concatenate, at, whole.shape[at]))

    def shared(self, whole: Tensor) -> Tensor:
        """For a tensor that each rank uses with its own part of another. Megatron calls it f."""
        return _apply(whole, Tensor.detach, self._add_up) if whole.requires_grad else whole

    def summed(self, term: Tensor) -> Tensor:
        """Megatron calls it g."""
        return _apply(term, self._add_up, Tensor.detach)

    def gather_shared(self, part: Tensor, at: int, total: int) -> Tensor:
        """``shared`` of ``gather``, with a reduce-scatter for its backward pass."""
        return _apply(part, partial(self._concatenate, at, total), partial(self._add_up_part, at))

    def summed_part(self, term: Tensor, at: int) -> Tensor:
        return _apply(term, partial(self._add_up_part, at), partial(self._concatenate, at, term.shape[at]))

    def regroup(self, part: Tensor, at: int, sections: Sequence[int]) -> Tensor:
        """From a part of a fused tensor, such as q, k and v side by side, to a part of each of its sections."""

        def forward(part: Tensor) -> Tensor:
            whole = self._concatenate(at, sum(sections), part)
            return torch.cat([one.chunk(self.size, at)[self.rank] for one in whole.split(list(sections), at)], at)

        def back(own: Tensor) -> Tensor:
            ranks = self._concatenate(at, sum(sections), own).chunk(self.size, at)
            by_section = zip(*(one.split([n // self.size for n in sections], at) for one in ranks), strict=True)
            return self._take(at, torch.cat([piece for section in by_section for piece in section], at))

        return _apply(part, forward, back)

    def _take(self, at: int, whole: Tensor) -> Tensor:
        return whole.narrow(at, *self.span(whole.shape[at])).clone(memory_format=torch.contiguous_format)

    def _concatenate(self, at: int, total: int, part: Tensor) -> Tensor:
        whole = self.group.concatenate(part.movedim(at, 0), self.sizes(total)).movedim(0, at)
        return whole.clone(memory_format=torch.contiguous_format) if not whole.is_contiguous() else whole.detach()

    def _add_up(self, term: Tensor) -> Tensor:
        total, transport = term.clone(memory_format=torch.contiguous_format), self.group.transport
        is_quicker = transport is not None and total.is_cpu
        for piece in (
            total.view(-1).split(transport.capacity // total.itemsize) if transport and is_quicker else [total]
        ):
            self.group.all_reduce(piece)
        return total

    def _add_up_part(self, at: int, term: Tensor) -> Tensor:
        rows = torch.stack(term.chunk(self.size, at))  # (ranks, ...)
        own = torch.empty_like(rows[0], memory_format=torch.contiguous_format)
        self.group.reduce_scatter(own.view(-1), rows.reshape(self.size, -1))
        return own


class _LinearMap(torch.autograd.Function):
    """The backward pass is the same with the map and its transpose swapped, so it has a gradient too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Callable[..., Tensor], transposed: Callable[..., Tensor]) -> Tensor:
        ctx.maps = transposed, apply
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _apply(gradient, *ctx.maps), None, None


_apply = _LinearMap.apply
