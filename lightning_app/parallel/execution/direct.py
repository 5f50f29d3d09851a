"""The executor for a model in one stage: the step runs once, on this replica's share."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.batches.seeds import Draw, reseed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution.backward import without_nan_gradients
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.placement.placed_model import Backward, PlacedModel
from lightning_app.parallel.records import Records


class DirectExecutor:
    def __init__(self, placed: PlacedModel, notice: Callable[[str], None]) -> None:
        self.placed, self.notice = placed, notice

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        placed = self.placed
        if step.trains and not placed.root:
            placed.copy_buffers()  # As torch's DDP does.
        reseed(*step.own_seed, Draw.STEP)
        before_filler = None if step.share.rows else Records(placed.module)
        output = placed.run_step(call, batch)
        if not (step.trains and placed.module.automatic_optimization):
            placed.free()
        if before_filler:
            before_filler.undo_filler()
        return output

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        """The loss is scaled by the share's weight, so that the mean of the replicas' gradients is the batch's."""
        scale = step.loss_scale
        if scale != 1 and any(root.numel() > 1 for root in roots):
            self.notice(
                "Notice: a backward pass starts from a tensor that is no scalar loss, so it is not weighed by the "
                "size of each rank's share. A batch that does not divide evenly gives another result than one process."
            )

        def scaled(roots: list[Tensor]) -> None:
            if self.placed.mesh.replicas.size > 1 and not any(root.requires_grad for root in roots):
                return  # A constant, for a share with nothing to learn from.
            with torch.enable_grad():
                roots = [root * scale if scale != 1 and root.numel() == 1 else root for root in roots]
            with nullcontext() if scale else without_nan_gradients(roots):
                backward(roots)

        self.placed.backward(roots, scaled, exchange=step.is_last)
