"""Which windows can be trusted, and the pressures that a stretch of arterial waveform shows."""

from collections import Counter

import numpy as np
from scipy.signal import find_peaks

from lightning_app.errors import UserError

GAP = "gap in the PPG"
FLAT = "flat PPG"
CLIPPED = "clipped PPG"
NO_REFERENCE = "no reference pressure"
PRESSURE_GAP = "gap in the pressure"
NO_BEATS = "no beats in the pressure"
IMPOSSIBLE = "impossible pressure"
NOISE = "no pulse: noise"
DRIFT = "no pulse: drift"
HUM = "no pulse: mains hum"
ECG = "no pulse: an ECG"
HEART_RATE = "impossible heart rate"
MOVEMENT = "movement"
NO_PULSE = (NOISE, DRIFT, HUM, ECG, HEART_RATE, MOVEMENT)
# The cache stores positions in this tuple, so add to its end.
REASONS = ("", GAP, FLAT, CLIPPED, NO_REFERENCE, PRESSURE_GAP, NO_BEATS, IMPOSSIBLE, *NO_PULSE)

DROPOUT_SAMPLES, DROPOUT_SECONDS = 3, 0.05  # A run of missing samples within either limit is interpolated.
FLAT_SECONDS = 0.5
CLIPPED_SHARE = 0.15
SBP_RANGE = (50, 260)
DBP_RANGE = (20, 160)
WAVE_RANGE = (10, 300)
LEAST_PULSE_PRESSURE = 10
STRETCH_SECONDS = 5


def without_dropouts(samples: np.ndarray, rate: float) -> np.ndarray:
    """With short runs of missing samples interpolated. Longer ones stay, as gaps."""
    missing = ~np.isfinite(samples)
    if missing.all() or not missing.any():
        return samples
    runs = np.cumsum(~missing)  # The samples of one run have the same number of known ones before them.
    is_gap = np.bincount(runs, missing)[runs] > max(DROPOUT_SAMPLES, DROPOUT_SECONDS * rate)
    return np.where(missing & is_gap, np.nan, bridge(samples))


def bridge(ppg: np.ndarray) -> np.ndarray:
    """With straight lines in place of all missing samples, so that filters do not spread NaN."""
    known = np.isfinite(ppg)
    if not known.any():
        return np.zeros(len(ppg))
    return ppg if known.all() else np.interp(np.arange(len(ppg)), np.flatnonzero(known), ppg[known])


def _has_flat_stretch(samples: np.ndarray, rate: float) -> bool:
    changes = np.flatnonzero(np.diff(samples))
    longest = np.diff(changes, prepend=-1, append=len(samples) - 1).max()
    return bool(longest >= min(FLAT_SECONDS * rate, len(samples)))


def ppg_fault(ppg: np.ndarray, rate: float) -> str:
    """Why a window of raw PPG is unusable, or "". Filtering would hide these faults, so look before it."""
    if not np.isfinite(ppg).all():
        return GAP
    if _has_flat_stretch(ppg, rate):
        return FLAT
    if max(np.mean(ppg == ppg.max()), np.mean(ppg == ppg.min())) > CLIPPED_SHARE:
        return CLIPPED
    return ""


def reading_faults(pressures: np.ndarray) -> np.ndarray:
    """For each (SBP, DBP) row, why it is unusable, or ""."""
    sbp, dbp = pressures.T
    possible = (sbp >= SBP_RANGE[0]) & (sbp <= SBP_RANGE[1]) & (dbp >= DBP_RANGE[0]) & (dbp <= DBP_RANGE[1])
    possible &= sbp >= dbp + LEAST_PULSE_PRESSURE
    return np.select([np.isnan(pressures).any(axis=1), ~possible], [NO_REFERENCE, IMPOSSIBLE], "").astype(object)


def check_scale(abp: np.ndarray, name: str) -> None:
    """Refuse a waveform whose values cannot be arterial pressure in mmHg."""
    known = abp[np.isfinite(abp)]
    if len(known):
        low, high = np.percentile(known, [5, 95])
        if high < 40 or low > 400:
            raise UserError(
                f"its channel {name} runs from {low:.4g} to {high:.4g}: it is not in mmHg (1 kPa = 7.5 mmHg), it is no "
                "arterial pressure, or the sensor failed"
            )


def check_arterial(samples: np.ndarray, rate: float, name: str) -> None:
    """Refuse a channel in which no stretch shows beats between possible pressures."""
    check_scale(samples, name)
    length = round(STRETCH_SECONDS * rate)
    faults: Counter[str] = Counter()
    for first in range(0, len(samples) - length + 1, max(1, length // 2)):
        *pressures, fault = beat_pressures(without_dropouts(samples[first : first + length], rate), rate)
        if not (fault := fault or reading_faults(np.array([pressures]))[0]):
            return
        faults[fault] += 1
    if faults:
        raise UserError(f"its channel {name} shows no arterial pressure ({faults.most_common(1)[0][0]})")


def beat_pressures(abp: np.ndarray, rate: float) -> tuple[float, float, str]:
    """The medians of the beats' peaks (SBP) and of the troughs between them (DBP), or NaN and the reason."""
    if not np.isfinite(abp).all():
        return np.nan, np.nan, PRESSURE_GAP
    if abp.min() < WAVE_RANGE[0] or abp.max() > WAVE_RANGE[1]:
        return np.nan, np.nan, IMPOSSIBLE
    # A dicrotic wave rises by much less than the pulse does, and no heart beats above 220 a minute.
    low, high = np.percentile(abp, [5, 95])
    peaks, _ = find_peaks(abp, prominence=max(0.4 * (high - low), 5), distance=max(1, rate * 60 / 220))
    if len(peaks) < max(2, len(abp) / rate / 3) or _has_flat_stretch(abp, rate):
        return np.nan, np.nan, NO_BEATS
    troughs = np.minimum.reduceat(abp, peaks)[:-1]
    return float(np.median(abp[peaks])), float(np.median(troughs)), ""
