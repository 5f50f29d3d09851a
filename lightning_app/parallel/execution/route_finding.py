"""Tracing the route of each new shape of microbatch, on all stages together."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_app.parallel.batches.seeds import reseed
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.execution.routes import Key, Route, Routes
from lightning_app.parallel.execution.shared_tracer import SharedTracer
from lightning_app.parallel.execution.stage import without_fused_encoder
from lightning_app.parallel.placement.elsewhere import View
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.planning.tracing import Trace
from lightning_app.parallel.snapshot import MISSING, Change, same
from lightning_app.parallel.torch_internals import BatchNorm


class OnlyThisStep(Obstacle):
    """The step sets something that it may set only once, such as a flag."""


class RouteFinder:
    """``root`` is the layer that is called, or the module. ``others`` gives what else the traced code may change."""

    def __init__(self, placed: PlacedModel, root: nn.Module, others: Callable[[], list[Any]] = list) -> None:
        self.placed, self.module, self.mesh, self.root, self.others = placed, placed.module, placed.mesh, root, others
        self.traced_names: set[str] = set()
        """What this rank would log if it ran whole steps."""
        self._routes = Routes()

    def forget(self) -> None:
        self._routes = Routes()

    def find(
        self, kind: Hashable, seed: tuple[int, ...], call: Call, batches: list[Any], may_predict: bool
    ) -> tuple[list[Route], Obstacle | None]:
        """The route of each microbatch, or an obstacle on all ranks if any has one."""
        keys = [Key.of(kind, data) for data in batches]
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
                seed, call, data, [other for other in batches if other is not data], key is None
            )
            if obstacle := next(filter(None, self.mesh.world.meet("tracing a step", obstacle)), None):
                return [], obstacle
            if key is not None:
                found[key] = route
                self._routes.add(key, route)
        return [found[key] for key in keys], None

    def _route(
        self, seed: tuple[int, ...], call: Call, data: Any, others: list[Any], is_spare: bool
    ) -> tuple[Any, Obstacle | None]:
        route, obstacle, changes = None, None, {}
        try:
            if not is_spare or self.placed.root:
                trace, stages = self._trace(seed, call, data)
                route, changes = Route(self.module, trace, stages, self.placed.plan), _by_path(trace)
        except Exception as error:
            obstacle = error if isinstance(error, Obstacle) else Obstacle(f"it cannot be traced ({error})")
        # A second trace, on other samples, tells a cache from what the step keeps of its samples or counts up.
        if (
            any(self.mesh.world.meet("tracing a step", bool(changes)))
            and obstacle is None
            and (route or self.placed.root)
        ):
            again = _by_path(self._trace(seed, call, others[0] if others else data)[0])
            for path, change in changes.items():
                if not (_may_be_cache(change) and path in again and same(again[path].after, change.after)):
                    return None, Obstacle(f"it changes {path}")
                if not (others and isinstance(change.after, Tensor)):
                    obstacle = OnlyThisStep(f"it changes {path}")
        if route:
            route.caches = set(changes)
        return route, obstacle

    def _trace(self, seed: tuple[int, ...], call: Call, data: Any) -> tuple[Trace, list[int]]:
        placed = self.placed
        with placed.as_placed(View.ZEROS), placed.alone(), without_fused_encoder():
            reseed(*seed)
            tracer = SharedTracer(placed)
            try:
                trace = placed.run_step(partial(tracer.run, call, data, self.others(), self.root))
            finally:
                placed.free()
        self.traced_names |= trace.logged
        return trace, tracer.stages


def lasting_change(trace: Trace) -> str | None:
    """Something that the traced step changes, and that is sure to put a pipeline in lock step."""
    return next((path for path, change in _by_path(trace).items() if not _may_be_cache(change)), None)


def of_state(changes: list[Change]) -> list[Change]:
    """Without those that the schedule allows for: of metrics, and of BatchNorm's running statistics."""
    kept = (change for change in changes if change.place.metric is None)
    return [change for change in kept if not (change.place.is_buffer and isinstance(change.place.layer, BatchNorm))]


def _by_path(trace: Trace) -> dict[str, Change]:
    return {change.place.path: change for change in of_state(trace.changes)}


def _may_be_cache(change: Change) -> bool:
    """Not if it may be a counter, or a tensor that replaces an earlier one and may depend on it."""
    is_new = change.before is MISSING or change.before is None or change.target is None
    return is_new and not (type(change.before) in (int, float) or isinstance(change.before, Tensor))
