"""All that an executor needs to know about one batch, besides its samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_app.parallel.batch.collation import Collation
from lightning_app.parallel.batch.forms import Form
from lightning_app.parallel.batch.shares import Share

RunStep = Callable[[Any], Any]
"""Runs the module's method for the step on a batch, or on a part of one."""


@dataclass(frozen=True)
class Step:
    """Made when a batch leaves its loader, and handed on with it as an argument."""

    method: str
    """The module's method that takes the batch, such as ``training_step``."""
    share: Share
    """The samples of the global batch that the step sees."""
    seed: tuple[int, ...] = ()
    """The position in the run, from which random numbers are derived. It is the same on all ranks."""
    loader: int = 0
    is_whole: bool = True
    """Whether every rank has the whole batch, so that only the calls of the networks are divided."""
    collation: Collation | None = None
    """For a batch that the user's ``collate_fn`` has made from samples which all ranks have."""
    accumulated_batches: int = 1
    """How many batches make one optimizer step."""
    is_first: bool = True
    """Whether it is the first of those batches."""
    is_last: bool = True

    # The rest serves ``whole_batch: false``.
    replica: int = 0
    loss_scale: float = 1.0
    """This share's fraction of the batch times the number of replicas, so that a mean over replicas is the batch's."""
    counts: bool = True
    """False for a whole batch on any replica but the first, so that its samples count once."""
    form: Form = field(default_factory=Form)
    counts_targets: bool = False
    """Whether a mean cross-entropy is to be taken over the targets of the whole batch."""

    @property
    def trains(self) -> bool:
        return self.method == "training_step"

    @property
    def own_seed(self) -> tuple[int, ...]:
        """Replicas that run the step on their shares draw differently, so that their dropout masks differ."""
        return (*self.seed, 0 if self.is_whole else self.replica)


def returned_loss(output: Any) -> Any:
    """The loss in what a training step has returned, if there is one."""
    return output.get("loss") if isinstance(output, Mapping) else output
