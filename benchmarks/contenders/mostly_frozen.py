"""An ordinary module of 32 blocks, of which only the biases and the last layer train."""

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders.figures import Peak, private_mb, report
from lightning_app import strategies
from lightning_app.processes.scratch import PREFIX

DEPTH = 32


class MostlyFrozen(LightningModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        blocks = (
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(DEPTH)
        )
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(width, 10)
        for name, parameter in self.blocks.named_parameters():
            parameter.requires_grad_(name.endswith("bias"))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        values, labels = batch
        for block in self.blocks:
            values = values + block(values)
        return F.cross_entropy(self.head(values), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)


def machine_mb(imports: float) -> float:
    """For the first rank, which has started the others."""
    total, files = 0.0, {}
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(OSError, IndexError):
            total += max(private_mb(process.pid) - imports, 0)
            for region in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                if PREFIX in region:
                    start, end = (int(address, 16) for address in region.split()[0].split("-"))
                    files[region.split()[4]] = (end - start) / 2**20
    return total + sum(files.values())


def main(layout: str, millions: str, ranks: str) -> None:
    width, imports = round((float(millions) * 1e6 / (8 * DEPTH)) ** 0.5), private_mb()
    own = Peak(lambda: private_mb() - imports)
    machine = Peak(lambda: machine_mb(imports), 0.1) if "LOCAL_RANK" not in os.environ else None
    checkpoint = None
    for epochs in (1, 2):
        seed_everything(0, verbose=False)
        strategy = strategies.FSDP2Strategy() if layout == "fsdp" else strategies.PipelineStrategy()
        trainer = Trainer(accelerator="cpu", devices=int(ranks), strategy=strategy, max_epochs=epochs, logger=False)
        with trainer.init_module():
            module = MostlyFrozen(width)
        size = sum(parameter.nbytes for parameter in module.parameters()) / 2**20
        batches = DataLoader(TensorDataset(torch.randn(8, width), torch.arange(8)), batch_size=8)
        trainer.fit(module, batches, ckpt_path=checkpoint)
        checkpoint = trainer.checkpoint_callback.best_model_path  # type: ignore[union-attr]
        del trainer, strategy, module
        gc.collect()
    report(model_mb=size, private_mb=own.value, machine_mb=machine.value if machine else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
