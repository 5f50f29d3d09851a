"""Plans a job, and then trains it in each layout of the plan: once to count its bytes, and twice to time it."""

import gc
import math
import os
import statistics
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders.blocks import DEPTH, mlp, one_batch
from benchmarks.contenders.figures import report
from benchmarks.contenders.live_bytes import LiveBytes
from benchmarks.contenders.probe import StepEnds
from lightning_app.data import BloodPressureDataModule
from lightning_app.models import BloodPressureLSTM
from lightning_app.planner import Row, plan
from lightning_app.tasks import BloodPressureRegressor, Classifier, LanguageModel

Job = tuple[Callable[[], LightningModule], Any]
_COUNTED_STEPS = 2  # The second has the optimizer's state, and finds the first one's gradients.


def large_mlp(width: int, language_model: str) -> Job:
    return lambda: Classifier(mlp(width, [4 * width] * DEPTH)), _repeating(TensorDataset(*one_batch(width)))


def smollm2(width: int, language_model: str) -> Job:
    return lambda: LanguageModel(language_model), _repeating([{"input_ids": t} for t in torch.randint(200, (8, 128))])


def resnet(width: int, language_model: str) -> Job:
    from torchvision.models import resnet18

    samples = TensorDataset(torch.randn(64, 3, width // 8, width // 8), torch.randint(10, (64,)))
    return lambda: Classifier(resnet18(num_classes=10)), _repeating(samples)


def lstm(width: int, language_model: str) -> Job:
    data = BloodPressureDataModule(simulated=200, batch_size=width // 8)
    return lambda: BloodPressureRegressor(BloodPressureLSTM()), data


def _repeating(samples: Any) -> DataLoader[Tensor]:
    return DataLoader(samples, len(samples), sampler=list(range(len(samples))) * 100)


class Window(Callback):
    """Takes the peak from the start of training to its end."""

    def __init__(self, live: LiveBytes) -> None:
        self.live, self.peak = live, 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        gc.collect()
        self.live.include([*module.parameters(), *module.buffers()])
        self.live.peak = self.live.now

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.peak = self.live.peak


def train(job: Job, row: Row, steps: int, callback: Callback, **options: Any) -> None:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options |= quiet | {"accelerator": "cpu", "max_steps": steps, "limit_val_batches": 0}
    trainer = Trainer(strategy=row.strategy(), callbacks=[callback], **options)
    torch.manual_seed(0)
    trainer.fit(job[0](), job[1])


def measured_peak(job: Job, row: Row, steps: int = _COUNTED_STEPS, **options: Any) -> int:
    with LiveBytes() as live:
        train(job, row, steps, window := Window(live), **options)
    return window.peak


def main(name: str, width: str, language_model: str, timed_steps: str) -> None:
    torch.manual_seed(0)
    job, devices = globals()[name](int(width), language_model), int(os.environ["WORLD_SIZE"])
    rows = plan(lambda: (job[0](), job[1]), devices, "1TB", accelerator="cpu").rows
    # Offload and recomputation each have their own row.
    rows = [row for row in rows if not (row.options.get("cpu_offload") and row.options["activation_checkpointing"])]
    for row in rows:
        measured = measured_peak(job, row, devices=devices)
        report(**{f"{row.name}/predicted": row.memory.total, f"{row.name}/measured": measured})
    seconds: dict[str, list[float]] = {}
    for row in (*rows, *reversed(rows)) if int(timed_steps) else ():  # A steady drift of speed favours none of them.
        gc.collect()
        train(job, row, 1 + math.ceil(int(timed_steps) / 2), ends := StepEnds(), devices=devices)
        seconds.setdefault(row.name, []).extend(later - earlier for earlier, later in pairwise(ends.times))
    for layout, steps in seconds.items():
        report(**{f"{layout}/seconds": statistics.median(steps)})


if __name__ == "__main__":
    main(*sys.argv[1:])
