"""A user's own file. The tests copy it into their working folder as mine.py."""

import os

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(L.LightningModule):
    """It never calls save_hyperparameters."""

    def __init__(self, width: int = 4, fail_on_rank: int | None = None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
        self.fail_on_rank = fail_on_rank

    def forward(self, rows):
        return self.net(rows)

    def training_step(self, batch, batch_idx):
        if batch_idx == 1 and self.fail_on_rank == int(os.environ.get("LOCAL_RANK", 0)):
            raise ZeroDivisionError("a bug of my own")
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def test_step(self, batch, batch_idx):
        self.log("error", nn.functional.mse_loss(self(batch[0]), batch[1]))
        self.log("rows", float(len(batch[0])), reduce_fx="sum")

    def predict_step(self, batch, batch_idx):
        rows = batch[0]
        return {"first": rows[:, 0], "note": ["=1+1"] * len(rows), "image": rows[:, None].expand(-1, 2, 3)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Points(L.LightningDataModule):
    def __init__(self, rows: int = 10, batch_size: int = 4, run_name: str | None = None):
        super().__init__()
        inputs = torch.arange(rows * 3.0).reshape(rows, 3) / 32
        self.data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
        self.batch_size = batch_size
        self.run_name = run_name

    def train_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.data, batch_size=self.batch_size)

    predict_dataloader = test_dataloader
