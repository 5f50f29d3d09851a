"""The recipe of configs/blood_pressure.yaml as a plain DDP loop over tensors that are already on the device."""

import sys

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders.figures import now, report
from benchmarks.contenders.ranks import join, set_malloc_thresholds
from lightning_app.data import BloodPressureDataModule
from lightning_app.models import BloodPressureLSTM

GLOBAL_BATCH = 1024
RATE = 5e-4


def read(data_dir: str, device: torch.device) -> list[list[Tensor]]:
    """The inputs, SBP and DBP of the training windows, and those of the validation windows."""
    data = BloodPressureDataModule(data_dir, seed=0)
    data.prepare_data()
    data.setup("fit")
    loaders = (data.train_dataloader(), data.val_dataloader())
    torch.manual_seed(0)  # The loader shuffles, and all ranks must hold one order.
    return [[torch.cat(column).to(device) for column in zip(*loader, strict=True)] for loader in loaders]


def loss(model: torch.nn.Module, tensors: list[Tensor], rows: Tensor) -> Tensor:
    inputs, sbp, dbp = (tensor[rows] for tensor in tensors)
    estimates = model(inputs)
    return F.mse_loss(estimates[0], sbp) + F.mse_loss(estimates[1], dbp)


def main(data_dir: str, epochs: str, accelerator: str) -> None:
    set_malloc_thresholds(mmap_mb=32, trim_mb=1024)  # Activations stay mapped from step to step.
    device = join(accelerator)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    train, validation = read(data_dir, device)
    model = DistributedDataParallel(BloodPressureLSTM().to(device))
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)

    dist.barrier()
    start = now()
    for _ in range(int(epochs)):
        for batch in torch.randperm(len(train[0])).split(GLOBAL_BATCH):
            optimizer.zero_grad()
            loss(model, train, batch[rank::ranks]).backward()
            optimizer.step()
        with torch.no_grad():
            batches = torch.arange(len(validation[0])).split(GLOBAL_BATCH)
            dist.all_reduce(torch.stack([loss(model.module, validation, batch[rank::ranks]) for batch in batches]))
    report(train_seconds=now() - start)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
