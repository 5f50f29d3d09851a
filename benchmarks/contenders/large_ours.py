"""The large MLP under this project's strategies, in a stock Trainer."""

import json
import sys
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders.blocks import DEPTH, MICROBATCHES, mlp, one_batch
from benchmarks.contenders.figures import Memory, report, step_seconds
from benchmarks.contenders.probe import StepEnds
from lightning_app import strategies
from lightning_app.tasks import Classifier


def time_steps(model: nn.Module, width: int, steps: int, **trainer_options: Any) -> float:
    """Train for a warm-up step and ``steps`` more, and return the seconds of one."""
    order = list(range(width)) * (1 + steps)
    batches = DataLoader(TensorDataset(*one_batch(width)), batch_size=width, sampler=order)
    ends = StepEnds()
    trainer = Trainer(max_epochs=1, callbacks=[ends], logger=False, **trainer_options)
    trainer.fit(Classifier(model), batches)
    return step_seconds(ends.times)


def main(name: str, width: str, steps: str, accelerator: str, devices: str, options: str = "{}") -> None:
    kind = getattr(strategies, {"ddp": "DDPStrategy", "fsdp": "FSDP2Strategy", "pipeline": "PipelineStrategy"}[name])
    memory = Memory()
    defaults = {"microbatches": MICROBATCHES} if name == "pipeline" else {}
    strategy = kind(sharded_checkpoints=True, **defaults | json.loads(options))
    torch.manual_seed(0)
    model = mlp(int(width), [4 * int(width)] * DEPTH)
    seconds = time_steps(
        model, int(width), int(steps), strategy=strategy, accelerator=accelerator, devices=int(devices)
    )
    report(step_seconds=seconds, peak_mb=memory.peak_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
