"""Sharded weights that only some ranks use in a step, such as experts.

FSDP expects every rank to gather the same units in the same order, and to scatter the gradients of the same weights.
So the ranks compare which unit each is about to call, unless ``UnitOrder`` has predicted it. One that not all of them
want is *pinned*: all gather it once, its passes need no other rank, and its gradients are scattered after the backward
pass.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.parallel.group import FOR_UNIT, Group
from lightning_app.parallel.operations import graph_nodes
from lightning_app.parallel.sharding.shard_copies import ShardAliases
from lightning_app.parallel.sharding.unit_order import UnitOrder


class UnevenUnits:
    """The units of one sharded module.

    Args:
        group: The ranks of all replicas.
        units: The root, and then the other units in the order of the module.
        shards: The parameters of each of ``units``.
        copies: Knows their gathered forms.
        reshards: Whether a unit is freed after its forward pass, unless it is pinned.
        after_pinning: Called once units have been gathered.
    """

    def __init__(
        self,
        group: Group,
        units: Sequence[Any],
        shards: Sequence[list[nn.Parameter]],
        copies: ShardAliases,
        reshards: bool,
        after_pinning: Callable[[], None],
    ) -> None:
        self.group, self.units, self.copies, self.reshards = group, units, copies, reshards
        self.after_pinning = after_pinning
        self.shards = [shard for own in shards for shard in own]
        self.unit_of = [number for number, own in enumerate(shards) for _ in own]
        self._numbers = {id(shard): number for number, shard in enumerate(self.shards)}
        self.pinned: set[int] = set()
        self.order = UnitOrder(self._gather_for_others)

    def before_forward(self, unit: int, is_trial: bool) -> None:
        if is_trial:  # Its calls say nothing about those of a step.
            self.before_exchange("")
        while self.group.size > 1 and not (unit in self.pinned or self.order.take(unit)):
            requests = self.group.all_gather_checked(FOR_UNIT, (unit, self.order.has_missed))
            if not all(request and request[0] == unit for request in requests):
                self.serve(requests)
                continue
            if any(has_missed for _, has_missed in requests):
                self.order.forget()
            self.order.has_missed = False
            return None if is_trial else self.order.agreed(unit, self.pinned)

    def before_exchange(self, activity: str) -> None:
        self.order.finish_run()
        if activity != FOR_UNIT:
            self.order.interrupt()

    def serve(self, requests: list[tuple[int, bool] | None]) -> None:
        """The earliest unit first: a rank that asks for a later one may only have skipped it."""
        self.order.forget()
        self.pin([min(request[0] for request in requests if request)])

    def _gather_for_others(self, number: int) -> None:
        self.units[number].unshard()
        if self.reshards:
            self.units[number].reshard()

    def pin(self, units: Iterable[int]) -> None:
        """All ranks call it."""
        for unit in self.units if not self.pinned else ():
            # FSDP would prefetch the unit that this rank called before, which is another one on each rank.
            unit.set_modules_to_backward_prefetch([unit])
        for number in sorted(set(units) - self.pinned):
            self.pinned.add(number)
            self.units[number].unshard()
            self._set_exchange(number, False)
        self.after_pinning()

    def unpin(self) -> None:
        for unit in self.units if self.pinned else ():
            unit.set_modules_to_backward_prefetch([])
        while self.pinned:
            self._set_exchange(self.pinned.pop(), True)

    def set_exchange_of_others(self, exchange: bool) -> None:
        """Whether the units that are not pinned scatter their gradients in the next backward pass."""
        for number in set(range(len(self.units))) - self.pinned:
            self.units[number].set_requires_gradient_sync(exchange, recurse=False)

    def before_backward(self, roots: Sequence[Tensor]) -> None:
        """Compare which weights the backward pass will reach, and pin each unit that some rank will not enter."""
        if self.group.size == 1:
            return
        gathered = (self.copies.shards.get(id(leaf)) for leaf in _leaves(roots))
        own = {self._numbers[id(shard)] for shard in gathered if shard is not None}
        ranks, skipped = self._compare("beginning a backward pass", own)
        # Also a frozen unit is gathered in the backward pass, by the ranks that have called it.
        if uneven := {unit for counts in skipped for unit in counts if len({one.get(unit) for one in skipped}) > 1}:
            self.pin(uneven)
        if all(reached == own for reached in ranks):
            return
        entered = [{self.unit_of[number] for number in reached} for reached in ranks]
        partly = set.union(*entered) - set.intersection(*entered)
        self.pin(partly if all(ranks) else range(len(self.units)))
        self._fill(number for number in set.union(*ranks) - own if self.unit_of[number] not in self.pinned)

    def after_backward(self) -> bool:
        """Returns whether pinned units have gradients to scatter. A weight that no rank has used keeps none."""
        if not self.pinned:
            return False
        pinned = [number for number, unit in enumerate(self.unit_of) if unit in self.pinned]
        own = {
            number for number in pinned if getattr(self.copies.gathered(self.shards[number]), "grad", None) is not None
        }
        self._fill(set.union(*self._compare("ending a backward pass", own)[0]) - own)
        self.unpin()
        return True

    def _compare(self, activity: str, numbers: set[int]) -> tuple[list[set[int]], Sequence[dict[int, int]]]:
        """Each rank's ``numbers``, and how often it has skipped each unit."""
        self.before_exchange(activity)
        own, counts = sum(1 << number for number in numbers), dict(self.order.skipped)
        self.order.skipped.clear()
        masks, skipped = zip(*self.group.all_gather_checked(activity, (own, counts)), strict=True)
        every = range(len(self.shards))
        return [numbers if mask == own else {n for n in every if mask >> n & 1} for mask in masks], skipped

    def _fill(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            weight = self.copies.gathered(self.shards[number])
            if weight is not None and weight.grad is None:
                weight.grad = torch.zeros_like(weight, dtype=self.shards[number].dtype)

    def _set_exchange(self, number: int, exchange: bool) -> None:
        unit = self.units[number]
        unit.set_requires_gradient_sync(exchange, recurse=False)
        unit.set_reshard_after_backward(exchange, recurse=False)
        unit.set_reshard_after_forward(exchange and self.reshards and number > 0, recurse=False)


def _leaves(roots: Sequence[Tensor]) -> list[Tensor]:
    return [node.variable for node in graph_nodes(roots) if hasattr(node, "variable")]
