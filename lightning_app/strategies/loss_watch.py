"""Finding a loss that is not finite, without making the host wait for the device in every step."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_app.errors import UserError


class LossWatch:
    """A loss on the CPU is read at once. Any other is read in the next step, when its copy has arrived."""

    def __init__(self) -> None:
        self._waiting: tuple[int, Tensor, torch.cuda.Event | None] | None = None

    def add(self, step: int, loss: Tensor | None) -> int | None:
        """The number of a step whose loss is now known not to be finite."""
        earlier = self.catch_up()
        if loss is None:
            return earlier
        event = torch.cuda.Event() if loss.is_cuda else None
        self._waiting = step, loss.detach().sum().to("cpu", non_blocking=True), event
        if event:
            event.record()
        return earlier or (self.catch_up() if loss.is_cpu else None)

    def catch_up(self) -> int | None:
        if self._waiting is None:
            return None
        (step, loss, event), self._waiting = self._waiting, None
        if event:
            event.synchronize()
        return None if math.isfinite(loss) else step


def require_finite(steps: Iterable[int | None]) -> None:
    """``steps`` has each rank's answer from its watch."""
    if step := min(filter(None, steps), default=None):
        raise UserError(
            f"The loss is not finite at step {step}, so the run stops. Earlier checkpoints are unaffected. "
            "Check the data for NaN, lower the learning rate, or set --trainer.gradient_clip_val."
        )
