"""A job's network and batches in a plain PyTorch loop, with no Trainer, task or strategy."""

from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from benchmarks.check_gpu.jobs import Job
from benchmarks.check_gpu.rows import STEPS
from benchmarks.contenders.figures import now, step_seconds
from lightning_app.parallel.trees import map_tensors


class Trained(NamedTuple):
    weights: dict[str, Tensor]
    validation_loss: float
    step_seconds: float


def scaler_for(job: Job, precision: str, device: torch.device) -> torch.amp.GradScaler:
    """Its first step is sure to overflow and be skipped, and the others have the job's scale."""
    first = 2.0**60
    return torch.amp.GradScaler(
        device.type, init_scale=first, backoff_factor=job.loss_scale / first, enabled=precision == "16-mixed"
    )


def train(job: Job, precision: str, device: torch.device, ranks: int = 1) -> Trained:
    """With several ``ranks``, all call it and it runs under torch's DDP. Only its time is of use then."""
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    rounded = torch.float16 if precision == "16-mixed" else torch.bfloat16
    autocast = torch.autocast(device.type, rounded, enabled=precision.endswith("mixed"))
    rank = dist.get_rank() if ranks > 1 else 0

    def share(batch: Any) -> Any:
        return map_tensors(lambda t: t[rank::ranks].to(device, dtype if t.is_floating_point() else None), batch)

    network = job.task.model.to(device, dtype)
    replica = DistributedDataParallel(network) if ranks > 1 else network
    optimizer, scaler = job.task.build_optimizer(network.parameters()), scaler_for(job, precision, device)
    ends = []
    for batch in [share(batch) for batch in islice(job.data.train_dataloader(), STEPS)]:
        optimizer.zero_grad()
        with autocast:
            loss = job.loss(replica, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        ends.append(now())
    with torch.no_grad(), autocast:
        loss = job.loss(network.eval(), share(next(iter(job.data.val_dataloader()))))
    return Trained(network.cpu().state_dict(), loss.item(), step_seconds(ends))
