"""Systolic and diastolic pressure from a window of pulse waveform."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_app.models.mean_beat import MeanBeatMLP


class BloodPressureLSTM(nn.Module):
    """Strided convolutions, stacked LSTMs, and a head each for SBP and DBP.

    It maps (batch, channels, time) to two tensors of shape (batch,), in mmHg. Windows may have any length.

    Args:
        channels: Input channels: 1 for the PPG, and 1 more for each of the data's ``derivatives``.
        strides: The stride of each convolution. An LSTM's time grows with its steps, and these divide them.
            With none, the LSTM reads every sample.
        width: Channels after each convolution.
        hidden: Width of each LSTM, in each direction.
        layers: Number of LSTMs.
        bidirectional: Read each window backwards too.
        pooling: What the heads see: the ``mean`` of the LSTM's outputs, or its ``last`` state.
        dropout: Dropout after each LSTM. Its masks differ between layouts.
        centre: A typical SBP and DBP in mmHg. The heads learn the distance from these, in units of ``spread``,
            so training starts near the answer and not at zero.
        spread: Typical standard deviations of SBP and DBP in mmHg.
        beat_hidden: Above 0, the width of a second network that reads the window's mean beat. The two networks err
            differently, and their estimates are averaged.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        channels: int = 1,
        strides: Sequence[int] = (8,),
        width: int = 32,
        hidden: int = 64,
        layers: int = 2,
        bidirectional: bool = False,
        pooling: Literal["mean", "last"] = "mean",
        dropout: float = 0.0,
        centre: tuple[float, float] = (120.0, 70.0),
        spread: tuple[float, float] = (20.0, 10.0),
        beat_hidden: int = 0,
    ) -> None:
        super().__init__()
        if min(channels, width, hidden, layers, *strides) < 1:
            raise ValueError("channels, width, hidden, layers and each of the strides must be at least 1")
        if beat_hidden < 0:
            raise ValueError("beat_hidden must be at least 0")
        if pooling not in ("mean", "last"):
            raise ValueError(f"pooling must be 'mean' or 'last', not {pooling!r}")
        self.init_args = {
            "channels": channels,
            "strides": list(strides),
            "width": width,
            "hidden": hidden,
            "layers": layers,
            "bidirectional": bidirectional,
            "pooling": pooling,
            "dropout": dropout,
            "centre": list(centre),
            "spread": list(spread),
            "beat_hidden": beat_hidden,
        }
        self.channels, self.hidden, self.bidirectional, self.pooling = channels, hidden, bidirectional, pooling

        features = channels
        self.convolutions = nn.ModuleList()
        for stride in strides:
            # Neighbouring kernels overlap, so no sample is skipped.
            self.convolutions.append(nn.Conv1d(features, width, 2 * stride + 3, stride, padding=stride + 1))
            features = width
        # Separate modules, where nn.LSTM(num_layers=...) would be one, so that a pipeline can cut between them.
        self.lstms = nn.ModuleList()
        for _ in range(layers):
            self.lstms.append(nn.LSTM(features, hidden, bidirectional=bidirectional))
            features = hidden * (2 if bidirectional else 1)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.sbp_head = nn.Linear(features, 1)
        self.dbp_head = nn.Linear(features, 1)
        self.beat = MeanBeatMLP(channels, beat_hidden, dropout) if beat_hidden else None
        # Buffers, so that they travel with the weights that were trained for them.
        self.register_buffer("centre", torch.tensor(centre, dtype=torch.float32))
        self.register_buffer("spread", torch.tensor(spread, dtype=torch.float32))

    def forward(self, x: Tensor, apart: bool = False) -> tuple[Tensor, Tensor]:
        """With ``apart``, each network's estimates in place of their mean, as (batch, networks)."""
        windows = x
        for convolution in self.convolutions:
            x = torch.relu(convolution(x))
        x = x.permute(2, 0, 1)  # (time, batch, features), the LSTM's own layout
        for lstm in self.lstms:
            x = self.dropout(lstm(x)[0])
        if self.pooling == "mean":
            x = x.mean(dim=0)
        elif self.bidirectional:
            x = torch.cat([x[-1, :, : self.hidden], x[0, :, self.hidden :]], dim=1)  # each direction's final step
        else:
            x = x[-1]
        scores = [torch.cat([self.sbp_head(x), self.dbp_head(x)], dim=1)]
        if (beat := getattr(self, "beat", None)) is not None:  # A network that version 0.1.0 pickled lacks it.
            scores.append(beat(windows))
        # In float32 under mixed precision too: bfloat16 has steps of a whole mmHg above 128.
        pressures = torch.stack(scores, dim=1) * self.spread + self.centre  # (batch, networks, 2)
        if not apart:
            pressures = pressures.mean(dim=1)
        return pressures[..., 0], pressures[..., 1]
