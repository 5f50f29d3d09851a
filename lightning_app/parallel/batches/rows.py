"""The memory behind a ``BatchShard``: this rank's rows, and all rows once they have been gathered. No autograd."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.group import Group
from lightning_app.parallel.torch_internals import is_in_backward

LARGE = 1 << 22
"""Elements from which a tensor of the whole batch is large."""
REMEDY = "for one rank to use it, let all ranks call its .cpu() first"
_WORTH_A_NOTICE = 1 << 27  # bytes

Order = tuple[int, ...] | None
"""A tensor's dimensions from the outermost in memory to the innermost, on which ``view`` depends. None is the usual."""


class Scope:
    """The divided tensors of one step. Once it is closed, they are divided only for its backward pass.

    Attributes:
        smallest: Elements below which a tensor is simply gathered.
        operation: What the user's code is calling, for messages.
    """

    smallest = LARGE

    def __init__(self, group: Group, notice: Callable[[str, str], None]) -> None:
        self.group, self.notice, self.operation = group, notice, "an operation"
        self.is_open = self.is_latest = True
        self._made: Counter[int] = Counter()
        self._living: WeakValueDictionary[tuple[int, int], Rows] = WeakValueDictionary()

    @property
    def is_active(self) -> bool:
        return self.is_latest and (self.is_open or is_in_backward())

    def add(self, rows: "Rows") -> None:
        self._made[rows.key] += 1
        self._living[rows.key, self._made[rows.key]] = rows

    def agree(self, key: int, rows: int) -> None:
        """Before a collective, which would hang if one rank were alone, or mix up two tensors of one shape."""
        activity = f"using all {rows:,} rows of a large output, which is divided among the ranks ({REMEDY})"
        if len(set(self.group.meet(activity, key))) > 1:
            raise UserError(f"The ranks are using different large outputs, which are divided among them: {REMEDY}.")

    def close(self) -> None:
        """Gather what the step has kept or returned, so that any rank can read it later."""
        self.is_open, self.operation = False, "keeping it after the step"
        living = {name: rows for name, rows in self._living.items() if not rows.is_gathered}
        everywhere = set.intersection(*self.group.meet("ending a step", set(living))) if self._made else set()
        for name, rows in sorted(living.items()):
            rows.is_lost = name not in everywhere
            if not rows.is_lost:
                rows.whole()


class Rows:
    """A tensor whose first dimension is divided among the ranks. A view of one shares its memory once that is gathered.

    Args:
        local: This rank's rows.
        counts: How many rows each rank has.
        scope: The step that it belongs to.
        key: Says how it was computed, and is the same on all ranks.
        source: For a view, the viewed tensor and the function that makes the view.
        order: That of the whole, unless it is a view.
    """

    def __init__(
        self,
        local: Tensor,
        counts: tuple[int, ...],
        scope: Scope,
        key: int,
        source: tuple["Rows", Callable[[Tensor], Tensor]] | None = None,
        order: Order = None,
    ) -> None:
        self.counts, self.scope, self.key, self.source, self.order = counts, scope, key, source, order
        self.shape, self.device, self.is_lost = (sum(counts), *local.shape[1:]), local.device, False
        self._local = local
        self._whole: Tensor | None = None
        if source is None:
            scope.add(self)

    @property
    def is_gathered(self) -> bool:
        return self.source[0].is_gathered if self.source else self._whole is not None

    def local(self) -> Tensor:
        """After a gather it is a copy, since anything may have written to the whole, and may do so again."""
        return own_rows(self.whole(), self.counts, self.scope.group).clone() if self.is_gathered else self._local

    def whole(self) -> Tensor:
        if self._whole is not None:
            return self._whole
        if self.is_lost:
            raise UserError(f"Only some ranks have kept a divided output of shape {self.shape}: {REMEDY}.")
        with torch.inference_mode(self._local.is_inference()), torch.no_grad():
            if self.source:
                self._whole = self.source[1](self.source[0].whole())
            else:
                self._announce()
                self.scope.agree(self.key, self.shape[0])
                self._whole = in_order(self.scope.group.concatenate(self._local, self.counts), self.order)
        self._local = self._whole
        return self._whole

    def replace(self, whole: Tensor) -> None:
        self.source, self._local, self._whole = None, whole, whole

    def first(self, count: int) -> Tensor:
        """A copy of the first rows on all ranks, which leaves the others divided."""
        starts = (sum(self.counts[:rank]) for rank in range(len(self.counts)))
        counts = [min(max(count - start, 0), rows) for start, rows in zip(starts, self.counts, strict=True)]
        self.scope.agree(self.key, self.shape[0])
        return self.scope.group.concatenate(self.local()[: counts[self.scope.group.rank]], counts)

    def _announce(self) -> None:
        if (size := torch.Size(self.shape).numel() * self._local.element_size()) >= _WORTH_A_NOTICE:
            self.scope.notice(
                f"Notice: every rank gathers a divided tensor of {size / 1e6:,.0f} MB for {self.scope.operation}. To "
                "save that memory, reduce the tensor within each sample first.",
                f"gather for {self.scope.operation}",
            )


def own_rows(whole: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    return whole.narrow(0, sum(counts[: group.rank]), counts[group.rank])


def order_of(tensor: Tensor) -> Order:
    return None if tensor.is_contiguous() else tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def in_order(tensor: Tensor, order: Order) -> Tensor:
    return (
        torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        if order
        else tensor
    )


def key_of(*origin: object) -> int:
    return zlib.crc32(repr(origin).encode())
