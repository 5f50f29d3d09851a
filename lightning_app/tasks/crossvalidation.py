"""Cross-validation of a blood-pressure model: every subject is tested once, by a model that has never seen them."""

import os
from collections.abc import Callable

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_app.blood_pressure.report import compute_metrics, write_report
from lightning_app.blood_pressure.results import Results, pool
from lightning_app.callbacks.blood_pressure_report import BloodPressureReport
from lightning_app.console import nothing_twice, say
from lightning_app.errors import UserError
from lightning_app.locations import location

Fold = tuple[Trainer, LightningModule, LightningDataModule]


@nothing_twice()
def cross_validate(build: Callable[[int], Fold], folds: int, folder: str | os.PathLike[str]) -> dict[str, float]:
    """Train and test each fold, and report on the pooled estimates. Under a parallel strategy, every rank calls this.

    A fold is tested with the best checkpoint of its first ``ModelCheckpoint`` that monitors a metric, and without one
    with its final weights. So the test fold has no say in either.

    Args:
        build: Given a fold's number, returns a fresh Trainer, ``BloodPressureRegressor`` and data module, the last made
            with ``folds=folds, fold=number`` and one seed for all.
        folds: How many folds there are.
        folder: Where ``metrics.json``, ``predictions.csv`` and ``report.html`` go.

    Returns:
        The figures of ``metrics.json``.
    """
    if folds < 2:
        raise UserError(f"Cross-validation needs at least 2 folds, not {folds}.")
    tested = []
    for fold in range(folds):
        say(f"Fold {fold + 1} of {folds}")
        trainer, model, data = build(fold)
        tested.append(_run_fold(trainer, model, data))
    results = pool(tested)
    if trainer.is_global_zero:
        say(write_report(results, location(folder)))
    return compute_metrics(results)


def _run_fold(trainer: Trainer, model: LightningModule, data: LightningDataModule) -> Results:
    report = BloodPressureReport(write=False)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [report, *(callback for callback in callbacks if not isinstance(callback, BloodPressureReport))]
    trainer.fit(model, datamodule=data)
    keepers = (callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint))
    best = next((keeper for keeper in keepers if keeper.monitor and keeper.best_model_path), None)
    path = best.best_model_path if best else None
    trainer.test(model, datamodule=data, ckpt_path=path, verbose=False, weights_only=True)
    if report.results is None:
        raise UserError("A fold was not tested. Leave --trainer.limit_test_batches above 0.")
    report.results.facts["Weights"] = f"Each fold's {f'best by {best.monitor}' if best else 'after its last epoch'}."
    return report.results
