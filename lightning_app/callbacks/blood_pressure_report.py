"""Collecting a blood-pressure model's estimates from all ranks, and writing them down."""

from collections.abc import Callable, Mapping, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_app.blood_pressure.backtest import Backtest
from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.change_model import ChangeModel
from lightning_app.blood_pressure.estimates import known_people, with_estimates, write_table
from lightning_app.blood_pressure.held_out import with_intervals
from lightning_app.blood_pressure.provenance import Network, Provenance, WindowData, describes_windows
from lightning_app.blood_pressure.results import SIMULATED, SIMULATED_TRAINING, Results, assemble, measure_held_out
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.locations import location
from lightning_app.parallel.group import Group
from lightning_app.strategies import GlobalBatchStrategy

PRESSURES = ("sbp", "dbp", "sbp_reference", "dbp_reference")


def window_data(trainer: Trainer) -> WindowData | None:
    """The trainer's data module, if it can say which subject and record each window is from."""
    data: Any = getattr(trainer, "datamodule", None)
    return data if describes_windows(data) else None


def is_calibrated(trainer: Trainer, module: LightningModule) -> bool:
    """Whether a test's estimates come from the model of change, and not straight from the network."""
    data = window_data(trainer)
    return data is not None and data.split == "time" and _provenance(module).change is not None


def network_outputs(module: Any, inputs: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """(SBP, DBP) for the ``inputs`` of some ``rows``, in evaluation mode. All ranks call this."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            batches = (torch.as_tensor(inputs(rows[first : first + 256])) for first in range(0, len(rows), 256))
            outputs = [torch.stack(module(batch.to(module.device, module.dtype)), dim=1).cpu() for batch in batches]
    finally:
        for part, training in modes.items():
            part.training = training
    return torch.cat(outputs).double().numpy() if outputs else np.empty((0, 2))


class BloodPressureReport(Callback):
    """Writes ``metrics.json``, ``predictions.csv`` and ``report.html`` after a test, and the table after ``predict``.

    ``BloodPressureRegressor`` brings one along, unless the trainer has its own. The files go into ``trainer.log_dir``.
    During a fit it hands the model its validation errors, from which the estimates get their intervals, and its model
    of change.

    Args:
        write: Whether to write the test's files and print its verdict. ``results`` holds the last test's either way.
    """

    writes_predictions = True

    def __init__(self, write: bool = True) -> None:
        self.write = write
        self.results: Results | None = None
        self._batches: list[Tensor] = []
        self._backtest: Backtest | None = None
        self._without_network: ChangeModel | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = window_data(trainer)
        self._backtest = Backtest.of(data) if data is not None and hasattr(pl_module, "provenance") else None
        self._without_network = self._backtest.model() if self._backtest else None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        """The network has moved, so a checkpoint from before the next validation must do without it."""
        if _provenance(pl_module).change is not self._without_network:
            _remember(pl_module, change=self._without_network)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A run that ends in mid-epoch has no last validation."""
        ends = (
            trainer.should_stop
            or trainer.global_step == trainer.max_steps
            or trainer.current_epoch + 1 == trainer.max_epochs
        )
        if ends and self._backtest and _provenance(pl_module).change is self._without_network:
            _remember(pl_module, change=self._backtest.model(_network(trainer, pl_module)))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = []

    on_predict_start = on_validation_start = on_test_start

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        # A subclass's validation_step may return anything.
        if fitting and not dataloader_idx and isinstance(outputs, Mapping) and set(PRESSURES) <= set(outputs):
            self.on_test_batch_end(trainer, pl_module, outputs, batch, batch_idx)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before the checkpoint callbacks save, so that a checkpoint holds the errors of its own weights."""
        if self._batches and isinstance(provenance := getattr(pl_module, "provenance", None), Provenance):
            loaders = trainer.val_dataloaders
            rows = self._all_rows(trainer, loaders[0] if isinstance(loaders, list | tuple) else loaders)
            held_out = measure_held_out(rows[:, :2], rows[:, 2:], provenance, window_data(trainer))
            held_out = held_out and replace(held_out, step=trainer.global_step)
            _remember(pl_module, held_out=held_out)
            if self._backtest:
                _remember(pl_module, change=self._backtest.model(_network(trainer, pl_module, rows)))

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if isinstance(trainer.strategy, GlobalBatchStrategy):
            outputs = trainer.strategy.gather_rows(outputs)
        self._keep(outputs, *PRESSURES)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._keep(outputs, "sbp", "dbp")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = self._all_rows(trainer, trainer.test_dataloaders)
        if not len(rows):
            raise UserError("There are no test windows. Set --data.test_split above 0, or give --data.test_dir.")
        self.results = assemble(
            rows[:, :2], rows[:, 2:], _provenance(pl_module), window_data(trainer), _network(trainer, pl_module)
        )
        if trainer.ckpt_path:
            self.results.facts["Weights"] = str(trainer.ckpt_path)
        for target in TARGETS if is_calibrated(trainer, pl_module) else ():
            errors = self.results.table[target] - self.results.table[f"{target}_reference"]
            pl_module.log(f"MAE/test_{target}", float(errors.abs().mean()), sync_dist=True)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = _folder(trainer)
        if self.results and self.write and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            # Here, so that training does not wait for matplotlib to load.
            from lightning_app.blood_pressure.report import write_report

            say(write_report(self.results, folder))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = self._all_rows(trainer, trainer.predict_dataloaders).reshape(-1, 2)
        path = _folder(trainer) / "predictions.csv"
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # On every rank, so that all of them refuse a cuff reading that cannot be used.
        data = window_data(trainer)
        table, remarks = _predictions(rows, _provenance(pl_module), data)
        if not trainer.is_global_zero:
            return
        write_table(table, path)
        for remark in remarks:
            say(remark)
        if data is not None and data.simulated:
            say(f"Warning: {SIMULATED}")
        elif _provenance(pl_module).simulated:
            say(f"Warning: {SIMULATED_TRAINING}")
        say(f"Wrote estimates for {len(rows)} of {len(table)} windows to {path}. They are for research only.")

    def _keep(self, outputs: dict[str, Tensor], *columns: str) -> None:
        self._batches.append(torch.stack([outputs[column] for column in columns], dim=1).detach().cpu().double())

    def _all_rows(self, trainer: Trainer, loader: Any) -> np.ndarray:
        """Every rank's rows, in the data's order."""
        rows, self._batches = [row for batch in self._batches for row in batch.tolist()], []
        if trainer.world_size > 1 and not isinstance(trainer.strategy, GlobalBatchStrategy):
            # Under Lightning's strategies a DistributedSampler deals the rows out in turn, and repeats the first few
            # to make the shares equal.
            shares = Group.world().all_gather_object(rows)
            rows = [share[turn] for turn in range(max(map(len, shares))) for share in shares if turn < len(share)]
            if isinstance(dataset := getattr(loader, "dataset", None), Sized):
                rows = rows[: len(dataset)]
        return np.array(rows)


def _predictions(outputs: np.ndarray, provenance: Provenance, data: Any) -> tuple[pd.DataFrame, list[str]]:
    if data is None:
        table, held_out = pd.DataFrame(outputs, columns=list(TARGETS)), provenance.held_out
        return with_intervals(table, held_out.half_widths) if held_out else table, provenance.interval_remarks
    windows, change, known = data.table("predict"), provenance.change, {}
    table = with_estimates(windows[["record", "start_s", "rejected"]], outputs).join(
        windows.filter(["heart_rate", "quality"])
    )
    if change and change.people and hasattr(data, "recordings"):
        same_ids = getattr(data, "same_subject_ids", True)
        known = known_people(change, windows, data.recordings, data.preparation.window_seconds, same_ids)
    estimator = provenance.estimator(data.preparation)
    return estimator.finish(table, lambda rows: data.waves("predict", rows), getattr(data, "cuff", None), known)


def _network(trainer: Trainer, module: LightningModule, validated: np.ndarray | None = None) -> Network | None:
    """``validated`` holds the rows of the validation that has just run, which need not be computed again."""
    data: Any = window_data(trainer)

    def network(part: str, rows: np.ndarray) -> np.ndarray:
        if part == "val" and validated is not None and rows.max() < len(validated):
            return validated[rows, :2]
        with trainer.strategy.whole_model() if isinstance(trainer.strategy, GlobalBatchStrategy) else nullcontext():
            return network_outputs(module, partial(data.inputs, part), rows)

    return network if hasattr(data, "inputs") else None


def _remember(module: Any, **fields: Any) -> None:
    module.provenance = replace(module.provenance, **fields)


def _provenance(module: LightningModule) -> Provenance:
    return getattr(module, "provenance", None) or Provenance()


def _folder(trainer: Trainer) -> Path:
    """All ranks call this, since ``log_dir`` is broadcast."""
    return location(trainer.log_dir or trainer.default_root_dir)
