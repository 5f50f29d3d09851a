"""Modules whose weights and activations are both large enough to matter."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_app.planner import plan

WIDTH, DEPTH, ROWS = 128, 6, 256
BLOCK = 2 * WIDTH * 2 * WIDTH + 3 * WIDTH  # Its parameters.

# Made here, since a data set is no part of a step's memory.
_seeded = torch.Generator().manual_seed(0)
POINTS = torch.randn(2, 4 * ROWS, WIDTH, generator=_seeded)
TOKENS = torch.randint(1000, (2, 4 * ROWS), generator=_seeded)
SEQUENCES = torch.randn(128, 50, 32, generator=_seeded)


def block():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


def loader(*tensors, rows=ROWS):
    return DataLoader(TensorDataset(*tensors), rows)


def planned(kind, devices=2, memory="1GB", **options):
    return plan(lambda: (kind(), None), devices, memory, **{"accelerator": "cpu"} | options)


def row_of(comparison, name):
    return next(row for row in comparison.rows if row.name == name)


class Blocks(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(block() for _ in range(DEPTH)))

    def training_step(self, batch):
        loss = F.mse_loss(self.blocks(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return loader(*POINTS)


class MostlyFrozen(Blocks):
    def __init__(self):
        super().__init__()
        self.blocks[:-1].requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.blocks[-1].parameters(), momentum=0.9)


class Tied(Blocks):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, 1000, bias=False)
        self.head.weight = self.embedding.weight

    def training_step(self, batch):
        return F.cross_entropy(self.head(self.blocks(self.embedding(batch[0]))), batch[1])

    def train_dataloader(self):
        return loader(*TOKENS)


class Recurrent(Blocks):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.LSTM(32, 32, batch_first=True) for _ in range(4))

    def training_step(self, batch):
        (hidden,) = batch
        for layer in self.blocks:
            hidden = layer(hidden)[0]
        return hidden[:, -1].square().mean()

    def train_dataloader(self):
        return loader(SEQUENCES, rows=32)


class GAN(Blocks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(block(), block(), nn.Linear(WIDTH, 1))

    def training_step(self, batch):
        fake = self.blocks(batch[0])
        losses = (
            lambda: -self.critic(fake).mean(),
            lambda: (self.critic(fake.detach()) - self.critic(batch[1])).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(network.parameters()) for network in (self.blocks, self.critic)]
