"""A small data set in MNIST's files, for tests that need its layout but not its digits."""

import gzip
import struct

import numpy as np


def write_fake_mnist(data_dir, train=40, test=12, packed=True):
    """Write random images under ``data_dir`` and return the folder that holds the four files."""
    folder = data_dir / "MNIST" / "raw"
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for part, count in (("train", train), ("t10k", test)):
        arrays = {
            "images": random.integers(256, size=(count, 28, 28), dtype=np.uint8),
            "labels": random.integers(10, size=count, dtype=np.uint8),
        }
        for kind, array in arrays.items():
            content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            name = f"{part}-{kind}-idx{array.ndim}-ubyte"
            (folder / (f"{name}.gz" if packed else name)).write_bytes(gzip.compress(content) if packed else content)
    return folder
