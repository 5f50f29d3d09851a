"""The reader's own data, which the page on commands takes for granted."""

import lightning as L
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor


class FlowerData(L.LightningDataModule):
    def __init__(self, batch_size: int):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(FakeData(4, (3, 32, 32), 5, ToTensor()), batch_size=self.batch_size)
