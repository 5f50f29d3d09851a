"""The memory of one rank, followed through a recorded step: as a replica, or with sharded weights."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from lightning_app.parallel.blocks import ancestors
from lightning_app.parallel.group import BUCKET
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.sharding.cpu_collectives import LARGEST_KEPT
from lightning_app.planner.comparison import Memory
from lightning_app.planner.job import Job, ParameterSize
from lightning_app.planner.recording import Action, Event, Phase, Recording

_ROOT = ""


class MemoryLedger:
    """Bytes by their purpose, now and at the moment when their sum was largest."""

    def __init__(self) -> None:
        self.now: dict[str, float] = dict.fromkeys(Memory._fields, 0.0)
        self.peak, self._total, self._highest = Memory(0, 0, 0, 0, 0), 0.0, 0.0

    def add(self, purpose: str, size: float) -> None:
        self.now[purpose] += size
        self._total += size
        if self._total > self._highest:
            self._highest, self.peak = self._total, Memory(*map(round, self.now.values()))


class Replica:
    """A rank that holds ``names`` whole: all weights, or those of its stage.

    Attributes:
        device: The ledger of its device.
        home: That of the place where its weights rest and are updated, which is the host's under offload.
        exchanges: Whether the running backward pass averages the gradients.
    """

    def __init__(self, job: Job, layout: Layout, names: Collection[str]) -> None:
        self.job, self.layout = job, layout
        self.weights = {name: weight for name, weight in job.weights_in(layout).items() if name in names}
        self.device = MemoryLedger()
        is_offloaded = layout.sharding and layout.sharding.cpu_offload and not job.hardware.is_cpu
        self.home = MemoryLedger() if is_offloaded else self.device
        self.exchanges = True
        self._gradients: set[str] = set()
        self.device.add("buffers", job.other_state)
        for name, weight in self.weights.items():
            self.home.add("weights", weight.size * self.fraction(name))
            self.home.add("optimizer", weight.state * self.fraction(name))
        self._trained = sum(weight.size for weight in self.weights.values() if weight.trains)
        self._has_buckets = layout.replicas > 1 and not layout.splits_model
        if self._has_buckets:  # DDP's, which stay when the gradients are dropped.
            self.device.add("gradients", self._trained)

    def fraction(self, name: str) -> float:
        """How much of a weight rests on this rank."""
        return 1.0

    def replay(self, events: Iterable[Event], clears: bool) -> None:
        for event in events:
            if event.action is Action.CLEAR:
                self.clear([event.weight or ""] if clears else [])
                continue
            self.move(event.phase, event.tick)
            if event.action is Action.GRADIENT:
                self.add_gradient(event.weight or "")
            elif event.phase is not Phase.UPDATE:
                self.device.add("activations", 0 if self.arrives_rounded(event.weight) else event.size)
            elif event.weight is None or event.weight in self.weights:
                self.home.add(
                    "optimizer",
                    event.size * (self.fraction(name) * self.weights[name].part if (name := event.weight) else 1),
                )

    def add_gradient(self, name: str) -> None:
        if self._has_buckets and self.exchanges and self.job.module.automatic_optimization:
            self.clear([name])  # It is now a view of a bucket.
        elif name in self.weights and name not in self._gradients:
            self._gradients.add(name)
            self.home.add("gradients", self.weights[name].size * self.fraction(name))

    def clear(self, names: Iterable[str]) -> None:
        for name in self._gradients.intersection(names):
            self._gradients.remove(name)
            self.home.add("gradients", -self.weights[name].size * self.fraction(name))

    def arrives_rounded(self, name: str | None) -> bool:
        """Whether autocast has no copy to make of a weight."""
        return False

    def begin_step(self) -> None:
        """Before the forward pass of a batch."""

    def move(self, phase: Phase, tick: int) -> None:
        """Go to another place in the model."""

    def finish_step(self) -> None:
        """After the last backward pass of a batch."""
        copy = 0
        if self.layout.splits_model and self.layout.replicas > 1:  # Small gradients travel in one flat tensor.
            copy = min(self._trained, 4 * BUCKET)
        elif self.job.hardware.is_cpu and self.layout.replicas > 2:  # They average in float64, a megabyte at a time.
            copy = 2 * min(self._trained, 1 << 20)
        self.device.add("buffers", copy)
        self.device.add("buffers", -copy)


class Unit(NamedTuple):
    names: list[str]
    size: float
    """Its bytes while it is gathered."""
    scale: float
    """A half if it is gathered in bfloat16."""


def units_of(plan: Plan, weights: Mapping[str, ParameterSize]) -> dict[str, Unit]:
    """Those that hold any of ``weights``. A weight belongs to the innermost unit around it that has its precision."""
    members: dict[str, list[str]] = {_ROOT: []}
    chosen, rounded = {_ROOT, *plan.units}, set(plan.in_bfloat16)
    lowered = {max(ancestors([name]) & chosen, key=len) for name in rounded}
    for name in weights:
        unit = max(ancestors([name]) & chosen, key=len)
        members.setdefault(_ROOT if unit in lowered and name not in rounded else unit, []).append(name)
    scales = {unit: 0.5 if unit in lowered else 1.0 for unit in members}
    return {u: Unit(own, scales[u] * sum(weights[n].size for n in own), scales[u]) for u, own in members.items()}


class Shards(Replica):
    """A rank of FSDP2. A unit is gathered into one buffer and copied out of it, and its gradients go the other way."""

    def __init__(self, job: Job, layout: Layout, names: Collection[str], plan: Plan, recording: Recording) -> None:
        super().__init__(job, layout, names)
        self.units = units_of(plan, self.weights)
        self._unit_of = {name: unit for unit, (own, _, _) in self.units.items() for name in own}
        self._reshards = layout.reshards and not recording.differentiates
        calls = [span for span in recording.spans if span.name in self.units and span.name != _ROOT]
        self._running_at: dict[int, list[str]] = {}
        for span in calls:
            for tick in range(span.start, span.stop):
                self._running_at.setdefault(tick, []).append(span.name)
        ended = [span.name for span in sorted(calls, key=lambda span: span.stop)]
        self._prefetched = dict(zip(ended[1:], ended, strict=False))
        self._phase, self._running = Phase.FORWARD, list[str]()
        self._gathered: set[str] = set()
        self._whole_gradients: dict[str, float] = {}
        self._buffers: dict[str, float] = {}
        self._pool: defaultdict[int, float] = defaultdict(float)
        self._borrowed: dict[str, int] = {}
        self._has_pool = job.hardware.is_cpu and job.hardware.machines == 1 and layout.shards == layout.processes

    def fraction(self, name: str) -> float:
        rows = max(self.weights[name].rows, 1)
        return -(-rows // self.layout.shards) / rows

    def arrives_rounded(self, name: str | None) -> bool:
        return name in self._unit_of and self.units[self._unit_of[name]].scale < 1

    def add_gradient(self, name: str) -> None:
        if name in self.weights and name not in self._whole_gradients:
            self._whole_gradients[name] = self.weights[name].size
            self.device.add("gradients", self._whole_gradients[name])

    def begin_step(self) -> None:
        self._gather(_ROOT)
        self._resize("gather", 0)

    def move(self, phase: Phase, tick: int) -> None:
        running = [] if phase is Phase.UPDATE else self._running_at.get(tick, [])
        if phase is self._phase and running == self._running:
            return
        staying = running if phase is self._phase else []
        for unit in (unit for unit in reversed(self._running) if unit not in staying):
            self._leave(unit)
        if self._phase is Phase.BACKWARD and phase is not Phase.BACKWARD and not self.layout.pipeline:
            self.finish_step()
        entered = [unit for unit in running if phase is not self._phase or unit not in self._running]
        self._phase, self._running = phase, running
        for unit in (_ROOT, *entered) if entered else ():
            self._gather(unit)
            if phase is Phase.BACKWARD and unit != _ROOT:
                following = self._prefetched.get(unit)
                self._resize("gather", self.units[following].size if following and self._reshards else 0)

    def finish_step(self) -> None:
        self._resize("gather", 0)
        for unit in reversed(self.units):
            self._free(unit)
            self._scatter(unit)
        self._resize("scatter", 0)
        self._phase, self._running = Phase.FORWARD, []

    def _leave(self, unit: str) -> None:
        if self._phase is Phase.FORWARD:
            self._resize("gather", 0)
        if self._reshards:
            self._free(unit)
        if self._phase is Phase.BACKWARD and self._reshards:
            self._scatter(unit)

    def _gather(self, unit: str) -> None:
        if unit not in self._gathered:
            self._gathered.add(unit)
            self._resize("gather", self.units[unit].size)
            self.device.add("weights", self.units[unit].size)

    def _free(self, unit: str) -> None:
        if unit in self._gathered:
            self._gathered.remove(unit)
            self.device.add("weights", -self.units[unit].size)

    def _scatter(self, unit: str) -> None:
        names = [name for name in self.units[unit].names if name in self._whole_gradients]
        if names and self.exchanges:
            size = sum(map(self._whole_gradients.pop, names))
            self._resize("scatter", size)
            self.device.add("gradients", -size)
            for name in names:
                super().add_gradient(name)

    def _resize(self, buffer: str, size: float) -> None:
        """CPU ranks that share memory keep their smaller buffers in one pool, to use them again."""
        if self.layout.shards == 1:
            return
        self._borrowed.pop(buffer, None)
        self.device.add("buffers", -self._buffers.pop(buffer, 0))
        if not self._has_pool or size > LARGEST_KEPT:
            self._buffers[buffer] = size
            self.device.add("buffers", size)
        elif size:
            self._borrowed[buffer] = place = next(n for n in count() if n not in self._borrowed.values())
            self.device.add("buffers", max(size - self._pool[place], 0))
            self._pool[place] = max(self._pool[place], size)
