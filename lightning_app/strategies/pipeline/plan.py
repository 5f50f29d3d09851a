"""Where the cuts are, and which stage holds each weight."""

from dataclasses import dataclass
from functools import cached_property

from lightning_app.errors import UserError
from lightning_app.strategies.pipeline.blocks import is_within


@dataclass
class Plan:
    cuts: list[str]
    """The module that begins each stage after the first."""
    ranks: int
    """The ranks in one pipeline. With more stages than ranks, the stages go round."""
    holders: dict[str, set[int]]
    """The stages that use each parameter and buffer, under every name that it has."""
    table: str

    @property
    def stages(self) -> int:
        return len(self.cuts) + 1

    def rank_of(self, stage: int) -> int:
        return stage % self.ranks

    def ranks_holding(self, name: str) -> list[int]:
        return sorted({self.rank_of(stage) for stage in self.holders[name]})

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
        raise UserError(
            f"This step calls {block} later than the training step does, after the stage that holds it. "
            "Call the layers in one order in all steps, or use ddp or fsdp."
        )

    @cached_property
    def _holders_within(self) -> dict[str, list[set[int]]]:
        within: dict[str, list[set[int]]] = {}
        for name, holders in self.holders.items():
            parts = name.split(".")
            for depth in range(1, len(parts)):
                within.setdefault(".".join(parts[:depth]), []).append(holders)
        return within


def stage_after(cuts: list[str], block: str, current: int) -> int:
    return current + 1 if current < len(cuts) and is_within(block, cuts[current]) else current
