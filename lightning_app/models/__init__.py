"""Plain networks. They know nothing of Lightning or of ranks."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.models.blood_pressure_lstm import BloodPressureLSTM
    from lightning_app.models.lenet import LeNet5
    from lightning_app.models.mlp import MLP
    from lightning_app.models.stacked_linear import StackedLinear, TwoLinear

__all__ = ["MLP", "BloodPressureLSTM", "LeNet5", "StackedLinear", "TwoLinear"]
__getattr__ = lazy_exports(
    __name__,
    {
        "LeNet5": "lenet",
        "MLP": "mlp",
        "StackedLinear": "stacked_linear",
        "TwoLinear": "stacked_linear",
        "BloodPressureLSTM": "blood_pressure_lstm",
    },
)
