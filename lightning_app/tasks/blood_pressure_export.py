"""What an exported blood-pressure network carries with it, so that another program can feed it and read it."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.estimates import METADATA_VERSION
from lightning_app.blood_pressure.provenance import Provenance, describes_windows
from lightning_app.blood_pressure.signals import Preparation
from lightning_app.checkpoints import settings
from lightning_app.checkpoints.reading import KEY
from lightning_app.tasks.blood_pressure import ENTRY, BloodPressureRegressor, as_pressures


class PressureNetwork(nn.Module):
    """A task's network, with its outputs as two vectors in whichever form it returns them.

    Args:
        task: Holds the network and what it was trained on.
        data: The job's data module, whose options may ask for another window length.
        checkpoint: What the task was loaded from.
    """

    OUTPUTS = TARGETS

    def __init__(self, task: BloodPressureRegressor, data: Any, checkpoint: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.input_layout = task.model, task.input_layout
        self.preparation = task.provenance.preparation
        if describes_windows(data) and (state := checkpoint.get(type(data).__qualname__)):
            data.load_state_dict(state)
            self.preparation = asdict(data.preparation)
        self.metadata = _metadata(task.provenance, self.preparation, self.input_layout)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return as_pressures(self.model(inputs), inputs.shape[0], self.input_layout)

    def example(self, from_data: Callable[[], Tensor]) -> Tensor:
        """A whole window in the network's layout. The data is read only if the preparation is unknown."""
        if self.preparation is None:
            inputs = from_data()
        else:
            preparation = Preparation(**self.preparation)
            inputs = torch.zeros(1, preparation.channels, preparation.samples)
        return inputs.mT.contiguous() if self.input_layout == "channels_last" else inputs


def stored_metadata(checkpoint: dict[str, Any]) -> dict[str, str]:
    """The metadata for a checkpoint's weights, found without building its model. Empty for any other job's."""
    if not (stored := checkpoint.get(KEY, {}).get(ENTRY)):
        return {}
    provenance = Provenance.restore(stored)
    arguments = (settings.stored_in(checkpoint).get("model") or {}).get("init_args", {})
    return _metadata(provenance, provenance.preparation, arguments.get("input_layout", "channels_first"))


def _metadata(provenance: Provenance, preparation: dict[str, Any] | None, input_layout: str) -> dict[str, str]:
    """It names nobody."""
    metadata = {"blood_pressure_version": str(METADATA_VERSION), "input_layout": str(input_layout)}
    if preparation is not None:
        metadata["preparation"] = json.dumps(preparation)
        metadata["polarity"] = provenance.polarity
    if provenance.held_out is not None:
        metadata["interval_half_widths"] = json.dumps(dict(zip(TARGETS, provenance.held_out.half_widths, strict=True)))
    if provenance.change is not None:
        metadata["change_model"] = json.dumps(provenance.change.exported())
    return metadata
