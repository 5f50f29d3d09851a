"""Gradient accumulation that gives the step of one large batch, although the batches have unequal numbers of tokens."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_app.parallel.group import local
from lightning_app.strategies import GlobalBatchStrategy


class Window:
    """The batches of one optimizer step, each of which is to count by its number of tokens.

    The total is known only after the last. So each loss is weighted by its tokens over the first batch's, which keeps
    the gradients at their usual size, and these are scaled once more before the step.
    """

    def __init__(self) -> None:
        self.batches, self.is_open = 1, False
        self._first = self._latest = self._total = self._earlier_mean = torch.zeros(())

    def add(self, tokens: Tensor, earlier_mean: Tensor | None) -> None:
        """``earlier_mean`` is the mean loss of the batches before, or None at the first."""
        self.is_open = True
        if earlier_mean is None:
            self._first, self._total = tokens.clamp(min=1), torch.zeros_like(tokens)
        self._latest, self._total = tokens, self._total + tokens
        self._earlier_mean = torch.zeros_like(tokens) if earlier_mean is None else earlier_mean

    def weighted(self, loss: Tensor) -> Tensor:
        return loss if self.batches == 1 else loss * (self._latest.double() / self._first).to(loss.dtype)

    def mean_with(self, loss: Tensor) -> Tensor:
        if self.batches == 1:
            return loss
        share = self._latest / self._total.clamp(min=1)
        return self._earlier_mean * (1 - share) + loss * share

    def finish(self, gradients: Iterable[Tensor]) -> None:
        """Lightning has divided each loss by ``batches``, also in an epoch's short last window."""
        self.is_open = False
        factor = self.batches * self._first.double() / self._total.clamp(min=1)
        for gradient in map(local, gradients) if self.batches > 1 else ():
            gradient.mul_(factor.to(gradient.device))


class ByTokens(Callback):
    """Keeps a module's ``window``. As a callback, it leaves the module's own hooks free for subclasses."""

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        window, strategy = pl_module.window, trainer.strategy
        window.batches = trainer.accumulate_grad_batches
        if window.batches > 1:
            own = pl_module.batch_weight(batch).float()
            is_ours = isinstance(strategy, GlobalBatchStrategy)
            tokens = strategy.sum_over_shares(own) if is_ours else strategy.reduce(own, reduce_op="sum")  # type: ignore[attr-defined]
            window.add(tokens, trainer.callback_metrics["Loss/train"] if window.is_open else None)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        pl_module.window.finish(one.grad for one in pl_module.parameters() if one.grad is not None)
