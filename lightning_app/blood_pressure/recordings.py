"""What every reader gives, whatever the files looked like."""

from dataclasses import dataclass, field

import numpy as np

from lightning_app.errors import UserError

DEMOGRAPHICS = ("age", "sex", "height", "weight", "bmi")
# What labels a window, if not a cuff reading: a pressure waveform, or a table that does not say.
FROM_WAVEFORM, FROM_TABLE = 0, -1


@dataclass
class Recording:
    """One stretch of raw pulse waveform.

    Attributes:
        name: Unique within its data set.
        ppg: The samples, with NaN where they are missing.
        rate: Samples a second.
        abp: Arterial pressure in mmHg at the same rate, if it was measured.
        cuff: Rows of (seconds from the start, SBP, DBP). A time of NaN stands for the whole recording.
        subject: Who was measured, if that is known.
        person: Those of ``DEMOGRAPHICS`` that are known, in years, cm and kg. ``sex`` is 1 for male, 0 for female.
        block: The recording is spliced together from pieces of this many samples, which no window may cross.
        window_seconds: The window that suits this format, where the usual one does not.
        channels: The names of all the channels in its file, for messages.
        no_abp: Why a channel that is named like arterial pressure was not taken for it.
        notes: What the reader left out or chose, as sentences without their full stop.
        started: When it began in seconds: since 1970 if it has a date, or else on its time column. Text says
            why the date that was given for it cannot be used.
        motion: The axes of an accelerometer, at the same rate.
    """

    name: str
    ppg: np.ndarray
    rate: float
    abp: np.ndarray | None = None
    cuff: np.ndarray | None = None
    subject: str | None = None
    person: dict[str, float] = field(default_factory=dict)
    block: int | None = None
    window_seconds: float | None = None
    channels: tuple[str, ...] = ()
    no_abp: str = ""
    notes: list[str] = field(default_factory=list)
    started: float | str | None = None
    motion: list[np.ndarray] = field(default_factory=list)


@dataclass
class WindowRows:
    """Consecutive rows of a table of ready-made windows. Every array has one entry for each row.

    Attributes:
        ppg: (rows, samples).
        rate: Samples a second.
        rate_assumed: Neither the file nor the user gave the rate.
        pressures: (rows, 2): SBP and DBP, NaN where unknown.
        start_s: When each row starts.
        records: The name of each row's record.
        subjects: Who was measured, if that is known.
        people: As ``Recording.person``.
    """

    ppg: np.ndarray
    rate: float
    rate_assumed: bool
    pressures: np.ndarray
    start_s: np.ndarray
    records: list[str]
    subjects: list[str] | None = None
    people: dict[str, np.ndarray] = field(default_factory=dict)


def check_readings(pressures: np.ndarray) -> None:
    """Refuse (n, 2) readings that are wrong as a whole. A single odd one only costs its own windows."""
    known = pressures[np.isfinite(pressures).all(axis=1) & pressures.any(axis=1)]
    if not len(known):
        return
    sbp, dbp = np.median(known, axis=0)
    if not 40 <= max(sbp, dbp) <= 400:
        raise UserError(
            f"its pressures are typically {sbp:.3g}/{dbp:.3g}, which is not in mmHg. Convert them (1 kPa = 7.5 mmHg)"
        )
    if sbp < dbp:
        raise UserError(f"SBP and DBP are swapped: SBP is typically {sbp:.0f} and DBP {dbp:.0f}. Exchange the two")
