"""Collecting a blood-pressure model's estimates from all ranks, and writing them down."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_app.blood_pressure.estimates import finish_estimates, with_estimates, write_table
from lightning_app.blood_pressure.provenance import Provenance, WindowData, describes_windows
from lightning_app.blood_pressure.results import SIMULATED, SIMULATED_TRAINING, Results, assemble, measure_held_out
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.parallel.group import Group
from lightning_app.strategies import GlobalBatchStrategy

PRESSURES = ("sbp", "dbp", "sbp_reference", "dbp_reference")


def window_data(trainer: Trainer) -> WindowData | None:
    """The trainer's data module, if it can say which subject and record each window is from."""
    data: Any = getattr(trainer, "datamodule", None)
    return data if describes_windows(data) else None


class BloodPressureReport(Callback):
    """Writes ``metrics.json``, ``predictions.csv`` and ``report.html`` after a test, and the table after ``predict``.

    ``BloodPressureRegressor`` brings one along, unless the trainer has its own. The files go into ``trainer.log_dir``.
    During a fit it hands the model its validation errors, from which the estimates get their intervals.

    Args:
        write: Whether to write the test's files and print its verdict. ``results`` holds the last test's either way.
    """

    writes_predictions = True

    def __init__(self, write: bool = True) -> None:
        self.write = write
        self.results: Results | None = None
        self._batches: list[Tensor] = []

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
            pl_module.provenance = replace(provenance, held_out=held_out)  # type: ignore[assignment]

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

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = self._all_rows(trainer, trainer.test_dataloaders)
        if not len(rows):
            raise UserError("There are no test windows. Set --data.test_split above 0, or give --data.test_dir.")
        self.results = assemble(rows[:, :2], rows[:, 2:], _provenance(pl_module), window_data(trainer))
        if trainer.ckpt_path:
            self.results.facts["Weights"] = str(trainer.ckpt_path)
        folder = _folder(trainer)
        if self.write and trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            # Here, so that training does not wait for matplotlib to load.
            from lightning_app.blood_pressure.report import write_report

            say(write_report(self.results, folder))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rows = self._all_rows(trainer, trainer.predict_dataloaders).reshape(-1, 2)
        path = _folder(trainer) / "predictions.csv"
        data: Any = window_data(trainer)
        if data is None:
            table = pd.DataFrame(rows, columns=["sbp", "dbp"])
        else:
            windows = data.table("predict")
            table = with_estimates(windows[["record", "start_s", "rejected"]], rows)
            table = table.join(windows.filter(["heart_rate", "quality"]))
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        # On every rank, so that all of them refuse a cuff reading that cannot be used.
        table, remarks = finish_estimates(table, _provenance(pl_module).held_out, getattr(data, "cuff", None))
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


def _provenance(module: LightningModule) -> Provenance:
    return getattr(module, "provenance", None) or Provenance()


def _folder(trainer: Trainer) -> Path:
    """All ranks call this, since ``log_dir`` is broadcast."""
    return Path(trainer.log_dir or trainer.default_root_dir)
