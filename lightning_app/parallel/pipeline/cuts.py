"""Placing the cuts, by name or so that the slowest or largest stage is as small as it can be."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric

from lightning_app.errors import UserError
from lightning_app.parallel.blocks import ancestors, count_parameters, is_within, worth_opening
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.pipeline.timing import LocalTracer
from lightning_app.parallel.pipeline.tracing import Call, Trace, Tracer
from lightning_app.parallel.plan import CannotOverlap, Plan, Stage, stage_after

_TIMINGS, _TIMING_SECONDS = 4, 1.5


def plan_stages(
    module: LightningModule,
    step: Callable[[Tracer], Trace],
    device: torch.device,
    layout: Layout,
    cuts: Sequence[str] | None,
) -> Plan:
    """Plan on one rank, which traces ``step`` a few times with one block at a time on ``device``.

    Blocks are timed only if their times decide the cuts.
    """
    assert layout.pipeline is not None
    timed = cuts is None and layout.pipeline.balance == "time"

    def trace_with(opened: Collection[str], timed: bool) -> Trace:
        return fastest_of(lambda timed: step(LocalTracer(module, opened, device, timed)), timed)

    return plan_from_traces(module, trace_with, layout, cuts, timed)


def plan_by_memory(module: LightningModule, layout: Layout, cuts: Sequence[str] | None) -> Plan:
    """A plan that needs no trace, with the blocks in the module's order. Lock step is right wherever a weight lies."""
    names = {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    of_metrics = ancestors(weights_of_metrics(module))

    def list_blocks(opened: Collection[str], timed: bool) -> Trace:
        return Trace(
            [
                Call(name, {names[id(tensor)] for tensor in (*layer.parameters(), *layer.buffers())})
                for name, layer in module.named_modules()
                if name not in opened and ancestors([name]) <= set(opened) and name not in of_metrics
                if count_parameters(layer) or name in (cuts or ())
            ]
        )

    return replace(plan_from_traces(module, list_blocks, layout, cuts, timed=False), is_guessed=True)


def plan_from_traces(
    module: LightningModule,
    trace_with: Callable[[Collection[str], bool], Trace],
    layout: Layout,
    cuts: Sequence[str] | None,
    timed: bool,
    within: str = "",
) -> Plan:
    """``trace_with`` takes the modules to open, and whether to time the calls. It runs the layer ``within``."""
    stages = layout.stages
    opened = worth_opening(module, stages, within) | ancestors(cuts or [])
    fine = trace_with(opened, timed)
    if cuts is None and len(_places(module, fine)) < stages - 1:
        everything = {name for name, m in module.named_modules() if any(count_parameters(c) for c in m.children())}
        fine = trace_with(opened | everything, timed)
    cuts = _choose_cuts(module, fine, stages, timed) if cuts is None else _check_cuts(fine, cuts)

    # From here on a block is as large as the cuts allow, which keeps the code between blocks small.
    trace = trace_with(ancestors(cuts), False)
    holders = _find_holders(module, trace, stages_of(trace, cuts), stages - 1)

    def cost(stage: int) -> Stage:
        blocks = (call.name for call, at in zip(trace.calls, stages_of(trace, cuts), strict=True) if at == stage)
        seconds = sum(call.seconds for call, at in zip(fine.calls, stages_of(fine, cuts), strict=True) if at == stage)
        own = module.get_submodule(within).named_parameters(within)
        size = sum(parameter.numel() for name, parameter in own if stage in holders[name])
        return Stage(tuple(blocks), size, seconds if timed else None)

    return Plan(tuple(cuts), layout.pipeline_ranks, holders, tuple(map(cost, range(stages))))


def best_split(costs: Sequence[float], places: Sequence[int], stages: int) -> list[int]:
    """The ``stages - 1`` of ``places`` at which to cut ``costs`` so that the largest part is smallest."""
    before = [0.0, *accumulate(costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}  # For the costs before a place: largest part, cuts.
    for _ in range(stages):
        best = {
            end: min((max(worst, before[end] - before[start]), [*cuts, end]) for start, (worst, cuts) in starts)
            for end in (*places, len(costs))
            if (starts := [(start, found) for start, found in best.items() if start < end])
        }
    return best[len(costs)][1][:-1]


def fastest_of(trace_once: Callable[[bool], Trace], timed: bool) -> Trace:
    """If ``timed``, with each block's best time of a few runs. The first run also pays for warming up."""
    trace = trace_once(timed)
    spent = sum(call.seconds for call in trace.calls)
    for _ in range(0 if not timed else _TIMINGS - 1 if spent < _TIMING_SECONDS else 1):
        for call, repeat in zip(trace.calls, trace_once(True).calls, strict=False):
            call.seconds = min(call.seconds, repeat.seconds)
    return trace


def _places(module: LightningModule, trace: Trace) -> list[int]:
    """The calls that may begin a stage. Each has weights, so an activation stays with the layer before it."""
    names = [call.name for call in trace.calls]
    weighted = [i for i, name in enumerate(names) if names.index(name) == i and _size(module, name)]
    return [index for index in weighted[1:] if index not in trace.inseparable]


def _size(module: LightningModule, name: str) -> int:
    return sum(p.numel() * p.element_size() for p in module.get_submodule(name).parameters())


def _choose_cuts(module: LightningModule, trace: Trace, stages: int, timed: bool) -> list[str]:
    places = _places(module, trace)
    if len(places) < stages - 1:
        blocks = ", ".join(dict.fromkeys(call.name for call in trace.calls)) or "none"
        if not trace.calls and count_parameters(module):
            raise CannotOverlap("it calls no layer for a microbatch")
        if trace.inseparable:
            raise CannotOverlap(next(iter(trace.inseparable.values())))
        raise UserError(
            f"The model cannot be cut into {stages} stages, only into {len(places) + 1}: a stage begins at a layer "
            f"with weights, and the step calls these layers: {blocks}. Use fewer stages, build the network "
            "from more submodules, or use fsdp."
        )
    costs = [call.seconds if timed else _size(module, call.name) for call in trace.calls]
    return [trace.calls[i].begins or trace.calls[i].name for i in best_split(costs, places, stages)]


def resolve_names(module: LightningModule, names: Sequence[str], stages: int) -> list[str]:
    """``names`` as the LightningModule has them. They may also be given as its network has them."""
    known = dict(module.named_modules())
    resolved = []
    for name in names:
        inside = [f"{child}.{name}" for child, _ in module.named_children() if f"{child}.{name}" in known]
        if name and name in known:
            resolved.append(name)
        elif len(inside) == 1:
            resolved.append(inside[0])
        else:
            opened = worth_opening(module, stages)
            layers = [
                n for n, m in known.items() if n not in opened and ancestors([n]) <= opened and count_parameters(m)
            ]
            raise UserError(
                f"split_at names {name}, but the model has no such module. Choose from: {', '.join(layers)}."
            )
    return resolved


def _check_cuts(trace: Trace, cuts: Sequence[str]) -> list[str]:
    """``cuts`` in the order in which the step reaches them."""
    names = [call.name for call in trace.calls]
    firsts: dict[int, str] = {}
    for cut in cuts:
        index = next((index for index, name in enumerate(names) if is_within(name, cut)), None)
        if index in trace.inseparable:
            raise CannotOverlap(trace.inseparable[index])
        if not index or index in firsts:
            cause = "the step never calls it" if index is None else "that would leave a stage empty"
            valid = ", ".join(name for name in dict.fromkeys(names) if name != names[0])
            raise UserError(f"The model cannot be cut before {cut}: {cause}. Choose from: {valid}.")
        firsts[index] = cut
    return [firsts[index] for index in sorted(firsts)]


def stages_of(trace: Trace, cuts: Sequence[str]) -> list[int]:
    stages = [0]
    for call in trace.calls:
        stages.append(stage_after(cuts, call.name, stages[-1]))
    return stages[1:]


def weights_of_metrics(module: LightningModule) -> list[str]:
    """Some metrics, such as FID, have a network. Any stage may update, compute or move a metric, so all hold it."""
    metrics = ((name, layer) for name, layer in module.named_modules() if isinstance(layer, Metric))
    return [name for prefix, metric in metrics for name, _ in metric.named_parameters(prefix)]


def _find_holders(module: LightningModule, trace: Trace, stages: list[int], last: int) -> dict[str, frozenset[int]]:
    """A weight lives on each stage that uses it, and an unused one beside the block whose name is most like its own."""
    if not trace.calls:
        raise UserError("The step calls no layer with weights, so there is nothing to cut. Use ddp or fsdp.")
    users: dict[str, set[int]] = {}
    for call, stage in zip(trace.calls, stages, strict=True):
        for name in (source for source in call.needs if isinstance(source, str)):
            users.setdefault(name, set()).add(stage)
    parameters = dict(module.named_parameters())
    for name in sorted(trace.used_outside & parameters.keys()):
        if name in users and last not in users[name] and name in trace.final_needs:
            raise CannotOverlap(f"it uses the weight {name} outside its layer")
    for name in (source for source in trace.final_needs if isinstance(source, str)):
        if name in parameters or name not in users:
            users.setdefault(name, set()).add(last)

    def nearest(name: str) -> set[int]:
        likeness = [len(ancestors([name]) & {call.name, *ancestors([call.name])}) for call in trace.calls]
        return {max(zip(likeness, stages, strict=True))[1]}

    users |= {name: set(range(last + 1)) for name in weights_of_metrics(module)}
    first_names: dict[int, str] = {}
    holders = {}
    for name, tensor in (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ):
        first = first_names.setdefault(id(tensor), name)
        holders[name] = frozenset(users.get(first) or nearest(first))
    return holders
