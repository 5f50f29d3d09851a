"""Running one replica's share of a batch through the stages, in microbatches."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.strategies.collectives import result_of
from lightning_app.strategies.exact_logging import Entry, Logs, diverted_log
from lightning_app.strategies.pipeline import results
from lightning_app.strategies.pipeline.scheduling import Buffer, Event, Runner
from lightning_app.strategies.pipeline.stage import Route, StageRun
from lightning_app.strategies.pipeline.tracers import SharedTracer
from lightning_app.strategies.pipeline.weights import StageWeights
from lightning_app.strategies.records import Records
from lightning_app.strategies.rows import tensors_in
from lightning_app.strategies.seeds import reseed

_ROUTES, _RUNNERS = 512, 4  # How many to keep. A route is a few lists; a runner holds receive buffers.


class Microbatch(NamedTuple):
    data: Any
    rows: int
    fraction: float
    """Its part of the weight of this replica's share."""


class Engine:
    """The stages of one rank. It traces each new shape of input once, and builds a schedule for each size of buffer."""

    def __init__(self, weights: StageWeights, schedule: str, group: dist.ProcessGroup, logs: Logs) -> None:
        self.weights, self.schedule, self.group, self.logs = weights, schedule, group, logs
        self.module, self.plan, self.device = weights.module, weights.plan, weights.device
        self.last = self.plan.stages - 1
        self.is_last = weights.rank == self.plan.rank_of(self.last)
        logs.on_last_stage = self.is_last
        self.timeline: list[Event] = []
        self.traced_names: set[str] = set()
        """What this rank would log if it ran whole steps."""
        self._routes: dict[Hashable, Route] = {}
        self._runners: dict[Hashable, Runner] = {}

    def run(
        self,
        name: str,
        step: Callable[[Any], Any],
        microbatches: Sequence[Microbatch],
        seed: tuple[int, ...],
        loss_scale: float,
        is_filler: bool,
        loader: Hashable,
    ) -> results.Report:
        """Run ``step`` on each microbatch, with its backward pass in training. All ranks return the same report."""
        training = name == "training_step"
        done: list[results.Microresult] = []
        with self.weights.stand_ins(), _without_fused_encoder():
            kind = (name, loader, tuple(child.training for child in self.module.modules()))
            routes = {i: self._route(kind, step, mb.data, seed) for i, mb in enumerate(microbatches) if mb.rows}
            records = Records(self.module)

            def work(stage: int, index: int, received: Tensor) -> Tensor:
                data, rows, fraction = microbatches[index]
                if not rows:  # A short batch leaves microbatches empty, and they only keep the schedule in step.
                    return received.new_zeros(0)
                run, entries = StageRun(routes[index], stage, received, (*seed, index)), list[Entry]()
                with diverted_log(self.module, lambda entry: entries.append(results.frozen(self.module, entry))):
                    output = run(partial(step, data))
                # What a middle stage logs may come from stand-ins.
                if stage == self.last or (stage == 0 and not self.is_last):
                    self.logs.add(entries, fraction, rows)
                if stage != self.last:
                    return torch.cat([received.new_zeros(0, dtype=routes[index].dtype(stage + 1)), *run.outgoing()])
                done.append(results.Microresult(output, rows, fraction))
                if training and output is None:
                    raise UserError("Under a pipeline, training_step must return a loss for every batch, not None.")
                weight = fraction * loss_scale
                return (results.loss_of(output) * weight).reshape(1) if training and weight else received.new_zeros(0)

            runner = self._runner(list(routes.values()), len(microbatches), training)
            runner.run(work)
        if training:
            self.timeline = list(runner.events)
            self.weights.align_gradients()
        if not self.is_last:
            records.undo()  # Whatever the beginning of the step recorded, the last stage has recorded too.
        elif is_filler:
            records.undo_filler()
        merge = partial(results.merge, done, records.additions(), name)
        return result_of(self.plan.rank_of(self.last), merge, self.group)

    def _route(self, kind: Hashable, step: Callable[[Any], Any], data: Any, seed: tuple[int, ...]) -> Route:
        def trace() -> Route:
            reseed(*seed)
            tracer = SharedTracer(self.module, self.plan, self.device, self.group)
            route = Route(self.module, tracer.run(partial(step, data)), tracer.stages, self.plan)
            self.traced_names |= tracer.trace.logged
            return route

        return _cached(self._routes, (kind, *((t.shape, t.dtype) for t in tensors_in(data))), trace, _ROUTES)

    def _runner(self, routes: list[Route], microbatches: int, training: bool) -> Runner:
        cuts = tuple(
            Buffer(
                max(1, *(r.size(stage) for r in routes)), reduce(torch.promote_types, (r.dtype(stage) for r in routes))
            )
            for stage in range(1, self.plan.stages)
        )
        stages = {s: self.weights.of_stage(s) for s in range(self.weights.rank, self.plan.stages, self.plan.ranks)}
        trainable = sum(parameter.requires_grad for parameter in self.module.parameters())
        build = partial(Runner, self.schedule, stages, cuts, microbatches, training, self.device, self.group)
        return _cached(self._runners, (cuts, microbatches, training, trainable), build, _RUNNERS)


@contextmanager
def _without_fused_encoder() -> Iterator[None]:
    """In evaluation, torch's TransformerEncoderLayer would run as one kernel and call none of its submodules."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _cached(cache: dict[Hashable, Any], key: Hashable, build: Callable[[], Any], size: int) -> Any:
    """Keep the ``size`` latest used values. The ranks of a pipeline see the same keys, so they build together."""
    cache[key] = cache.pop(key) if key in cache else build()
    if len(cache) > size:
        del cache[next(iter(cache))]
    return cache[key]
