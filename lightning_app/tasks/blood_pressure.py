"""Estimating systolic and diastolic pressure with any network."""

import re
from dataclasses import asdict, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_app.blood_pressure.baselines import TARGETS
from lightning_app.blood_pressure.cuff import Readings
from lightning_app.blood_pressure.polarity import Polarity
from lightning_app.blood_pressure.provenance import Provenance
from lightning_app.blood_pressure.results import known_mean
from lightning_app.blood_pressure.signals import Preparation, prepare_signal
from lightning_app.callbacks.blood_pressure_report import (
    BloodPressureReport,
    is_calibrated,
    network_outputs,
    window_data,
)
from lightning_app.checkpoints.reading import KEY
from lightning_app.console import SayOnce, say
from lightning_app.errors import UserError
from lightning_app.models.blood_pressure_lstm import BloodPressureLSTM
from lightning_app.tasks.base import Task

ENTRY = "blood_pressure"  # of the checkpoint
SHAPING = ("rate", "window_seconds", "low_hz", "high_hz", "derivatives")  # what of a Preparation changes the inputs
AXES = {"channels_first": "batch × channel × time", "channels_last": "batch × time × channel"}
# How torch's layers, and assertions in people's own, complain of an input's shape.
_ABOUT_SHAPE = re.compile(r"\b(sizes?|shapes?|channels|dim(ension)?s?|features|elements)\b|^$", re.IGNORECASE)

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
        if input_layout not in AXES:
            raise UserError(f"input_layout must be channels_first or channels_last, not {input_layout!r}.")
        self.input_layout = input_layout
        self.provenance = Provenance.restore(self.pretrained_info.get(ENTRY))
        if kwargs.get("allow_partial"):  # The errors may be those of another network.
            self.provenance = replace(self.provenance, held_out=None, change=None)
        self._channels = model.channels if isinstance(model, BloodPressureLSTM) else None
        self._averages = isinstance(model, BloodPressureLSTM) and getattr(model, "beat", None) is not None
        self._baseline: list[float] | None = None
        self._learns_mean = self._calibrates = False
        self._say_once = SayOnce()

    def forward(self, inputs: Tensor, apart: bool = False) -> tuple[Tensor, Tensor]:
        """SBP and DBP in mmHg, each of shape (B,), for ``inputs`` of shape (B, C, T).

        With ``apart``, a ``BloodPressureLSTM`` gives the estimates that it would average, as (B, networks).
        """
        if self.input_layout == "channels_last":
            inputs = inputs.transpose(1, 2).contiguous()
        if self._channels and (inputs.ndim != 3 or inputs.shape[1] != self._channels):
            remedy = "Set --model.model.channels to 1 + --data.derivatives."
            if inputs.ndim == 3 and (self.input_layout == "channels_last" or inputs.shape[2] == self._channels):
                remedy = f"Set --model.input_layout {_other(self.input_layout)}."
            raise UserError(
                f"BloodPressureLSTM takes batch × {self._channels} channels × time, but got {tuple(inputs.shape)}. "
                f"{remedy}"
            )
        if apart:
            return self.model(inputs, apart=True)
        try:
            outputs = self.model(inputs)
        except (RuntimeError, ValueError, AssertionError, IndexError) as error:
            if isinstance(error, UserError | torch.OutOfMemoryError) or not _ABOUT_SHAPE.search(str(error)):
                raise
            raise UserError(
                f"The network failed on inputs of shape {tuple(inputs.shape)}, which is {AXES[self.input_layout]}: "
                f"{error or type(error).__name__}\n{_layout_advice(self.input_layout)} Otherwise match its sizes to "
                "--data.derivatives and --data.window_seconds."
            ) from error
        return as_pressures(outputs, inputs.shape[0], self.input_layout)

    def predict_signal(
        self,
        ppg: ArrayLike,
        rate: float,
        polarity: Polarity | None = None,
        calibration: Readings | None = None,
        since_calibration_s: float | None = None,
    ) -> pd.DataFrame:
        """Estimate blood pressure from a raw recording, prepared as the training data was.

        Args:
            ppg: The pulse waveform, in any unit.
            rate: Its sampling rate in Hz.
            polarity: Which way up its pulse is. "auto" turns it over where it is clearly upside down. The default
                is the option that the model was trained with.
            calibration: Cuff readings to estimate the change from: one or a list of (SBP, DBP) or (SBP, DBP, seconds).
            since_calibration_s: For the model of one person, the seconds from the end of the training windows to the
                start of this recording. Without it or a cuff reading, that model gives no intervals.

        Returns:
            A row for each window: ``start_s``, ``sbp``, ``dbp``, ``rejected`` (the reason where it has no estimate),
            ``heart_rate`` and ``quality``; and the 90% intervals, ``sbp_low`` to ``dbp_high``, if the model has them.
        """
        if self.provenance.preparation is None:
            raise UserError(
                "This model does not know how its inputs were prepared: it was not trained with "
                "BloodPressureDataModule. Prepare the windows as in training, and call the model on them."
            )
        preparation = Preparation(**self.provenance.preparation)
        inputs, windows = prepare_signal(ppg, rate, preparation, polarity or self.provenance.polarity)
        outputs = network_outputs(self, inputs.__getitem__, np.arange(len(inputs)))
        # Each remark is made once, since this may be called for each of a thousand recordings.
        estimator = self.provenance.estimator(preparation)
        return estimator.of_signal(outputs, inputs, windows, calibration, since_calibration_s, self._say_once)

    # Steps

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Networks that are averaged each learn alone. Trained as a sum, they would overfit together.
        estimates, references = self._estimate(batch, apart=self._averages)
        loss = F.mse_loss(estimates[0], references[0]) + F.mse_loss(estimates[1], references[1])
        self._log_epoch("Loss/train", loss)
        if self._learns_mean:
            for target, reference in zip(TARGETS, references, strict=True):
                self._log_epoch(f"MeanPressure/train_{target}", reference.mean())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return self._evaluate(batch, "val")

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        return dict(zip(TARGETS, self(batch[0] if isinstance(batch, tuple | list) else batch), strict=True))

    def _estimate(self, batch: Batch, apart: bool = False) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        if not isinstance(batch, tuple | list) or len(batch) != 3:
            raise UserError("BloodPressureRegressor takes batches of (inputs, sbp, dbp). Change the data set's items.")
        inputs, *references = batch
        estimates = self(inputs, apart=True) if apart else self(inputs)
        shape = (len(inputs), 1) if apart else (len(inputs),)
        like = estimates[0]
        return estimates, tuple(reference.reshape(shape).to(like.dtype).expand_as(like) for reference in references)

    def _evaluate(self, batch: Batch, split: str) -> dict[str, Tensor]:
        rows, losses = dict[str, Tensor](), []
        for index, (target, estimate, reference) in enumerate(zip(TARGETS, *self._estimate(batch), strict=True)):
            rows |= {target: estimate, f"{target}_reference": reference}
            losses.append(F.mse_loss(estimate, reference))
            self._log_epoch(f"Loss/{split}_{target}", losses[-1])
            if self._baseline is not None:  # An error in mmHg is never shown without its baseline.
                if split != "test" or not self._calibrates:  # Or else the report logs it.
                    self._log_epoch(f"MAE/{split}_{target}", (estimate - reference).abs().mean())
                self._log_epoch(f"MeanBaselineMAE/{split}_{target}", (self._baseline[index] - reference).abs().mean())
        self._log_epoch(f"Loss/{split}", losses[0] + losses[1])
        return rows

    def _log_epoch(self, name: str, value: Tensor) -> None:
        self.log(name, value, on_step=False, on_epoch=True, sync_dist=True)

    # What the model remembers of its training data

    def on_fit_start(self) -> None:
        data = window_data(self.trainer)
        self._learns_mean, resumes = data is None, self.trainer.ckpt_path is not None
        if data is not None:
            self._notice_other_preparation()
            held_out, change = (self.provenance.held_out, self.provenance.change) if resumes else (None, None)
            self.provenance = replace(self.provenance.trained_on(data), held_out=held_out, change=change)
        elif not resumes:
            self.provenance = Provenance(cohorts=self.provenance.cohorts)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if (held_out := self.provenance.held_out) is not None and not held_out.outdated:
            self.provenance = replace(self.provenance, held_out=held_out.at_step(self.global_step + 1))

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
        self._calibrates = is_calibrated(self.trainer, self)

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
        checkpoint[KEY][ENTRY] = self.provenance.stored()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.provenance = Provenance.restore(checkpoint.get(KEY, {}).get(ENTRY))

    def configure_callbacks(self) -> list[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return (
            [] if any(isinstance(callback, BloodPressureReport) for callback in callbacks) else [BloodPressureReport()]
        )


def _other(input_layout: str) -> str:
    return next(layout for layout in AXES if layout != input_layout)


def _layout_advice(input_layout: str) -> str:
    return f"If it takes {AXES[_other(input_layout)]}, set --model.input_layout {_other(input_layout)}."


def as_pressures(outputs: Any, rows: int, input_layout: str) -> tuple[Tensor, Tensor]:
    """Two vectors, at least in float32: the squares of errors in mmHg overflow float16."""
    pair = outputs.unbind(1) if isinstance(outputs, Tensor) and outputs.shape == (rows, 2) else outputs
    parts = list(pair) if isinstance(pair, tuple | list) else [pair]
    # A network that ends in squeeze() gives a scalar for a batch of one.
    if len(parts) != 2 or not all(isinstance(part, Tensor) and part.numel() == rows for part in parts):
        found = ", ".join(str(tuple(p.shape)) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
        raise UserError(
            f"For {rows} windows the network must return SBP and DBP, each of shape ({rows},) or ({rows}, 1), but it "
            f"returned {found}. {_layout_advice(input_layout)}"
        )
    sbp, dbp = (part.reshape(rows).to(torch.promote_types(part.dtype, torch.float32)) for part in parts)
    return sbp, dbp
