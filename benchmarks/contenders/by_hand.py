"""Each layout as one would write it with torch alone. A function takes a workload and returns its training step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn import functional as F

from benchmarks.contenders.workloads import Workload, adamw

Step = Callable[[], None]


def single(work: Workload, device: torch.device, is_half: bool) -> Step:
    return _loop(work, work.model.to(device), work.batch, device, is_half)


def ddp(work: Workload, device: torch.device, is_half: bool) -> Step:
    return _loop(work, nn.parallel.DistributedDataParallel(work.model.to(device)), _share(work), device, is_half)


def fsdp(work: Workload, device: torch.device, is_half: bool) -> Step:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if is_half else MixedPrecisionPolicy()
    for unit in (*work.model.model.layers, work.model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return _loop(work, work.model, _share(work), device, is_half)


def tensor(work: Workload, device: torch.device, is_half: bool) -> Step:
    """Megatron's plan for a Llama, with the loss computed on the parts of the vocabulary."""
    plan: dict[str, Any] = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"model.layers.*.mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    model = parallelize_module(
        work.model.to(device), dist.init_device_mesh(device.type, (dist.get_world_size(),)), plan
    )
    # A fused step cannot mix DTensors with plain tensors.
    groups = [[weight for weight in model.parameters() if weight.ndim == ndim] for ndim in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=1e-5, fused=True)
    tokens = work.batch[0].to(device)
    targets = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()

    def step() -> None:
        with loss_parallel():
            with torch.autocast(device.type, torch.bfloat16, is_half):
                loss = F.cross_entropy(model(input_ids=tokens).logits.flatten(0, 1).float(), targets)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline(work: Workload, device: torch.device, is_half: bool) -> Step:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part, (tokens, _) = _Stage(work.model, rank, ranks, is_half).to(device), work.batch

    def loss(logits: Tensor, tokens: Tensor) -> Tensor:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())

    schedule = ScheduleGPipe(PipelineStage(part, rank, ranks, device), min(4 * ranks, len(tokens)), loss_fn=loss)
    optimizer, tokens = adamw(part), tokens.to(device)

    def step() -> None:
        schedule.step(*[tokens][: rank == 0], target=tokens if rank == ranks - 1 else None, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()

    return step


class _Stage(nn.Module):
    def __init__(self, llama: Any, rank: int, ranks: int, is_half: bool) -> None:
        super().__init__()
        body, count = llama.model, len(llama.model.layers)
        self.first = body.embed_tokens if rank == 0 else nn.Identity()
        self.layers = body.layers[rank * count // ranks : (rank + 1) * count // ranks]
        self.last = nn.Sequential(body.norm, llama.lm_head) if rank == ranks - 1 else nn.Identity()
        self.rotary, self.is_half = body.rotary_emb, is_half

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, self.is_half):
            x = self.first(x)
            angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
            for layer in self.layers:
                x = layer(x, position_embeddings=angles)
            return self.last(x)


def _share(work: Workload) -> tuple[Tensor, ...]:
    return tuple(part.chunk(dist.get_world_size())[dist.get_rank()] for part in work.batch)


def _loop(work: Workload, model: nn.Module, batch: tuple[Tensor, ...], device: torch.device, is_half: bool) -> Step:
    optimizer = adamw(model)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, is_half):
            loss = work.loss(model, *(part.to(device) for part in batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
