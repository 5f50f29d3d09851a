"""Cutting a network at its first real call, which shows the order of its layers and how long each takes.

Until then the module is cut by memory, in the order of its attributes. Each large network gets a part on every rank, so
the stages overlap in an encoder and again in its decoder.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.batch.seeds import reseed
from lightning_app.parallel.blocks import ancestors, is_within
from lightning_app.parallel.pipeline.cuts import fastest_of, plan_from_traces
from lightning_app.parallel.pipeline.lock_step import LockStep
from lightning_app.parallel.pipeline.overlapped import run_forward
from lightning_app.parallel.pipeline.shared_tracer import SharedTracer
from lightning_app.parallel.pipeline.tracing import Trace
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.sharding.remote import View, seen_as


def cut_network(
    placed: PlacedModel, lock_step: LockStep, call: LayerCall, microbatch: list[Tensor], seed: tuple[int, ...]
) -> Plan | None:
    """Choose the cuts and move the weights. All ranks call it.

    Returns the plan of this network alone, or None if its weights have to stay where they are.
    """
    module, world, pipeline = placed.module, placed.mesh.world, placed.layout.pipeline
    assert pipeline is not None and placed.borrowing is not None
    known = [cut for cut in placed.earlier_cuts if is_within(cut, call.name) and cut != call.name]
    cuts = known if len(known) == placed.plan.ranks - 1 else None
    used = lock_step.in_graph | placed.borrowing.in_graph
    is_in_use = any(is_within(name, call.name) or is_within(call.name, name) for name in used)
    is_in_use |= any(parameter.grad is not None for parameter in call.layer.parameters())
    if (pipeline.split_at and not cuts) or any(world.all_gather_checked(f"about to cut {call.name}", is_in_use)):
        return None

    def trace_once(opened: Collection[str], timed: bool) -> Trace:
        reseed(*seed)
        tracer = SharedTracer(placed, None, {*opened, *spanning}, timed)
        return tracer.run(partial(run_forward, call), microbatch, root=call.layer)

    def trace_with(opened: Collection[str], timed: bool) -> Trace:
        return fastest_of(partial(trace_once, opened), timed)

    names = dict(call.layer.named_modules(prefix=call.name))
    spanning = ancestors([call.name]) | {call.name} | {name for name in names if not placed.plan.ranks_with_all(name)}
    result: Plan | UserError
    try:
        with placed.alone(), seen_as(View.ZEROS):
            timed = cuts is None and pipeline.balance == "time"
            result = plan_from_traces(module, trace_with, placed.layout, cuts, timed, within=call.name)
    except Exception as error:
        result = error if isinstance(error, UserError) and pipeline.split_at else CannotOverlap(str(error))
    if isinstance(result := world.broadcast_object(result), UserError):  # The replicas' timings differ.
        raise result
    placed.move(_merged(placed, result, call.name))
    lock_step.forget_owners()
    return result


def _merged(placed: PlacedModel, plan: Plan, network: str) -> Plan:
    """A weight that is tied to one outside the network also stays where it is."""
    module, old = placed.module, placed.plan
    aliases: dict[int, list[str]] = {}
    for name, tensor in (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ):
        aliases.setdefault(id(tensor), []).append(name)
    holders = dict(old.holders)
    for names in aliases.values():
        if inside := [name for name in names if is_within(name, network)]:
            kept = old.holders[names[0]] if len(inside) < len(names) else frozenset()
            holders |= dict.fromkeys(names, plan.holders[names[0]] | kept)
    return replace(old, holders=holders, networks={**old.networks, network: plan.cuts})
