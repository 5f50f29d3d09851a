"""A pipeline's two executors. By default every stage runs the step once, and the stages overlap inside its calls."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_app.errors import UserError
from lightning_app.parallel.batch.batch_norm import training_batch_norms
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.batch.step import RunStep, Step
from lightning_app.parallel.entries import Entry
from lightning_app.parallel.executor import Executor
from lightning_app.parallel.gradients import Backward
from lightning_app.parallel.metric_snapshot import MetricSnapshot
from lightning_app.parallel.pipeline.lock_step import LockStep
from lightning_app.parallel.pipeline.microbatches import Microbatch, divide
from lightning_app.parallel.pipeline.route_finding import RouteFinder
from lightning_app.parallel.pipeline.scheduled import ScheduledSteps, ScheduleRun
from lightning_app.parallel.pipeline.schedules import Event
from lightning_app.parallel.pipeline.staged_calls import StagedCalls
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.torch_internals import is_in_transform

AddLogs = Callable[[Sequence[Entry], float, int], None]


class PipelineExecutor(Executor):
    def __init__(self, placed: PlacedModel, scope: ShardScope) -> None:
        self.lock_step = LockStep(placed)
        overlaps = placed.layout.whole_batch and placed.mesh.pipeline.size > 1
        super().__init__(placed, scope, StagedCalls(placed, scope, self.lock_step) if overlaps else None)
        if not overlaps and self.mesh.replicas.size == 1:
            self.handlers.clear()
        if self.mesh.pipeline.size > 1:
            self.handlers.insert(0, self.lock_step)
            self.lock_step.outer = self.divider

    @property
    def timeline(self) -> list[Event]:
        return self.divider.timeline if isinstance(self.divider, StagedCalls) else []

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        super().backward(step, roots, backward)
        self.mesh.pipeline.finish_posts()

    def _call(self, call: RunStep, batch: Any) -> Any:
        placed, borrowing = self.placed, self.placed.borrowing
        if borrowing is None:
            return placed.run_step(call, batch)

        def anchored() -> Any:
            with _ThroughAllStages(self.lock_step.anchor):
                return call(batch)

        outer, borrowing.in_step = borrowing.in_step, True
        try:
            output = placed.run_step(placed.run_hook, anchored)
            self.mesh.pipeline.all_gather_checked("past its last layer")
            self.mesh.pipeline.finish_posts()
            return output
        finally:
            borrowing.in_step = outer


class ScheduleExecutor(PipelineExecutor):
    """Under ``whole_batch: false`` the step runs once for each microbatch, unless its trace shows that it cannot.

    ``add_logs`` takes a microbatch's entries, its fraction of the share, and its number of samples.
    """

    def __init__(self, placed: PlacedModel, scope: ShardScope, add_logs: AddLogs) -> None:
        super().__init__(placed, scope)
        self.add_logs, self.scheduled = add_logs, ScheduledSteps(placed)
        self._finder = RouteFinder(placed, None)
        self._given_up: set[Hashable] = set()
        self._was_scheduled = False

    @property
    def timeline(self) -> list[Event]:
        return self.scheduled.timeline

    def run(self, step: Step, call: RunStep, batch: Any) -> Any:
        may_overlap = not (self.placed.plan.is_guessed or step.is_whole or (step.method, step.loader) in self._given_up)
        with self.placed.direct.eager():
            attempt = self._prepare(step, call, batch) if may_overlap else None
        self._was_scheduled = attempt is not None
        if attempt is None:
            return super().run(step, call, batch)
        self.placed.direct.step += 1
        with self.placed.direct.eager():
            self.scheduled.run(attempt)
        if problem := next(
            filter(None, self.mesh.world.all_gather_checked("ending a schedule", attempt.problem)), None
        ):
            raise UserError(
                f"The pipeline cannot run this {step.method} once for each microbatch, because {problem}. Leave "
                "whole_batch at its default."
            )
        for logs in attempt.logs:
            self.add_logs(*logs)
        return self.scheduled.finish(attempt)

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        self.scheduled.backward(step) if self._was_scheduled else super().backward(step, roots, backward)

    def _prepare(self, step: Step, call: RunStep, batch: Any) -> ScheduleRun | None:
        """None if the step is to go in lock step."""
        kind, norms = (step.method, step.loader), training_batch_norms(self.module)
        if norms and step.share.total < 2 * self.mesh.replicas.size:
            return None  # Its statistics need the samples of all replicas.
        microbatches = microbatches_of(self.placed, step, batch) or []
        batches = [microbatch.data for microbatch in microbatches if microbatch.rows]
        modes = tuple(child.training for child in self.module.modules())
        try:
            if needs_whole_statistics(norms, self.placed.layout.sync_batch_norm):
                raise CannotOverlap("BatchNorm is to see the whole batch")
            routes = self._finder.find(
                self.placed.plan, (*kind, modes), step.own_seed, call, batches, may_predict=False
            )
        except CannotOverlap as refusal:
            self._given_up.add(kind)
            self.scope.notice(lock_step_notice(step.method, str(refusal)), f"lock step in {step.method}")
            return None
        return ScheduleRun(step, call, microbatches, routes, MetricSnapshot(self.module))


def needs_whole_statistics(norms: Iterable[nn.Module], sync_batch_norm: bool) -> bool:
    return any(sync_batch_norm or isinstance(norm, nn.SyncBatchNorm) for norm in norms)


def microbatches_of(placed: PlacedModel, step: Step, batch: Any) -> list[Microbatch] | None:
    stated = getattr(placed.module, "batch_weight", None) if step.method != "predict_step" else None
    weigh = (lambda part: float(stated(part))) if stated else None
    return divide(batch, step, placed.layout, weigh, least=2 if training_batch_norms(placed.module) else 1)


def lock_step_notice(method: str, reason: str) -> str:
    return (
        f"Notice: the pipeline's stages take turns in {method}, because {reason}. With whole_batch at its default, "
        "they may overlap inside the calls of its networks."
    )


class _ThroughAllStages(TorchFunctionMode):
    """A backward pass to some inputs skips what does not lead to them, which must be the same on all ranks."""

    is_idle = True  # Inside a block that one stage runs alone. Anywhere else, borrowing is not idle.

    def __init__(self, anchor: Tensor) -> None:
        super().__init__()
        self.anchor = anchor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_transform():
            raise UserError(
                "A pipeline's stages cannot go through torch.func, such as vmap. Use torch.autograd.grad, or ddp."
            )
        if func is torch.autograd.grad and any(isinstance(tensor, torch.nn.Parameter) for tensor in args[1]):
            raise UserError(
                "Under a pipeline, torch.autograd.grad cannot reach the weights of other stages. Call backward instead."
            )
        if func in (Tensor.backward, torch.autograd.backward) and (inputs := kwargs.get("inputs")) is not None:
            kwargs = kwargs | {"inputs": [*([inputs] if isinstance(inputs, Tensor) else inputs), self.anchor]}
        return func(*args, **kwargs)
