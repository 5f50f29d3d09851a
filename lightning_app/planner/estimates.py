"""What a step costs in one layout: each rank's memory, the bytes that it sends, and a rough time."""

from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from lightning_app.parallel.batch.batch_norm import training_batch_norms
from lightning_app.parallel.blocks import ancestors, is_within
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.pipeline.cuts import plan_from_traces, stages_of
from lightning_app.parallel.pipeline.microbatches import count_microbatches
from lightning_app.parallel.pipeline.route_finding import lasting_change
from lightning_app.parallel.pipeline.routes import Route
from lightning_app.parallel.pipeline.tracing import Trace
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.sharding.units import plan_units
from lightning_app.planner.comparison import Memory
from lightning_app.planner.job import Job, Variant
from lightning_app.planner.ranks import Replica, Shards, units_of
from lightning_app.planner.recording import Action, Event, Phase, Recording
from lightning_app.strategies.steps import SPARE_MEMORY


class Estimate(NamedTuple):
    memory: Memory
    """Of the fullest rank."""
    host: int
    sent: int
    seconds: float
    idle: float | None = None
    cuts: tuple[str, ...] = ()


class Load(NamedTuple):
    """The work of one optimizer step."""

    rows: int
    """Of the global batch."""
    batches: int


class _Traffic(NamedTuple):
    sent: float
    seconds: float


def estimate(job: Job, layout: Layout, load: Load) -> Estimate:
    """Raises ``UserError`` if ``layout`` cannot serve the job."""
    return _pipeline(job, layout, load) if layout.pipeline else _data_parallel(job, layout, load)


def _data_parallel(job: Job, layout: Layout, load: Load) -> Estimate:
    plan = plan_units(job.module, layout, Plan())
    share, is_alone = -(-load.rows // layout.replicas), layout.tensor == layout.processes > 1
    recording = job.recording(Variant(share, plan.recomputed, tensor=layout.tensor, is_alone=is_alone))
    rank = _rank(job, layout, job.weights, plan, recording)
    gradients = sum(weight.size for weight in rank.weights.values() if weight.trains)
    always = layout.sharding and (layout.sharding.cpu_offload or gradients > SPARE_MEMORY * job.hardware.memory)
    rank.device.add("activations", recording.batch + _rest_of_batch(job, layout, share))
    for batch in 2 * sorted({0, load.batches // 2, load.batches - 1}):  # A step finds the gradients of the last one.
        is_last = batch == load.batches - 1
        rank.exchanges, before = bool(is_last or always), rank.device.now["activations"]
        rank.begin_step()
        rank.replay((e for e in recording.events if is_last or e.phase is not Phase.UPDATE), clears=batch == 0)
        rank.finish_step()
        rank.device.add("activations", before - rank.device.now["activations"])  # The next step frees what is left.
    traffic = _among_replicas(rank, plan, load.batches, load.batches if always else 1)
    split = _among_tensor_ranks(job, layout, recording)
    seconds = load.batches * (sum(recording.seconds.values()) + split.seconds) + _update_seconds(rank, recording)
    seconds += traffic.seconds
    return Estimate(
        rank.device.peak, _host(job, layout, [rank]), round(traffic.sent + load.batches * split.sent), seconds
    )


def _pipeline(job: Job, layout: Layout, load: Load) -> Estimate:
    share, least = -(-load.rows // layout.replicas), 2 if training_batch_norms(job.module) else 1
    count, filled = count_microbatches(share, load.rows, layout, least)
    rows, adds_in_place = -(-share // filled), not layout.has_dtensors
    plan, trace, route = _cut(job, layout, job.recording(Variant(rows, (), adds_in_place, layout.tensor)), rows)
    plan = plan_units(job.module, layout, plan)
    recording = job.recording(Variant(rows, plan.recomputed, adds_in_place, layout.tensor))
    starts = _starts(trace, recording)
    firsts = (next(n for n, call in enumerate(trace.calls) if is_within(call.name, cut)) for cut in plan.cuts)
    bounds = [0, *(starts[first] for first in firsts), max(span.stop for span in recording.spans) + 1]
    crossing = [0, *(route.size(stage) * route.dtype(stage).itemsize for stage in range(1, plan.stages)), 0]
    ranks, passes, endings, sent = [], [], [], []
    split = _among_tensor_ranks(job, layout, recording)
    for stage, (start, stop) in enumerate(pairwise(bounds)):
        names = [name for name in job.weights if stage in plan.holders[name]]
        rank, (received, output) = _rank(job, layout, names, plan, recording), crossing[stage : stage + 2]
        rank.device.add("activations", recording.batch * share / rows + _rest_of_batch(job, layout, share))
        if not layout.whole_batch:  # A schedule has a buffer for each microbatch's input and incoming gradient.
            rank.device.add("buffers", count * (received + output))
        waiting = filled if layout.whole_batch else min(plan.stages - stage, filled)
        for batch in range(min(load.batches, 2) + 1):
            rank.clear(names if batch == 0 or load.batches == 1 else [])
            _one_forward_one_backward(
                rank, recording, range(start, stop), min(filled, waiting + 1), waiting, received, output
            )
        rank.replay((event for event in recording.events if event.phase is Phase.UPDATE), clears=False)
        traffic, link = _among_replicas(rank, plan, load.batches, 1), job.hardware.link(layout.processes)
        tied = sum(w.size * rank.fraction(n) for n, w in rank.weights.items() if w.trains and len(plan.holders[n]) > 1)
        work = sum(seconds for tick, seconds in recording.seconds.items() if start <= tick < stop)
        passes.append(
            work + split.seconds / plan.stages + (received + output) / link + 2 * job.hardware.speeds.collective
        )
        endings.append(traffic.seconds + tied / link + _update_seconds(rank, recording))
        sent.append(traffic.sent + tied + load.batches * count * (received + output + split.sent / plan.stages))
        ranks.append(rank)
    schedule = sum(passes) + (filled - 1) * max(passes)
    return Estimate(
        max((rank.device.peak for rank in ranks), key=sum),
        _host(job, layout, ranks),
        round(max(sent)),
        load.batches * schedule + max(endings),
        idle=1 - filled * sum(passes) / len(passes) / schedule,
        cuts=plan.cuts,
    )


def _rest_of_batch(job: Job, layout: Layout, share: int) -> int:
    return job.batch.held_beyond(share) if layout.whole_batch else 0


def _one_forward_one_backward(
    rank: Replica, recording: Recording, ticks: range, microbatches: int, waiting: int, received: int, output: int
) -> None:
    """A stage's part of the schedule, in which up to ``waiting`` microbatches await their backward passes."""

    def is_own(event: Event) -> bool:
        at = event.tick if event.action is Action.GRADIENT else event.born
        return event.phase is not Phase.UPDATE and event.action is not Action.CLEAR and at in ticks

    turn = next((n for n, event in enumerate(recording.events) if event.phase is Phase.BACKWARD), 0)
    forward, backward = (list(filter(is_own, part)) for part in (recording.events[:turn], recording.events[turn:]))
    left = sum(e.size for e in (*forward, *backward) if not rank.arrives_rounded(e.weight))
    rank.begin_step()
    for number in range(microbatches + waiting):
        if number >= waiting:
            rank.replay(backward, clears=False)
            for name in recording.gradients():  # A tied weight's is recorded only where it is complete.
                rank.add_gradient(name)
            rank.device.add("activations", -left - received - output)
        if number < microbatches:
            rank.device.add("activations", received)
            rank.replay(forward, clears=False)
            rank.device.add("activations", 2 * output)  # It is copied on its way into the flat tensor that is sent.
            rank.device.add("activations", -output)
    rank.finish_step()


def _cut(job: Job, layout: Layout, recording: Recording, rows: int) -> tuple[Plan, Trace, Route]:
    """As a run would cut the model, with estimates in place of measured times."""

    def trace_with(opened: Collection[str], timed: bool) -> Trace:
        trace = job.trace(rows, opened)
        if not layout.whole_batch and (path := lasting_change(trace)):
            raise CannotOverlap(f"it changes {path}")
        bounds = [0, *_starts(trace, recording)[1:], max(recording.seconds) + 1]
        for call, (start, stop) in zip(trace.calls, pairwise(bounds), strict=False):
            call.seconds = sum(recording.seconds.get(tick, 0.0) for tick in range(start, stop))
        return trace

    plan = plan_from_traces(job.module, trace_with, layout, None, timed=True)
    trace = job.trace(rows, ancestors(plan.cuts))
    return plan, trace, Route(job.module, trace, stages_of(trace, plan.cuts), plan)


def _starts(trace: Trace, recording: Recording) -> list[int]:
    """The tick at which each of the trace's calls begins."""
    spans, starts = iter(recording.spans), []
    for call in trace.calls:
        if (span := next((span for span in spans if span.name == call.name), None)) is None:
            raise CannotOverlap(f"it calls {call.name} in some steps only")
        starts.append(span.start)
    return starts


def _rank(job: Job, layout: Layout, names: Collection[str], plan: Plan, recording: Recording) -> Replica:
    return Shards(job, layout, names, plan, recording) if layout.sharding else Replica(job, layout, names)


def _among_replicas(rank: Replica, plan: Plan, batches: int, exchanges: int) -> _Traffic:
    """In a ring of n ranks, each sends (n - 1) / n of what is gathered or scattered, and twice that for an average."""
    job, layout, shards = rank.job, rank.layout, rank.layout.shards
    hardware, groups, units = job.hardware, layout.replicas // shards, units_of(plan, rank.weights)
    gradients = sum(weight.size for weight in rank.weights.values() if weight.trains)
    exchanges = batches if layout.pipeline and layout.sharding else exchanges
    gathers = {name: 2 if name and layout.reshards else 1 for name in units} if layout.sharding else {}
    moved = batches * sum(count * units[name].size for name, count in gathers.items())
    moved += exchanges * gradients * bool(layout.sharding)
    within, across = moved * (shards - 1) / shards, exchanges * 2 * gradients / shards * (groups - 1) / groups
    seconds = within / hardware.link(shards * layout.tensor) + across / hardware.link(layout.processes)
    seconds += hardware.speeds.collective * (batches * sum(gathers.values()) + exchanges * len(gathers))
    if layout.sharding:  # Each gather and scatter copies its unit twice.
        seconds += 4 * moved / hardware.speeds.memory
    if layout.sharding and layout.sharding.cpu_offload:
        seconds += moved / shards / hardware.speeds.to_host
    return _Traffic(within + across, seconds)


def _among_tensor_ranks(job: Job, layout: Layout, recording: Recording) -> _Traffic:
    seconds = recording.sent / job.hardware.link(layout.tensor) + recording.collectives * job.hardware.speeds.collective
    return _Traffic(recording.sent, seconds)


def _update_seconds(rank: Replica, recording: Recording) -> float:
    trained = sum(weight.size for weight in rank.job.weights.values() if weight.trains) or 1
    own = sum(weight.size * rank.fraction(name) for name, weight in rank.weights.items() if weight.trains)
    speeds = rank.job.hardware.speeds
    slowing = 1 if rank.home is rank.device else speeds.memory / speeds.to_host
    on_host = recording.update_operations * speeds.operation * len(rank.weights) / len(rank.job.weights)
    return recording.update_seconds * own / trained * slowing + on_host  # A shard takes as many operations.


def _host(job: Job, layout: Layout, ranks: list[Replica]) -> int:
    """For one machine: the weights while they are built, or what rests on the host in training if that is more."""
    devices = job.hardware.devices
    built = sum(weight.size for weight in job.weights.values()) * (1 if layout.splits_model else devices)
    resting = [sum(rank.home.peak) if job.hardware.is_cpu or rank.home is not rank.device else 0 for rank in ranks]
    return max(built, round(devices * sum(resting) / len(resting)))
