"""EDF and EDF+ files, and their 24-bit form, BDF."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import edfio
import numpy as np

from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.blood_pressure.readers.channels import from_channels
from lightning_app.blood_pressure.readers.timing import date_seconds
from lightning_app.blood_pressure.recordings import Recording
from lightning_app.errors import UserError


def read_edf(path: Path, name: str, options: ReadOptions) -> Iterator[Recording]:
    with path.open("rb") as file:
        is_bdf = file.read(8) == b"\xffBIOSEMI"
    # The library warns of a file that is cut short, and of a channel that it cannot calibrate.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        # Headers should be ASCII, but many spell μV in Latin-1.
        contents = (edfio.read_bdf if is_bdf else edfio.read_edf)(path, header_encoding="latin-1")
        if contents.reserved.endswith("+D") and not contents.is_continuous:
            raise UserError("it is an EDF+D file with pauses. Save each continuous part in its own file")

        def read(channel: int) -> tuple[np.ndarray, float, str]:
            signal = contents.signals[channel]
            return np.array(signal.data, dtype=float), signal.sampling_frequency, signal.physical_dimension

        recording = from_channels(name, contents.labels, read, options)
        with suppress(ValueError):  # The date is anonymised, or malformed.
            recording.started = date_seconds(contents.startdatetime)
    recording.notes += [str(warning.message).rstrip(".") for warning in caught if warning.category is UserWarning]
    yield recording
