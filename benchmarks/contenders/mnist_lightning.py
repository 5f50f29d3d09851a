"""The reference recipe as Lightning's own tutorials write it, with the Trainer's defaults."""

import sys

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.contenders.mnist_textbook import RATE, lenet, loader, mnist
from benchmarks.contenders.probe import Probe


class Digits(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = lenet()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("Loss/train", loss)
        return loss

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("Accuracy/test", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), RATE)


def main(data_dir: str, epochs: str, accelerator: str, processes: str) -> None:
    pl.seed_everything(0)
    module, devices = Digits(), int(processes)
    trainer = pl.Trainer(
        accelerator=accelerator, devices=devices, strategy="ddp", max_epochs=int(epochs), callbacks=[Probe()]
    )
    trainer.fit(module, loader(mnist(data_dir, train=True), devices, shuffle=True))
    trainer.test(module, loader(mnist(data_dir, train=False), devices))


if __name__ == "__main__":
    main(*sys.argv[1:])
