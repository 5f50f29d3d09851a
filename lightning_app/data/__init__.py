"""LightningDataModules. Under this package's strategies their batch size is the global batch."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.data.blood_pressure import BloodPressureDataModule
    from lightning_app.data.digits import DigitsDataModule
    from lightning_app.data.mnist import MNISTDataModule
    from lightning_app.data.synthetic import SyntheticDataModule
    from lightning_app.data.text import TextDataModule

__all__ = ["BloodPressureDataModule", "DigitsDataModule", "MNISTDataModule", "SyntheticDataModule", "TextDataModule"]
__getattr__ = lazy_exports(
    __name__,
    {
        "SyntheticDataModule": "synthetic",
        "DigitsDataModule": "digits",
        "MNISTDataModule": "mnist",
        "BloodPressureDataModule": "blood_pressure",
        "TextDataModule": "text",
    },
)
