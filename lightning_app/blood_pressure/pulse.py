"""Whether a window holds a plausible pulse, and its heart rate and quality.

A pulse either repeats itself, or consists of beats that look alike however irregularly they come. Windows are judged
through fixed filters, so that the verdict does not depend on the network's preparation, nor on the polarity.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d
from scipy.signal import find_peaks

from lightning_app.blood_pressure.quality import DRIFT, ECG, HEART_RATE, HUM, NOISE

HEART_RATE_RANGE = (30, 220)  # beats a minute
LEAST_SECONDS = 2.0  # A shorter stretch may not hold two beats.
RATE = 100  # Hz, at which windows are judged
BAND = (0.5, 8.0)  # Hz, of a pulse
QRS_HZ = 30.0  # An ECG's spikes reach this far.
SMOOTH = 0.1  # The roughness below which a wave holds neither spikes nor broad-band noise.
FILTERED = 0.01  # The roughness below which a wave has no detail at all.
MAINS_HZ = (50, 60)
INNER = slice(RATE // 10, -RATE // 10)  # At its ends a window holds the filters' and the sensor's settling.
SAMPLES_AT_ONCE = 1 << 18


@dataclass
class Pulses:
    """What was found in some windows. Every array has an entry for each.

    Attributes:
        fault: Why the window holds no pulse, or "" if it does or was not judged.
        heart_rate: In beats a minute. NaN where there is no pulse.
        quality: The mean correlation of each beat with the others, from 0 to 1. It is 0 where there is no pulse.
        skew: Of the slope: positive where the wave rises faster than it falls. NaN where there is no pulse.
        peakedness: The skew of the wave itself: positive where its peaks are narrower than its troughs.
        slower: The share of a regular wave's power that lies in slower rhythms, of 48 a minute or more.
    """

    fault: np.ndarray
    heart_rate: np.ndarray
    quality: np.ndarray
    skew: np.ndarray
    peakedness: np.ndarray
    slower: np.ndarray

    @classmethod
    def unknown(cls, count: int) -> Self:
        return cls(np.full(count, "", dtype=object), *np.full((5, count), np.nan))

    def __getitem__(self, rows: slice | np.ndarray) -> "Pulses":
        return Pulses(*(values[rows] for values in vars(self).values()))

    def reject(self, rows: np.ndarray, fault: str) -> None:
        self.fault[rows], self.quality[rows] = fault, 0
        self.heart_rate[rows] = self.skew[rows] = np.nan


def find_pulses(ppg: np.ndarray, starts: np.ndarray, length: int, rate: float, faults: np.ndarray) -> Pulses:
    """Judge the stretches of ``length`` raw samples that begin at ``starts``, but for those with known ``faults``."""
    found, sound = Pulses.unknown(len(starts)), np.flatnonzero(faults == "")
    found.quality[faults != ""] = 0
    if length < LEAST_SECONDS * rate - 0.5:
        return found
    at_once, rough = max(1, SAMPLES_AT_ONCE // length), np.zeros(len(starts), bool)
    forms = np.full((len(starts), 4), np.nan)
    for first in range(0, len(sound), at_once):
        some = sound[first : first + at_once]
        windows = _Bands(ppg[starts[some, None] + np.arange(length)].astype(float), rate)
        rough[some] = windows.roughness > SMOOTH
        forms[some], found.peakedness[some] = windows.form, windows.peakedness
        for row, at in enumerate(some):
            found.fault[at], found.heart_rate[at], found.quality[at] = _judge(windows, row)
            found.skew[at] = np.nan if found.fault[at] else windows.skew[row]
        found.slower[some] = windows.share_below(found.heart_rate[some] / 60)
    if np.sum(found.fault == ECG) > len(sound) / 2:
        # This channel is an ECG, and so are its windows in which movement or broad complexes hide the spikes.
        found.reject(rough, ECG)
    seconds = min(np.ptp(starts) + length, len(sound) * length) / rate if len(sound) else 0  # Windows may overlap.
    if seconds and _is_formless(np.median(forms[sound], axis=0), seconds):
        # This channel is smooth noise, and so are its windows that chance has given a little form.
        regularity, skew, peakedness, _ = np.abs(forms.T)
        found.reject((found.fault == "") & (regularity < 0.85) & (skew < 0.8) & (peakedness < 1), NOISE)
    return found


def _is_formless(form: np.ndarray, seconds: float) -> bool:
    """Whether a wave does not repeat, and looks the same backwards and upside down, as filtered noise does.

    The rises of such noise look as alike as beats, but an irregular pulse has a steeper flank, narrower peaks,
    or beats of one height, which give a kurtosis near a sine's 1.5.
    """
    (regularity, skew, peakedness, kurtosis), chance = form, 1 / np.sqrt(seconds)
    return (
        regularity < 0.72
        and kurtosis > 1.75
        and abs(skew) < min(0.35, 0.05 + 1.3 * chance)
        and abs(peakedness) < min(0.5, 0.05 + 2.5 * chance)
    )


class _Bands:
    """Windows split by frequency, with a row for each.

    Attributes:
        power: The raw spectrum at ``hz``, as shares of the variance.
        has_band: Whether anything worth judging lies in the pulse's band.
        wave: The pulse's band, at ``RATE``. ``wide`` reaches up to ``QRS_HZ``, and ``fast`` is their difference.
        roughness: The deviation of ``fast`` over that of ``wave``.
        skew: Of the wave's ``slope``. ``peakedness`` is the wave's own skew.
        period: The lag at which wave and slope repeat themselves. ``regularity`` is their correlation there.
        form: The regularity, skew, peakedness and the wave's kurtosis, side by side.
    """

    def __init__(self, raw: np.ndarray, rate: float) -> None:
        self.raw_rate, self.seconds = rate, raw.shape[1] / rate
        raw = _unit_length(raw - raw.mean(axis=1, keepdims=True))
        line = np.linspace(-1, 1, raw.shape[1])
        raw -= np.outer(raw @ line / (line @ line), line)
        # Tapered, so that a strong drift or hum does not leak into the pulse's band.
        self.hz = fft.rfftfreq(raw.shape[1], 1 / rate)
        taper = _unit_length(np.hanning(raw.shape[1])[None])
        self.power = 2 * np.abs(fft.rfft(raw * taper)) ** 2
        in_band, below = (self.hz >= BAND[0]) & (self.hz <= BAND[1]), self.hz < BAND[0]
        slope_power = self.power * self.hz**2
        self.has_band = self.power[:, in_band].sum(axis=1) > 1e-3
        self.has_band &= slope_power[:, in_band].sum(axis=1) > 0.5 * slope_power[:, below].sum(axis=1)

        # The cosine transform filters and resamples at once. The gains are those of zero-phase Butterworth filters.
        hz, length = np.arange(raw.shape[1]) / 2 / self.seconds, round(self.seconds * RATE)
        cosines = fft.dct(raw, norm="forward") * hz**4 / (hz**4 + BAND[0] ** 4)
        self.wave, self.wide = (
            fft.idct(cosines / (1 + (hz / edge) ** 8), n=length, norm="forward") for edge in (BAND[1], QRS_HZ)
        )
        self.fast = (self.wide - self.wave)[:, INNER]
        self.roughness = self.fast.std(axis=1) / np.maximum(self.wave.std(axis=1), 1e-100)
        self.slope = np.gradient(self.wave, axis=1)
        self.skew, self.peakedness = _skew(self.slope[:, INNER]), _skew(self.wave)
        repetition = (_autocorrelation(self.wave) + _autocorrelation(self.slope)) / 2
        self.period, self.regularity = zip(*map(_period, repetition), strict=True)
        kurtosis = np.square(np.square(_unit_length(self.wave))).sum(axis=1) * length
        self.form = np.column_stack([self.regularity, self.skew, self.peakedness, kurtosis])
        # How skewed or regular noise is by chance falls with the root of its length.
        self.chance = 1 / np.sqrt(min(self.seconds, 10))

    def share_below(self, beat_hz: np.ndarray) -> np.ndarray:
        """``Pulses.slower``. Breathing lies below 0.8 Hz, and the taper spreads the beats' line by 0.45 Hz."""
        power = self.power * ((self.hz >= 0.8) & (self.hz <= BAND[1]))
        below = (power * (self.hz < beat_hz[:, None] - 0.45)).sum(axis=1)
        return np.where(np.array(self.regularity) > 0.6, below / np.maximum(power.sum(axis=1), 1e-100), 0)


def _judge(windows: _Bands, row: int) -> tuple[str, float, float]:
    """The fault, heart rate and quality of one window."""
    period, regularity = windows.period[row], windows.regularity[row]
    skew, peakedness, chance = windows.skew[row], windows.peakedness[row], windows.chance
    # The steeper flank is the upstroke, unless an artefact has skewed the slope the other way.
    for sign in (np.copysign(1, skew), -np.copysign(1, skew)) if windows.has_band[row] else ():
        slope = sign * windows.slope[row]
        beats = _upstrokes(slope, period, regularity)
        if len(beats) < 2:
            continue
        intervals = np.diff(beats)
        interval = _median(intervals)
        if fault := _too_sharp(windows, row, _around(beats, 0.6 * interval, 0.6 * interval)):
            return _what_else(windows, row, fault), np.nan, 0.0
        around = _around(beats, min(0.3 * interval, 0.25 * RATE), min(0.6 * interval, 0.5 * RATE))
        likenesses = (_likeness(slope, around) + _likeness(windows.wave[row], around)) / 2
        likeness = _median(likenesses)
        # Noise is neither regular nor skewed, and its rises look less alike than beats do.
        if not (
            likeness > 0.88 + 0.13 * chance
            or (likeness > 0.85 and max(abs(skew), abs(peakedness)) > chance)
            or (likeness > 0.65 and sign * skew > 1.5 * chance and windows.roughness[row] < SMOOTH)
            or (likeness > 0.65 and regularity > 0.38 + 0.6 * chance)
        ):
            continue
        # Movement can take a real pulse's form away too, but it leaves the sensor's faster detail.
        if windows.roughness[row] < FILTERED and _is_formless(windows.form[row], windows.seconds):
            continue
        # A beat too weak to be found leaves an interval twice as long.
        heart_rate = 60 * RATE / intervals[intervals < 1.75 * interval].mean()
        if not HEART_RATE_RANGE[0] <= round(heart_rate) <= HEART_RATE_RANGE[1]:
            return _what_else(windows, row, HEART_RATE), np.nan, 0.0
        return "", heart_rate, float(np.clip(likenesses.mean(), 0, 1))
    slow = windows.has_band[row] and regularity > 0.8 and period > 60 * RATE / HEART_RATE_RANGE[0]
    return _what_else(windows, row, HEART_RATE if slow else NOISE), np.nan, 0.0


def _period(repetition: np.ndarray) -> tuple[int, float]:
    """The lag in samples at which a window repeats itself, and how closely."""
    lags, _ = find_peaks(repetition, prominence=0.2)
    if not len(lags):
        return 0, 0.0
    best = repetition[lags].max()
    return int(lags[np.argmax(repetition[lags] >= 0.8 * best)]), float(best)  # The first: its multiples fit too.


def _upstrokes(slope: np.ndarray, period: int, regularity: float) -> np.ndarray:
    """Where each beat rises fastest. A dicrotic wave follows its beat closely, and rises more slowly."""
    distance = min(0.6 * period, 0.45 * RATE) if regularity > 0.6 and period < 1.5 * RATE else 0.28 * RATE
    pieces = max(1, len(slope) // (2 * RATE))
    usual = _median(np.maximum.reduceat(slope, np.arange(pieces) * len(slope) // pieces))
    beats, _ = find_peaks(slope, height=0.35 * usual, distance=max(distance, 1))
    reach, least = (0.6 * period, 0.65) if regularity > 0.8 else (0.4 * RATE, 0.5)
    steepest = maximum_filter1d(slope, 2 * int(reach) + 1)
    return beats[slope[beats] >= least * np.minimum(steepest[beats], 1.2 * usual)]


def _around(beats: np.ndarray, before: float, after: float) -> np.ndarray:
    """A row of positions for each beat. Some may lie outside the window."""
    return beats[:, None] + np.arange(-int(before) - 1, int(after) + 1)


def _likeness(wave: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Each beat's correlation with the mean of the others, over those of its samples that lie inside the window."""
    inside = (around >= 0) & (around < len(wave))
    beats = wave.take(around, mode="clip") * inside
    beats = _unit_length((beats - beats.sum(axis=1, keepdims=True) / inside.sum(axis=1, keepdims=True)) * inside)
    return (beats * _unit_length((beats.sum(axis=0) - beats) * inside)).sum(axis=1)


def _too_sharp(windows: _Bands, row: int, around: np.ndarray) -> str:
    """The fault of beats that change faster than blood volume can: an ECG's spikes, or steps. Otherwise ""."""
    fast, roughness = np.square(windows.fast[row]), windows.roughness[row]
    if roughness < SMOOTH:
        return ""
    # Noise and hum are spread evenly over time, with a kurtosis of 3 and 1.5. So are the spikes of a fast or paced
    # heart, but those are the same in every beat.
    kurtosis = np.mean(fast * fast) / fast.mean() ** 2
    if kurtosis < 3 + 2.5 * windows.chance and not (
        kurtosis > 2 and roughness > 0.7 and _median(_likeness(windows.fast[row], around - INNER.start)) > 0.6
    ):
        return ""
    beats = windows.wide[row].take(around, mode="clip")
    typical = np.median(beats - beats.mean(axis=1, keepdims=True), axis=0)
    steps = (typical[2:] - typical[:-2]) * RATE / 2 / np.ptp(typical)
    sharpness = min(steps.max(), -steps.min())  # In heights a second: about 5 for a pulse, and 30 for an ECG.
    if sharpness > max(7.5, 1.7 / roughness):
        return ECG
    return NOISE if np.abs(steps).max() > 25 else ""  # A counter, or a drift through a converter's levels.


def _what_else(windows: _Bands, row: int, otherwise: str) -> str:
    """Name what fills a window that holds no pulse."""
    power, hz, rate = windows.power[row], windows.hz, windows.raw_rate
    for mains in MAINS_HZ:
        folded = abs(mains - rate * round(mains / rate))  # Where it appears when it is sampled too slowly.
        if folded > 2 * BAND[0] and power[np.abs(hz - folded) < 1].sum() > max(0.8 * power.sum(), 0.1):
            return HUM
    return DRIFT if otherwise == NOISE and power[hz >= 2 * BAND[0]].sum() < 0.1 else otherwise


def _autocorrelation(waves: np.ndarray) -> np.ndarray:
    """Each row's correlation with itself at lags of up to 4 s, and no more than 65% of its length."""
    length = waves.shape[1]
    lags, padded = np.arange(min(int(0.65 * length), 4 * RATE)), fft.next_fast_len(length + 4 * RATE, real=True)
    waves = waves - waves.mean(axis=1, keepdims=True)
    products = fft.irfft(np.abs(fft.rfft(waves, padded)) ** 2, padded)[:, lags]
    early, late = (np.cumsum(each**2, axis=1)[:, length - 1 - lags] for each in (waves, waves[:, ::-1]))
    return products / np.maximum(np.sqrt(early * late), 1e-100)


def _skew(rows: np.ndarray) -> np.ndarray:
    rows = _unit_length(rows - rows.mean(axis=1, keepdims=True))
    return (rows * rows * rows).sum(axis=1) * np.sqrt(rows.shape[1])


def _unit_length(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.sqrt((rows * rows).sum(axis=1, keepdims=True)), 1e-100)


def _median(values: np.ndarray) -> float:
    """Of a few values, in a tenth of the time that ``np.median`` takes."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2
