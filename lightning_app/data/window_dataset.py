"""Batches of prepared pulse windows, each fetched from the cache in one step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_app.blood_pressure.cohort import Part


class WindowDataset(Dataset):
    """``(inputs, sbp, dbp)``, or the inputs alone if not ``labelled``. ``crop`` cuts each to that many samples."""

    draws_by_index = True
    """Asks the strategies for the same seed on all ranks, so that the crops do not depend on their number."""

    def __init__(self, part: Part, labelled: bool = True, crop: int | None = None) -> None:
        self.windows, self.rows, self.crop = part.windows, part.table.index.to_numpy(), crop
        self.pressures = [part.table[key].to_numpy(np.float32) for key in ("sbp", "dbp")] if labelled else []

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        batch = self.__getitems__([index])
        return tuple(column[0] for column in batch) if self.pressures else batch[0]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        """A whole batch, already collated."""
        chosen = np.asarray(indices, dtype=np.int64)
        inputs = self.windows.take(self.rows[chosen])
        if self.crop:
            crops = np.lib.stride_tricks.sliding_window_view(inputs, self.crop, axis=2)
            inputs = crops[np.arange(len(chosen)), :, _random_for(chosen) % crops.shape[2]]
        if not self.pressures:
            return torch.from_numpy(inputs)
        return torch.from_numpy(inputs), *(torch.from_numpy(values[chosen]) for values in self.pressures)


def _random_for(indices: np.ndarray) -> np.ndarray:
    """A random number for each index, by multiply-add-shift hashing with fresh constants.

    One draw for each window would depend on its place in its rank's share, and so on the number of processes.
    """
    factor, offset = torch.randint(-(2**63), 2**63 - 1, (2,)).numpy().view(np.uint64)
    return ((indices.astype(np.uint64) * factor + offset) >> np.uint64(32)).astype(np.int64)
