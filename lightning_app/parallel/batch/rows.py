"""The memory behind a ``BatchShard``: this rank's rows, and all rows once they have been gathered. No autograd."""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.group import FOR_ROWS, Group
from lightning_app.parallel.torch_internals import is_in_backward

LARGE = 1 << 22
"""Elements from which a tensor of the whole batch is large."""
REMEDY = "for one rank to use it, let all ranks call its .cpu() first"
_WORTH_A_NOTICE = 1 << 27  # bytes

Name = tuple[int, int, int]
"""The number of a tensor's batch, its key, and how many with that key the batch has had."""
Order = tuple[int, ...] | None
"""A tensor's dimensions from the outermost in memory to the innermost, on which ``view`` depends. None is the usual."""


class ShardScope:
    """The divided tensors of a run. Those of a batch stay divided from its arrival to its step's end, and in backward.

    Args:
        world: All ranks.
        group: Those among which rows are divided.
        notice: Prints a text once for each topic.

    Attributes:
        smallest: Elements below which a tensor is simply gathered.
        operation: What the user's code is calling, for messages.
        communicates_in_backward: Whether the step's graph so far has a node that needs the other ranks.
    """

    smallest = LARGE

    def __init__(self, world: Group, group: Group, notice: Callable[[str, str], None]) -> None:
        self.world, self.group, self.notice, self.operation = world, group, notice, "an operation"
        self.batch, self.is_open, self.communicates_in_backward = 0, False, False
        self._made: Counter[int] = Counter()
        self._living: WeakValueDictionary[Name, Rows] = WeakValueDictionary()
        self._of_batch: dict[Name, Rows] = {}
        world.servers[FOR_ROWS] = self._serve

    def add(self, rows: "Rows") -> Name:
        self._made[rows.key] += 1
        self._living[name := (self.batch, rows.key, self._made[rows.key])] = rows
        return name

    def agree(self, key: int, rows: int) -> None:
        """Before a collective, which would hang if one rank were alone, or mix up two tensors of one shape."""
        activity = f"using all {rows:,} rows of a large tensor, which is divided among the ranks ({REMEDY})"
        if len(set(self.group.all_gather_checked(activity, key))) > 1:
            raise UserError(f"The ranks are using different large tensors, which are divided among them: {REMEDY}.")

    def request(self, rows: "Rows") -> None:
        """Gather ``rows``. Ranks that do not need them take part at their next exchange, if they still have them."""
        requests = self.world.all_gather_checked(FOR_ROWS, rows.name)
        if all(request and request[:2] == rows.name[:2] for request in requests):
            rows.gather()
        else:
            self._serve(requests)

    def open(self) -> None:
        """A batch is arriving."""
        self.release_batch()
        self.batch, self.is_open, self.communicates_in_backward = self.batch + 1, True, False
        self._made.clear()

    def begin_step(self) -> None:
        """The batch's tensors are held until the next one arrives, so that a hook on one rank can read them."""
        self._of_batch = {name: rows for name, rows in self._living.items() if name[0] == self.batch}

    def close(self) -> None:
        """Gather what the step has kept or returned, so that any rank can read it later."""
        self.is_open, self.operation = False, "keeping it after the step"
        if self._made:
            living = {n: rows for n, rows in self._living.items() if not (rows.is_gathered or n in self._of_batch)}
            for name in sorted(set.intersection(*self.world.all_gather_checked("ending a step", set(living)))):
                living[name].gather()

    def release_batch(self) -> None:
        """Gather the tensors of the latest batch that the user's code has kept, on any rank."""
        if self._of_batch:  # A hook on another rank may still be reading them.
            self.world.all_gather_checked("done with a batch")
        held = {name: (rows.local(), rows.counts) for name, rows in self._of_batch.items() if not rows.is_gathered}
        self._of_batch = {}
        kept = {name: rows for name in held if (rows := self._living.get(name))}
        for name in sorted(set().union(*self.world.all_gather_checked("ending a batch", set(kept)))) if held else ():
            kept[name].gather() if name in kept else self.group.concatenate(*held[name])

    def _serve(self, requests: list[Name | None]) -> None:
        wanted = [self._living.get(name) for name in sorted(set(filter(None, requests)))]
        if not all(self.world.all_gather_checked("looking for the rows of a large tensor", all(wanted))):
            raise UserError(f"Only some ranks are using a large tensor, which is divided among them all: {REMEDY}.")
        for rows in filter(None, wanted):
            rows.gather()


class Rows:
    """A tensor whose first dimension is divided among the ranks. A view of one shares its memory once that is gathered.

    Args:
        local: This rank's rows.
        counts: How many rows each rank has.
        scope: The run that it belongs to.
        key: Says how it was computed, and is the same on all ranks.
        source: For a view, the viewed tensor and the function that makes the view.
        order: That of the whole, unless it is a view.
    """

    def __init__(
        self,
        local: Tensor,
        counts: tuple[int, ...],
        scope: ShardScope,
        key: int,
        source: tuple["Rows", Callable[[Tensor], Tensor]] | None = None,
        order: Order = None,
    ) -> None:
        self.counts, self.scope, self.key, self.source, self.order = counts, scope, key, source, order
        self.shape, self.device = (sum(counts), *local.shape[1:]), local.device
        self.name: Name = source[0].name if source else scope.add(self)
        self._local = local
        self._whole: Tensor | None = None

    @property
    def is_active(self) -> bool:
        """Whether its step or that step's backward pass is running."""
        return self.name[0] == self.scope.batch and (self.scope.is_open or is_in_backward())

    @property
    def is_gathered(self) -> bool:
        return self.source[0].is_gathered if self.source else self._whole is not None

    def local(self) -> Tensor:
        """After a gather it is a copy, since anything may have written to the whole, and may do so again."""
        return own_rows(self.whole(), self.counts, self.scope.group).clone() if self.is_gathered else self._local

    def whole(self) -> Tensor:
        if self._whole is None and self.source:
            with torch.inference_mode(self._local.is_inference()), torch.no_grad():
                self._local = self._whole = self.source[1](self.source[0].whole())
        elif self._whole is None:
            self.scope.request(self)
        return self._local

    def gather(self) -> None:
        """All ranks call it."""
        self._announce()
        with torch.inference_mode(self._local.is_inference()), torch.no_grad():
            self._local = self._whole = in_order(self.scope.group.concatenate(self._local, self.counts), self.order)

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
