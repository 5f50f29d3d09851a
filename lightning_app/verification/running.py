"""Running a job in a layout and then in one plain process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.console import in_prose
from lightning_app.errors import UserError
from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.precision import full_precision
from lightning_app.processes.scratch import temporary_folder
from lightning_app.strategies import GlobalBatchStrategy
from lightning_app.verification import comparing
from lightning_app.verification.causes import NOT_FOR_SHARES, OTHER_SAMPLES, find_causes, judge_shares
from lightning_app.verification.comparing import Verdict
from lightning_app.verification.recording import Follower, Recorder, Run
from lightning_app.verification.reference import PlainStrategy, first_rank_alone
from lightning_app.verification.rehearsal import common_options, fresh_copies, training_callbacks
from lightning_app.verification.sandbox import Sandbox, let_data_be_prepared, sandboxed

Build = Callable[[], tuple[LightningModule, Any]]


def verify(
    build: Build, strategy: GlobalBatchStrategy, steps: int = 3, tolerance: float | None = None, **trainer_options: Any
) -> Verdict:
    """Train a few steps in a layout and in one plain process, and compare all that a user would see of them.

    Both runs load their own data, and run the hooks, a validation and an epoch's end. Their losses, gradients, weights,
    buffers and logged values are compared. Every rank calls this, as it would ``Trainer.fit``, and gets the same
    verdict. No checkpoint or log is written.

    Args:
        build: Returns a fresh module and its data: a data module, a training loader, or None if it has its own.
        strategy: The layout to check.
        steps: How many optimizer steps to compare. One more is added, which comes after an epoch's end.
        tolerance: The largest relative difference that passes. By default it follows the precision.
        trainer_options: Arguments of the layout's Trainer, such as ``devices`` and ``precision``. Each run gets a copy
            of the callbacks, except those that save checkpoints or only report.
    """
    if not isinstance(strategy, GlobalBatchStrategy):
        raise UserError(f"verify checks the strategies ddp, fsdp and pipeline, not {strategy!r}.")
    if steps < 1 or (tolerance is not None and tolerance <= 0):
        raise UserError("verify needs steps and a tolerance above 0.")
    with full_precision(), sandboxed() as box, temporary_folder() as root:
        folder = str(root)
        callbacks = training_callbacks(trainer_options.get("callbacks"))
        options = common_options(trainer_options, steps) | {"default_root_dir": folder}
        job, record = _Job(build, options, callbacks, box), Recorder(strategy, steps, folder)
        trainer = job.trainer(record, trainer_options | {"strategy": strategy})
        record.patches.wrap(strategy, "setup_environment", partial(_sharing_copies, box, strategy))
        job.fit(trainer, record)
        if not record.counts["training batches"]:
            raise UserError("The job ran no training step, so there is nothing to verify. Check its data and length.")
        verdict = None
        with first_rank_alone():
            if trainer.is_global_zero:
                verdict = _judge(job, record, tolerance or comparing.tolerance_for(trainer.precision))
    return strategy.broadcast(verdict)


def _sharing_copies(box: Sandbox, strategy: GlobalBatchStrategy, connect: Callable[[], None]) -> None:
    """One rank may read what another has written."""
    connect()
    box.share(strategy.broadcast(box.folder))


@dataclass
class _Job:
    """Runs the user's job any number of times, each from the same random state, so that it need not be seeded."""

    build: Build
    options: dict[str, Any]
    callbacks: list[Callback]
    box: Sandbox

    def __post_init__(self) -> None:
        self._rewind_build = remember_random_state()
        self._rewind_fit: Callable[[], None] | None = None

    def trainer(self, run: Run, layout: dict[str, Any]) -> Trainer:
        own: dict[str, Any] = {"logger": run.logger, "callbacks": [run, *fresh_copies(self.callbacks)]}
        return Trainer(**layout | self.options | own)

    def fit(self, trainer: Trainer, run: Run) -> None:
        self._rewind_build()
        model, data = self.build()
        self._rewind_fit = self._rewind_fit or remember_random_state()
        self._rewind_fit()
        # The constructor may have asked for TF32.
        with run.patches, full_precision():
            run.patches.wrap(model, "configure_callbacks", lambda configure: training_callbacks(configure()))
            let_data_be_prepared(self.box, (model, data), run.patches)
            run.attach(trainer, model)
            trainer.fit(model, data)


def _judge(job: _Job, record: Recorder, tolerance: float) -> Verdict:
    device = record.strategy.root_device
    try:
        plain, follower = _follow(job, record, tolerance, device)
    except torch.OutOfMemoryError:
        device = torch.device("cpu")
        plain, follower = _follow(job, record, tolerance, device)
    verdict = Verdict(tolerance, follower.differences, notes=[_describe(record, device)])
    verdict.differences += comparing.compare_counts(record.steps_done, record.counts, follower.counts)
    logged = list(comparing.compare_logged(record.logger.values, follower.logger.values, tolerance))
    if verdict.passed and (suspects := {found.name for found in logged if not verdict.allows(found)}):
        # Times and speeds differ between any two runs, which a second plain run shows.
        again = _follow(job, record, tolerance, device)[1].logger.values
        repeated = comparing.compare_logged(again, follower.logger.values, tolerance)
        if unsteady := suspects & {found.name for found in repeated if found.relative > tolerance / 100}:
            logged = [found for found in logged if found.name not in unsteady]
            verdict.notes.append(f"Not compared, since two plain runs differ too: {', '.join(sorted(unsteady))}.")
    verdict.differences += logged
    copied = {type(callback) for callback in plain.callbacks}  # type: ignore[attr-defined]
    for callback in (callback for callback in job.callbacks if type(callback) not in copied):
        verdict.notes.append(f"The callback {type(callback).__name__} was left out, since it cannot be copied.")
    if not verdict.passed:
        verdict.causes = find_causes(verdict, plain, follower)
        verdict.notes += [NOT_FOR_SHARES] * (not record.whole_batch and OTHER_SAMPLES not in verdict.causes)
    elif record.whole_batch and record.strategy.world_size > 1:
        verdict.notes.append(judge_shares(plain, follower, tolerance))
    return verdict


def _follow(job: _Job, record: Recorder, tolerance: float, device: torch.device) -> tuple[Trainer, Follower]:
    follower = Follower(record, tolerance, record.logger.folder)
    layout = {
        "strategy": PlainStrategy(device, record.strategy.seed),
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "precision": record.strategy.trainer.precision,
    }
    trainer = job.trainer(follower, layout)
    job.fit(trainer, follower)
    return trainer, follower


def _describe(record: Recorder, device: torch.device) -> str:
    steps, validated = min(record.steps_done, record.steps), record.counts["validation batches"] > 0
    parts = [f"{steps} step{'s' * (steps != 1)}", *["a validation"] * validated, "an epoch's end"]
    parts += ["one more step"] * (record.steps_done > steps)
    return (
        f"Compared {in_prose(parts)} with one plain process on the "
        f"{'CPU' if device.type == 'cpu' else 'GPU'}, from the same weights and with dropout turned off."
    )
