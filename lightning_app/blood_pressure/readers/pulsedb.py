"""PulseDB: its subsets, and its files of one subject's segments. Both hold ready-made windows of 10 s."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy.io import loadmat

from lightning_app.blood_pressure.readers.arrays import matlab_text
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.window_tables import USUAL_RATE, find_pressures, read_rows
from lightning_app.blood_pressure.recordings import WindowRows
from lightning_app.errors import UserError

SUBSET, SEGMENTS = "Subset", "Subj_Wins"
PPG_FIELDS = ("PPG_F", "PPG_Raw", "PPG_Record_F", "PPG_Record")  # The subsets hold the first.
TEXT_FIELDS = ("SubjectID", "CaseID", "Gender")
NUMBER_FIELDS = ("SegSBP", "SegDBP", "Age", "Height", "Weight", "BMI", "T")


def read_pulsedb(path: Path, name: str, options: ReadOptions) -> Iterator[WindowRows]:
    if not h5py.is_hdf5(path):  # Saved again as MATLAB 5.
        segments = loadmat(path, simplify_cells=True).get(SEGMENTS)
        if segments is None:
            raise UserError(f"it has no {SEGMENTS}, as PulseDB's segment files do")
        segments = [segments] if isinstance(segments, dict) else segments
        yield from _segments(name, {key: [each[key] for each in segments] for key in segments[0]}, options)
        return
    with h5py.File(path, "r", locking=False) as file:
        if SEGMENTS in file:
            # A struct with one element holds its values, and a longer one references to them. These are looked up
            # only if they are used: a file has some forty fields for each segment.
            fields = {
                key: (file[each] for each in field[()].ravel()) if h5py.check_ref_dtype(field.dtype) else [field]
                for key, field in file[SEGMENTS].items()
            }
            yield from _segments(name, fields, options)
            return
        if f"{SUBSET}/Signals" not in file:
            raise UserError(
                f"it has neither {SUBSET}/Signals nor {SEGMENTS}, as PulseDB does; found: {', '.join(file)}"
            )
        arrays = dict(file[SUBSET])
        # (samples, channels, windows), where the channels are ECG, PPG and ABP.
        rate, ppg = options.settle_rate(USUAL_RATE), ((1, 1),)
        yield from read_rows(name, arrays, arrays["Signals"], 2, ppg, rate, find_pressures(arrays, options), options)


def _segments(name: str, fields: dict[str, Any], options: ReadOptions) -> Iterator[WindowRows]:
    keys = list(fields)
    ppg = np.stack([np.ravel(each) for each in fields[keys[options.find_ppg(keys, PPG_FIELDS)]]], dtype=np.float32)
    arrays = {key: np.array([_first(each) for each in fields[key]]) for key in NUMBER_FIELDS if key in fields}
    for key in fields.keys() & TEXT_FIELDS:
        arrays[key] = np.array([matlab_text(each) if isinstance(each, h5py.Dataset) else each for each in fields[key]])
    # T holds the time of each sample, counted from the start of its case.
    if "T" in arrays and len(np.unique(arrays["T"])) <= len(ppg) / 2:
        del arrays["T"]  # It starts again in each segment.
    renamed = {"T": "start_s", "CaseID": "record"}
    arrays = {renamed.get(key, key): array for key, array in arrays.items()}
    pressures = find_pressures(arrays, options)
    if pressures is None and options.labelled:
        raise UserError(f"its segments have no SegSBP and SegDBP; found: {', '.join(keys)}")
    yield from read_rows(name, arrays, ppg, 0, (), options.settle_rate(USUAL_RATE), pressures, options)


def _first(value: Any) -> float:
    """NaN for an empty value, which MATLAB 7.3 stores as its shape."""
    empty = not np.size(value) or getattr(value, "attrs", {}).get("MATLAB_empty")
    return np.nan if empty else float(np.ravel(value)[0])
