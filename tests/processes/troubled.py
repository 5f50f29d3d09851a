"""A user's file with a data module, and callbacks that make trouble at step 2. Tests copy it to where they run."""

import json
import os
import signal
import time
from pathlib import Path

import lightning as L
import psutil
import torch
from torch.utils.data import DataLoader, Sampler, TensorDataset


class OrderOfTheEpoch(Sampler):
    """A new order in each epoch, which a plain loop can follow without knowing how a strategy seeds its shuffles."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 21

    def __iter__(self):
        return iter(torch.randperm(len(self), generator=torch.Generator().manual_seed(self.epoch)).tolist())


class Prepared(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(self._rows(), batch_size=5, sampler=OrderOfTheEpoch())

    def val_dataloader(self):
        return DataLoader(self._rows(), batch_size=5)

    def _rows(self):
        generator = torch.Generator().manual_seed(0)
        return TensorDataset(torch.rand(21, 8, generator=generator), torch.randint(2, (21,), generator=generator))

    def prepare_data(self):
        with Path("prepared.txt").open("a") as file:
            file.write("once\n")


class Trouble(L.Callback):
    def __init__(self, kind: str, rank: int = 0):
        self.kind, self.rank = kind, rank

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == 2 and trainer.global_rank == self.rank:
            Path("began.txt").write_text(str(time.time()))
            getattr(self, self.kind)()

    def fail(self):
        raise ZeroDivisionError("a bug of my own")

    def stall(self):
        time.sleep(600)

    def ctrl_c(self):
        os.killpg(os.getpgrp(), signal.SIGINT)  # As a terminal does. The test gives the run a group of its own.

    def die_once(self):
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)

    def meet(self):
        """Note where the ranks listen, and wait until a second run is here too."""
        ranks = [psutil.Process(), *psutil.Process().children()]
        addresses = [c.laddr.ip for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
        Path(f"listening-{os.getpid()}.json").write_text(json.dumps(addresses))
        while len(list(Path().glob("listening-*"))) < 2:
            time.sleep(0.05)
