"""Random samples, for watching a strategy work."""

from typing import Literal

import torch

from lightning_app.data.tensors import Rows, TensorDataModule
from lightning_app.errors import UserError


class SyntheticDataModule(TensorDataModule):
    """Seeded random samples with random binary labels. Every rank and every stage of a run gets the same ones.

    Args:
        rows: Number of samples.
        features: Numbers in a sample.
        distribution: Uniform between 0 and 1, or standard normal.
        seed: Decides the samples and labels, whatever the run's own seed is.
        batch_size: Samples in a step, over all ranks together.
        shuffle: Whether each training epoch has a new order.
    """

    def __init__(
        self,
        rows: int = 32,
        features: int = 32,
        distribution: Literal["uniform", "normal"] = "uniform",
        seed: int = 0,
        batch_size: int = 32,
        shuffle: bool = True,
    ) -> None:
        super().__init__(batch_size, shuffle)
        if rows < 1 or features < 1:
            raise UserError(f"rows is {rows} and features is {features}. Both must be 1 or more.")
        if distribution not in ("uniform", "normal"):
            raise UserError(f"distribution is {distribution!r}. Choose uniform or normal.")
        self.save_hyperparameters(logger=False)
        self.shape = (rows, features)
        self.distribution = distribution
        self.seed = seed

    def load(self, stage: str | None) -> None:
        generator = torch.Generator().manual_seed(self.seed)
        draw = torch.rand if self.distribution == "uniform" else torch.randn
        inputs = draw(self.shape, generator=generator)
        labels = torch.randint(2, (len(inputs),), generator=generator)
        self.splits = dict.fromkeys(("train", "val", "test"), Rows(inputs, labels))
