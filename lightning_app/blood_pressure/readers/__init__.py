"""Readers of the formats in which pulse waveforms come. They never change a file."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports
from lightning_app.blood_pressure.readers.base import Format, ReadOptions, Source

if TYPE_CHECKING:
    from lightning_app.blood_pressure.readers.discovery import find_files, find_sources, read_recordings

__all__ = ["Format", "ReadOptions", "Source", "find_files", "find_sources", "read_recordings"]
# The simulated cohort needs none of the formats' libraries.
__getattr__ = lazy_exports(__name__, dict.fromkeys(("find_files", "find_sources", "read_recordings"), "discovery"))
