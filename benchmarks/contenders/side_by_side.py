"""This project and a hand-written loop, in alternation in the same processes, which torchrun has started.

Both have this project's allocator settings. Each case reports the median of its steps after a warm-up.
"""

import gc
import json
import os
import statistics
import sys
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders import by_hand, workloads
from benchmarks.contenders.figures import Peak, now, peak_mb, private_mb, report
from benchmarks.contenders.probe import StepEnds
from benchmarks.contenders.ranks import join
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy


class Case(NamedTuple):
    model: str
    layout: str
    steps: int
    precision: str = "32-true"
    compile: bool = False
    samples: int | None = None
    warm_up: int = 3


class Job(LightningModule):
    def __init__(self, work: workloads.Workload) -> None:
        super().__init__()
        self.model, self.loss = work.model, work.loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(self.model, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return workloads.adamw(self)


def ours(case: Case, work: workloads.Workload, accelerator: str) -> list[float]:
    devices, ends = int(os.environ["LOCAL_WORLD_SIZE"]), StepEnds()
    kind = {"fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}.get(case.layout, DDPStrategy)
    options: dict[str, Any] = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(
        strategy=kind(compile=case.compile, tensor_parallel=devices if case.layout == "tensor" else 1),
        accelerator=accelerator,
        devices=devices,
        num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
        precision=case.precision,
        max_epochs=1,
        callbacks=[ends],
        **options,
    )
    repeated = (part.repeat(case.warm_up + case.steps, *[1] * (part.ndim - 1)) for part in work.batch)
    trainer.fit(Job(work), DataLoader(TensorDataset(*repeated), len(work.batch[0])))
    return ends.times


def theirs(case: Case, work: workloads.Workload, accelerator: str) -> list[float]:
    if not dist.is_initialized():
        join(accelerator)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if accelerator == "gpu" else torch.device("cpu")
    for layer in work.model.model.layers if case.compile else ():
        layer.compile()
    step, ends = getattr(by_hand, case.layout)(work, device, case.precision == "bf16-mixed"), []
    for _ in range(case.warm_up + case.steps):
        step()
        ends.append(now())
    return ends


def main(accelerator: str, rounds: str, cases: str, sides: str = "ours theirs") -> None:
    """The memory is the processes' peak above their imports, and so means something only for one side of one case."""
    workloads.build("narrow")
    measure = peak_mb if accelerator == "gpu" else private_mb
    imports, peak = measure(), Peak(measure, 0.02)
    for name, given in json.loads(cases).items():
        case, seconds = Case(**given), {side: list[float]() for side in sides.split()}
        for side in sides.split() * int(rounds):
            ends = {"ours": ours, "theirs": theirs}[side](case, workloads.build(case.model, case.samples), accelerator)
            seconds[side] += [later - earlier for earlier, later in pairwise(ends[case.warm_up - 1 :])]
            gc.collect()
        report(**{f"{name}: {side}": statistics.median(steps) for side, steps in seconds.items()})
    report(peak_mb=peak.value - imports)


if __name__ == "__main__":
    main(*sys.argv[1:])
