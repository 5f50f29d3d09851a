"""Rejecting rhythmic movement, which repeats itself as a pulse does, by its shape and by an accelerometer."""

from collections.abc import Sequence

import numpy as np
from scipy import fft, signal

from lightning_app.blood_pressure.pulse import BAND, Pulses
from lightning_app.blood_pressure.quality import MOVEMENT

STEP_RATE = 130  # a minute, from which on a wave may be a runner's steps
LEAST_FORM = 0.3  # A sine has 0, and the fast pulses of patients have about 0.9.
MOST_SLOWER = 0.1  # of the power. More is taken for the real pulse, beneath the steps.
STILL = 0.02  # of gravity. The heartbeat itself shakes a resting limb by less.
EXPLAINED = 0.25  # the share of the wave's variance that the accelerometer may explain


def reject_steps(pulses: Pulses) -> None:
    """Reject fast waves that cover a slower rhythm, or lack a pulse's form.

    That is a steep rise, and peaks that are not broader than the troughs. The steeper flank counts as the rise, so the
    polarity does not matter.
    """
    form = np.abs(pulses.skew) + np.sign(pulses.skew) * pulses.peakedness
    pulses.reject((pulses.heart_rate >= STEP_RATE) & ((form < LEAST_FORM) | (pulses.slower > MOST_SLOWER)), MOVEMENT)


def reject_motion(
    pulses: Pulses, ppg: np.ndarray, motion: Sequence[np.ndarray], spans: list[slice], rate: float
) -> None:
    """Reject the windows in which the PPG follows the axes of ``motion``, whatever their unit."""
    follows = np.zeros(len(spans), bool)
    for row in np.flatnonzero(np.isfinite(pulses.heart_rate)):
        axes = np.array([axis[spans[row]] for axis in motion])
        follows[row] = _explained(ppg[spans[row]], axes, rate) > EXPLAINED
    pulses.reject(follows, MOVEMENT)


def _explained(ppg: np.ndarray, axes: np.ndarray, rate: float) -> float:
    """The share of the pulse's band that the axes explain beyond chance, each with a gain and a phase of its own."""
    if np.linalg.norm(axes.std(axis=1)) <= STILL * np.linalg.norm(axes.mean(axis=1)):
        return 0.0
    hz = fft.rfftfreq(len(ppg), 1 / rate)
    spectra = fft.rfft(signal.detrend(np.vstack([ppg, axes])))[:, (hz >= BAND[0]) & (hz <= BAND[1])]
    wave, causes = spectra[0], spectra[1:].T
    if len(wave) <= 2 * len(axes):
        return 0.0
    left = wave - causes @ np.linalg.lstsq(causes, wave, rcond=None)[0]
    return float(1 - (np.linalg.norm(left) / np.linalg.norm(wave)) ** 2 * len(wave) / (len(wave) - len(axes)))
