"""The executor that runs a step once on each replica: on its share, or on the whole batch with its networks divided."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.console import SayOnce
from lightning_app.parallel.batches.seeds import Draw, reseed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution import batch_norm
from lightning_app.parallel.execution.backward import without_nan_gradients
from lightning_app.parallel.execution.dividing import Divider, WholeWeightGradients
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.execution.targets import TargetsOfReplicas
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.placed_model import Backward, PlacedModel
from lightning_app.parallel.step_snapshot import StepSnapshot


class DirectExecutor:
    def __init__(self, placed: PlacedModel, say_once: SayOnce) -> None:
        self.placed, self.module, self.mesh, self.say_once = placed, placed.module, placed.mesh, say_once
        self._divider = Divider(self.module, self.mesh, say_once)
        self._targets = TargetsOfReplicas(self.module, self.mesh, say_once)
        self._synchronised: dict[nn.Module, str] = {}
        self._is_prepared = False

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        placed, is_divided = self.placed, self.mesh.replicas.size > 1
        if step.trains and not placed.layout.splits_model and not placed.layout.whole_batch:
            placed.copy_buffers()  # As torch's DDP does.
        self._synchronised = self._batch_norms_to_synchronise(step) if is_divided else {}
        reseed(*step.own_seed, Draw.STEP)
        before = None if step.counts else StepSnapshot(self.module)
        self._divider.begin_step()
        with self._prepared(step, for_backward=False):
            output = self._call(
                partial(self._targets.run, step, call) if step.counts_targets and is_divided else call, batch
            )
        self._divider.scope.close()
        self._wait_for_replicas()
        if not (step.trains and self.module.automatic_optimization):
            placed.free()
        if before:
            before.undo_filler(step.counters)
        return output

    def run_undivided(self, call: Call, batch: Any) -> Any:
        """Run a step on a batch that all ranks have, as one process would. No backward pass may follow."""
        try:
            with Patches() as patches:
                self._intercept_blocks(patches, for_backward=False)
                output = self._call(call, batch)
            self._wait_for_replicas()
            return output
        finally:
            self.placed.free()

    def divides(self, step: Step) -> bool:
        return self.mesh.replicas.size > 1 and not step.is_whole

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        """The loss is scaled by the share's weight, so that the mean of the replicas' gradients is the batch's."""
        scale = step.loss_scale
        if scale != 1 and any(root.numel() > 1 for root in roots):
            self.say_once(
                "Notice: a backward pass starts from a tensor that is not a scalar loss, so it is not weighed by the "
                "size of each rank's share. A batch that does not divide evenly gives another result than one "
                "process, unless whole_batch is set."
            )

        def scaled(roots: list[Tensor]) -> None:
            if self.mesh.replicas.size > 1 and not any(root.requires_grad for root in roots):
                return  # A constant, for a share with nothing to learn from.
            with torch.enable_grad():
                roots = [root * scale if scale != 1 and root.numel() == 1 else root for root in roots]
            with nullcontext() if scale else without_nan_gradients(roots):
                backward(roots)

        if self._is_prepared and (step.counts_targets or self._synchronised):  # Another rank may still be in a layer.
            self.mesh.world.meet("beginning a backward pass inside the step")
        with self._prepared(step, for_backward=True):
            self.placed.backward(roots, scaled, step.is_last, overlap=not (step.is_whole or self._synchronised))

    def _wait_for_replicas(self) -> None:
        """The other replicas may still need this rank, for FSDP's gathers or for synchronised BatchNorm."""
        if self._synchronised or (self.placed.root and not self.placed.stages):
            self.mesh.replicas.meet("past the last layer of its step")

    def _call(self, call: Call, batch: Any) -> Any:
        return self.placed.run_step(call, batch)

    def _intercept_blocks(self, patches: Patches, for_backward: bool) -> None:
        """For the lock-step executor to override. Without a pipeline there is nothing to intercept."""

    @contextmanager
    def _prepared(self, step: Step, for_backward: bool) -> Iterator[None]:
        if self._is_prepared:
            yield
            return
        with Patches() as patches:
            self._is_prepared = True
            patches.on_undo(partial(setattr, self, "_is_prepared", False))
            is_divided = self._divider.is_divided if step.is_whole else lambda layer: True
            batch_norm.synchronise(self._synchronised, self.mesh.replicas, step.share.rows > 0, is_divided, patches)
            self._intercept_blocks(patches, for_backward)
            if step.is_whole and self.mesh.world.size > 1:
                self._divider.install(patches, for_backward)
            may_ask = step.is_whole and step.trains and not (for_backward or self.placed.layout.splits_model)
            with WholeWeightGradients(self._divider) if may_ask else nullcontext():
                yield

    def _batch_norms_to_synchronise(self, step: Step) -> dict[nn.Module, str]:
        """All of them if that was asked for, or if a share has fewer than the two samples that BatchNorm needs."""
        layers = batch_norm.training_batch_norms(self.module)
        if step.is_whole or self.placed.layout.sync_batch_norm or step.share.total < 2 * self.mesh.replicas.size:
            return layers
        return {layer: name for layer, name in layers.items() if isinstance(layer, nn.SyncBatchNorm)}
