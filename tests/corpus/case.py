"""The base of all cases. It uses none of the package's code."""

from typing import ClassVar

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CASES = []
ALL = ("ddp", "fsdp", "pipeline")
WIDTH = 320  # A square layer of this width has over 100,000 weights, so fsdp makes a unit of it by default.


def draw(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def points(rows=37, seed=1):
    x = draw(rows, 16, seed=seed)
    return x, x[:, :4].argmax(1)


def batches(*tensors, size=16, **options):
    return DataLoader(TensorDataset(*tensors), batch_size=size, **options)


def mlp(inputs=16, outputs=4):
    layers = [nn.Linear(inputs, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs)]
    return nn.Sequential(*layers)


def expect(*, refused=None, shares="ddp fsdp pipeline", core=False):
    """Every case must match one process by default, or be refused.

    Args:
        refused: A pattern of the ``UserError``, by strategies that are separated by spaces.
        shares: The strategies under which it also matches with ``whole_batch`` false.
        core: Whether the case also runs on the pretend device.
    """

    def mark(case):
        case.refused = {one: text for names, text in (refused or {}).items() for one in names.split()}
        case.shares, case.core = shares.split(), core
        return case

    return mark


class Case(L.LightningModule):
    """A classifier. Its 37 samples make two batches of 16 and one of 5, which does not divide evenly."""

    trainer_options: ClassVar = {}
    strategy_options: ClassVar = {}
    """By strategy."""
    trains = True

    def __init_subclass__(cls):
        expect()(cls)
        if not cls.__name__.startswith("_"):
            CASES.append(cls)

    def __init__(self):
        super().__init__()
        self.net = self.build()

    def build(self):
        return mlp()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True)
        return loss

    def train_dataloader(self):
        return batches(*points())

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)

    def run(self, trainer):
        """Do what the user's script does. Whatever it returns is compared too."""
        trainer.fit(self)


class _Validated(Case):
    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def val_dataloader(self):
        return batches(*points(17, seed=2))  # Its last batch leaves a rank without a sample.


class _Evaluated(_Validated):
    trains = False

    def run(self, trainer):
        return trainer.validate(self, verbose=False)


class _Manual(Case):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


Validated, Evaluated, Manual = _Validated, _Evaluated, _Manual
