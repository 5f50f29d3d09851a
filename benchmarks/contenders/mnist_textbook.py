"""The network and the loaders as tutorials write them. Three contenders share them."""

from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision import datasets, transforms

GLOBAL_BATCH = 128
RATE = 1e-3


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def mnist(data_dir: str, train: bool) -> Dataset:
    steps = [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize((0.5,), (0.5,))]
    return datasets.MNIST(data_dir, train=train, transform=transforms.Compose(steps))


def loader(dataset: Dataset, processes: int, shuffle: bool = False, sampler: Sampler | None = None) -> DataLoader:
    return DataLoader(dataset, GLOBAL_BATCH // processes, shuffle=shuffle, sampler=sampler, num_workers=2)
