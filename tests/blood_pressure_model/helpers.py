"""A small model and a quiet Trainer."""

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer

from lightning_app.callbacks import BloodPressureReport
from lightning_app.models import BloodPressureLSTM
from lightning_app.tasks import BloodPressureRegressor


def trainer(folder, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"accelerator": "cpu", "devices": 1, "logger": False, "max_epochs": 1, "num_sanity_val_steps": 0}
    return Trainer(default_root_dir=folder, **quiet | defaults | options)


def small_model(**options):
    torch.manual_seed(0)
    return BloodPressureRegressor(BloodPressureLSTM(**{"strides": [4, 4], "width": 4, "hidden": 4} | options))


def fitted(folder, data, model=None, **options):
    """The path of a checkpoint."""
    fitting = trainer(folder, **options)
    fitting.fit(model or small_model(), data)
    fitting.save_checkpoint(folder / "model.ckpt")
    return folder / "model.ckpt"


def evaluated(checkpoint, data):
    """The results of a test, which writes no report."""
    report = BloodPressureReport(write=False)
    model = BloodPressureRegressor.load_from_checkpoint(checkpoint)
    trainer(None, callbacks=[report]).test(model, data, ckpt_path=checkpoint, verbose=False)
    return report.results


def table(estimate, reference, mean=120.0, **columns):
    """A table of estimates, in which each DBP is half of the SBP."""
    sbp = {"sbp": estimate, "sbp_reference": reference, "sbp_mean_baseline": mean}
    sbp |= {name: columns.pop(name) for name in list(columns) if name.startswith("sbp")}
    return pd.DataFrame(
        columns | sbp | {name.replace("sbp", "dbp"): np.divide(value, 2) for name, value in sbp.items()}
    )
