"""ResNet-18 on random images of 64 by 64 pixels, in a stock Trainer."""

import json
import sys

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

from benchmarks.contenders.figures import Memory, report, step_seconds
from benchmarks.contenders.probe import StepEnds
from lightning_app.strategies import DDPStrategy
from lightning_app.tasks import Classifier

BATCH = 64


def main(steps: str, accelerator: str, devices: str, options: str) -> None:
    memory, ends, chosen = Memory(), StepEnds(), json.loads(options)
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(BATCH, 3, 64, 64), torch.randint(10, (BATCH,)))
    batches = DataLoader(samples, BATCH, sampler=list(range(BATCH)) * (1 + int(steps)))
    strategy = DDPStrategy(whole_batch=chosen.pop("whole_batch", True))
    quiet = {"logger": False, "enable_checkpointing": False}
    trainer = Trainer(
        strategy=strategy,
        accelerator=accelerator,
        devices=int(devices),
        max_epochs=1,
        callbacks=[ends],
        **quiet,
        **chosen,
    )
    trainer.fit(Classifier(resnet18(num_classes=10)), batches)
    report(step_seconds=step_seconds(ends.times), peak_mb=memory.peak_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
