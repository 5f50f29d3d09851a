"""Readers of the formats in which pulse waveforms come. They never change a file."""

from lightning_app.blood_pressure.readers.base import Format, ReadOptions, Source
from lightning_app.blood_pressure.readers.discovery import find_files, find_sources, read_recordings

__all__ = ["Format", "ReadOptions", "Source", "find_files", "find_sources", "read_recordings"]
