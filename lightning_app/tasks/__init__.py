"""LightningModules that wrap a network with a loss, metrics and an optimizer."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.tasks.base import Task
    from lightning_app.tasks.blood_pressure import BloodPressureRegressor
    from lightning_app.tasks.classifier import Classifier
    from lightning_app.tasks.language_model import LanguageModel

__all__ = ["BloodPressureRegressor", "Classifier", "LanguageModel", "Task"]
__getattr__ = lazy_exports(
    __name__,
    {
        "Task": "base",
        "Classifier": "classifier",
        "BloodPressureRegressor": "blood_pressure",
        "LanguageModel": "language_model",
    },
)
