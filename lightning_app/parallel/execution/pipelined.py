"""A pipeline's choice between its two executors: the schedule where that is right, and lock step where it is not."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.microbatches import Microbatch, divide
from lightning_app.parallel.batches.seeds import reseed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.entries import Entry
from lightning_app.parallel.execution.batch_norm import training_batch_norms
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.execution.lock_step import LockStepExecutor
from lightning_app.parallel.execution.routes import Key, Route, Routes
from lightning_app.parallel.execution.scheduled import Attempt, ScheduledExecutor, without_fused_encoder
from lightning_app.parallel.execution.shared_tracer import SharedTracer
from lightning_app.parallel.placement.elsewhere import View
from lightning_app.parallel.placement.placed_model import Backward, PlacedModel
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.planning.tracing import Trace
from lightning_app.parallel.snapshot import MISSING, Change, same
from lightning_app.parallel.step_snapshot import StepSnapshot
from lightning_app.parallel.torch_internals import BatchNorm

_SETBACKS = 3  # After so many steps that the schedule could not run, it is not tried again.

AddLogs = Callable[[Sequence[Entry], float, int], None]


class _OnlyThisStep(Obstacle):
    """The step sets something that it may set only once, such as a flag."""


class PipelineExecutor:
    """Each shape of input has a route, traced or predicted. A run that leaves it is taken back and run again.

    Args:
        placed: The cut model.
        add_logs: Takes a microbatch's entries, its fraction of the share, and its number of samples.
        others: Gives what a step may change besides its module, such as the optimizers' settings.
        say_once: For notices.
    """

    def __init__(
        self, placed: PlacedModel, add_logs: AddLogs, others: Callable[[], list[Any]], say_once: SayOnce
    ) -> None:
        self.placed, self.module, self.mesh = placed, placed.module, placed.mesh
        self.add_logs, self.others, self.say_once = add_logs, others, say_once
        self.scheduled, self.lock_step = ScheduledExecutor(placed, say_once), LockStepExecutor(placed, say_once)
        self.traced_names: set[str] = set()
        """What this rank would log if it ran whole steps."""
        self._given_up: set[Hashable] = set()
        self._setbacks: Counter[Hashable] = Counter()
        self._routes = Routes()
        self.was_scheduled = False

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        attempt = self._schedule(step, call, batch) if self.may_overlap(step) else None
        self.was_scheduled = attempt is not None
        if attempt is None:
            self.traced_names.clear()
            return self.lock_step.run(step, call, batch)
        for logs in attempt.logs:
            self.add_logs(*logs)
        return self.scheduled.finish(attempt)

    def run_undivided(self, call: Call, batch: Any) -> Any:
        return self.lock_step.run_undivided(call, batch)

    def divides(self, step: Step) -> bool:
        return self.was_scheduled or self.lock_step.divides(step)

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        self.scheduled.backward(step) if self.was_scheduled else self.lock_step.backward(step, roots, backward)

    def may_overlap(self, step: Step) -> bool:
        return (
            self.placed.plan.obstacle is None and not step.is_whole and (step.method, step.loader) not in self._given_up
        )

    def _schedule(self, step: Step, call: Call, batch: Any) -> Attempt | None:
        """The run that counts, or None if the step is to go in lock step."""
        kind, norms = (step.method, step.loader), training_batch_norms(self.module)
        if needs_whole_statistics(norms, self.placed.layout.sync_batch_norm):
            self._give_up(step, "BatchNorm is to see the whole batch")
            return None
        if norms and step.share.total < 2 * self.mesh.replicas.size:
            return None  # Its statistics need the samples of all replicas.
        microbatches = microbatches_of(self.placed, step, batch)
        for is_retry in (False, True):
            routes, obstacle = self._find_routes(step, call, microbatches)
            if obstacle is None and step.counts_targets and not step.is_checked:
                several = self.mesh.world.meet("beginning a schedule", any(len(route.losses) > 1 for route in routes))
                if any(several):
                    self._give_up(step, "it may compute a cross-entropy for each sample")
                    return None
            if obstacle is None:
                attempt = Attempt(step, call, microbatches or [], routes, StepSnapshot(self.module, *self.others()))
                self.scheduled.run(attempt)
                if (obstacle := self._judge(attempt)) is None:
                    return attempt
                self._routes = Routes()
            if not isinstance(obstacle, _OnlyThisStep) and (is_retry or not routes):
                self._give_up(step, str(obstacle))
                return None
            self._setbacks[kind] += 1
            if self._setbacks[kind] > _SETBACKS:
                self._give_up(step, str(obstacle))
                return None
            if isinstance(obstacle, _OnlyThisStep):
                break
        return None

    def _give_up(self, step: Step, reason: str) -> None:
        self._given_up.add((step.method, step.loader))
        announce_lock_step(step.method, reason, self.say_once)

    def _judge(self, attempt: Attempt) -> Obstacle | None:
        """Take the run back if any rank has met a problem, or has found the module changed."""
        caches = set().union(*(route.caches for route in attempt.routes))
        changes = [change for change in _of_state(attempt.before.changes()) if change.place.path not in caches]
        problem = attempt.problem or (f"it changes {changes[0].place.path}" if changes else None)
        can_repeat = all(change.undo for change in changes) and (attempt.step.is_first or not attempt.step.trains)
        problems, repeatable = zip(*self.mesh.world.meet("ending a schedule", (problem, can_repeat)), strict=True)
        if (problem := next(filter(None, problems), None)) is None:
            return None
        if not all(repeatable):
            raise UserError(
                f"The pipeline's stages cannot overlap in this {attempt.step.method}, because {problem}, and what they "
                "have computed cannot be taken back. Set whole_batch."
            )
        attempt.before.restore()
        return Obstacle(problem)

    def _find_routes(
        self, step: Step, call: Call, microbatches: list[Microbatch] | None
    ) -> tuple[list[Route], Obstacle | None]:
        """The route of each microbatch that has samples, or an obstacle on all ranks if any has one."""
        kind = (step.method, step.loader, tuple(child.training for child in self.module.modules()))
        batches = [microbatch.data for microbatch in microbatches or () if microbatch.rows]
        keys = [Key.of(kind, data) for data in batches]
        # A wrong prediction costs nothing but time, as long as its run can be taken back.
        may_predict = step.is_first and not (self.placed.root or self._setbacks[step.method, step.loader])
        found = {key: route for key in dict.fromkeys(keys) if (route := self._routes.find(key, may_predict))}
        new = {key: data for key, data in zip(keys, batches, strict=True) if key not in found}
        counts = self.mesh.world.meet("beginning a schedule", len(new) if batches else None)
        if None in counts:
            return [], Obstacle("its batch cannot be cut into microbatches")
        if not any(counts):
            return [found[key] for key in keys], None
        # Tracing gathers sharded weights, so a replica with no new shapes runs dummy traces beside the others.
        spare = [(None, batches[0])] * (max(counts) - len(new))
        for key, data in (*new.items(), *spare):
            route, obstacle = self._route(
                step, call, data, [other for other in batches if other is not data], key is None
            )
            if obstacle := next(filter(None, self.mesh.world.meet("tracing a step", obstacle)), None):
                return [], obstacle
            if key is not None:
                found[key] = route
                self._routes.add(key, route)
        return [found[key] for key in keys], None

    def _route(
        self, step: Step, call: Call, data: Any, others: list[Any], is_spare: bool
    ) -> tuple[Any, Obstacle | None]:
        route, obstacle, changes = None, None, {}
        try:
            if not is_spare or self.placed.root:
                trace, stages = self._trace(step, call, data)
                route, changes = Route(self.module, trace, stages, self.placed.plan), _by_path(trace)
        except Exception as error:
            obstacle = error if isinstance(error, Obstacle) else Obstacle(f"it cannot be traced ({error})")
        # A second trace, on other samples, tells a cache from what the step keeps of its samples or counts up.
        if (
            any(self.mesh.world.meet("tracing a step", bool(changes)))
            and obstacle is None
            and (route or self.placed.root)
        ):
            again = _by_path(self._trace(step, call, others[0] if others else data)[0])
            for path, change in changes.items():
                if not (_may_be_cache(change) and path in again and same(again[path].after, change.after)):
                    return None, Obstacle(f"it changes {path}")
                if not (others and isinstance(change.after, Tensor)):
                    obstacle = _OnlyThisStep(f"it changes {path}")
        if route:
            route.caches = set(changes)
        return route, obstacle

    def _trace(self, step: Step, call: Call, data: Any) -> tuple[Trace, list[int]]:
        placed = self.placed
        with placed.as_placed(View.ZEROS), placed.alone(), without_fused_encoder():
            reseed(*step.own_seed)
            tracer = SharedTracer(placed)
            try:
                trace = placed.run_step(partial(tracer.run, call, data, self.others()))
            finally:
                placed.free()
        self.traced_names |= trace.logged
        return trace, tracer.stages


def needs_whole_statistics(norms: Iterable[nn.Module], sync_batch_norm: bool) -> bool:
    return any(sync_batch_norm or isinstance(norm, nn.SyncBatchNorm) for norm in norms)


def microbatches_of(placed: PlacedModel, step: Step, batch: Any) -> list[Microbatch] | None:
    stated = getattr(placed.module, "batch_weight", None) if step.method != "predict_step" else None
    weigh = (lambda part: float(stated(part))) if stated else None
    return divide(batch, step, placed.layout, weigh, least=2 if training_batch_norms(placed.module) else 1)


def lasting_change(trace: Trace) -> str | None:
    """Something that the traced step changes, and that is sure to put a pipeline in lock step."""
    return next((path for path, change in _by_path(trace).items() if not _may_be_cache(change)), None)


def announce_lock_step(method: str, reason: str, say_once: SayOnce) -> None:
    say_once(
        f"Notice: the pipeline runs {method} in lock step, because {reason}. The step runs once for each replica, but "
        "the stages no longer overlap, so only one of them computes at a time. Set whole_batch to silence this notice."
    )


def _of_state(changes: list[Change]) -> list[Change]:
    """Without those that the schedule allows for: of metrics, and of BatchNorm's running statistics."""
    kept = (change for change in changes if change.place.metric is None)
    return [change for change in kept if not (change.place.is_buffer and isinstance(change.place.layer, BatchNorm))]


def _by_path(trace: Trace) -> dict[str, Change]:
    return {change.place.path: change for change in _of_state(trace.changes)}


def _may_be_cache(change: Change) -> bool:
    """Not if it may be a counter, or a tensor that replaces an earlier one and may depend on it."""
    is_new = change.before is MISSING or change.before is None or change.target is None
    return is_new and not (type(change.before) in (int, float) or isinstance(change.before, Tensor))
