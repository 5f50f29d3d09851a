"""A simulated cohort, to try the whole path without any data. It says nothing about real people.

Pressure shapes the pulse, as it is thought to in life: with higher SBP the reflected wave comes sooner and stronger,
and with higher DBP the heart beats faster and the pulse decays more slowly. Each person's pressure also has an offset
that the waveform does not show, so a model that has seen a person does better than one that has not.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_app.blood_pressure.recordings import Recording

OFFSET_SD = (6.0, 4.0)  # mmHg, SBP and DBP


def simulate_recording(subject: int = 0, seconds: float = 140.0, rate: float = 125.0, seed: int = 0) -> Recording:
    """One person's raw PPG and arterial pressure. The same ``subject`` and ``seed`` give the same person."""
    random = np.random.default_rng([seed, subject])
    age = random.uniform(20, 80)
    level = 120 + 0.25 * (age - 50) + 14 * np.clip(random.normal(), -2, 2.5)
    diastolic_level = 72 + 0.35 * (level - 120) + 5 * np.clip(random.normal(), -2, 2)
    offset = np.clip(random.normal(size=2), -2, 2) * OFFSET_SD
    resting_pulse, width = random.normal(70, 4), random.uniform(0.06, 0.09)
    person = {"age": float(round(age)), "sex": float(random.integers(2))}

    time = np.arange(round(seconds * rate)) / rate

    def drift(*periods: float) -> np.ndarray:
        return sum((np.sin(2 * np.pi * (time / period + random.random())) for period in periods), np.zeros(len(time)))

    shared = drift(47, 113)
    sbp = level + 5 * shared + 2 * drift(71)
    dbp = diastolic_level + 2.5 * shared + 1.5 * drift(59)
    pulse = resting_pulse + 0.9 * (dbp - 72) + 1.5 * drift(4.1)
    phase = (random.random() + np.cumsum(pulse / 60) / rate) % 1

    def bump(centre: np.ndarray | float, spread: float) -> np.ndarray:
        return np.exp((np.cos(2 * np.pi * (phase - centre)) - 1) / (2 * np.pi * spread) ** 2)

    stiffness = np.tanh((sbp - 120) / 50)
    ppg = bump(0.2, width) + (0.45 + 0.3 * stiffness) * bump(0.47 - 0.1 * stiffness, 0.08)
    ppg += (0.2 + 0.005 * (dbp - 72)) * bump(0.68, 0.12)
    ppg += 0.15 * drift(4.1, 23) + 0.02 * random.normal(size=len(time))

    shape = np.interp(phase, [0, 0.14, 0.36, 0.42, 1], [0, 1, 0.45, 0.52, 0])
    trough = dbp + offset[1]
    abp = trough + np.maximum(sbp + offset[0] - trough, 20) * shape
    name = f"simulated_{subject:03d}"
    return Recording(name, 2000 + 400 * ppg, rate, abp=abp, subject=name, person=person)


def simulate_cohort(subjects: int = 60, seconds: float = 140.0, rate: float = 125.0, seed: int = 0) -> list[Recording]:
    """One recording for each of ``subjects`` people."""
    return [simulate_recording(subject, seconds, rate, seed) for subject in range(subjects)]


def write_cohort(folder: str | os.PathLike[str], recordings: list[Recording]) -> Path:
    """Save recordings as a researcher might: one CSV file each (time_s, ppg, abp), and ``subjects.csv``."""
    target = Path(folder)
    target.mkdir(parents=True, exist_ok=True)
    for recording in recordings:
        time = np.arange(len(recording.ppg)) / recording.rate
        signals = pd.DataFrame({"time_s": time, "ppg": recording.ppg, "abp": recording.abp})
        signals.to_csv(target / f"{recording.name}.csv", index=False, float_format="%.5f")
    people = pd.DataFrame([{"record": each.name, "subject": each.subject, **each.person} for each in recordings])
    if "sex" in people:
        people["sex"] = people["sex"].map({1: "M", 0: "F"})
    people.to_csv(target / "subjects.csv", index=False)
    return target
