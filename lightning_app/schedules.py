"""Learning-rate schedules."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_app.console import say
from lightning_app.errors import UserError


class WarmupCosine(LRScheduler):
    """A linear rise to each parameter group's own learning rate, then half a cosine down to the floor.

    The schedule counts calls of ``step``, which come after each epoch or after each optimizer step. With floor m, peak
    p, W steps of warm-up and T in all, the learning rate at step e is m + (e+1)(p−m)/W while e < W, then
    m + (p−m)(1 + cos(π(e−W)/(T−W)))/2, and m from T on.

    Args:
        optimizer: The optimizer, whose learning rates are the peaks.
        warmup: Length of the warm-up in steps or epochs or, below 1, as a fraction of ``total``.
        total: Length of the schedule in steps or epochs. By default this package's tasks set it to the run's length.
        floor: The learning rate that the warm-up rises from and the cosine falls to.
    """

    def __init__(
        self, optimizer: Optimizer, warmup: int | float = 0, total: int | None = None, floor: float = 0.0
    ) -> None:
        if not warmup >= 0 or (warmup >= 1 and warmup % 1 != 0):
            raise UserError(f"warmup is {warmup}. Give a whole number of steps or epochs, or a fraction below 1.")
        peak = max(float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups)
        if not 0 <= floor <= peak:
            raise UserError(f"floor is {floor}. Give a learning rate between 0 and the optimizer's own, {peak}.")
        self.warmup = warmup
        self.floor = floor
        self.steps_per_epoch: float | None = None
        """Set if ``total`` follows from a number of epochs, so that a resumed run can have another batch size."""
        self._total: int | None = None
        super().__init__(optimizer)
        self.total = total

    @property
    def total(self) -> int | None:
        """The number of steps in all. Setting it corrects the current learning rate, which may depend on it."""
        return self._total

    @total.setter
    def total(self, steps: int | None) -> None:
        if steps is not None and not 1 <= steps < math.inf:
            raise UserError(f"WarmupCosine cannot last {steps} steps. Set its total, or max_epochs or max_steps.")
        self._total = None if steps is None else int(steps)
        self._apply_rates()

    def get_lr(self) -> list[float | Tensor]:
        height = self._height(self.last_epoch)
        return [self.floor + (peak - self.floor) * height for peak in self.base_lrs]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the position and the peaks, but keep this schedule's shape: a resumed run may be a longer one."""
        self.last_epoch = state_dict["last_epoch"]
        then, now = state_dict.get("steps_per_epoch"), self.steps_per_epoch
        if then and now and then != now:
            self.last_epoch = round(self.last_epoch * now / then)
            say(
                f"Notice: an epoch now has {now:g} optimizer steps instead of {then:g}. WarmupCosine goes on from the "
                "same point of the run."
            )
        self.base_lrs = list(state_dict["base_lrs"])
        self._step_count = self.last_epoch + 1
        self.total = self.total or state_dict.get("_total")

    def _height(self, step: int) -> float:
        """How far the learning rate stands between the floor (0) and the peak (1)."""
        warmup = self.warmup if self.warmup >= 1 else round(self.warmup * (self.total or 0))
        if step < warmup:
            return (step + 1) / warmup
        if self.total is None:
            if step == 0:  # The constructor asks for this one, before a task has had the chance to set the total.
                return 1.0
            raise UserError("WarmupCosine does not know how long the run is. Give it a total.")
        if step >= self.total:
            return 0.0
        return (1 + math.cos(math.pi * (step - warmup) / (self.total - warmup))) / 2

    def _apply_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
