"""One training step of one process, as a list of what it allocates and frees, and of where in the model it does so."""

import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_app.parallel import torch_internals
from lightning_app.parallel.blocks import intercept
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import tensors_in
from lightning_app.planner import kernels
from lightning_app.planner.fake import FakeMode
from lightning_app.planner.hardware import Speeds


class Phase(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()


class Action(Enum):
    RESIZE = auto()
    """A tensor of ``size`` bytes is allocated or, if that is negative, freed."""
    GRADIENT = auto()
    """The gradient of ``weight`` has been computed. It no longer counts as a tensor of the step."""
    CLEAR = auto()
    """The gradient of ``weight`` is dropped."""


class Event(NamedTuple):
    """A *tick* counts the beginnings and ends of the submodules' calls. A backward pass takes them in reverse."""

    action: Action
    phase: Phase
    tick: int
    size: int = 0
    born: int = 0
    """The tick at which the tensor was allocated."""
    weight: str | None = None
    """For a tensor: the weight that it is a copy of in another precision, or in whose update it was made."""


class Span(NamedTuple):
    """One call of a submodule, which holds the ticks from ``start`` to before ``stop``."""

    name: str
    start: int
    stop: int


@dataclass
class Recording:
    events: list[Event] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    """In the order in which the calls began."""
    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    """For each tick, an estimate for its forward and backward work."""
    update_seconds: float = 0.0
    """The optimizer's arithmetic, without the host's time for its ``update_operations``."""
    update_operations: int = 0
    batch: int = 0
    """The bytes of the batch, which no event has."""
    sent: float = 0.0
    collectives: int = 0
    """Both are tensor parallelism's."""
    differentiates: bool = False
    """Whether the step calls ``torch.autograd.grad``."""

    def sizes(self) -> list[int]:
        return [event.size for event in self.events if event.size > 0]

    def peak(self) -> int:
        now = peak = 0
        for event in self.events:
            peak = max(peak, now := now + event.size)
        return peak

    def gradients(self) -> set[str]:
        return {event.weight for event in self.events if event.action is Action.GRADIENT and event.weight}


class Recorder:
    """Follows a module's steps, one at a time."""

    def __init__(self, module: nn.Module, fake: FakeMode, speeds: Speeds) -> None:
        self.module, self.fake, self.speeds = module, fake, speeds
        self.recording = Recording()
        self._is_on = self._is_updating = False
        self._phase, self._tick = Phase.FORWARD, 0
        self._nodes: list[int] = []  # For each tick, the number of the first autograd node made in it.
        self._latest_node = 0
        self._freed: dict[int, weakref.finalize[Any, Any]] = {}
        self._owners: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    @contextmanager
    def record(self) -> Iterator[Recording]:
        self.recording, self._is_updating, self._phase, self._tick = Recording(), False, Phase.FORWARD, 0
        self._nodes = [torch_internals.next_node_number()]
        nodes = []  # They must live until the step has used them.
        with Patches() as patches:
            intercept(dict(self.module.named_modules()), self._call, patches)
            for name, parameter in self.module.named_parameters():
                if not nn.parameter.is_lazy(parameter):
                    self._owners[parameter.untyped_storage()] = name
                    if parameter.requires_grad:
                        nodes.append(node := get_gradient_edge(parameter).node)
                        patches.on_undo(node.register_hook(partial(self._accumulated, name, parameter)).remove)
            self.fake.observer, self._is_on = self._observe, True
            try:
                yield self.recording
            finally:
                self.fake.observer, self._is_on = None, False
                while self._freed:
                    self._freed.popitem()[1].detach()

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        for name, parameter in self.module.named_parameters():
            for tensor in tensors_in((parameter.grad, optimizer.state.get(parameter))):
                if tensor.layout == torch.strided:
                    self._owners[tensor.untyped_storage()] = name
        self._is_updating = True

    def end_update(self) -> None:
        self._is_updating = False

    def note_gradient(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        storage = parameter.grad.untyped_storage() if parameter.grad.layout == torch.strided else parameter.grad
        self._add(Event(Action.GRADIENT, Phase.BACKWARD, self._tick, weight=name))
        if free := self._freed.get(id(storage)):
            free()
        weakref.finalize(storage, self._clear, name)

    def _accumulated(self, name: str, parameter: Tensor, *gradients: Any) -> None:
        self.note_gradient(name, parameter)

    def _clear(self, name: str) -> None:
        self._add(Event(Action.CLEAR, self._phase, self._tick, weight=name))

    def _add(self, event: Event) -> None:
        if self._is_on:
            self.recording.events.append(event)

    def _call(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch_internals.is_in_backward():  # It is being recomputed.
            return forward(*args, **kwargs)
        spans, start = self.recording.spans, self._next_tick()
        spans.append(Span(name, start, start))
        number = len(spans) - 1
        try:
            return forward(*args, **kwargs)
        finally:
            spans[number] = Span(name, start, self._next_tick())

    def _next_tick(self) -> int:
        self._nodes.append(torch_internals.next_node_number())
        self._tick = len(self._nodes) - 1
        return self._tick

    def _locate(self) -> None:
        if (node := torch_internals.running_node_number()) is None:
            self._phase = Phase.UPDATE if self._is_updating else Phase.FORWARD
            self._tick, self._latest_node = len(self._nodes) - 1, torch_internals.next_node_number()
        else:
            self._phase = Phase.BACKWARD
            if self._nodes[0] <= node < self._latest_node:  # Others accumulate a gradient, or were made by recomputing.
                self._tick = bisect_right(self._nodes, node) - 1

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self._locate()
        kind, speeds = kernels.kind_of(func), self.speeds
        if kind.is_view:
            return
        inputs, outputs = _dense(tensors_in((args, kwargs))), _dense(tensors_in(result))
        rate = speeds.half_flops if any(tensor.element_size() == 2 for tensor in inputs) else speeds.flops
        moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*inputs, *outputs))
        seconds = speeds.operation + kernels.flops(func, args, kwargs, result) / rate + moved / speeds.memory
        if self._phase is Phase.UPDATE:
            self.recording.update_seconds += seconds - speeds.operation
            self.recording.update_operations += 1
        else:
            self.recording.seconds[self._tick] += seconds
        if self._phase is Phase.BACKWARD and kind.name == "zeros_like" and isinstance(args[0], nn.Parameter):
            weight = self._owners.get(args[0].untyped_storage())  # The sum that a pipeline adds each gradient to.
            return self._add(Event(Action.GRADIENT, self._phase, self._tick, weight=weight))
        given = {id(tensor.untyped_storage()) for tensor in inputs}
        for number, tensor in enumerate(outputs):
            storage = tensor.untyped_storage()
            if id(storage) not in given and id(storage) not in self._freed and storage.nbytes():
                # An operation on lists of tensors has a result for each item of its first list.
                sources = inputs[number:] if isinstance(result, list) else inputs
                is_owned = self._phase is Phase.UPDATE or kind.name == "to_copy"
                self._allocate(storage, sources if is_owned else [])

    def _allocate(self, storage: torch.UntypedStorage, sources: list[Tensor]) -> None:
        weight = next(filter(None, (self._owners.get(source.untyped_storage()) for source in sources)), None)
        if weight and self._phase is Phase.UPDATE:
            self._owners[storage] = weight
        event = Event(Action.RESIZE, self._phase, self._tick, storage.nbytes(), self._tick, weight)
        self._add(event)
        self._freed[id(storage)] = weakref.finalize(storage, self._free, id(storage), event)

    def _free(self, key: int, event: Event) -> None:
        del self._freed[key]
        # What an update has made is freed in an update, whenever that is.
        phase = Phase.UPDATE if event.phase is Phase.UPDATE else self._phase
        phase = Phase.FORWARD if phase is Phase.UPDATE and event.phase is not Phase.UPDATE else phase
        self._add(event._replace(phase=phase, tick=self._tick, size=-event.size))


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
