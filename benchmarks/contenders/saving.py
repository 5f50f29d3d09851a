"""Saves by ``ModelCheckpoint``, which go on in the background, and by ``save_checkpoint``, which waits."""

import statistics
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders.blocks import mlp
from benchmarks.contenders.figures import Peak, now, private_mb, report
from lightning_app.strategies import DDPStrategy, FSDP2Strategy
from lightning_app.tasks import Classifier

WIDTH, INTERVAL, SAVES, BATCH = 1024, 12, 3, 256


class Clock(Callback):
    """Its hooks come before and after those of ``ModelCheckpoint``, which Lightning calls last."""

    def __init__(self) -> None:
        self.memory, self.before_saves, self.ended, self.stalls = Peak(private_mb), 0.0, 0.0, list[float]()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.before_saves = self.memory.value if trainer.global_step <= INTERVAL else self.before_saves
        self.ended = now()

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step and trainer.global_step % INTERVAL == 0:
            self.stalls.append(now() - self.ended)

    def on_train_end(self, trainer: Trainer, *args: Any) -> None:
        extra, start = self.memory.value - self.before_saves, now()
        trainer.save_checkpoint("waited.ckpt")
        report(stall=statistics.median(self.stalls), waiting=now() - start, extra_mb=extra)


def main(accelerator: str, devices: str, name: str, kind: str) -> None:
    torch.manual_seed(0)
    rows = (INTERVAL * SAVES + 2) * BATCH
    trainer = Trainer(
        strategy={"ddp": DDPStrategy, "fsdp": FSDP2Strategy}[name](sharded_checkpoints=kind == "folder"),
        accelerator=accelerator,
        devices=int(devices),
        max_epochs=1,
        logger=False,
        callbacks=[Clock(), ModelCheckpoint(every_n_train_steps=INTERVAL)],
    )
    samples = TensorDataset(torch.randn(rows, WIDTH), torch.randint(WIDTH, (rows,)))
    trainer.fit(Classifier(mlp(WIDTH, [1840] * 12)), DataLoader(samples, BATCH))


if __name__ == "__main__":
    main(*sys.argv[1:])
