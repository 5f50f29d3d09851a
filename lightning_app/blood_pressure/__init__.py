"""Pulse waveforms and blood pressure, in NumPy and SciPy: readers, preparation, splits, statistics and the report."""
