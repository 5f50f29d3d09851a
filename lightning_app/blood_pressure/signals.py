"""From a raw pulse waveform to the network's inputs: resample, band-pass, cut windows, normalise."""

import hashlib
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.signal import butter, resample_poly, sosfiltfilt

from lightning_app.blood_pressure import movement, quality
from lightning_app.blood_pressure.polarity import Orientation, Polarity, check_polarity, orient, turn_rows
from lightning_app.blood_pressure.pulse import LEAST_SECONDS, Pulses, find_pulses
from lightning_app.blood_pressure.recordings import FROM_TABLE, FROM_WAVEFORM, Recording, WindowRows
from lightning_app.console import say
from lightning_app.errors import UserError

RATE_RANGE = (10, 50_000)
CUFF_CYCLE_SECONDS = 15  # the least that a cuff takes to measure
CONTEXT_SECONDS = 4.0  # A shorter window is judged together with its surroundings, where it has any.
UNJUDGED = f"Signals shorter than {LEAST_SECONDS:g} s cannot be checked for a pulse, and were accepted unchecked."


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
    pulses: Pulses
    orientation: Orientation = field(default_factory=Orientation)
    reading: np.ndarray | int = FROM_TABLE  # What labels each window: one of two constants, or a cuff reading's hash.


def prepare_signal(
    ppg: ArrayLike,
    rate: float,
    preparation: Preparation | None = None,
    polarity: Polarity = "auto",
    check_pulse: bool = True,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Prepare a raw waveform that has no reference pressure.

    ``polarity`` and ``check_pulse`` are the data module's options of the same names.

    Returns:
        The usable windows as float32 (windows, channels, time), and a table of all windows with ``start_s``,
        ``rejected`` (the reason, or "" where the window is usable), ``heart_rate`` and ``quality``.
    """
    check_polarity(polarity)
    preparation = preparation or Preparation()
    try:
        samples, rate = np.atleast_1d(np.asarray(ppg, dtype=float).squeeze()), float(rate)
    except (TypeError, ValueError) as error:
        raise UserError(f"Give the PPG as one channel of numbers, and its rate as a number of Hz: {error}.") from None
    if samples.ndim != 1:
        raise UserError(f"The PPG has shape {samples.shape}. Give one channel, as a one-dimensional array.")
    try:
        windows = prepare_recording(Recording("", samples, rate), preparation, False, polarity, check_pulse)
    except UserError as error:
        raise UserError(f"The recording cannot be used: {error}.") from None
    if windows.orientation.remark:
        say(windows.orientation.remark.format("the recording").replace("--data.polarity", "polarity"))
    if is_unjudged(windows):
        say(UNJUDGED)
    table = pd.DataFrame({"start_s": windows.start_s, "rejected": windows.rejected})
    return windows.inputs, table.assign(heart_rate=windows.pulses.heart_rate, quality=windows.pulses.quality)


def prepare_recording(
    recording: Recording,
    preparation: Preparation,
    labelled: bool = True,
    polarity: Polarity = "auto",
    check_pulse: bool = True,
    screening: int = 2,
) -> Windows:
    """Cut a recording into windows. If ``labelled``, each gets its reference pressures or is rejected.

    The last three arguments are those of ``ReadOptions``.
    """
    if screening > 1:
        abp = None if recording.abp is None else quality.without_dropouts(recording.abp, recording.rate)
        recording = replace(recording, ppg=quality.without_dropouts(recording.ppg, recording.rate), abp=abp)
    ppg, rate = recording.ppg, recording.rate
    if not RATE_RANGE[0] <= rate <= RATE_RANGE[1]:
        raise UserError(
            f"its sampling rate is {rate:g} Hz; a pulse waveform needs {RATE_RANGE[0]} to {RATE_RANGE[1]} Hz"
        )
    waves, start_s = _cut(recording, preparation)
    length = round(preparation.samples / preparation.rate * rate)
    starts = np.round(start_s * rate).astype(int)
    spans = [slice(start, start + length) for start in starts]
    rejected = np.array([quality.ppg_fault(ppg[span], rate) for span in spans], dtype=object)
    pulses = _find_pulses(recording, starts, length, rejected, screening)
    if check_pulse:
        rejected = np.where(rejected == "", pulses.fault, rejected)
    orientation = orient(pulses, preparation.window_seconds, polarity)
    if orientation.turn:
        waves = -waves
    pressures, reading = np.full((len(spans), 2), np.nan), np.full(len(spans), FROM_WAVEFORM)
    if labelled:
        pressures, faults, reading = _references(recording, spans, preparation)
        rejected = np.where(rejected == "", faults, rejected)
    inputs = _with_derivatives(_standardise(waves[rejected == ""]) * preparation.sd + preparation.mean, preparation)
    digests = np.array([digest(ppg[span]) for span in spans])
    return Windows(inputs, start_s, pressures, digests, rejected, pulses, orientation, reading)


def judge_rows(rows: WindowRows, screening: int) -> Pulses:
    """The pulse in each ready-made window."""
    count, length = rows.ppg.shape
    pulses = find_pulses(rows.ppg.ravel(), np.arange(count) * length, length, rows.rate, _row_faults(rows))
    if screening > 1:
        movement.reject_steps(pulses)
    return pulses


def pass_through(
    rows: WindowRows, preparation: Preparation, labelled: bool, pulses: Pulses, turn: np.ndarray, check_pulse: bool
) -> Windows:
    """Take ready-made windows as they are, but reject the unusable ones, and turn over those marked in ``turn``."""
    faults = _row_faults(rows)
    if check_pulse:
        faults = np.where(faults == "", pulses.fault, faults)
    if labelled:
        faults = np.where(faults == "", quality.reading_faults(rows.pressures), faults)
    waves, turn = rows.ppg[faults == ""], turn[faults == ""]
    if turn.any():
        waves[turn] = turn_rows(waves[turn])
    digests = np.array([digest(row) for row in rows.ppg])
    return Windows(_with_derivatives(waves, preparation), rows.start_s, rows.pressures, digests, faults, pulses)


def is_unjudged(windows: Windows) -> bool:
    """Whether some usable windows were too short for the pulse check."""
    return bool(np.isnan(windows.pulses.quality[windows.rejected == ""]).any())


def digest(samples: np.ndarray) -> int:
    """A 64-bit hash of raw samples, by which identical signals are found."""
    hashed = hashlib.sha256(samples.astype("<f4").tobytes()).digest()
    return int.from_bytes(hashed[:8], "little", signed=True)


def _row_faults(rows: WindowRows) -> np.ndarray:
    gap, flat = ~np.isfinite(rows.ppg).all(axis=1), rows.ppg.min(axis=1) == rows.ppg.max(axis=1)
    return np.select([gap, flat], [quality.GAP, quality.FLAT], "").astype(object)


def _find_pulses(recording: Recording, starts: np.ndarray, length: int, faults: np.ndarray, screening: int) -> Pulses:
    judged = min(max(length, round(CONTEXT_SECONDS * recording.rate)), len(recording.ppg))
    starts = (starts - (judged - length) // 2).clip(0, len(recording.ppg) - judged)
    ppg = quality.bridge(recording.ppg)
    pulses = find_pulses(ppg, starts, judged, recording.rate, faults)
    if screening > 1:
        movement.reject_steps(pulses)
        if motion := [quality.bridge(axis) for axis in recording.motion]:
            spans = [slice(start, start + judged) for start in starts]
            movement.reject_motion(pulses, ppg, motion, spans, recording.rate)
    return pulses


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
    ppg = quality.bridge(ppg)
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


def _references(recording: Recording, spans: list[slice], preparation: Preparation) -> tuple[np.ndarray, ...]:
    """(SBP, DBP) for each span of samples, why it has none, and which reading they are."""
    reading = np.full(len(spans), FROM_WAVEFORM)
    if recording.abp is not None:
        quality.check_scale(recording.abp, "ABP")
        beats = [quality.beat_pressures(recording.abp[span], recording.rate) for span in spans]
        pressures = np.array([beat[:2] for beat in beats])
        faults = np.array([beat[2] for beat in beats], dtype=object)
        return pressures, np.where(faults == "", quality.reading_faults(pressures), faults), reading
    if recording.cuff is None:
        if recording.no_abp:
            raise UserError(f"{recording.no_abp}. Name another with --data.abp_channel, or give a label table")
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
        reading[:] = digest(pressures[0])
    if timed.any():
        times, readings = times[timed], readings[timed]
        taken = _times_taken(times, readings)
        for row, span in enumerate(spans):
            distances = np.abs(times - (span.start + span.stop) / 2 / recording.rate)
            if distances.min() <= preparation.cuff_seconds:
                pressures[row] = readings[distances.argmin()]
                reading[row] = digest(np.array([taken[distances.argmin()], *pressures[row]]))
    return pressures, quality.reading_faults(pressures), reading


def _times_taken(times: np.ndarray, readings: np.ndarray) -> np.ndarray:
    """When each reading was taken. A monitor repeats its last one in every row, faster than a cuff can measure."""
    order = np.argsort(times, kind="stable")
    is_new = np.diff(readings[order], axis=0, prepend=np.nan).any(axis=1)
    is_new |= np.diff(times[order], prepend=-np.inf) >= CUFF_CYCLE_SECONDS
    return np.maximum.accumulate(np.where(is_new, times[order], -np.inf))[np.argsort(order)]
