"""The same model in plain torch loops, under DeepSpeed and under Accelerate, each with its own defaults."""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard

from benchmarks.contenders.figures import now
from benchmarks.contenders.language import BATCH, LEARNING_RATE, Measures, batches, load
from benchmarks.contenders.ranks import join

Step = Callable[[Tensor], None]


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def loop(model: Any, optimizer: torch.optim.Optimizer, backward: Callable[[Tensor], Any] = Tensor.backward) -> Step:
    def step(tokens: Tensor) -> None:
        backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()

    return step


def single(model: Any, device: torch.device) -> Step:
    return loop(model.to(device), adamw(model))


def by_hand(model: Any, device: torch.device) -> Step:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    return loop(model, adamw(model))


def deepspeed(model: Any, device: torch.device) -> Step:
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    config = {"train_batch_size": BATCH, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step(tokens: Tensor) -> None:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    return step


def accelerate(model: Any, device: torch.device) -> Step:
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator = Accelerator(fsdp_plugin=plugin)
    return loop(*accelerator.prepare(model, adamw(model)), backward=accelerator.backward)  # type: ignore[misc]


def main(contender: str, name: str, steps: str, accelerator: str) -> None:
    measures, device, model, ends = Measures(accelerator), join(accelerator), load(name), []
    step = {one.__name__: one for one in (single, by_hand, deepspeed, accelerate)}[contender](model, device)
    for tokens in batches(model, int(steps)):
        step(tokens.chunk(dist.get_world_size())[dist.get_rank()].to(device))
        ends.append(now())
    measures.report(ends)
    dist.barrier()
    os._exit(0)  # DeepSpeed leaves threads that may abort an ordinary exit.


if __name__ == "__main__":
    main(*sys.argv[1:])
