"""What happens around the training loop."""

from typing import TYPE_CHECKING

from lightning_app._exports import lazy_exports

if TYPE_CHECKING:
    from lightning_app.callbacks.blood_pressure_report import BloodPressureReport
    from lightning_app.callbacks.last_checkpoint import LastCheckpoint
    from lightning_app.callbacks.predictions import PredictionWriter
    from lightning_app.callbacks.show_replicas import ShowReplicas
    from lightning_app.callbacks.show_shards import ShowShards

__all__ = ["BloodPressureReport", "LastCheckpoint", "PredictionWriter", "ShowReplicas", "ShowShards"]
__getattr__ = lazy_exports(
    __name__,
    {
        "LastCheckpoint": "last_checkpoint",
        "BloodPressureReport": "blood_pressure_report",
        "PredictionWriter": "predictions",
        "ShowReplicas": "show_replicas",
        "ShowShards": "show_shards",
    },
)
