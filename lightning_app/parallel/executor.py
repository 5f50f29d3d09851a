"""Running a step once on each rank, and its backward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.parallel.backward import without_nan_gradients
from lightning_app.parallel.batch import batch_norm
from lightning_app.parallel.batch.autograd import SumOverRanks
from lightning_app.parallel.batch.calls import CallHandler
from lightning_app.parallel.batch.dividing import Divider
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.batch.step import RunStep, Step
from lightning_app.parallel.batch.targets import TargetsOfReplicas
from lightning_app.parallel.gradients import Backward, BackwardPasses
from lightning_app.parallel.metric_snapshot import MetricSnapshot
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.tensor.split_tensor import whole
from lightning_app.parallel.torch_internals import RUN_BACKWARD, is_in_transform, layers_in


class Executor:
    """A step sees the whole batch, and its networks' calls are divided. Under ``whole_batch: false`` it sees a share.

    Attributes:
        handlers: Those of the networks' calls, from the innermost to the outermost.
    """

    def __init__(self, placed: PlacedModel, scope: ShardScope, divider: Divider | None = None) -> None:
        self.placed, self.module, self.mesh, self.scope = placed, placed.module, placed.mesh, scope
        self.divider = divider or Divider(self.module, self.mesh, scope)
        self.handlers: list[CallHandler] = [self.divider] if self.mesh.world.size > 1 else []
        self._targets = TargetsOfReplicas(self.module, self.mesh)
        self._layers: list[nn.Module] = []
        self._patches, self._passes = Patches(), BackwardPasses(placed)
        self._step: Step | None = None
        placed.until_joined.on_undo(self._patches.undo)
        placed.direct.may_compile, placed.direct.uninterrupted = self._leaves_children_alone, self._inside_calls
        if placed.tensor:
            placed.tensor.is_undisturbed = self._leaves_children_alone
        if not placed.layout.splits_model:
            self.divider.on_last_collective = self._passes.release

    @property
    def is_in_call(self) -> bool:
        """Whether a network is running on a part of the batch, or on only some of the ranks."""
        return any(handler.is_inside for handler in self.handlers)

    def run(self, step: Step, call: RunStep, batch: Any) -> Any:
        placed, has_share = self.placed, self.mesh.replicas.size > 1 and not step.is_whole
        self._install()
        placed.direct.step += self._step is None
        if has_share and step.trains and not placed.layout.splits_model:
            placed.copy_buffers()  # As torch's DDP does.
        repeated = None if step.counts else MetricSnapshot(self.module)
        self.divider.collation = step.collation
        for handler in self.handlers:
            handler.begin_step()
        self.scope.begin_step()
        with self._running(step), Patches() as patches:
            if step.is_whole and self.mesh.replicas.size > 1:
                patches.wrap(torch.autograd, RUN_BACKWARD, self._with_whole_weight_gradients)
            output = self._call(
                partial(self._targets.run, step, call) if step.counts_targets and has_share else call, batch
            )
        self.scope.close()
        output = whole(output) if placed.tensor else output
        placed.keep_order()
        # The others may still need this rank. If it frees nothing now, the exchange of logged values serves them.
        frees = not (step.trains and self.module.automatic_optimization)
        waits = frees or self.mesh.replicas is not self.mesh.world or not step.is_whole
        if (placed.root and not placed.stages and waits) or self._synchronises_shares(step):
            self.mesh.replicas.all_gather_checked("past the last layer of its step")
        if frees:
            placed.free()
        if repeated:
            repeated.drop_samples(repeated.updates())
        return output

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        """A share's loss is scaled by its weight, so that the mean of the replicas' gradients is the batch's."""
        scale, synchronises = step.loss_scale, self._synchronises_shares(step)

        def scaled(roots: list[Tensor]) -> None:
            if self.mesh.replicas.size > 1 and not any(root.requires_grad for root in roots):
                return  # A constant, for a share with nothing to learn from.
            with torch.enable_grad():
                roots = [root * scale if scale != 1 and root.numel() == 1 else root for root in roots]
            with nullcontext() if scale else without_nan_gradients(roots):
                backward(roots)

        if self._step and (step.counts_targets or synchronises):  # Another rank may still be in a layer.
            self.mesh.world.all_gather_checked("beginning a backward pass inside the step")
        with self._running(step):
            self._passes.run(roots, scaled, step.is_last, is_local=not (step.is_whole or synchronises))

    def _call(self, call: RunStep, batch: Any) -> Any:
        return self.placed.run_step(call, batch)

    def _install(self) -> None:
        """Once, and again if the user's code has added or replaced a layer."""
        layers = layers_in(self.module)
        if list(map(id, layers)) != list(map(id, self._layers)):
            self._patches.undo()
            self._layers = layers
            if (group := self.scope.group if self.mesh.layout.whole_batch else self.mesh.replicas).size > 1:
                batch_norm.synchronise(self.module, group, self._has_part_of_batch, self._patches)
            for handler in self.handlers:
                handler.install(self._patches)

    @contextmanager
    def _running(self, step: Step) -> Iterator[None]:
        outer, self._step = self._step, step
        try:
            for handler in self.handlers:
                handler.is_active = step.is_whole or handler is not self.divider
            with self.placed.direct.eager():
                yield
        finally:
            self._step = outer
            for handler in self.handlers if outer is None else ():
                handler.is_active = False

    def _leaves_children_alone(self) -> bool:
        is_in_step = self._step is not None or self.placed.runs_alone
        return is_in_step and all(handler.is_inside or not handler.is_active for handler in self.handlers)

    def _inside_calls(self) -> ExitStack:
        stack = ExitStack()
        for handler in self.handlers:
            stack.enter_context(handler.inside())
        return stack

    def _has_part_of_batch(self, norm: nn.Module) -> bool:
        """Whether a BatchNorm that is being called needs the other replicas' statistics."""
        if self._step is None or self._step.is_whole:
            return self.divider.is_divided(norm)
        return self._synchronises_all(self._step) or isinstance(norm, nn.SyncBatchNorm)

    def _synchronises_all(self, step: Step) -> bool:
        """If that was asked for, or if a share has fewer than the two samples that BatchNorm needs."""
        return self.placed.layout.sync_batch_norm or step.share.total < 2 * self.mesh.replicas.size

    def _synchronises_shares(self, step: Step) -> bool:
        if step.is_whole or self.mesh.replicas.size == 1:
            return False
        norms = batch_norm.training_batch_norms(self.module)
        return any(self._synchronises_all(step) or isinstance(norm, nn.SyncBatchNorm) for norm in norms)

    def _with_whole_weight_gradients(self, run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """``torch.autograd.grad`` would give each replica its own term of a weight's gradient, and not their mean."""
        gradients, replicas = run(outputs, *args, **kwargs), self.mesh.replicas
        if kwargs.get("accumulate_grad") or self.is_in_call or is_in_transform():
            return gradients
        return tuple(
            SumOverRanks.apply(gradient, replicas) / replicas.size
            if isinstance(given, nn.Parameter) and gradient is not None
            else gradient
            for gradient, given in zip(gradients, args[3], strict=True)
        )
