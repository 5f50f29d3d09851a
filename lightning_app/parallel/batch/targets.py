"""For a step that sees a share: taking a mean cross-entropy over the targets of all replicas."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel.batch.counted import CountedLoss, OnCountedLoss, call_site
from lightning_app.parallel.batch.step import RunStep, Step
from lightning_app.parallel.group import FOR_TARGETS
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches


class TargetsOfReplicas:
    """The call returns the whole batch's value, so any function of it is right too. Its gradient is the share's."""

    def __init__(self, module: nn.Module, mesh: Mesh) -> None:
        self.mesh = mesh
        self._encoders = [layer for layer in module.modules() if isinstance(layer, nn.TransformerEncoder)]

    def run(self, step: Step, call: RunStep, batch: Any) -> Any:
        on_parts = Counter[Hashable]()
        replace = partial(self._over_replicas, step, on_parts)
        mode = OnCountedLoss(torch.compiler.disable(replace) if self.mesh.layout.compile else replace)

        def lifted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with mode.lifted():
                return forward(*args, **kwargs)

        with Patches() as patches, mode:
            for encoder in self._encoders:
                patches.wrap(encoder, "forward", lifted)
            output = call(batch)
        if step.share.rows > 1 and step.share.rows in on_parts.values():
            raise UserError(
                f"{step.method} takes a cross-entropy for each sample, and under whole_batch false each would be "
                "weighed with another rank's. Give the module a method batch_weight(batch) that returns its number of "
                "samples, or leave whole_batch at its default."
            )
        return output

    def _over_replicas(self, step: Step, on_parts: Counter[Hashable], loss: CountedLoss) -> Tensor:
        """A call that only some ranks reach is a mean over each rank's own targets, as under torch's DDP."""
        on_parts[site := call_site()] += len(loss.target) != step.share.rows
        if len(set(self.mesh.world.all_gather_checked(FOR_TARGETS, site))) > 1:
            return loss.compute()
        fraction, replicas = step.share.rows / step.share.total, self.mesh.replicas
        scaled = loss.over(replicas.all_reduce(loss.counted()) * fraction)
        scaled.detach().copy_(replicas.all_reduce(scaled.detach().double() * fraction))  # No backward pass reads it.
        return scaled
