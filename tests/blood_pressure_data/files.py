"""Small data files, built from simulated people."""

import h5py
import numpy as np
import pandas as pd

from lightning_app.blood_pressure.simulation import simulate_recording


def signals(subject=0, seconds=15, rate=125):
    recording = simulate_recording(subject, seconds, rate)
    return pd.DataFrame({"time": np.arange(len(recording.ppg)) / rate, "ppg": recording.ppg, "abp": recording.abp})


def window_arrays(rows=24, samples=875, seed=0, rate=125):
    random = np.random.default_rng(seed)
    ppg = simulate_recording(seed, rows * samples / rate, rate).ppg.reshape(rows, samples)
    return {
        "ppg": ((ppg - ppg.mean()) / ppg.std()).astype(np.float32),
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


def pulse_train(intervals, rate=125, seconds=28):
    """Beats at these intervals in seconds, which rise quickly and fall slowly, with a dicrotic wave."""
    since = np.maximum(np.arange(round(seconds * rate))[:, None] / rate + 3 - np.cumsum(intervals), 0)
    since /= np.sqrt(min(np.mean(intervals), 1) / 0.8)  # Systole shortens as the heart speeds up.
    return 2 * ((since / 0.075) ** 2 * np.exp(-since / 0.075) + 0.1 * np.exp(-(((since - 0.4) / 0.09) ** 2))).sum(1)


def steady_pulse(heart_rate, rate=125, seconds=28):
    ppg = pulse_train(np.full(round((seconds + 4) * heart_rate / 60), 60 / heart_rate), rate, seconds)
    return ppg / np.ptp(ppg) + 0.002 * np.random.default_rng(0).normal(size=len(ppg))
