"""``LanguageModel`` and ``TextDataModule`` with their defaults, apart from an order that TRL can follow."""

import json
import random
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from benchmarks.contenders.chat import CLIP, LEARNING_RATE, Run
from benchmarks.contenders.language import Measures
from benchmarks.contenders.probe import StepEnds
from lightning_app.data import TextDataModule
from lightning_app.strategies import DDPStrategy
from lightning_app.tasks import LanguageModel


class NotedOrder(TextDataModule):
    def __init__(self, run: Run) -> None:
        cache = str(Path(run.conversations).parent)
        super().__init__(run.conversations, None, run.length, run.batch, val_split=0, cache_dir=cache)
        self.run = run

    def train_dataloader(self) -> DataLoader[Any]:
        samples: Any = self.splits["train"]
        order = random.Random(0).sample(range(len(samples)), self.run.batch * self.run.steps)
        numbers = {first: number for number, (first, _) in enumerate(samples._bounds())}
        noted = {
            "conversations": [[numbers[first] for first, _ in samples.spans_of(index)] for index in order],
            "answer_tokens": [int((samples[index]["labels"] != -100).sum()) for index in order],
        }
        if self.trainer.is_global_zero:
            self.run.order.write_text(json.dumps(noted))
        return self._loader("train", order)


class Losses(StepEnds):
    def __init__(self) -> None:
        super().__init__()
        self.values: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_batch_end()
        self.values.append(float(trainer.callback_metrics["Loss/train"]))


def main(run: Run) -> None:
    measures, steps = Measures(run.accelerator), Losses()
    trainer = Trainer(
        strategy=DDPStrategy(activation_checkpointing=run.recompute),
        accelerator=run.accelerator,
        devices=run.processes,
        max_epochs=1,
        gradient_clip_val=CLIP,
        callbacks=[steps],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    optimizer = partial(torch.optim.AdamW, lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    constant = partial(torch.optim.lr_scheduler.ConstantLR, factor=1.0)
    trainer.fit(LanguageModel(run.model, optimizer, constant), NotedOrder(run))
    run.report(steps.times, steps.values, measures.memory.value)


if __name__ == "__main__":
    main(Run.from_arguments())
