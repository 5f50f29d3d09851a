"""A model whose first two blocks of eight do half of its work, cut for two stages in every possible way."""

import statistics
import sys

import torch

from benchmarks.contenders.blocks import MICROBATCHES, mlp
from benchmarks.contenders.figures import report
from benchmarks.contenders.large_ours import time_steps
from lightning_app.strategies import PipelineStrategy

WORK = (8, 4, 4, 2, 2, 2, 1, 1)
STEPS = 4


def main(large_width: str, rounds: str, accelerator: str) -> None:
    width = int(large_width) // 2
    cuts = {"automatic": {}} | {f"before block {block}": {"split_at": [str(block)]} for block in range(1, len(WORK))}
    seconds: dict[str, list[float]] = {name: [] for name in cuts}
    for _ in range(int(rounds)):
        for name, cut in cuts.items():
            torch.manual_seed(0)
            model = mlp(width, [work * width // 2 for work in WORK])
            strategy = PipelineStrategy(microbatches=MICROBATCHES, **cut)
            options = {"strategy": strategy, "accelerator": accelerator, "devices": 2, "enable_checkpointing": False}
            seconds[name].append(time_steps(model, width, STEPS, **options))
    report(**{name: statistics.median(values) for name, values in seconds.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
