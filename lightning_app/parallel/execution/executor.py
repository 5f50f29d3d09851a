"""What the strategy asks of a way to run steps."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.placement.placed_model import Backward

Call = Callable[[Any], Any]
"""Runs the module's method for the step on a batch, or on a part of one."""


class Executor(Protocol):
    def run(self, step: Step, call: Call, batch: Any) -> Any:
        """Run the step on this replica's share, and return its output on all ranks of the replica."""

    def run_undivided(self, call: Call, batch: Any) -> Any:
        """Run a step on a batch that all ranks have, as one process would. No backward pass may follow."""

    def divides(self, step: Step) -> bool:
        """Whether the step, which has run, saw only parts of its batch."""

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        """Takes the place of a backward pass from ``roots``, which ``backward`` would run in one process."""


def returned_loss(output: Any) -> Any:
    """The loss in what a training step has returned, if there is one."""
    return output.get("loss") if isinstance(output, Mapping) else output
