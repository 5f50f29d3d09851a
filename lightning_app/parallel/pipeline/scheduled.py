"""Steps under ``whole_batch: false``, in the schedules of ``torch.distributed.pipelining``.

Nothing is compiled into a graph. Every stage runs the module's own step on each microbatch:

- the blocks of earlier stages do not run, but answer with what those stages sent, or with zeros if nothing needs it;
- the stage's own blocks run;
- the first block of a later stage ends the step.

The code between blocks, such as preparing inputs or adding a residual, is cheap and runs on each stage that reaches it.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel.backward import without_nan_gradients
from lightning_app.parallel.batch.counted import CountedLoss, OnCountedLoss
from lightning_app.parallel.batch.step import RunStep, Step, returned_loss
from lightning_app.parallel.entries import Entry, entry_of
from lightning_app.parallel.gradients import exchange_gradients
from lightning_app.parallel.metric_snapshot import MetricSnapshot
from lightning_app.parallel.operations import without_fused_encoder
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.pipeline import results
from lightning_app.parallel.pipeline.accumulation import AddingInPlace, large_weights
from lightning_app.parallel.pipeline.microbatches import Microbatch
from lightning_app.parallel.pipeline.placeholders import Placeholders
from lightning_app.parallel.pipeline.routes import Route
from lightning_app.parallel.pipeline.schedules import Buffer, Event, Runner
from lightning_app.parallel.pipeline.stage import StageEnded, StageRun
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.sharding.remote import RemoteWeightError, View
from lightning_app.parallel.trees import map_tensors, tensors_in

_RUNNERS = 4  # How many to keep. Each holds receive buffers.


@dataclass
class ScheduleRun:
    """One step's run through the schedule. The run stops if any rank has a ``problem``."""

    step: Step
    call: RunStep
    microbatches: list[Microbatch]
    routes: list[Route]
    before: MetricSnapshot
    targets: list[Tensor] = field(default_factory=list)
    """For each counted loss, the number of its targets in the whole batch."""
    outputs: list[results.Microresult] = field(default_factory=list)
    logs: list[tuple[list[Entry], float, int]] = field(default_factory=list)
    """Each microbatch's entries, its fraction of the share, and its number of samples."""
    problem: str | None = None
    added_in_place: set[int] = field(default_factory=set)


class ScheduledSteps:
    """The stages of one rank. It builds a schedule for each size of buffer."""

    def __init__(self, placed: PlacedModel) -> None:
        assert placed.layout.pipeline is not None and placed.stages is not None
        self.placed, self.stages, self.schedule = placed, placed.stages, placed.layout.pipeline.schedule
        self.module, self.plan, self.mesh = placed.module, placed.plan, placed.mesh
        self.last = self.plan.stages - 1
        self.is_last = self.mesh.stage_rank == self.plan.rank_of(self.last)
        self.timeline: list[Event] = []
        self._runners: dict[Hashable, Runner] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}

    def run(self, attempt: ScheduleRun) -> None:
        """Run the step on each microbatch, with its backward pass in training."""
        placed, step = self.placed, attempt.step
        with placed.as_placed(View.ZEROS), without_fused_encoder():
            if step.trains and step.is_first:
                self.module.zero_grad()
            if step.trains:
                self.stages.keep_one_sum()
            if step.trains and not (placed.weights or placed.direct.compiles) and self.schedule != "zero_bubble":
                attempt.added_in_place = large_weights(self.module.parameters())
            if self.is_last and step.counts_targets:
                self._count_targets(attempt)
            runner = self._runner(attempt.routes, len(attempt.microbatches), step.trains)
            stays_gathered = placed.root and step.trains and not placed.layout.reshards
            with placed.root.one_exchange() if placed.root and stays_gathered else nullcontext():
                runner.run(partial(self._work, attempt))
            placed.free()
        placed.keep_order()
        if step.trains:
            self.timeline = list(runner.events)

    def finish(self, attempt: ScheduleRun) -> Any:
        """The step's output on all stages."""
        step, before = attempt.step, attempt.before
        if step.trains:
            with self.placed.as_placed():
                self.stages.align_gradients()
                # Lightning zeroes the gradients between the step and its backward pass, which has happened already.
                for parameter in self.module.parameters():
                    self._gradients[parameter], parameter.grad = parameter.grad, None
        merge = partial(results.merge, attempt.outputs, before.updates(), step.method)
        report = self.mesh.pipeline.result_of(self.plan.rank_of(self.last), merge)
        if before.metrics and not self.is_last:  # The last stage has recorded all that any has.
            before.drop_samples(report.metrics)
        return results.output_of(report, self.placed.device, step.trains)

    def backward(self, step: Step) -> None:
        """The schedule has run the backward passes, so only their gradients are left to exchange."""
        with self.placed.as_placed():
            while self._gradients:
                parameter, gradient = self._gradients.popitem()
                parameter.grad = gradient
            if step.is_last:
                exchange_gradients(self.placed)

    def _work(self, attempt: ScheduleRun, stage: int, index: int, received: Tensor) -> Tensor:
        """One forward pass. Returns what the stage sends on or, on the last stage, the loss."""
        values, root = None, self.placed.root
        # An empty microbatch only keeps the schedule in step. So does any after a problem, unless shards wait for it.
        if attempt.microbatches[index].rows and (attempt.problem is None or root):
            try:
                values = self._forward(attempt, stage, index, received)
            except (CannotOverlap, RemoteWeightError) as error:
                if root and self.mesh.replicas.size > 1:
                    raise UserError(
                        f"Sharded stages cannot overlap here, because {error}. Leave whole_batch at its default."
                    ) from None
                attempt.problem = (
                    str(error) if isinstance(error, CannotOverlap) else "a layer uses a weight of another stage"
                )
        if values is None:
            return received.new_zeros(0)
        return root.prepare_backward([values])[0] if root and attempt.step.trains else values

    def _forward(self, attempt: ScheduleRun, stage: int, index: int, received: Tensor) -> Tensor | None:
        step, (_, rows, fraction), route = attempt.step, attempt.microbatches[index], attempt.routes[index]
        placeholders, entries, totals = self._placeholders(), list[Entry](), iter(attempt.targets)
        part_of_batch = fraction * step.share.rows / step.share.total

        def over_batch(loss: CountedLoss) -> Tensor:
            if (total := next(totals, None)) is None:
                raise CannotOverlap("it computes a cross-entropy in some steps only")
            if not part_of_batch:
                return loss.compute()
            scaled = loss.over(total.to(loss.target.device) * part_of_batch)
            placeholders.weighed[id(scaled)] = scaled
            return scaled

        def log(name: str, value: Any, *args: Any, **options: Any) -> None:
            entry = entry_of(name, value, *args, **options)._replace(is_weighed=id(value) in placeholders.weighed)
            entries.append(results.frozen(self.module, entry))

        run = StageRun(route, stage, route.unflatten(stage, received), (*step.own_seed, index), placeholders)
        output = self._call(
            attempt, run, index, log, over_batch if stage == self.last and step.counts_targets else None
        )
        # What a middle stage logs may come from placeholders.
        if stage == self.last or (stage == 0 and not self.is_last):
            attempt.logs.append((entries, fraction, rows))
        if stage == self.last:
            states = [metric.metric_state for metric in attempt.before.metrics.values()]
            placeholders.require_real((output, entries, states), "its loss, a logged value or a metric")
            attempt.outputs.append(results.Microresult(output, rows, fraction))
        attempt.problem = attempt.problem or placeholders.misuse
        if stage == self.last:
            return self._loss(step, output, fraction) if step.trains else None
        return torch.cat([received.new_zeros(0, dtype=route.dtype(stage + 1)), *run.outgoing(received.device)])

    def _call(
        self,
        attempt: ScheduleRun,
        run: StageRun,
        index: int,
        log: Callable[..., None],
        on_loss: Callable[[CountedLoss], Tensor] | None,
    ) -> Any:
        # Each stage runs the step's beginning again, so a step that changes its batch in place gets a copy.
        batch = map_tensors(Tensor.clone, attempt.microbatches[index].data)

        def call() -> Any:
            with OnCountedLoss(on_loss) if on_loss else nullcontext():
                return attempt.call(batch)

        with Patches() as patches, self.placed.alone(), AddingInPlace.of(attempt.added_in_place):
            patches.set(self.module, "log", log)
            return self.placed.run_step(run, call)

    def _loss(self, step: Step, output: Any, fraction: float) -> Tensor | None:
        if output is None:
            raise CannotOverlap("it returns no loss for a microbatch")
        weight = fraction * step.loss_scale / step.accumulated_batches
        loss = (returned_loss(output) * weight).reshape(1)
        if not weight and self.placed.root:  # The ranks that share this stage wait for its backward pass.
            without_nan_gradients([loss])
        return loss if weight or self.placed.root else None

    def _count_targets(self, attempt: ScheduleRun) -> None:
        """The first microbatch's backward pass needs the number of targets in all of them."""
        own = [self._targets_of(attempt, index) for index in range(len(attempt.routes))]
        replicas, device = self.mesh.replicas, self.placed.device
        losses = set().union(*replicas.all_gather_checked("counting a batch's targets", set(map(len, own))))
        if len(losses) > 1:
            attempt.problem = "it computes a cross-entropy for some samples only"
        elif any(losses):
            counts = torch.stack([count.to(device) for counts in own for count in counts]).view(len(own), -1)
            attempt.targets = list(replicas.all_reduce(counts.sum(0)))

    def _targets_of(self, attempt: ScheduleRun, index: int) -> list[Tensor]:
        route, fields, counts = attempt.routes[index], tensors_in(attempt.microbatches[index].data), list[Tensor]()
        if all(loss.field is not None for loss in route.losses):
            return [(fields[loss.field or 0] != loss.ignored).sum(dtype=torch.float64) for loss in route.losses]

        def count(loss: CountedLoss) -> Tensor:
            counts.append(loss.counted())
            if len(counts) == len(route.losses):
                raise StageEnded
            return loss.compute()

        # The step makes its targets itself. So it runs as far as its losses, with placeholders for its networks.
        run = StageRun(route, self.last, None, (*attempt.step.own_seed, index), self._placeholders())
        with torch.no_grad(), suppress(CannotOverlap):
            self._call(attempt, run, index, lambda *args, **options: None, count)
        attempt.before.restore()
        return counts

    def _placeholders(self) -> Placeholders:
        return Placeholders(self.placed.device, lambda: self.placed.is_gathering)

    def _runner(self, routes: list[Route], microbatches: int, training: bool) -> Runner:
        cuts = tuple(
            Buffer(
                max(1, *(r.size(stage) for r in routes)), reduce(torch.promote_types, (r.dtype(stage) for r in routes))
            )
            for stage in range(1, self.plan.stages)
        )
        stages = {s: self._trained_on(s) for s in range(self.mesh.stage_rank, self.plan.stages, self.plan.ranks)}
        trainable = sum(parameter.requires_grad for parameter in self.module.parameters())
        build = partial(
            Runner, self.schedule, stages, cuts, microbatches, training, self.placed.device, self.mesh.pipeline
        )
        return _cached(self._runners, (cuts, microbatches, training, trainable), build, _RUNNERS)

    def _trained_on(self, stage: int) -> list[nn.Parameter]:
        """The tensors at which the stage's gradients arrive."""
        named = self.module.named_parameters()
        own = [p for name, p in named if stage in self.plan.holders.get(name, ()) and p.requires_grad]
        gathered: list[Any] = list(map(self.placed.root.weights.copies.gathered, own)) if self.placed.root else []
        return own + [parameter for parameter in gathered if parameter is not None]


def _cached(cache: dict[Hashable, Any], key: Hashable, build: Callable[[], Any], size: int) -> Any:
    """Keep the ``size`` latest used values. The ranks of a pipeline see the same keys, so they build together."""
    cache[key] = cache.pop(key) if key in cache else build()
    if len(cache) > size:
        del cache[next(iter(cache))]
    return cache[key]
