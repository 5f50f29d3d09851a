"""The large MLP in plain torch loops: on one process, under ``fully_shard``, or as a 1F1B pipeline."""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from benchmarks.contenders.blocks import DEPTH, MICROBATCHES, mlp, one_batch
from benchmarks.contenders.figures import Memory, now, report, step_seconds
from benchmarks.contenders.ranks import join, set_malloc_thresholds

Layout = tuple[nn.Module, Callable[[], object]]
"""What this rank holds, and its forward and backward pass."""


def single(inputs: Tensor, labels: Tensor) -> Layout:
    width = inputs.shape[1]
    model = mlp(width, [4 * width] * DEPTH).to(inputs.device)
    return model, lambda: F.cross_entropy(model(inputs), labels).backward()


def fsdp(inputs: Tensor, labels: Tensor) -> Layout:
    set_malloc_thresholds(mmap_mb=1, trim_mb=1)
    width, rank, ranks = inputs.shape[1], dist.get_rank(), dist.get_world_size()
    mesh = dist.init_device_mesh(inputs.device.type, (ranks,))
    model = mlp(width, [4 * width] * DEPTH)
    for unit in (*model, model):
        fully_shard(unit, mesh=mesh)
    return model, lambda: F.cross_entropy(model(inputs.chunk(ranks)[rank]), labels.chunk(ranks)[rank]).backward()


def pipeline(inputs: Tensor, labels: Tensor) -> Layout:
    set_malloc_thresholds(mmap_mb=32, trim_mb=1024)
    width, rank, ranks = inputs.shape[1], dist.get_rank(), dist.get_world_size()
    part = mlp(width, [4 * width] * len(range(rank, DEPTH, ranks))).to(inputs.device)
    schedule = Schedule1F1B(PipelineStage(part, rank, ranks, inputs.device), MICROBATCHES, loss_fn=F.cross_entropy)
    arguments = [inputs] if rank == 0 else []
    return part, lambda: schedule.step(*arguments, target=labels if rank == ranks - 1 else None, return_outputs=False)


def main(layout: str, width: str, steps: str, accelerator: str) -> None:
    memory = Memory()
    device = join(accelerator)
    lay_out = {"single": single, "fsdp": fsdp, "pipeline": pipeline}[layout]
    model, forward_and_backward = lay_out(*(tensor.to(device) for tensor in one_batch(int(width))))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    ends = []
    for _ in range(1 + int(steps)):
        optimizer.zero_grad()
        forward_and_backward()
        optimizer.step()
        ends.append(now())
    report(step_seconds=step_seconds(ends), peak_mb=memory.peak_mb())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
