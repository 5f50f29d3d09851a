"""From a raw pulse waveform to the network's inputs: resample, band-pass, cut windows, normalise."""

import hashlib
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.signal import butter, resample_poly, sosfiltfilt

from lightning_app.blood_pressure import quality
from lightning_app.blood_pressure.recordings import Recording, WindowRows
from lightning_app.errors import UserError

RATE_RANGE = (10, 50_000)


@dataclass(frozen=True)
class Preparation:
    """How a waveform becomes inputs. A checkpoint stores this, so that prediction repeats what training did.

    Attributes:
        rate: Samples a second after resampling.
        window_seconds: The length of a window.
        step_seconds: From one window's start to the next. None: one window's length.
        low_hz: The band-pass's lower edge.
        high_hz: The band-pass's upper edge.
        derivatives: How many derivatives follow the waveform as further channels.
        mean: The mean that each window's waveform is given.
        sd: The deviation that it is given. These differ from 0 and 1 only to match a ready-made table.
        tables_unchanged: Ready-made windows skip all of this but the derivatives.
        cuff_seconds: A cuff reading with a time labels the windows whose middle is at most this far from it.
    """

    rate: float = 125.0
    window_seconds: float = 7.0
    step_seconds: float | None = None
    low_hz: float = 0.5
    high_hz: float = 8.0
    derivatives: int = 0
    mean: float = 0.0
    sd: float = 1.0
    tables_unchanged: bool = False
    cuff_seconds: float = 60.0

    def __post_init__(self) -> None:
        if self.derivatives not in (0, 1, 2):
            raise UserError(f"derivatives is {self.derivatives}; it must be 0, 1 or 2.")
        if not 0 < self.window_seconds < np.inf or self.samples < 8:
            raise UserError(f"window_seconds is {self.window_seconds}; a window needs at least 8 samples.")
        if self.step_seconds is not None and not self.step_seconds * self.rate >= 1:
            raise UserError(f"step_seconds is {self.step_seconds}; it must be at least one sample.")
        if not 0 < self.low_hz < self.high_hz < self.rate / 2:
            raise UserError(
                f"band is {self.low_hz} to {self.high_hz} Hz; it must lie between 0 and {self.rate / 2} Hz."
            )

    @property
    def samples(self) -> int:
        return int(self.window_seconds * self.rate + 1e-6)

    @property
    def channels(self) -> int:
        return 1 + self.derivatives


@dataclass
class Windows:
    """Prepared windows. ``inputs`` has a row for each usable one, the other arrays for every one."""

    inputs: np.ndarray
    start_s: np.ndarray
    pressures: np.ndarray
    digest: np.ndarray
    rejected: np.ndarray


def prepare_signal(
    ppg: ArrayLike, rate: float, preparation: Preparation | None = None
) -> tuple[np.ndarray, pd.DataFrame]:
    """Prepare a raw waveform that has no reference pressure.

    Returns:
        The usable windows as float32 (windows, channels, time), and a table of all windows with ``start_s`` and
        ``rejected``: the reason, or "" where the window is usable.
    """
    samples = np.atleast_1d(np.asarray(ppg, dtype=float).squeeze())
    if samples.ndim != 1:
        raise UserError(f"The PPG has shape {samples.shape}. Give one channel, as a one-dimensional array.")
    try:
        windows = prepare_recording(Recording("", samples, rate), preparation or Preparation(), labelled=False)
    except UserError as error:
        raise UserError(f"The recording cannot be used: {error}.") from None
    return windows.inputs, pd.DataFrame({"start_s": windows.start_s, "rejected": windows.rejected})


def prepare_recording(recording: Recording, preparation: Preparation, labelled: bool = True) -> Windows:
    """Cut a recording into windows. If ``labelled``, each gets its reference pressures or is rejected."""
    ppg, rate = recording.ppg, recording.rate
    if not RATE_RANGE[0] <= rate <= RATE_RANGE[1]:
        raise UserError(f"its rate is {rate:g} Hz; a pulse waveform needs {RATE_RANGE[0]} to {RATE_RANGE[1]} Hz")
    waves, start_s = _cut(recording, preparation)
    length = round(preparation.samples / preparation.rate * rate)
    spans = [slice(start, start + length) for start in np.round(start_s * rate).astype(int)]
    rejected = np.array([quality.ppg_fault(ppg[span], rate) for span in spans], dtype=object)
    pressures = np.full((len(spans), 2), np.nan)
    if labelled:
        pressures, faults = _references(recording, spans, preparation)
        rejected = np.where(rejected == "", faults, rejected)
    inputs = _with_derivatives(_standardise(waves[rejected == ""]) * preparation.sd + preparation.mean, preparation)
    return Windows(inputs, start_s, pressures, np.array([digest(ppg[span]) for span in spans]), rejected)


def pass_through(rows: WindowRows, preparation: Preparation, labelled: bool = True) -> Windows:
    """Take ready-made windows as they are, but for those that no network could learn from."""
    faults = quality.reading_faults(rows.pressures) if labelled else np.full(len(rows.ppg), "", dtype=object)
    faults[rows.ppg.min(axis=1) == rows.ppg.max(axis=1)] = quality.FLAT
    faults[~np.isfinite(rows.ppg).all(axis=1)] = quality.GAP
    inputs = _with_derivatives(rows.ppg[faults == ""], preparation)
    return Windows(inputs, rows.start_s, rows.pressures, np.array([digest(row) for row in rows.ppg]), faults)


def digest(samples: np.ndarray) -> int:
    """A 64-bit hash of raw samples, by which identical signals are found."""
    hashed = hashlib.sha256(samples.astype("<f4").tobytes()).digest()
    return int.from_bytes(hashed[:8], "little", signed=True)


def _cut(recording: Recording, preparation: Preparation) -> tuple[np.ndarray, np.ndarray]:
    """The filtered windows and their starts in seconds."""
    block = recording.block or max(1, len(recording.ppg))
    step = round(preparation.step_seconds * preparation.rate) if preparation.step_seconds else preparation.samples
    waves, starts = [], []
    for first in range(0, len(recording.ppg), block):
        piece = recording.ppg[first : first + block]
        if round(len(piece) / recording.rate * preparation.rate) < preparation.samples:
            continue
        wave = _filter(piece, recording.rate, preparation)
        waves.append(np.lib.stride_tricks.sliding_window_view(wave, preparation.samples)[::step])
        starts.append(first / recording.rate + np.arange(len(waves[-1])) * step / preparation.rate)
    if not waves:
        seconds = min(block, len(recording.ppg)) / recording.rate
        what = f"it is spliced every {seconds:.3g} s" if block < len(recording.ppg) else f"it lasts {seconds:.3g} s"
        raise UserError(
            f"{what}, shorter than a window of {preparation.window_seconds:g} s. "
            "Give a longer recording, or train with a smaller --data.window_seconds"
        )
    return np.concatenate(waves), np.concatenate(starts)


@cache
def _butterworth(hz: float, kind: str, rate: float) -> np.ndarray:
    return butter(4, hz, kind, fs=rate, output="sos")


def _filter(ppg: np.ndarray, rate: float, preparation: Preparation) -> np.ndarray:
    length = round(len(ppg) / rate * preparation.rate)
    known = np.isfinite(ppg)
    if not known.any():
        return np.zeros(length)
    if not known.all():
        # Bridged only so that the filters do not spread NaN: the windows that hold a gap are rejected.
        ppg = np.interp(np.arange(len(ppg)), np.flatnonzero(known), ppg[known])
    ratio = Fraction(preparation.rate / rate).limit_denominator(2000)
    # Without its offset, which upsampling would turn into a ripple.
    wave = resample_poly(ppg - ppg.mean(), ratio.numerator, ratio.denominator, padtype="line")
    if abs(len(wave) - length) > 1 or len(wave) < length:
        # The fraction only approximates an odd rate, and over hours the windows would drift from their labels.
        wave = np.interp(np.arange(length) * float(ratio) * rate / preparation.rate, np.arange(len(wave)), wave)
    # Two filters, because the ends need different padding: odd keeps the slope, even keeps the baseline.
    padding = min(length - 1, round(3 * preparation.rate / preparation.low_hz))
    low_pass = _butterworth(preparation.high_hz, "lowpass", preparation.rate)
    high_pass = _butterworth(preparation.low_hz, "highpass", preparation.rate)
    wave = sosfiltfilt(low_pass, wave[:length], padtype="odd", padlen=padding)
    return sosfiltfilt(high_pass, wave, padtype="even", padlen=padding)


def _standardise(waves: np.ndarray) -> np.ndarray:
    centred = waves - waves.mean(axis=1, keepdims=True)
    return centred / np.maximum(centred.std(axis=1, keepdims=True), np.finfo(np.float32).tiny)


def _with_derivatives(waves: np.ndarray, preparation: Preparation) -> np.ndarray:
    channels = [waves]
    for _ in range(preparation.derivatives):
        channels.append(_standardise(np.gradient(channels[-1], axis=1)))
    return np.stack(channels, axis=1, dtype=np.float32)


def _references(recording: Recording, spans: list[slice], preparation: Preparation) -> tuple[np.ndarray, np.ndarray]:
    """(SBP, DBP) for each span of samples, and why it has none."""
    if recording.abp is not None:
        _check_waveform(recording.abp)
        beats = [quality.beat_pressures(recording.abp[span], recording.rate) for span in spans]
        pressures = np.array([beat[:2] for beat in beats])
        faults = np.array([beat[2] for beat in beats], dtype=object)
        return pressures, np.where(faults == "", quality.reading_faults(pressures), faults)
    if recording.cuff is None:
        found = f"; found: {', '.join(recording.channels)}" if recording.channels else ""
        raise UserError(
            f"it has no reference pressure: no ABP channel{found}. Name one with --data.abp_channel, or give the "
            "record's sbp and dbp in a label table"
        )
    times, readings = recording.cuff[:, 0], recording.cuff[:, 1:]
    pressures = np.full((len(spans), 2), np.nan)
    timed = np.isfinite(times)
    if not timed.all():
        untimed = readings[~timed]
        possible = untimed[quality.reading_faults(untimed) == ""]
        pressures[:] = (possible if len(possible) else untimed).mean(axis=0)
    if timed.any():
        times, readings = times[timed], readings[timed]
        for row, span in enumerate(spans):
            distances = np.abs(times - (span.start + span.stop) / 2 / recording.rate)
            if distances.min() <= preparation.cuff_seconds:
                pressures[row] = readings[distances.argmin()]
    return pressures, quality.reading_faults(pressures)


def _check_waveform(abp: np.ndarray) -> None:
    known = abp[np.isfinite(abp)]
    if len(known):
        low, high = np.percentile(known, [5, 95])
        if high < 40 or low > 400:
            raise UserError(
                f"its pressure runs from {low:.3g} to {high:.3g}: it is not in mmHg, or the sensor failed. "
                "Convert it (1 kPa = 7.5 mmHg)"
            )
