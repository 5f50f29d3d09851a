"""Tables of estimates."""

from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.cuff import Cuff
from lightning_app.blood_pressure.held_out import NO_INTERVALS, HeldOut
from lightning_app.files import write_atomically


def with_estimates(windows: pd.DataFrame, estimates: np.ndarray) -> pd.DataFrame:
    """Put (SBP, DBP) ``estimates`` into the rows of ``windows`` that were not ``rejected``, before that column."""
    table = windows.reset_index(drop=True)
    reasons = table.pop("rejected").to_numpy(dtype=object, copy=True)
    usable = np.flatnonzero(reasons == "")
    reasons[usable[len(estimates) :]] = "beyond limit_predict_batches"
    pressures = np.full((len(table), 2), np.nan)
    pressures[usable[: len(estimates)]] = estimates
    reasons[(reasons == "") & ~np.isfinite(pressures).all(axis=1)] = "the model's output is not finite"
    return table.assign(sbp=pressures[:, 0], dbp=pressures[:, 1], rejected=reasons)


def finish_estimates(
    table: pd.DataFrame, held_out: HeldOut | None, cuff: Cuff | None
) -> tuple[pd.DataFrame, list[str]]:
    """Calibrate the estimates and add their intervals, as far as each is possible, and say what was done."""
    table, remarks = (table, []) if cuff is None else cuff.shift(table)
    if held_out is None:
        return table, [*remarks, NO_INTERVALS]
    remarks += [held_out.source, *held_out.doubts]
    if cuff is not None:
        remarks.append("The intervals were shifted too. Their width is that of estimates without a cuff reading.")
    return table.assign(**held_out.bounds(table)), remarks


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file in which a record's name stays text, even if a spreadsheet would take it for a formula."""
    text = {
        column: table[column].astype(str).str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
        for column in table
        if not pd.api.types.is_numeric_dtype(table[column])
    }
    with write_atomically(path) as file:
        file.write(table.assign(**text).to_csv(index=False, float_format="%.4f", lineterminator="\n").encode())
