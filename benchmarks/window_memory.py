"""Peak memory while a table of pulse windows is prepared and read for one shuffled epoch, at two sizes.

The files are generated, in the layout of the published MIMIC-III table. The larger needs twice its size on disk.
"""

import tempfile
from argparse import Namespace, _ArgumentGroup
from pathlib import Path

import h5py
import numpy as np

from benchmarks import harness

REPEATS = 1
SAMPLES = 875
WINDOWS_PER_SUBJECT = 2000


def add_options(group: _ArgumentGroup) -> None:
    group.add_argument("--gigabytes", type=float, default=4.0, help="the larger file; the smaller is a tenth of it")


def write_table(path: Path, gigabytes: float) -> None:
    count, random = round(gigabytes * 1e9 / (4 * SAMPLES)), np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["label"] = random.uniform([100, 55], [170, 85], (count, 2)).astype(np.float32)
        file["subject_idx"] = np.arange(count)[:, None] // min(WINDOWS_PER_SUBJECT, max(1, count // 10))
        ppg = file.create_dataset("ppg", (count, SAMPLES), np.float32)
        for first in range(0, count, 10_000):
            rows = min(10_000, count - first)
            ppg[first : first + rows] = random.random((rows, SAMPLES), np.float32)


def run(options: Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        contenders = {}
        for gigabytes in (options.gigabytes / 10, options.gigabytes):
            write_table(path := Path(folder) / f"{gigabytes:g}.h5", gigabytes)
            contenders[f"{gigabytes:g} GB"] = [harness.python("benchmarks.contenders.window_epoch", path)]
        results = harness.compare(contenders, options)
    columns = {
        "Windows": ("windows", ",.0f"),
        "Peak MB above imports, preparing": ("prepare_mb", ".0f"),
        "Then splitting and one epoch": ("epoch_mb", ".0f"),
        "Imports, MB": ("imports_mb", ".0f"),
    }
    harness.print_medians(results, columns)
