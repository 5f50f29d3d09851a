"""From named channels to a recording. A channel is arterial pressure only if its name, unit and values all agree."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from lightning_app.blood_pressure import quality
from lightning_app.blood_pressure.readers.base import ReadOptions, check_unit
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError

STRETCH_SECONDS = 5


def from_channels(
    name: str, names: Sequence[str], read: Callable[[int], tuple[np.ndarray, float, str]], options: ReadOptions
) -> Recording:
    """For formats in which each channel has its own rate. ``read`` gives a channel's samples, rate and unit."""
    notes: list[str] = []
    ppg, rate, _ = read(options.find_ppg(names, notes=notes))
    recording = Recording(name, ppg, options.settle_rate(rate), channels=tuple(names), notes=notes)

    def at_that_rate(channel: int) -> tuple[np.ndarray, str]:
        samples, own_rate, unit = read(channel)
        if own_rate != rate:
            samples = np.interp(np.arange(len(ppg)) / rate, np.arange(len(samples)) / own_rate, samples)
        return samples, unit

    add_pressure(recording, names, at_that_rate, options)
    return recording


def add_pressure(
    recording: Recording, names: Sequence[str], read: Callable[[int], tuple[np.ndarray, str]], options: ReadOptions
) -> None:
    """Set ``abp``, or else say in ``no_abp`` why not. ``read`` gives a channel's samples, and text with its unit."""
    for channel in options.find_abp(names):
        try:
            samples, unit = read(channel)
            check_unit(unit)
            _check_values(samples, recording.rate, names[channel])
        except UserError as error:
            if options.abp_channel:
                raise
            recording.no_abp = recording.no_abp or str(error)
        else:
            recording.abp, recording.no_abp = samples, ""
            return


def _check_values(samples: np.ndarray, rate: float, name: str) -> None:
    """Refuse a channel in which no stretch shows beats between possible pressures."""
    quality.check_scale(samples, name)
    length = round(STRETCH_SECONDS * rate)
    faults: Counter[str] = Counter()
    for first in range(0, len(samples) - length + 1, max(1, length // 2)):
        *pressures, fault = quality.beat_pressures(samples[first : first + length], rate)
        if not (fault := fault or quality.reading_faults(np.array([pressures]))[0]):
            return
        faults[fault] += 1
    if faults:
        raise UserError(f"its channel {name} shows no arterial pressure ({faults.most_common(1)[0][0]})")
