"""Ways to estimate blood pressure without the waveform. A model is only as good as its lead over the best of them."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.recordings import DEMOGRAPHICS

TARGETS = ("sbp", "dbp")
# Column suffix: (name in metrics.json, name in a sentence).
BASELINES = {
    "mean": ("MeanBaseline", "the training mean"),
    "demographics": ("DemographicsBaseline", "demographics alone"),
    "last_known": ("LastKnownBaseline", "the last known pressure"),
    "calibration": ("CalibrationBaseline", "each person's own calibration mean"),
}
TREES = "trees"  # They read the waveform, so they are a rival model, and the verdict names them apart.
RIDGE_PENALTY = 1.0  # weight and BMI are nearly collinear


def baseline_column(target: str, baseline: str) -> str:
    return f"{target}_{baseline}_baseline"


def fit_demographics(train: pd.DataFrame) -> dict[str, Any] | None:
    """A ridge regression from demographics to both pressures, as plain data. None if no column varies."""
    people = (
        pd.concat([demographics_of(train), train[list(TARGETS)]], axis=1).groupby(train["subject"].to_numpy()).mean()
    )
    columns = [column for column in DEMOGRAPHICS if column in people and people[column].nunique() > 1]
    if not columns:
        return None
    centre, spread = people[columns].mean(), people[columns].std()
    x = ((people[columns] - centre) / spread).fillna(0.0).to_numpy()
    y = people[list(TARGETS)].to_numpy(dtype=float)
    slopes = np.linalg.solve(x.T @ x + RIDGE_PENALTY * np.eye(len(columns)), x.T @ (y - y.mean(axis=0)))
    return {
        "columns": columns,
        "centre": centre.tolist(),
        "slopes": (slopes / spread.to_numpy()[:, None]).tolist(),
        "intercept": y.mean(axis=0).tolist(),
    }


def predict_demographics(regression: dict[str, Any] | None, table: pd.DataFrame) -> np.ndarray | None:
    """(SBP, DBP) for each row. An unknown value counts as average. None if the table has no demographics."""
    if regression is None:
        return None
    x = demographics_of(table).reindex(columns=regression["columns"]) - regression["centre"]
    if x.isna().to_numpy().all():
        return None
    return x.fillna(0.0).to_numpy() @ np.array(regression["slopes"]) + regression["intercept"]


def predict_last_known(earlier: pd.DataFrame, table: pd.DataFrame, default: list[float]) -> np.ndarray:
    """(SBP, DBP) for each row: its subject's last pressure in ``earlier``, which is in order of time."""
    last = earlier.groupby("subject", observed=True)[list(TARGETS)].last()
    return last.reindex(table["subject"]).fillna(dict(zip(TARGETS, default, strict=True))).to_numpy(dtype=float)


def calibration_means(train: pd.DataFrame) -> dict[str, list[float]]:
    """Each subject's mean (SBP, DBP)."""
    means = train[list(TARGETS)].astype(float).groupby(train["subject"].astype(str).to_numpy()).mean()
    return dict(zip(means.index, means.to_numpy().tolist(), strict=True))


def demographics_of(table: pd.DataFrame) -> pd.DataFrame:
    """The demographic columns that ``table`` has, as numbers."""
    numbers = table[[column for column in DEMOGRAPHICS if column in table]].copy()
    if "sex" in numbers and not pd.api.types.is_numeric_dtype(numbers["sex"]):
        numbers["sex"] = numbers["sex"].astype(str).str[:1].str.lower().map({"f": 0.0, "m": 1.0})
    return numbers.astype(float)
