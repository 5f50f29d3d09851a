"""One rank. It takes rows from the supervisor, and answers each with an outcome."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from benchmarks.check_gpu import by_hand, jobs
from benchmarks.check_gpu.rows import KILLED, STEPS, TOLERANCES, Outcome, Row
from benchmarks.contenders.figures import now, step_seconds
from lightning_app import UserError
from lightning_app.callbacks import LastCheckpoint
from lightning_app.parallel.precision import full_precision
from lightning_app.processes.ranks import exit_with_parent
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy

RANK = int(os.environ.get("LOCAL_RANK", 0))
SAVED_AT, KILLED_AT = 3, 5  # steps
STRATEGIES = {
    "ddp": DDPStrategy,
    "fsdp": partial(FSDP2Strategy, min_params=1000),  # By default such small models would have no units.
    "pipeline": PipelineStrategy,
    "tensor": partial(DDPStrategy, tensor_parallel=2),
}


class SharedGPU(CUDAAccelerator):
    """Gives every rank the first GPU."""

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        return [0] * devices


def set_up(kind: str) -> tuple[Accelerator, torch.device]:
    """``kind`` is cuda, cpu, or the path of the pretend device's library."""
    if kind == "cpu":
        return CPUAccelerator(), torch.device("cpu")
    if kind != "cuda":
        from tests.pretend_device import device as pretend

        pretend.install(kind)
        return pretend.PretendAccelerator(), torch.device(pretend.NAME, RANK)
    is_shared = torch.cuda.device_count() == 1
    if is_shared:
        # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk through sockets on loopback.
        os.environ.update(NCCL_HOSTID=f"rank-{RANK}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
    device = torch.device("cuda", 0 if is_shared else RANK)
    torch.cuda.set_device(device)
    return SharedGPU() if is_shared else CUDAAccelerator(), device


class Clock(Callback):
    """Notes when each step ends. With ``kills``, it also kills the last rank in mid-epoch."""

    def __init__(self, kills: bool) -> None:
        self.kills, self.ends = kills, list[float]()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.ends.append(now())
        if self.kills and trainer.global_step == KILLED_AT and trainer.world_size - 1 == RANK:
            Path(trainer.default_root_dir, KILLED).touch()
            os.kill(os.getpid(), signal.SIGKILL)


def difference(start: Mapping[str, Tensor], expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> float:
    """The largest distance of a tensor from the expected one, as a fraction of how far training has moved that.

    A tensor that has hardly moved shows only rounding, so each counts as moved by a tenth of the whole network's way.
    """
    moved = torch.stack([(expected[name].double() - start[name].to(expected[name])).norm() for name in expected])
    off = torch.stack([(actual[name].double() - expected[name]).norm() for name in expected])
    return (off / moved.clamp(min=moved.norm() / 10)).max().item()


class Checker:
    def __init__(self, kind: str, folder: Path) -> None:
        self.accelerator, self.device = set_up(kind)
        self.folder, self.own_folder = folder, folder / str(os.getpid())
        self.own_folder.mkdir()
        self.by_hand = cache(self._by_hand)

    def check(self, row: Row, resumes: bool) -> Outcome:
        """Only rank 0 compares."""
        try:
            job = self._job(row)
        except ModuleNotFoundError as error:
            return Outcome("skipped", f"{error.name} is missing")
        start = {name: tensor.clone() for name, tensor in job.task.model.state_dict().items()}
        clock = Clock(kills=row.is_killed and not resumes)
        trainer = self._trainer(row, job, clock)
        try:
            checkpoint = self.folder / "checkpoints" / "last.ckpt" if resumes else None
            trainer.fit(job.task, datamodule=job.data, ckpt_path=checkpoint)
        except UserError as error:
            if (row.strategy, row.precision) == ("pipeline", "16-mixed") and "16-mixed" in str(error):
                return Outcome("ok", "refused, as documented")
            raise
        any_strategy = row._replace(strategy="")
        beside = self.by_hand(any_strategy)
        if RANK:
            return Outcome("ok")
        expected, tolerance = self.by_hand(any_strategy._replace(ranks=1)), TOLERANCES[row.precision]
        off = difference(start, expected.weights, job.task.model.state_dict())
        loss, steps = trainer.callback_metrics["Loss/val"].item(), STEPS - SAVED_AT * row.is_killed
        faults = {
            f"ran {len(clock.ends)} steps, not {steps}": len(clock.ends) != steps,
            f"the weights differ by more than {tolerance}": not off <= tolerance,  # NaN fails too.
            f"the validation loss is {loss:.5g}, not {expected.validation_loss:.5g}": not (
                abs(loss / expected.validation_loss - 1) <= tolerance
            ),
        }
        remark = "; ".join(text for text, applies in faults.items() if applies)
        return Outcome("FAILED" if remark else "ok", remark, off, step_seconds(clock.ends), beside.step_seconds)

    def _job(self, row: Row) -> jobs.Job:
        job = jobs.build(row.job, self.own_folder)
        if row.is_killed:  # The shipped configs' optimizer. With a small eps it would magnify rounding.
            job.task.build_optimizer = partial(torch.optim.AdamW, lr=0.003, eps=1e-3)
        return job

    def _by_hand(self, row: Row) -> by_hand.Trained:
        return by_hand.train(self._job(row), row.precision, self.device, row.ranks)

    def _trainer(self, row: Row, job: jobs.Job, clock: Clock) -> Trainer:
        precision = Precision() if row.precision == "32-true" else HalfPrecision("bf16-true")
        if row.precision.endswith("mixed"):
            scaler = by_hand.scaler_for(job, row.precision, self.device) if row.precision == "16-mixed" else None
            precision = MixedPrecision(row.precision, self.device.type, scaler)
        return Trainer(
            accelerator=self.accelerator,
            devices=row.ranks,
            strategy=STRATEGIES[row.strategy](),
            plugins=[precision, LightningEnvironment()],  # These ranks are ours, also inside a SLURM job.
            callbacks=[clock, LastCheckpoint(every_n_steps=SAVED_AT)] if row.is_killed else [clock],
            default_root_dir=self.folder,
            max_epochs=1,
            limit_train_batches=STEPS,
            limit_val_batches=1,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=row.is_killed,
            enable_progress_bar=False,
            enable_model_summary=False,
        )


def main(kind: str, folder: str, descriptor: str) -> None:
    exit_with_parent()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=True)  # The supervisor asks where a rank hangs.
    checker, supervisor = Checker(kind, Path(folder)), Connection(int(descriptor))
    supervisor.send(Outcome("ok"))
    with full_precision():
        while True:
            try:
                supervisor.send(checker.check(*supervisor.recv()))
            except Exception as error:
                log = traceback.format_exc()
                supervisor.send(Outcome("FAILED", f"{type(error).__name__} on rank {RANK}", log=log))


if __name__ == "__main__":
    main(*sys.argv[1:])
