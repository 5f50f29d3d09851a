"""The reference recipe as a plain DistributedDataParallel script."""

import sys

import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from benchmarks.contenders.figures import now, report
from benchmarks.contenders.mnist_textbook import RATE, lenet, loader, mnist
from benchmarks.contenders.ranks import join


def main(data_dir: str, epochs: str, accelerator: str, processes: str) -> None:
    device = join(accelerator)
    train, test = mnist(data_dir, train=True), mnist(data_dir, train=False)
    sampler: DistributedSampler = DistributedSampler(train)
    batches = loader(train, int(processes), sampler=sampler)
    model = DistributedDataParallel(lenet().to(device))
    optimizer = torch.optim.Adam(model.parameters(), RATE)

    dist.barrier()
    start = now()
    for epoch in range(int(epochs)):
        sampler.set_epoch(epoch)
        for images, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
    report(train_seconds=now() - start)

    counts = torch.zeros(2, device=device)
    with torch.no_grad():
        for images, labels in loader(test, int(processes), sampler=DistributedSampler(test, shuffle=False)):
            counts[0] += (model.module(images.to(device)).argmax(1) == labels.to(device)).sum()
            counts[1] += len(labels)
    dist.all_reduce(counts)
    report(**{"Accuracy/test": float(counts[0] / counts[1])})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
