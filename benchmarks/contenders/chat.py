"""What both sides of the instruction-tuning benchmark share."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.contenders.figures import report

STEPS, LEARNING_RATE, CLIP = 10, 1e-4, 1.0


class Run(NamedTuple):
    model: str
    conversations: str
    accelerator: str
    processes: int
    length: int
    batch: int
    steps: int
    recompute: bool = False
    padded: bool = False

    @classmethod
    def from_arguments(cls) -> "Run":
        return cls(*json.loads(sys.argv[1]))

    @property
    def order(self) -> Path:
        """Our side notes here which conversations each of its samples holds, so that TRL can take the same steps."""
        return Path(self.conversations).with_name(f"order-{self.length}.json")

    def report(self, ends: list[float], losses: list[float], peak_mb: float) -> None:
        tokens = sum(json.loads(self.order.read_text())["answer_tokens"][self.batch : self.batch * self.steps])
        figures = {f"loss_{step}": loss for step, loss in enumerate(losses)}
        report(tokens_per_second=tokens / (ends[-1] - ends[0]), peak_mb=peak_mb, **figures)
