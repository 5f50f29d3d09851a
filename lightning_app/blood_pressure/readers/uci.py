"""UCI's Cuff-Less Blood Pressure Estimation data: MATLAB 5 and 7.3 files, and their records exported as CSV."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from scipy.io import loadmat

from lightning_app.blood_pressure.readers.base import ReadOptions, Source
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError

RATE = 125.0
# Records were spliced together from blocks of 8 s, and the pressure often jumps between two.
BLOCK = 1000


def is_export(channels: list[np.ndarray]) -> bool:
    """Whether unnamed channels are UCI's: whole blocks of a PPG of a few volts, a pressure and an ECG."""
    if len(channels) != 3 or len(channels[0]) % BLOCK or not all(np.isfinite(each).any() for each in channels):
        return False
    ppg, abp, ecg = (np.nanmedian(channel) for channel in channels)
    return bool(0 <= ppg < 5 and 30 < abp < 250 and abs(ecg) < 5 and (np.diff(channels[0]) < 0).any())


def recording(name: str, channels: np.ndarray, options: ReadOptions) -> Recording:
    """A record from its PPG, ABP and ECG, either way round."""
    if channels.ndim != 2 or 3 not in channels.shape:
        raise UserError(f"it has shape {channels.shape}, but a UCI record has three channels: PPG, ABP and ECG")
    ppg, abp, _ = np.asarray(channels if len(channels) == 3 else channels.T, dtype=float)
    return Recording(name, ppg, options.settle_rate(RATE), abp=abp, block=BLOCK)


def cell_array(file: h5py.File) -> h5py.Dataset | None:
    """The references to the records of a MATLAB 7.3 file."""
    arrays = (item for item in file.values() if isinstance(item, h5py.Dataset))
    return next((array for array in arrays if h5py.check_ref_dtype(array.dtype)), None)


def read_mat(path: Path, name: str, options: ReadOptions) -> Iterator[Source]:
    """A source for each record, so that a faulty one costs only itself."""

    def read(number: int, cell: np.ndarray | h5py.Dataset) -> Iterator[Recording]:
        yield recording(f"{name}/{number}", np.asarray(cell), options)

    if h5py.is_hdf5(path):
        with h5py.File(path, "r", locking=False) as file:
            if (references := cell_array(file)) is None:
                raise UserError(f"it has no cell array of records, as UCI's files do; found: {', '.join(file)}")
            for number, reference in enumerate(references[()].ravel(), start=1):
                yield Source(f"{name}/{number}", partial(read, number, file[reference]))
        return
    variables = {key: value for key, value in loadmat(path).items() if not key.startswith("__")}
    cells = next((value for value in variables.values() if value.dtype == object), None)
    if cells is None:
        raise UserError(f"it has no cell array of records, as UCI's files do; found: {', '.join(variables)}")
    for number, cell in enumerate(cells.ravel(), start=1):
        yield Source(f"{name}/{number}", partial(read, number, cell))
