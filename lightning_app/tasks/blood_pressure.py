"""Estimating systolic and diastolic pressure with any network."""

from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_app import checkpoints
from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.estimates import with_estimates
from lightning_app.blood_pressure.provenance import Provenance
from lightning_app.blood_pressure.results import known_mean
from lightning_app.blood_pressure.signals import Preparation, prepare_signal
from lightning_app.callbacks.blood_pressure_report import BloodPressureReport, window_data
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.models.blood_pressure_lstm import BloodPressureLSTM
from lightning_app.tasks.base import Task

ENTRY = "blood_pressure"  # of the checkpoint
SHAPING = ("rate", "window_seconds", "low_hz", "high_hz", "derivatives")  # what of a Preparation changes the inputs

Batch = tuple[Tensor, Tensor, Tensor]


class BloodPressureRegressor(Task):
    """Trains a network on ``(inputs, sbp, dbp)`` batches. The loss is the sum of two mean squared errors, in mmHg²."""

    def __init__(
        self,
        model: nn.Module,
        *args: Any,
        input_layout: Literal["channels_first", "channels_last"] = "channels_first",
        **kwargs: Any,
    ) -> None:
        """Wrap a network.

        Args:
            model: The network. It returns SBP and DBP in mmHg, as two tensors of shape (B,) or (B, 1), or as one of
                shape (B, 2).
            input_layout: What the network takes: ``channels_first`` is batch × channel × time, as the data gives it,
                and ``channels_last`` is batch × time × channel.
        """
        super().__init__(model, *args, **kwargs)
        if input_layout not in ("channels_first", "channels_last"):
            raise UserError(f"input_layout must be channels_first or channels_last, not {input_layout!r}.")
        self.input_layout = input_layout
        self.provenance = Provenance.restore(self.pretrained_info.get(ENTRY))
        self._channels = model.channels if isinstance(model, BloodPressureLSTM) else None
        self._baseline: list[float] | None = None
        self._learns_mean = False

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """SBP and DBP in mmHg, each of shape (B,), for ``inputs`` of shape (B, C, T)."""
        if self.input_layout == "channels_last":
            inputs = inputs.transpose(1, 2).contiguous()
        if self._channels and (inputs.ndim != 3 or inputs.shape[1] != self._channels):
            raise UserError(
                f"BloodPressureLSTM takes batch × {self._channels} channels × time, but got {tuple(inputs.shape)}. "
                "Set --model.model.channels to 1 + --data.derivatives."
            )
        return _pressures(self.model(inputs), len(inputs))

    def predict_signal(self, ppg: ArrayLike, rate: float) -> pd.DataFrame:
        """Estimate blood pressure from a raw recording, prepared as the training data was.

        Args:
            ppg: The pulse waveform, in any unit.
            rate: Its samples per second.

        Returns:
            A row for each window: ``start_s``, ``sbp``, ``dbp``, and ``rejected``, the reason where it has no estimate.
        """
        if self.provenance.preparation is None:
            raise UserError(
                "This model does not know how its inputs were prepared: it was not trained with "
                "BloodPressureDataModule. Prepare the windows as in training, and call the model on them."
            )
        inputs, windows = prepare_signal(np.asarray(ppg), rate, Preparation(**self.provenance.preparation))
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad():
                batches = torch.as_tensor(inputs).split(256) if len(inputs) else ()
                rows = [torch.stack(self(batch.to(self.device, self.dtype)), dim=1).cpu() for batch in batches]
        finally:
            for module, training in modes.items():
                module.training = training
        return with_estimates(windows[["start_s", "rejected"]], torch.cat(rows).numpy() if rows else np.empty((0, 2)))

    # Steps

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        estimates, references = self._estimate(batch)
        loss = F.mse_loss(estimates[0], references[0]) + F.mse_loss(estimates[1], references[1])
        self._log_epoch("Loss/train", loss)
        if self._learns_mean:
            for target, reference in zip(TARGETS, references, strict=True):
                self._log_epoch(f"MeanPressure/train_{target}", reference.mean())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return dict(zip(TARGETS, self(batch[0] if isinstance(batch, tuple | list) else batch), strict=True))

    def _estimate(self, batch: Batch) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        if not isinstance(batch, tuple | list) or len(batch) != 3:
            raise UserError("BloodPressureRegressor takes batches of (inputs, sbp, dbp). Change the data set's items.")
        inputs, *references = batch
        estimates = self(inputs)
        return estimates, tuple(reference.reshape(len(inputs)).to(estimates[0].dtype) for reference in references)

    def _evaluate(self, batch: Batch, split: str) -> dict[str, Tensor]:
        rows, losses = dict[str, Tensor](), []
        for index, (target, estimate, reference) in enumerate(zip(TARGETS, *self._estimate(batch), strict=True)):
            rows |= {target: estimate, f"{target}_reference": reference}
            losses.append(F.mse_loss(estimate, reference))
            self._log_epoch(f"Loss/{split}_{target}", losses[-1])
            if self._baseline is not None:  # An error in mmHg is never shown without its baseline.
                self._log_epoch(f"MAE/{split}_{target}", (estimate - reference).abs().mean())
                self._log_epoch(f"MeanBaselineMAE/{split}_{target}", (self._baseline[index] - reference).abs().mean())
        self._log_epoch(f"Loss/{split}", losses[0] + losses[1])
        return rows

    def _log_epoch(self, name: str, value: Tensor) -> None:
        self.log(name, value, on_step=False, on_epoch=True, sync_dist=True)

    # What the model remembers of its training data

    def on_fit_start(self) -> None:
        data = window_data(self.trainer)
        self._learns_mean = data is None
        if data is not None:
            self._notice_other_preparation()
            self.provenance = self.provenance.trained_on(data)
        elif self.trainer.ckpt_path is None:
            self.provenance = Provenance(cohorts=self.provenance.cohorts)

    def on_train_epoch_end(self) -> None:
        if self._learns_mean:
            means = [self.trainer.callback_metrics.get(f"MeanPressure/train_{target}") for target in TARGETS]
            if mean := [float(value) for value in means if value is not None]:
                self.provenance = replace(self.provenance, mean=mean)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "fit":
            self._baseline = self.provenance.mean
        else:
            self.on_test_start()

    def on_test_start(self) -> None:
        self._notice_other_preparation()
        self._baseline = known_mean(self.provenance, window_data(self.trainer))

    def on_predict_start(self) -> None:
        self._notice_other_preparation()

    def _notice_other_preparation(self) -> None:
        """A checkpoint hands its preparation to the data module, but ``pretrained`` weights do not."""
        data, trained = window_data(self.trainer), self.provenance.preparation
        if data is None or trained is None:
            return
        now = asdict(data.preparation)
        if changes := [f"{key} was {trained[key]} and is {now[key]}" for key in SHAPING if trained[key] != now[key]]:
            say(f"Notice: the weights were trained on windows that were prepared differently: {', '.join(changes)}.")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[checkpoints.KEY][ENTRY] = self.provenance.stored()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.provenance = Provenance.restore(checkpoint.get(checkpoints.KEY, {}).get(ENTRY))

    def configure_callbacks(self) -> list[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return (
            [] if any(isinstance(callback, BloodPressureReport) for callback in callbacks) else [BloodPressureReport()]
        )


def _pressures(outputs: Any, rows: int) -> tuple[Tensor, Tensor]:
    """Two vectors, at least in float32: the squares of errors in mmHg overflow float16."""
    pair = outputs.unbind(1) if isinstance(outputs, Tensor) and outputs.shape == (rows, 2) else outputs
    parts = list(pair) if isinstance(pair, tuple | list) else [pair]
    # A network that ends in squeeze() gives a scalar for a batch of one.
    if len(parts) != 2 or not all(isinstance(part, Tensor) and part.numel() == rows for part in parts):
        found = ", ".join(str(tuple(p.shape)) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
        raise UserError(
            f"For {rows} windows the network must return SBP and DBP, each of shape ({rows},) or ({rows}, 1), but it "
            f"returned {found}. If it takes batch × time × channel, set --model.input_layout channels_last."
        )
    sbp, dbp = (part.reshape(rows).to(torch.promote_types(part.dtype, torch.float32)) for part in parts)
    return sbp, dbp
