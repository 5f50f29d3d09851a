"""From named channels to a recording. A channel is arterial pressure only if its name, unit and values all agree."""

from collections.abc import Callable, Sequence

import numpy as np

from lightning_app.blood_pressure import quality
from lightning_app.blood_pressure.readers.base import ReadOptions, check_unit
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError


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

    recording.motion = [at_that_rate(channel)[0] for channel in options.find_motion(names)]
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
            quality.check_arterial(samples, recording.rate, names[channel])
        except UserError as error:
            if options.abp_channel:
                raise
            recording.no_abp = recording.no_abp or str(error)
        else:
            recording.abp, recording.no_abp = samples, ""
            return
