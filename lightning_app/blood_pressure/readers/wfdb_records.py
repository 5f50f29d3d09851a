"""WFDB records, PhysioNet's format, including those with several segments or several rates."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.channels import from_channels
from lightning_app.blood_pressure.readers.timing import date_seconds
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError


def parts_of(header: Path) -> set[Path]:
    """The files that a header refers to: its signal files, or the headers of its segments."""
    lines = [line.split() for line in header.read_text(errors="replace").splitlines()]
    names = [line[0] for line in lines if line and not line[0].startswith("#")]
    suffix = ".hea" if names and "/" in names[0] else ""
    return {header.parent / (name + suffix) for name in names[1:]}


def read_wfdb(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    import wfdb  # Here, because it takes long to import.

    if not path.with_suffix(".hea").is_file():
        raise UserError("a WFDB header's name must end in .hea, in small letters. Rename it")
    if not path.stat().st_size:
        raise UserError("it is empty")
    # An absolute path, which wfdb cannot take for the address of a server.
    stem = str(path.absolute().with_suffix(""))
    header = wfdb.rdheader(stem, rd_segments=True)
    names = [each or "" for each in header.sig_name or []]

    def read(channel: int) -> tuple[np.ndarray, float, str]:
        # Frames are not smoothed, so a channel that has several samples in each keeps its own rate.
        record = wfdb.rdrecord(stem, channels=[channel], smooth_frames=False)
        rate = float(record.fs) * (record.samps_per_frame[0] or 1)
        return record.e_p_signal[0], rate, record.units[0] or "" if record.units else ""

    yield replace(from_channels(name, names, read, options), started=date_seconds(header.base_datetime))
