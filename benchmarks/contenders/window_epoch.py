"""Prepares a window table into a fresh cache, and reads every part of it once.

The peak is of resident memory, which counts the mapped pages of the cache too.
"""

import sys

from benchmarks.contenders.figures import Memory, report
from lightning_app.data import BloodPressureDataModule


def main(path: str) -> None:
    memory = Memory()
    data = BloodPressureDataModule(path, cache_dir="cache", polarity="upright", check_pulse=False)  # Random numbers.
    data.prepare_data()
    prepare_mb = memory.peak_mb()
    data.setup("fit")
    loaders = (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())
    windows = sum(len(inputs) for loader in loaders for inputs, _, _ in loader)
    report(windows=windows, prepare_mb=prepare_mb, epoch_mb=memory.peak_mb(), imports_mb=memory.imports)


if __name__ == "__main__":
    main(sys.argv[1])
