"""MNIST unpacked, as torchvision needs it, and cut short if asked."""

import gzip
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import BenchmarkError

# The bytes of a file's header, and of one sample in it.
LAYOUTS = {"images-idx3-ubyte": (16, 28 * 28), "labels-idx1-ubyte": (8, 1)}


@contextmanager
def unpacked_mnist(data_dir: Path, images: int) -> Iterator[Path]:
    """A temporary ``data_dir`` with at most ``images`` training images, and as many test images."""
    with tempfile.TemporaryDirectory(prefix="mnist-") as copy:
        target = Path(copy) / "MNIST" / "raw"
        target.mkdir(parents=True)
        for part in ("train", "t10k"):
            for kind, (header, sample) in LAYOUTS.items():
                content = bytearray(_read(data_dir, f"{part}-{kind}")[: header + images * sample])
                struct.pack_into(">I", content, 4, (len(content) - header) // sample)
                (target / f"{part}-{kind}").write_bytes(content)
        yield Path(copy)


def _read(data_dir: Path, name: str) -> bytes:
    path = data_dir / "MNIST" / "raw" / name
    if path.is_file():
        return path.read_bytes()
    if path.with_suffix(".gz").is_file():
        return gzip.decompress(path.with_suffix(".gz").read_bytes())
    raise BenchmarkError(
        f"{path}.gz is missing. Set --data_dir, or download MNIST there with: "
        f"lightning-app fit --config configs/mnist.yaml --data.data_dir {data_dir}"
    )
