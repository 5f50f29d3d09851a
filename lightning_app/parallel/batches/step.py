"""All that an executor needs to know about one batch, besides its samples."""

from dataclasses import dataclass, field

from lightning_app.parallel.batches.forms import Form
from lightning_app.parallel.batches.shares import Share


@dataclass(frozen=True)
class Step:
    """Made when a batch leaves its loader, and handed on with it as an argument."""

    method: str
    """The module's method that takes the batch, such as ``training_step``."""
    share: Share
    """This replica's samples of the global batch."""
    loss_scale: float
    """This share's fraction of the batch times the number of replicas, so that a mean over replicas is the batch's."""
    seed: tuple[int, ...] = ()
    """The position in the run, from which random numbers are derived. It is the same on all ranks."""
    replica: int = 0
    loader: int = 0
    is_whole: bool = False
    """Whether every replica has the whole batch, so that only the calls of the networks are divided."""
    counts: bool = True
    """False if the samples count nowhere: a filler for an empty share, or a whole batch that replica 0 counts."""
    form: Form = field(default_factory=Form)
    counts_targets: bool = False
    """Whether a mean cross-entropy is to be taken over the targets of the whole batch."""
    is_checked: bool = False
    """Whether a check has shown that cross-entropy is called for the per-rank batch, and not for each sample."""
    counters: frozenset[str] = frozenset()
    """The attributes that the step changes in the same way whatever its samples are."""
    accumulated_batches: int = 1
    """How many batches make one optimizer step."""
    is_first: bool = True
    """Whether it is the first of those batches."""
    is_last: bool = True

    @property
    def trains(self) -> bool:
        return self.method == "training_step"

    @property
    def own_seed(self) -> tuple[int, ...]:
        """Replicas draw differently inside a step, so that their dropout masks differ."""
        return (*self.seed, 0 if self.is_whole else self.replica)
