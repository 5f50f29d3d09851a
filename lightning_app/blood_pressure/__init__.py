"""Pulse waveforms and blood pressure, in NumPy and SciPy: readers, preparation, splits, statistics and the report."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.blood_pressure.estimates import estimate_pressures
    from lightning_app.blood_pressure.readers.discovery import read_recordings
    from lightning_app.blood_pressure.signals import Preparation, prepare_signal
    from lightning_app.blood_pressure.simulation import simulate_cohort, simulate_recording, write_cohort

__all__ = [
    "Preparation",
    "estimate_pressures",
    "prepare_signal",
    "read_recordings",
    "simulate_cohort",
    "simulate_recording",
    "write_cohort",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "estimate_pressures": "estimates",
        "read_recordings": "readers.discovery",
        **dict.fromkeys(["Preparation", "prepare_signal"], "signals"),
        **dict.fromkeys(["simulate_cohort", "simulate_recording", "write_cohort"], "simulation"),
    },
)
