"""Tracing the route of each new shape of microbatch, on all stages together."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import nn

from lightning_app.parallel.batch.seeds import reseed
from lightning_app.parallel.batch.step import RunStep
from lightning_app.parallel.operations import without_fused_encoder
from lightning_app.parallel.pipeline.routes import Key, Route, Routes
from lightning_app.parallel.pipeline.shared_tracer import SharedTracer
from lightning_app.parallel.pipeline.tracing import Trace
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.sharding.remote import View
from lightning_app.parallel.snapshot import MISSING, Change, same
from lightning_app.parallel.torch_internals import BatchNorm
from lightning_app.parallel.trees import tensors_in


class RouteFinder:
    """``root`` is the layer that is called, or None for a whole step."""

    def __init__(self, placed: PlacedModel, root: nn.Module | None) -> None:
        self.placed, self.module, self.mesh, self.root = placed, placed.module, placed.mesh, root
        self._routes = Routes()

    def find(
        self, plan: Plan, kind: Hashable, seed: tuple[int, ...], call: RunStep, batches: list[Any], may_predict: bool
    ) -> list[Route]:
        """The route of each microbatch. Raises an ``CannotOverlap`` on all ranks if any has one."""
        keys = [Key.of(kind, data) for data in batches]
        found = {key: route for key in dict.fromkeys(keys) if (route := self._routes.find(key, may_predict))}
        new = {key: data for key, data in zip(keys, batches, strict=True) if key not in found}
        counts = self.mesh.world.all_gather_checked("beginning a schedule", len(new) if batches else None)
        if None in counts:
            raise CannotOverlap("its batch cannot be cut into microbatches")
        # Tracing gathers sharded weights, so a replica with no new shapes runs dummy traces beside the others.
        for key, data in (*new.items(), *[(None, batches[0])] * (max(counts) - len(new))):
            other = next((other for other in batches if other is not data), data)
            route = self._route(partial(self._trace, plan, seed, call), plan, data, other, key is None)
            if key is not None:
                found[key] = route
                self._routes.add(key, route)
        return [found[key] for key in keys]

    def _route(
        self, trace_of: Callable[[Any], tuple[Trace, list[int]]], plan: Plan, data: Any, other: Any, is_spare: bool
    ) -> Any:
        route, refusal, changes = None, None, {}
        try:
            if not is_spare or self.placed.root:
                trace, stages = trace_of(data)
                route, changes = Route(self.module, trace, stages, plan), _by_path(trace)
        except Exception as error:
            refusal = error if isinstance(error, CannotOverlap) else CannotOverlap(f"it cannot be traced ({error})")
        refusals, have_changed = zip(
            *self.mesh.world.all_gather_checked("tracing", (refusal, bool(changes))), strict=True
        )
        if any(have_changed) and not any(refusals):
            # A second trace, on other samples, tells a cache from what is kept of the samples or counted up.
            again = _by_path(trace_of(other)[0]) if route else {}
            for path, change in changes.items():
                if not (_may_be_cache(change) and path in again and same(again[path].after, change.after)):
                    refusal = CannotOverlap(f"it changes {path}")
            refusals = tuple(self.mesh.world.all_gather_checked("tracing", refusal))
        if refusal := next(filter(None, refusals), None):
            raise refusal
        if route:
            route.caches = set(changes)
        return route

    def _trace(self, plan: Plan, seed: tuple[int, ...], call: RunStep, data: Any) -> tuple[Trace, list[int]]:
        placed, tracer = self.placed, SharedTracer(self.placed, plan)
        with placed.as_placed(View.ZEROS), placed.alone(), without_fused_encoder():
            reseed(*seed)
            try:
                return placed.run_step(tracer.run, call, data, self.root), tracer.stages
            finally:
                placed.free()


def lasting_change(trace: Trace) -> str | None:
    """Something that the traced step changes, and that is sure to put a pipeline in lock step."""
    return next((path for path, change in _by_path(trace).items() if not _may_be_cache(change)), None)


def _by_path(trace: Trace) -> dict[str, Change]:
    """Without BatchNorm's running statistics, which a schedule allows for."""
    kept = (c for c in trace.changes if not (c.place.is_buffer and isinstance(c.place.layer, BatchNorm)))
    return {change.place.path: change for change in kept}


def _may_be_cache(change: Change) -> bool:
    """Not if it may be a counter or a flag, or a tensor that replaces an earlier one and may depend on it."""
    return (change.before is MISSING or change.before is None) and bool(tensors_in(change.after))
