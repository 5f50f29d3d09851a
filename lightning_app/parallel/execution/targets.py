"""Taking a mean cross-entropy over the targets of all replicas, as one process does."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.console import SayOnce
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.counted import CountedLoss, OnCountedLoss, call_site
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.group import FOR_TARGETS
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches


class TargetsOfReplicas:
    """The call returns the whole batch's value, so any function of it is right too. Its gradient is the share's."""

    def __init__(self, module: nn.Module, mesh: Mesh, say_once: SayOnce) -> None:
        self.mesh, self.say_once = mesh, say_once
        self._encoders = [layer for layer in module.modules() if isinstance(layer, nn.TransformerEncoder)]

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        replace = partial(self._over_replicas, step, set())
        mode = OnCountedLoss(torch.compiler.disable(replace) if self.mesh.layout.compile else replace)

        def lifted(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with mode.lifted():
                return forward(*args, **kwargs)

        with Patches() as patches, mode:
            for encoder in self._encoders:
                patches.wrap(encoder, "forward", lifted)
            return call(batch)

    def _over_replicas(self, step: Step, sites: set[Hashable], loss: CountedLoss) -> Tensor:
        if not loss.target.is_cpu and self._all_are_here(step, sites):
            return self._on_device(step, loss)
        count = float(loss.counted())
        mean = loss.mean(count)
        own = call_site(), step.share.rows, count if step.counts else 0.0, float(mean.detach())
        shares = self.mesh.by_replica(self.mesh.world.meet(FOR_TARGETS, own))
        present = [share for share in shares if share is not None and share[1]]
        if len({site for site, *_ in present}) > 1 or sum(rows for _, rows, *_ in present) < step.share.total:
            self.say_once(
                "Notice: only some ranks reach a call of cross_entropy or nll_loss, so its mean is over each rank's "
                "own targets, and the result may differ from one process's. Set whole_batch."
            )
            return mean if count else loss.compute()
        if not step.is_checked and present[0][0] in sites and len({t / rows for _, rows, t, _ in present}) > 1:
            self.say_once(
                "Notice: one line calls cross_entropy or nll_loss several times in a step. If it does so for single "
                "samples, the result differs from one process's. Leave check_division on, or set whole_batch."
            )
        sites.add(present[0][0])
        total = sum(targets for _, _, targets, _ in present)
        if not total:
            return loss.compute()
        value = sum(targets * other for _, _, targets, other in present if targets) / total
        factor = count * step.share.total / (total * step.share.rows) if step.counts else 0.0
        scaled = mean if factor == 1 else mean * factor
        scaled.detach().fill_(value)  # No backward pass reads it.
        return scaled

    def _all_are_here(self, step: Step, sites: set[Hashable]) -> bool:
        """Whether all ranks have reached this call, and nothing about it calls for a notice."""
        site = call_site()
        if set(self.mesh.world.meet(FOR_TARGETS, (site, step.is_checked or site not in sites))) != {(site, True)}:
            return False
        sites.add(site)
        return True

    def _on_device(self, step: Step, loss: CountedLoss) -> Tensor:
        """The same result without reading a number, for which the host would have to wait."""
        share, counted = step.share, loss.counted()
        total = self.mesh.replicas.all_reduce(counted if step.counts else counted.zero_())
        scaled = loss.over(total * (max(share.rows, 1) / share.total))
        part = scaled.detach().double() * (share.rows / share.total) if step.counts else torch.zeros_like(total)
        scaled.detach().copy_(self.mesh.replicas.all_reduce(part))
        return scaled
