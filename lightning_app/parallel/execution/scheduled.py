"""The executor for a pipeline whose stages overlap, on ``torch.distributed.pipelining``.

Nothing is compiled into a graph. Every stage runs the module's own step on each microbatch:

- the blocks of earlier stages do not run, but answer with what those stages sent, or with zeros if nothing needs it;
- the stage's own blocks run;
- the first block of a later stage ends the step.

The code between blocks, such as preparing inputs or adding a residual, is cheap and runs on each stage that reaches it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel.batches.microbatches import Microbatch, divide
from lightning_app.parallel.batches.seeds import reseed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.entries import Entry, divert_log
from lightning_app.parallel.execution import results
from lightning_app.parallel.execution.backward import without_nan_gradients
from lightning_app.parallel.execution.executor import Call, returned_loss
from lightning_app.parallel.execution.schedules import Buffer, Event, Runner
from lightning_app.parallel.execution.shared_tracer import SharedTracer
from lightning_app.parallel.execution.stage import Route, StageRun
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.elsewhere import View
from lightning_app.parallel.placement.placed_model import Backward, PlacedModel
from lightning_app.parallel.records import Records
from lightning_app.parallel.trees import map_tensors, tensors_in

_ROUTES, _RUNNERS = 512, 4  # How many to keep. A route is a few lists; a runner holds receive buffers.

AddLogs = Callable[[Sequence[Entry], float, int], None]
"""Takes a microbatch's entries, its fraction of the share, and its number of samples."""


class ScheduledExecutor:
    """The stages of one rank. It traces each new shape of input once, and builds a schedule for each size of buffer."""

    def __init__(self, placed: PlacedModel, add_logs: AddLogs) -> None:
        assert placed.layout.pipeline is not None and placed.stages is not None
        self.placed, self.add_logs, self.stages = placed, add_logs, placed.stages
        self.module, self.plan, self.mesh = placed.module, placed.plan, placed.mesh
        self.schedule = placed.layout.pipeline.schedule
        self.last = self.plan.stages - 1
        self.is_last = self.mesh.stage_rank == self.plan.rank_of(self.last)
        self.timeline: list[Event] = []
        self.traced_names: set[str] = set()
        """What this rank would log if it ran whole steps."""
        self._routes: dict[Hashable, Route] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        """Run the step on each microbatch, with its backward pass in training."""
        placed, call = self.placed, partial(call_on_copy, call)
        microbatches = microbatches_of(placed, step, batch)
        done: list[results.Microresult] = []
        with placed.as_placed(View.ZEROS), _without_fused_encoder():
            if step.trains and step.is_first:
                self.module.zero_grad()
            routes = self._find_routes(step, call, microbatches)
            records = Records(self.module)
            runner = self._runner(routes, len(microbatches), step.trains)
            stays_gathered = placed.root and step.trains and not placed.layout.reshards
            with placed.root.one_exchange() if placed.root and stays_gathered else nullcontext():
                runner.run(partial(self._work, step, call, microbatches, routes, done))
            placed.free()
            if step.trains:
                self.timeline = list(runner.events)
                self.stages.align_gradients()
                # Lightning zeroes the gradients between the step and its backward pass, which has happened already.
                for parameter in self.module.parameters():
                    self._gradients[parameter], parameter.grad = parameter.grad, None
        if not self.is_last:
            records.undo()  # Whatever the beginning of the step recorded, the last stage has recorded too.
        elif not step.share.rows:
            records.undo_filler()
        merge = partial(results.merge, done, records.additions(), step.method)
        report = self.mesh.pipeline.result_of(self.plan.rank_of(self.last), merge)
        return results.replay(self.module, report, self.is_last, step.trains)

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        """The schedule has run the backward passes, so only their gradients are left to exchange."""
        with self.placed.as_placed():
            while self._gradients:
                parameter, gradient = self._gradients.popitem()
                parameter.grad = gradient
            if step.is_last:
                self.placed.exchange_stage_gradients()

    def _work(
        self,
        step: Step,
        call: Call,
        microbatches: list[Microbatch],
        routes: list[Route],
        done: list[results.Microresult],
        stage: int,
        index: int,
        received: Tensor,
    ) -> Tensor:
        """One forward pass. Returns what the stage sends on or, on the last stage, the loss."""
        data, rows, fraction = microbatches[index]
        if not rows:  # An empty microbatch only keeps the schedule in step.
            return received.new_zeros(0)
        run, entries = StageRun(routes[index], stage, received, (*step.own_seed, index)), list[Entry]()
        with Patches() as patches:
            divert_log(self.module, lambda entry: entries.append(results.frozen(self.module, entry)), patches)
            output = self.placed.run_step(run, partial(call, data))
        # What a middle stage logs may come from stand-ins.
        if stage == self.last or (stage == 0 and not self.is_last):
            self.add_logs(entries, fraction, rows)
        if stage == self.last:
            done.append(results.Microresult(output, rows, fraction))
            values = self._loss(step, output, fraction) if step.trains else None
        else:
            values = torch.cat([received.new_zeros(0, dtype=routes[index].dtype(stage + 1)), *run.outgoing()])
        if values is None:
            return received.new_zeros(0)
        return self.placed.root.prepare_backward([values])[0] if self.placed.root and step.trains else values

    def _loss(self, step: Step, output: Any, fraction: float) -> Tensor | None:
        if output is None:
            raise UserError("Under a pipeline, training_step must return a loss for every batch, not None.")
        weight = fraction * step.loss_scale / step.accumulated_batches
        loss = (returned_loss(output) * weight).reshape(1)
        if not weight and self.placed.root:  # The ranks that share this stage wait for its backward pass.
            without_nan_gradients([loss])
        return loss if weight or self.placed.root else None

    def _find_routes(self, step: Step, call: Call, microbatches: list[Microbatch]) -> list[Route]:
        """The route of each microbatch that has samples. The ranks of a pipeline see the same shapes."""
        kind = (step.method, step.loader, tuple(child.training for child in self.module.modules()))
        batches = [microbatch.data for microbatch in microbatches if microbatch.rows]
        keys = [(kind, *((tensor.shape, tensor.dtype) for tensor in tensors_in(data))) for data in batches]
        if (
            self.placed.root
        ):  # A trace gathers weights, so a replica whose shapes are known has to keep the others company.
            new = len(set(keys) - self._routes.keys())
            for _ in range(max(self.mesh.replicas.meet("beginning a step", new)) - new):
                self._trace(step, call, batches[0])
        self._routes |= {key: self._routes.pop(key) for key in keys if key in self._routes}
        traces = (partial(self._trace, step, call, data) for data in batches)
        return [_cached(self._routes, key, trace, _ROUTES) for key, trace in zip(keys, traces, strict=True)]

    def _trace(self, step: Step, call: Call, data: Any) -> Route:
        reseed(*step.own_seed)
        tracer = SharedTracer(self.placed)
        trace = self.placed.run_step(tracer.run, partial(call, data))
        self.placed.free()
        self.traced_names |= trace.logged
        return Route(self.module, trace, tracer.stages, self.plan)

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


def microbatches_of(placed: PlacedModel, step: Step, batch: Any) -> list[Microbatch]:
    stated = getattr(placed.module, "batch_weight", None) if step.method != "predict_step" else None
    return divide(batch, step.share, placed.layout, (lambda part: float(stated(part))) if stated else None)


def call_on_copy(call: Call, data: Any) -> Any:
    """Each stage runs the step's beginning again, so a step that changes its batch in place gets a copy."""
    return call(map_tensors(Tensor.clone, data))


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
