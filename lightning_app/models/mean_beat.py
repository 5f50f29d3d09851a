"""Systolic and diastolic pressure from the mean beat of a window of pulse waveform."""

from torch import Tensor, nn
from torch.nn import functional as F

# Where a beat is read, in samples from its steepest rise: at 125 Hz, every 16 ms from 0.16 s before to 0.42 s after.
BEFORE, AFTER, STRIDE = 20, 52, 2
SHARPNESS = 8


def mean_beat(windows: Tensor) -> Tensor:
    """From (batch, channels, time) to (batch, channels, delays): the beats, aligned at their rises and averaged.

    No beat is detected. Each sample counts as a rise by a high power of its slope, so the result changes smoothly with
    the waveform, and the same on every device.
    """
    slope = F.pad((windows[:, 0, 2:] - windows[:, 0, :-2]).relu(), (1, 1))
    rises = (slope / slope.amax(dim=1, keepdim=True).clamp(min=1e-4)) ** SHARPNESS
    delayed = F.pad(rises, (AFTER, BEFORE)).unfold(1, windows.shape[2], STRIDE)  # (batch, delays, time)
    # The 0.1 gives 0, the waveform's mean, to a delay that lies outside the window for every beat.
    return (windows @ delayed.mT) / (delayed.sum(dim=2)[:, None] + 0.1)


class MeanBeatMLP(nn.Module):
    """One hidden layer on the mean beat. It maps (batch, channels, time) to (batch, 2), in no unit."""

    def __init__(self, channels: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(channels * ((BEFORE + AFTER) // STRIDE + 1), hidden)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.head = nn.Linear(hidden, 2)

    def forward(self, windows: Tensor) -> Tensor:
        return self.head(self.dropout(self.hidden(mean_beat(windows).flatten(1)).relu()))
