"""What all contenders of the language-model benchmark share."""

import statistics
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.contenders.figures import Peak, peak_mb, private_mb, report

BATCH, LENGTH, LEARNING_RATE = 8, 128, 1e-5


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False).train()


def batches(model: Any, steps: int, lengths: str = "fixed") -> list[Tensor]:
    """One for the warm-up, and ``steps`` more. Varying lengths never repeat, and lie evenly around the fixed one."""
    offsets = [(n + 1) // 2 * (-1) ** n if lengths == "varying" else 0 for n in range(1 + steps)]
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(model.config.vocab_size, (BATCH, LENGTH + n), generator=generator) for n in offsets]


class Measures:
    def __init__(self, accelerator: str) -> None:
        self.memory = Peak(peak_mb if accelerator == "gpu" else private_mb, 0.02)

    def report(self, ends: list[float]) -> None:
        report(step_seconds=statistics.median(b - a for a, b in pairwise(ends)), peak_mb=self.memory.value)
