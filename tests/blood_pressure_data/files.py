"""Small data files, built from simulated people."""

import h5py
import numpy as np
import pandas as pd

from lightning_app.blood_pressure.simulation import simulate_recording


def signals(subject=0, seconds=15, rate=125):
    recording = simulate_recording(subject, seconds, rate)
    return pd.DataFrame({"time": np.arange(len(recording.ppg)) / rate, "ppg": recording.ppg, "abp": recording.abp})


def window_arrays(rows=24, samples=875, seed=0):
    random = np.random.default_rng(seed)
    return {
        "ppg": random.normal(size=(rows, samples)).astype(np.float32),
        "label": random.uniform([100, 60], [160, 85], (rows, 2)).astype(np.float32),
        "subject_idx": np.arange(rows, dtype=float)[:, None] // 4,
    }


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def matlab_cells(file, values):
    """Stores values as MATLAB 7.3 stores a cell array's, and returns their references."""
    group = file.require_group("#refs#")
    references = [group.create_dataset(str(len(group)), data=value).ref for value in values]
    return np.array(references, dtype=h5py.ref_dtype)
