"""Running a job in a layout and then in one plain process."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from lightning_app.errors import UserError
from lightning_app.strategies import GlobalBatchStrategy
from lightning_app.verification import causes
from lightning_app.verification.comparing import Verdict, tolerance_for
from lightning_app.verification.recording import Follower, Recorder

Build = Callable[[], tuple[LightningModule, Any]]

_ONLY_TRAINING: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
    "val_check_interval": None,
    "min_epochs": None,
    "min_steps": None,
    "max_time": None,
    "fast_dev_run": False,
}
_SHARED = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


def verify(
    build: Build, strategy: GlobalBatchStrategy, steps: int = 3, tolerance: float | None = None, **trainer_options: Any
) -> Verdict:
    """Train a few steps in a layout and in one plain process, and compare losses, gradients and updated weights.

    Every rank calls this, as it would ``Trainer.fit``, and gets the same verdict. Nothing is written to disk.

    Args:
        build: Returns a fresh module and its data: a data module, a training loader, or None if it has its own.
        strategy: The layout to check.
        steps: How many optimizer steps to compare.
        tolerance: The largest relative difference that passes. By default it follows the precision.
        trainer_options: Arguments of the layout's Trainer, such as ``devices`` and ``precision``. Callbacks are
            left out.
    """
    if not isinstance(strategy, GlobalBatchStrategy):
        raise UserError(f"verify checks the strategies ddp, fsdp and pipeline, not {strategy!r}.")
    if steps < 1 or (tolerance is not None and tolerance <= 0):
        raise UserError("verify needs steps and a tolerance above 0.")
    record = Recorder(strategy)
    options: dict[str, Any] = trainer_options | _ONLY_TRAINING | {"max_steps": steps, "callbacks": [record]}
    trainer = Trainer(strategy=strategy, **options)
    with _restoring_precision():
        model, data = build()
        _fit(trainer, model, data)
        if not record.steps:
            raise UserError("The job ran no training step, so there is nothing to verify. Check its data and length.")
        verdict = None
        if trainer.is_global_zero:
            verdict = _judge(build, record, options, tolerance or tolerance_for(trainer.precision))
    return strategy.broadcast(verdict)


@contextmanager
def _restoring_precision() -> Iterator[None]:
    convolutions, products = torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)


def _fit(trainer: Trainer, model: LightningModule, data: Any) -> None:
    model.configure_callbacks = lambda: []  # type: ignore[method-assign]
    # TF32 rounds float32 to ten bits, differently for each batch size. The module's constructor may have asked for it.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    trainer.fit(model, data)


def _judge(build: Build, record: Recorder, options: dict[str, Any], tolerance: float) -> Verdict:
    layout = record.strategy.trainer
    own_batches = _without_own_sampler(record)
    device = record.strategy.root_device
    try:
        model, follower = _follow(build, record, own_batches, options, tolerance, device)
    except torch.OutOfMemoryError:
        device = torch.device("cpu")
        model, follower = _follow(build, record, own_batches, options, tolerance, device)
    verdict = Verdict(tolerance, follower.differences)
    verdict.notes.append(
        f"Compared {layout.global_step} steps with one plain process on the {'CPU' if device.type == 'cpu' else 'GPU'}"
        ", from the same weights and with dropout turned off."
    )
    if not verdict.passed:
        found = causes.find_causes(model, (step.batch for step in record.steps), tolerance)
        verdict.causes = ([causes.OWN_SAMPLER] if own_batches else []) + found or [causes.UNKNOWN]
    return verdict


def _without_own_sampler(record: Recorder) -> list[Any]:
    """If the loader divides the data itself, the batches that it would have given to one process alone."""
    loader: Any = record.strategy.trainer.train_dataloader
    samplers = (getattr(holder, "sampler", None) for holder in (getattr(loader, "batch_sampler", None), loader))
    sampler = next((sampler for sampler in samplers if isinstance(sampler, DistributedSampler)), None)
    if sampler is None or sampler.num_replicas == 1:
        return []
    sampler.num_replicas, sampler.rank = 1, 0
    sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    sampler.set_epoch(0)
    return list(itertools.islice(itertools.cycle(loader), len(record.steps)))


class _Replay:
    """A loader that gives the recorded batches in the epochs that they had, so that schedules advance alike."""

    def __init__(self, trainer: Trainer, record: Recorder, batches: list[Any]) -> None:
        self.trainer = trainer
        self.epochs = [step.epoch for step in record.steps]
        self.batches = batches or [step.batch for step in record.steps]
        self.length = record.strategy.trainer.num_training_batches

    def __iter__(self) -> Iterator[Any]:
        return itertools.compress(self.batches, [epoch == self.trainer.current_epoch for epoch in self.epochs])

    def __len__(self) -> int:
        if self.length == float("inf"):
            raise NotImplementedError  # Lightning's sign for a loader of unknown length.
        return int(self.length)


def _follow(
    build: Build,
    record: Recorder,
    own_batches: list[Any],
    options: dict[str, Any],
    tolerance: float,
    device: torch.device,
) -> tuple[LightningModule, Follower]:
    follower = Follower(record, tolerance)
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision=record.strategy.trainer.precision,
        callbacks=[follower],
        **_ONLY_TRAINING | {key: options[key] for key in _SHARED if key in options},
    )
    model, data = build()
    replay = _Replay(trainer, record, own_batches)
    holder: Any = data if isinstance(data, LightningDataModule) else model
    holder.train_dataloader = lambda: replay
    if not own_batches:  # The recorded batches have been through these hooks.
        for owner, hook in itertools.product({model, holder}, ("on_before_batch_transfer", "on_after_batch_transfer")):
            if is_overridden(hook, owner):
                setattr(owner, hook, lambda batch, dataloader_idx: batch)
    for metric in model.modules():
        if isinstance(metric, Metric):
            metric.distributed_available_fn = lambda: False  # The other ranks are waiting, not taking part.
    _fit(trainer, model, None if holder is model else data)
    return model, follower
