"""A pipeline's choice between its two executors: the schedule where that is right, and lock step where it is not."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.microbatches import Microbatch, divide
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.entries import Entry
from lightning_app.parallel.execution.batch_norm import training_batch_norms
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.execution.lock_step import LockStepExecutor
from lightning_app.parallel.execution.route_finding import OnlyThisStep, RouteFinder, of_state
from lightning_app.parallel.execution.scheduled import Attempt, ScheduledExecutor
from lightning_app.parallel.placement.placed_model import Backward, PlacedModel
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.step_snapshot import StepSnapshot

_SETBACKS = 3  # After so many steps that the schedule could not run, it is not tried again.

AddLogs = Callable[[Sequence[Entry], float, int], None]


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
        self._finder = RouteFinder(placed, self.module, others)
        self.traced_names = self._finder.traced_names
        self._given_up: set[Hashable] = set()
        self._setbacks: Counter[Hashable] = Counter()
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
        batches = [microbatch.data for microbatch in microbatches or () if microbatch.rows]
        modes = tuple(child.training for child in self.module.modules())
        for is_retry in (False, True):
            # A wrong prediction costs nothing but time, as long as its run can be taken back.
            may_predict = step.is_first and not (self.placed.root or self._setbacks[kind])
            routes, obstacle = self._finder.find((*kind, modes), step.own_seed, call, batches, may_predict)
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
                self._finder.forget()
            if not isinstance(obstacle, OnlyThisStep) and (is_retry or not routes):
                self._give_up(step, str(obstacle))
                return None
            self._setbacks[kind] += 1
            if self._setbacks[kind] > _SETBACKS:
                self._give_up(step, str(obstacle))
                return None
            if isinstance(obstacle, OnlyThisStep):
                break
        return None

    def _give_up(self, step: Step, reason: str) -> None:
        self._given_up.add((step.method, step.loader))
        announce_lock_step(step.method, reason, self.say_once)

    def _judge(self, attempt: Attempt) -> Obstacle | None:
        """Take the run back if any rank has met a problem, or has found the module changed."""
        caches = set().union(*(route.caches for route in attempt.routes))
        changes = [change for change in of_state(attempt.before.changes()) if change.place.path not in caches]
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


def needs_whole_statistics(norms: Iterable[nn.Module], sync_batch_norm: bool) -> bool:
    return any(sync_batch_norm or isinstance(norm, nn.SyncBatchNorm) for norm in norms)


def microbatches_of(placed: PlacedModel, step: Step, batch: Any) -> list[Microbatch] | None:
    stated = getattr(placed.module, "batch_weight", None) if step.method != "predict_step" else None
    weigh = (lambda part: float(stated(part))) if stated else None
    return divide(batch, step, placed.layout, weigh, least=2 if training_batch_norms(placed.module) else 1)


def announce_lock_step(method: str, reason: str, say_once: SayOnce) -> None:
    say_once(
        f"Notice: the pipeline runs {method} in lock step, because {reason}. The step runs once for each replica, but "
        "the stages no longer overlap, so only one of them computes at a time. Set whole_batch to silence this notice."
    )
