"""Readers of the formats in which pulse waveforms come. They never change a file."""
