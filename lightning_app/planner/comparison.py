"""What ``plan`` returns, as data, as a table and as a config."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_app.errors import UserError
from lightning_app.planner.hardware import Hardware, format_bytes
from lightning_app.strategies import GlobalBatchStrategy

MARGIN = 0.15
"""The part of a device's memory that is left for its context, its allocator and the kernels' own workspaces."""


class Memory(NamedTuple):
    """The bytes of one rank at the moment when their sum is largest."""

    weights: int
    """Gathered ones included."""
    gradients: int
    optimizer: int
    """Its state, and the temporaries of its update."""
    activations: int
    """The batch, and all other tensors that the step makes."""
    buffers: int
    """For communication, and the module's own."""

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class Row:
    """One layout.

    Attributes:
        name: As in the table.
        kind: The class of its strategy.
        options: That strategy's arguments.
        memory: The peak of the fullest rank.
        host_memory: The bytes of tensors that one machine holds at most.
        exchanged: The bytes that the busiest rank sends in an optimizer step.
        idle: The part of a pipeline's schedule that its ranks wait, on average. None without a pipeline.
        fits: Whether ``memory`` leaves the margin free.
        needs_shares: Whether it sets ``whole_batch`` to false, which the job does not.
    """

    name: str
    kind: type[GlobalBatchStrategy]
    options: dict[str, Any]
    memory: Memory
    host_memory: int
    exchanged: int
    idle: float | None
    fits: bool
    needs_shares: bool = False

    def strategy(self) -> GlobalBatchStrategy:
        """A new strategy for a Trainer."""
        return self.kind(**self.options)


@dataclass
class Comparison:
    """Printing it gives the table and the advice.

    Attributes:
        hardware: The devices that it is for.
        job: The model and the precision, in words.
        batch: The batch that it is for, in words.
        rows: The layouts, with the one that should be fastest first.
        uncounted: What could not be counted. If there is any, all figures for memory are lower bounds.
        notes: Such as why a layout is missing.
        remedies: If nothing fits, the changes that would.
    """

    hardware: Hardware
    job: str
    batch: str
    rows: list[Row]
    uncounted: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    remedies: list[str] = field(default_factory=list)

    @property
    def recommended(self) -> Row | None:
        """The fastest that fits. One that could change the result is taken only if no other fits."""
        return min((row for row in self.rows if row.fits), key=lambda row: row.needs_shares, default=None)

    @property
    def is_lower_bound(self) -> bool:
        return bool(self.uncounted)

    @property
    def reason(self) -> str:
        """The recommendation, or why there is none, and what takes most of the memory."""
        at_least, best = "at least " * self.is_lower_bound, self.recommended
        limit = f"{format_bytes(self.hardware.memory)} with a margin of {MARGIN:.0%}"
        if best is None:
            least = min(self.rows, key=lambda row: row.memory.total)
            return (
                f"Nothing fits in {limit}: the smallest layout ({least.name}) needs {at_least}{_peak(least)}. "
                f"{_largest_part(least)}"
            )
        fits = "may fit" if self.is_lower_bound else "fits"
        others = "those that do" if self.is_lower_bound is False else "those that may"
        order = f"should be the fastest of {others}" if sum(row.fits for row in self.rows) > 1 else "is the only one"
        return (
            f"Recommended: {best.name}. It needs {at_least}{_peak(best)}, which {fits} in {limit}, and it {order}. "
            f"{_largest_part(best)}"
        )

    def overlay(self) -> dict[str, Any]:
        """The recommended layout as a config, to be given after the job's own."""
        if (best := self.recommended) is None:
            raise UserError(self.reason)
        strategy = {"class_path": f"lightning_app.strategies.{best.kind.__name__}", "init_args": best.options}
        return {
            "trainer": {"devices": self.hardware.devices, "num_nodes": self.hardware.machines, "strategy": strategy}
        }

    def __str__(self) -> str:
        lines = [
            f"Devices: {self.hardware.describe()}",
            f"Model: {self.job}",
            f"Batch: {self.batch}",
            "",
            *self._table(),
        ]
        lines += ["", *self.notes]
        if self.uncounted:
            lines.append(f"Notice: these figures are lower bounds, because {' and '.join(self.uncounted)}.")
        lines.append(self.reason)
        if self.remedies:
            lines += [f"Each of these {'may' if self.uncounted else 'would'} fit:", *(f"  {r}" for r in self.remedies)]
        return "\n".join(lines)

    def _table(self) -> list[str]:
        largest = max(row.memory.total for row in self.rows)
        unit, name = (1e9, "GB") if largest >= 1e10 else (1e6, "MB")
        digits = 2 if largest < 1e7 else 0 if 1e9 <= largest < 1e10 else 1
        header = ("Layout", "Peak", *(part.capitalize() for part in Memory._fields), "Host", "Sent", "Idle", "Fits")
        table = [header]
        for row in self.rows:
            sizes = (row.memory.total, *row.memory, row.host_memory, row.exchanged)
            peak, *others = (f"{size / unit:,.{digits}f}" for size in sizes)
            idle = "" if row.idle is None else f"{row.idle:.0%}"
            fits = "no" if not row.fits else "maybe" if self.is_lower_bound else "yes"
            table.append((row.name, "≥ " * self.is_lower_bound + peak, *others, idle, fits))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]) for cells in table]
        legend = (
            f"Sizes are in {name}. Peak and its parts are the fullest rank's, Host is for one machine, and Sent is for "
            "one rank and step.\nThe layouts are in the order of their expected speed."
        )
        return [*lines, "", legend]


def _largest_part(row: Row) -> str:
    size, name = max(zip(row.memory, Memory._fields, strict=True))
    return f"The largest part of that peak is the {name}, with {size / row.memory.total:.0%}."


def _peak(row: Row) -> str:
    return format_bytes(row.memory.total)
