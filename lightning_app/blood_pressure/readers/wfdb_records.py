"""WFDB records, PhysioNet's format, including those with several segments or several rates."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_app.blood_pressure.readers.base import ReadOptions, check_unit
from lightning_app.blood_pressure.recordings import Recording


def parts_of(header: Path) -> set[Path]:
    """The files that a header refers to: its signal files, or the headers of its segments."""
    lines = [line.split() for line in header.read_text(errors="replace").splitlines()]
    names = [line[0] for line in lines if line and not line[0].startswith("#")]
    suffix = ".hea" if names and "/" in names[0] else ""
    return {header.parent / (name + suffix) for name in names[1:]}


def read_wfdb(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    import wfdb  # Here, because it takes long to import.

    # An absolute path, which wfdb cannot take for the address of a server.
    stem = str(path.absolute().with_suffix(""))
    header = wfdb.rdheader(stem, rd_segments=True)
    names = [each or "" for each in header.sig_name or []]
    ppg, abp = options.find_ppg(names), options.find_abp(names)
    channels = [ppg] if abp is None else [ppg, abp]
    # Frames are not smoothed, so a channel that has several samples in each keeps its own rate.
    record = wfdb.rdrecord(stem, channels=channels, smooth_frames=False)
    signals, rates = record.e_p_signal, [float(record.fs) * (count or 1) for count in record.samps_per_frame]
    recording = Recording(name, signals[0], options.settle_rate(rates[0]), channels=tuple(names))
    if abp is not None:
        check_unit(record.units[1] or "" if record.units else "")
        recording.abp = signals[1]
        if rates[1] != rates[0]:
            times = [np.arange(len(signal)) / rate for signal, rate in zip(signals, rates, strict=True)]
            recording.abp = np.interp(times[0], times[1], signals[1])
    yield recording
