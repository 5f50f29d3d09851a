"""Data sets that fit on the training device, and are indexed a whole batch at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from lightning_app.data.base import OptionalValidation
from lightning_app.errors import UserError

Batch = tuple[Tensor, Tensor]

IMAGE_SIDE = 32


class Rows(Dataset[Batch]):
    """Inputs and labels in two tensors. ``__getitems__`` returns a finished batch, so load it with ``keep_batch``."""

    def __init__(self, inputs: Tensor, labels: Tensor) -> None:
        self.inputs = inputs
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        inputs, labels = self.__getitems__([range(len(self))[index]])
        return inputs[0], labels[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = torch.as_tensor(indices, dtype=torch.long).to(self.labels.device, non_blocking=True)
        return self._inputs_of(rows), self.labels.index_select(0, rows)

    def _inputs_of(self, rows: Tensor) -> Tensor:
        return self.inputs.index_select(0, rows)

    def move_to(self, device: torch.device) -> None:
        self.inputs, self.labels = self.inputs.to(device), self.labels.to(device)


class Images(Rows):
    """Grey images, stored as bytes (a quarter of the memory) and served with mean 0.5 and deviation 0.5 taken out.

    An image is moved by up to ``shift`` pixels along each axis. How far depends on its index and on ``epoch()`` alone,
    and not on the rank that fetches it, so that every layout trains on the same images.
    """

    def __init__(self, pixels: Tensor, labels: Tensor, shift: int = 0, epoch: Callable[[], int] = int) -> None:
        super().__init__(pixels, labels)
        self.shift = shift
        self.epoch = epoch

    def _inputs_of(self, rows: Tensor) -> Tensor:
        pixels = super()._inputs_of(rows)
        if self.shift:
            pixels = self._shifted(pixels, rows)
        return pixels.float().div_(127.5).sub_(1)

    def _shifted(self, pixels: Tensor, rows: Tensor) -> Tensor:
        generator = torch.Generator().manual_seed(self.epoch())
        # Images share the entries of a short table, which is cheap enough to draw again for each batch.
        offsets = torch.randint(2 * self.shift + 1, (2, 251), generator=generator).to(rows.device, non_blocking=True)
        top, left = offsets[:, rows % offsets.shape[1]]
        height, width = pixels.shape[2:]
        windows = F.pad(pixels, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        return windows[torch.arange(len(rows), device=rows.device), :, top, left]


def keep_batch(batch: Batch) -> Batch:
    """The ``collate_fn`` for a data set whose ``__getitems__`` has already made the batch."""
    return batch


def resize(pixels: Tensor) -> Tensor:
    """Turn bytes of shape (n, height, width) into (n, 1, 32, 32), as torchvision's ``Resize`` does one at a time."""
    size = (IMAGE_SIDE, IMAGE_SIDE)
    return F.interpolate(pixels.unsqueeze(1), size, mode="bilinear", antialias=True)


def hold_out(rows: Tensor, fraction: float, option: str) -> tuple[Tensor, Tensor]:
    """Divide sample indices into those kept and a random ``fraction`` held out, which no seed changes."""
    count = round(fraction * len(rows)) if 0 <= fraction < 1 else len(rows)
    if count == len(rows):
        raise UserError(f"{option} is {fraction}, which leaves nothing to train on. Give a fraction from 0 to below 1.")
    shuffled = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return shuffled[count:].sort().values, shuffled[:count].sort().values


class TensorDataModule(OptionalValidation):
    """Serves the ``Rows`` that a subclass loads. ``predict`` runs on the test split."""

    def __init__(self, batch_size: int, shuffle: bool = True) -> None:
        super().__init__()
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}. Give the number of samples in a step, 1 or more.")
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.splits: dict[str, Rows] = {}

    def load(self, stage: str | None) -> None:
        """Put into ``splits`` those of "train", "val" and "test" that ``stage`` needs: with None, all."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        self.load(stage)
        split = {"validate": "val", "test": "test", "predict": "test"}.get(stage or "")
        if split and not len(self.splits[split]):
            raise UserError(f"There is nothing to {stage} on, since {split}_split holds out no sample. Raise it.")
        if stage == "fit" and not len(self.splits["val"]):
            self.skip_validation()

    def train_dataloader(self) -> DataLoader[Batch]:
        return self._loader("train", self.shuffle)

    def val_dataloader(self) -> DataLoader[Batch]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Batch]:
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        return self._loader("test")

    def _loader(self, split: str, shuffle: bool = False) -> DataLoader[Batch]:
        rows = self.splits[split]
        if self.trainer is not None:
            rows.move_to(self.trainer.strategy.root_device)
        # No workers: indexing a batch costs less than passing it between processes.
        return DataLoader(rows, batch_size=self.batch_size, shuffle=shuffle, collate_fn=keep_batch)  # type: ignore[arg-type]
