"""MNIST, the handwritten digits of Y. LeCun, C. Cortes and C. Burges, in torchvision's folder layout."""

import gzip
import math
import os
import socket
import struct
import zlib
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from lightning_app.console import say
from lightning_app.data.tensors import IMAGE_SIDE, Images, TensorDataModule, hold_out, resize
from lightning_app.errors import UserError
from lightning_app.files import partial_path
from lightning_app.locations import local_path

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
DOWNLOAD_TIMEOUT_SECONDS = 20


class MNISTDataModule(TensorDataModule):
    """MNIST, resized to 32×32 and normalised with mean 0.5 and deviation 0.5.

    Args:
        data_dir: Holds MNIST/raw/ with the four files, packed or unpacked. It is written to only if one is missing.
        batch_size: Images in a step, over all ranks together.
        val_split: Fraction of the 60,000 training images held out for validation. With 0 there is no validation.
        shift: Training images are moved at random by up to this many pixels along each axis.
        mirror: The address of the folder from which missing files are downloaded.
    """

    #: The MD5 sum of each official archive, by the name of the file inside.
    checksums: ClassVar[Mapping[str, str]] = {
        "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
    }

    def __init__(
        self,
        data_dir: str = "data",
        batch_size: int = 128,
        val_split: float = 0.0,
        shift: int = 0,
        mirror: str = MIRROR,
    ) -> None:
        super().__init__(batch_size)
        if not 0 <= shift < IMAGE_SIDE:
            raise UserError(f"shift is {shift}. Give a number of pixels from 0 to {IMAGE_SIDE - 1}.")
        if not mirror.startswith(("http://", "https://")):
            raise UserError(f"mirror is {mirror!r}. Give an address that starts with https:// or http://.")
        data_dir = os.fspath(data_dir)  # A Path among the hyperparameters would not load with weights_only.
        self.save_hyperparameters(logger=False)
        self.folder = local_path(data_dir, "--data.data_dir") / "MNIST" / "raw"
        self.val_split = val_split
        self.shift = shift
        self.mirror = mirror.rstrip("/")

    def prepare_data(self) -> None:
        """Download what is missing. Lightning calls this on one process of each node while the others wait."""
        if all(self._find(name) for name in self.checksums):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".download.lock"):  # Nodes, or two runs, may share the folder.
                for name, checksum in self.checksums.items():
                    if not self._find(name):
                        download(f"{self.mirror}/{name}.gz", self.folder / f"{name}.gz", checksum)
        except OSError as error:
            raise UserError(
                f"MNIST is not complete in {self.folder}, and cannot be written there ({error.strerror}). "
                "Set data_dir to a folder that holds MNIST/raw, or to one that you can write to."
            ) from error

    def load(self, stage: str | None) -> None:
        if stage in (None, "fit", "validate") and "train" not in self.splits:
            pixels, labels = self._read("train")
            train, val = hold_out(torch.arange(len(labels)), self.val_split, "val_split")
            self.splits["train"] = Images(pixels[train], labels[train], self.shift, self._epoch)
            self.splits["val"] = Images(pixels[val], labels[val])
        if stage in (None, "test", "predict") and "test" not in self.splits:
            self.splits["test"] = Images(*self._read("t10k"))

    def _epoch(self) -> int:
        # A loop without a Trainer has no epoch to ask for, and gets new shifts with each batch.
        return self.trainer.current_epoch if self.trainer else int(torch.randint(2**31, ()))

    def _find(self, name: str) -> Path | None:
        return next(filter(os.path.isfile, (self.folder / name, self.folder / f"{name}.gz")), None)

    def _read(self, part: str) -> tuple[Tensor, Tensor]:
        arrays = []
        for name, dimensions in ((f"{part}-images-idx3-ubyte", 3), (f"{part}-labels-idx1-ubyte", 1)):
            path = self._find(name)
            if path is None:
                raise UserError(f"{self.folder} has no {name}.gz. Put it there, or let prepare_data() download it.")
            arrays.append(read_idx(path, dimensions))
        pixels, labels = arrays
        if len(pixels) != len(labels) or labels.max() > 9:
            raise UserError(
                f"The {part} files in {self.folder} do not belong together: {len(pixels)} images, and {len(labels)} "
                f"labels up to {int(labels.max())}. Delete them to have them downloaded again."
            )
        return resize(pixels), labels.long()


def read_idx(path: Path, dimensions: int) -> Tensor:
    """Read an IDX file of bytes, packed or not: a magic number, the size of each dimension, then the values."""
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = header.unpack_from(content)
        if magic != 0x800 + dimensions or 0 in shape:
            raise ValueError("its header is not that of an MNIST file")
        if len(content) - header.size != math.prod(shape):
            raise ValueError(f"it holds {len(content) - header.size} values instead of {math.prod(shape)}")
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Delete it to have it downloaded again.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}). Check its permissions.") from error
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header.size)).reshape(shape)


def download(url: str, target: Path, md5: str) -> None:
    """Fetch ``url``. ``target`` appears only if all of it arrived and has the checksum."""
    from torchvision.datasets.utils import download_url

    say(f"Downloading {url}")
    partial, timeout = partial_path(target), socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none.
    try:
        download_url(url, partial.parent, partial.name, md5)
    except (OSError, HTTPException, ValueError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = "its checksum differs" if type(error) is RuntimeError else getattr(error, "reason", error)
        raise UserError(
            f"Could not download {url} ({cause}). Check the network, set another mirror, or copy the four MNIST "
            f"archives into {target.parent}."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    partial.replace(target)
