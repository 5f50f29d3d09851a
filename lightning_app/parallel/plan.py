"""Where a model is cut, which stage holds each weight, and which submodules are sharded or recomputed together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lightning_app.errors import UserError
from lightning_app.parallel.blocks import is_within


class CannotOverlap(UserError):
    """A pipeline's stages cannot overlap in a step. The message is the reason, such as "it calls the network twice"."""


@dataclass(frozen=True)
class Stage:
    blocks: tuple[str, ...]
    """The submodules that it calls, in order."""
    parameters: int
    seconds: float | None
    """Of a microbatch's forward and backward pass, if the blocks were timed."""


@dataclass(frozen=True)
class Plan:
    """Plain data, in which modules and weights appear by name. The default is a model in one piece."""

    cuts: tuple[str, ...] = ()
    """The module that begins each stage after the first."""
    ranks: int = 1
    """The ranks in one pipeline. With more stages than ranks, the stages go round."""
    holders: Mapping[str, frozenset[int]] = field(default_factory=dict)
    """The stages that use each parameter and buffer, under every name that it has."""
    costs: tuple[Stage, ...] = ()
    units: tuple[str, ...] = ()
    """The submodules whose weights are gathered just while they run, inner ones first."""
    in_bfloat16: tuple[str, ...] = ()
    """The weights that are gathered in bfloat16."""
    recomputed: tuple[str, ...] = ()
    """The submodules whose activations are computed again in the backward pass."""
    split: Mapping[str, int] = field(default_factory=dict)
    """The weights that tensor parallelism splits, each with the dimension."""
    is_guessed: bool = False
    """Whether the cuts follow the order of the module's attributes, and no trace."""
    networks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The submodules that were cut again at their first call, each with its own cuts. ``holders`` follows those."""

    @property
    def stages(self) -> int:
        return len(self.cuts) + 1

    def rank_of(self, stage: int) -> int:
        return stage % self.ranks

    def ranks_holding(self, name: str) -> list[int]:
        """A weight that is newer than the plan is on all ranks."""
        return sorted({self.rank_of(stage) for stage in self.holders.get(name, range(self.stages))})

    def ranks_with_all(self, layer: str) -> set[int]:
        """Those that can run a layer by themselves."""
        each = ({self.rank_of(stage) for stage in holders} for holders in set(self._holders_within.get(layer, ())))
        return set(range(self.ranks)).intersection(*each)

    def stage_of(self, block: str, current: int) -> int:
        """The stage of a call of ``block`` that comes after one in stage ``current``."""
        current = stage_after(self.cuts, block, current)
        # A step other than the one that was planned for may skip the module at a cut.
        needed = self._holders_within.get(block, [])
        for stage in range(current, self.stages):
            if all(stage in holders for holders in needed):
                return stage
        if any(current in holders for holders in needed):
            return current
        raise CannotOverlap(f"it calls {block} after the stage that holds it")

    @cached_property
    def _holders_within(self) -> dict[str, list[frozenset[int]]]:
        within: dict[str, list[frozenset[int]]] = {}
        for name, holders in self.holders.items():
            parts = name.split(".")
            for depth in range(1, len(parts)):
                within.setdefault(".".join(parts[:depth]), []).append(holders)
        return within


def stage_after(cuts: Sequence[str], block: str, current: int) -> int:
    return current + 1 if current < len(cuts) and is_within(block, cuts[current]) else current
