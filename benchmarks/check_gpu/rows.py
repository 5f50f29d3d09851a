"""The rows of the table, and what a row can come to."""

from itertools import product
from typing import Literal, NamedTuple

JOBS = ("digits", "blood pressure", "language model", "transformer")
STRATEGIES = ("ddp", "fsdp", "pipeline")
# How far the change of a weight tensor may be from one process's, as a fraction of that change. A gradient that is
# halved is off by 0.4 or more, and rounding has stayed below a third of these limits.
TOLERANCES = {"32-true": 0.005, "bf16-mixed": 0.15, "16-mixed": 0.1, "bf16-true": 0.25}
STEPS = 6
KILLED = "killed"
"""The file with which a rank says that its death is the planned one."""


class Row(NamedTuple):
    job: str
    strategy: str
    precision: str
    ranks: int
    is_killed: bool = False

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return ", ".join([self.job, self.strategy, self.precision, ranks, *["killed and resumed"] * self.is_killed])


class Outcome(NamedTuple):
    status: Literal["ok", "skipped", "FAILED"]
    remark: str = ""
    difference: float | None = None
    step_seconds: float | None = None
    by_hand_seconds: float | None = None
    log: str = ""
    """What the ranks printed, if the row raised or hung."""


def all_rows() -> list[Row]:
    """One rank is what a machine with one GPU really runs, and it needs no connection between ranks."""
    alone = [Row(job, strategy, "bf16-mixed", 1) for job, strategy in product(JOBS, STRATEGIES)]
    together = [Row(job, strategy, kind, 2) for job, kind, strategy in product(JOBS, TOLERANCES, STRATEGIES)]
    split = [Row("language model", "tensor", kind, 2) for kind in ("32-true", "bf16-mixed")]
    split.append(Row("transformer", "tensor", "16-mixed", 2))
    return [*alone, *together, *split, Row("transformer", "fsdp", "32-true", 2, is_killed=True)]
