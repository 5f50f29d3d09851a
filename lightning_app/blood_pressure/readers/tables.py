"""Signals in CSV, TSV, text and xlsx files, in columns or in rows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.readers import bids
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.cells import read_sheets
from lightning_app.blood_pressure.readers.columns import read_signal, to_recording
from lightning_app.blood_pressure.readers.devices import device_tables
from lightning_app.blood_pressure.readers.layout import Table, find_table
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError

# PPG-BP's files are named like 2_1.txt, and lie in this folder.
PPG_BP_FOLDER = "0_subject"
PPG_BP_RATE = 1000.0
PPG_BP_SECONDS = 2.1


def read_ppg_bp(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    """One line of samples. The pressures come from the data set's spreadsheet, a label table like any other."""
    notes: list[str] = []
    ppg = read_signal("1", _first_sheet(path).ravel(), notes)
    subject, rate = path.stem.partition("_")[0], options.settle_rate(PPG_BP_RATE)
    yield Recording(path.stem, ppg, rate, subject=subject, window_seconds=PPG_BP_SECONDS, notes=notes)


def read_table(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    """The recordings in a file: one, or one for each sheet, block, or value of a record or subject column."""
    if bids.is_physio(path):
        recording = to_recording(name, bids.physio_table(path, _first_sheet(path, gaps=True)), options)
        yield replace(recording, subject=path.name.partition("_")[0])
        return
    tables = [
        table
        for grid in read_sheets(path, gaps=True)
        for table in device_tables(grid, options) or [find_table(grid, options)]
    ]
    tables = [table for table in tables if len(table) > 1]
    if not tables:
        raise UserError("it holds no samples")
    # Beside the sheets with signals, a workbook often has some with notes.
    tables = [table for table in tables if options.names_ppg(table.names)] or [max(tables, key=len)]
    part = "sheet" if path.suffix.lower() == ".xlsx" else "block"
    for number, table in enumerate(tables, start=1):
        yield from _recordings(name if len(tables) == 1 else f"{name}/{part}{number}", table, options)


def _recordings(name: str, table: Table, options: ReadOptions) -> Iterator[Recording]:
    subject, record = (options.find_label(table.names, label) for label in ("subject", "record"))
    columns = {column: table.columns[column] for column in (subject, record) if column is not None}
    if not columns:
        yield to_recording(name, table, options)
        return
    keys = pd.DataFrame(columns, dtype=object).replace("", None).ffill().bfill().fillna("")
    groups = keys.groupby(list(keys), sort=False)
    for key, rows in groups:
        own = replace(table, columns=[column[rows.index] for column in table.columns])
        recording = to_recording(name if len(groups) == 1 else "/".join([name, *key]), own, options)
        recording.subject = None if subject is None else key[0] or None
        yield recording


def _first_sheet(path: Path, gaps: bool = False) -> np.ndarray:
    for grid in read_sheets(path, gaps=gaps):
        return grid
    raise UserError("it is empty")
