"""The handwritten digits of E. Alpaydin and C. Kaynak (UCI repository, 1998), as scikit-learn ships them."""

from importlib.metadata import distribution

import numpy as np
import torch
from torch import Tensor

from lightning_app.data.tensors import Images, TensorDataModule, hold_out, resize


def read_digits() -> tuple[Tensor, Tensor]:
    """Return the images, as bytes of shape (1797, 8, 8), and their labels."""
    # This is the file behind sklearn.datasets.load_digits, whose import would cost each process a second.
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = torch.from_numpy(np.loadtxt(str(path), delimiter=",", dtype=np.int64))
    pixels = table[:, :-1].reshape(-1, 8, 8) * (255 / 16)
    return pixels.round().byte(), table[:, -1]


class DigitsDataModule(TensorDataModule):
    """1,797 real handwritten digits that need no download, enlarged from 8×8 to 32×32.

    Args:
        batch_size: Images in a step, over all ranks together.
        val_split: Fraction held out for validation, of the images that the test set leaves.
        test_split: Fraction of the images held out for testing.
    """

    def __init__(self, batch_size: int = 64, val_split: float = 0.1, test_split: float = 0.2) -> None:
        super().__init__(batch_size)
        self.save_hyperparameters(logger=False)
        self.val_split = val_split
        self.test_split = test_split

    def load(self, stage: str | None) -> None:
        pixels, labels = read_digits()
        others, test = hold_out(torch.arange(len(labels)), self.test_split, "test_split")
        train, val = hold_out(others, self.val_split, "val_split")
        pixels = resize(pixels)
        chosen = {"train": train, "val": val, "test": test}
        self.splits = {split: Images(pixels[rows], labels[rows]) for split, rows in chosen.items()}
