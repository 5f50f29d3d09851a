"""The reference recipe as fast as a plain loop gets: no Lightning, no DDP wrapper, no logging and no checkpoints."""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.contenders.figures import now, report
from benchmarks.contenders.ranks import join, set_malloc_thresholds
from lightning_app.models import LeNet5
from lightning_app.parallel.group import Group
from lightning_app.processes.shared_memory import SharedMemory

GLOBAL_BATCH = 128
RATE = 1e-3


def read(data_dir: str, part: str, device: torch.device) -> tuple[Tensor, Tensor]:
    folder = Path(data_dir) / "MNIST" / "raw"
    pixels = torch.from_numpy(np.fromfile(folder / f"{part}-images-idx3-ubyte", np.uint8, offset=16))
    labels = torch.from_numpy(np.fromfile(folder / f"{part}-labels-idx1-ubyte", np.uint8, offset=8))
    pixels = F.interpolate(pixels.view(-1, 1, 28, 28), (32, 32), mode="bilinear", antialias=True)
    return pixels.to(device).float().div_(127.5).sub_(1), labels.to(device).long()


def main(data_dir: str, epochs: str, accelerator: str, processes: str) -> None:
    set_malloc_thresholds(mmap_mb=32, trim_mb=1024)  # Activations stay mapped from step to step.
    device = join(accelerator)
    rank, ranks = dist.get_rank(), int(processes)
    images, labels = read(data_dir, "train", device)
    model = LeNet5().to(device)
    # The parameters become views of one vector, so that a step is one all-reduce and one optimizer kernel.
    parameters = list(model.parameters())
    weights = parameters_to_vector(parameters).detach()
    vector_to_parameters(weights, parameters)
    weights.grad = torch.zeros_like(weights)
    optimizer = torch.optim.Adam([weights], RATE, fused=True)
    world = Group.world()
    shared = (
        SharedMemory.connect(world.rank, world.size, world.all_gather_object, timeout=60)
        if device.type == "cpu"
        else None
    )

    dist.barrier()
    start = now()
    for _ in range(int(epochs)):
        for batch in torch.randperm(len(labels)).to(device).split(GLOBAL_BATCH):
            rows = batch[rank::ranks]
            loss = F.cross_entropy(model(images.index_select(0, rows)), labels[rows], reduction="sum") / len(batch)
            torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, parameters)], out=weights.grad)
            if shared:
                torch.sum(shared.gather(weights.grad), 0, out=weights.grad)
            else:
                dist.all_reduce(weights.grad)
            optimizer.step()
    report(train_seconds=now() - start)

    images, labels = read(data_dir, "t10k", device)
    with torch.no_grad():
        logits = torch.cat([model(batch) for batch in images[rank::ranks].split(GLOBAL_BATCH)])
    correct = (logits.argmax(1) == labels[rank::ranks]).sum()
    dist.all_reduce(correct)
    report(**{"Accuracy/test": int(correct) / len(labels)})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
