"""Running a step once to learn which blocks it calls, and which tensors and weights each of them needs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_app.parallel.batch.counted import counted_loss
from lightning_app.parallel.blocks import Output, TensorSpec, count_parameters, intercept
from lightning_app.parallel.entries import Entry, divert_log
from lightning_app.parallel.operations import (
    READS,
    WeightWrites,
    has_users_hooks_inside,
    is_in_place,
    name_of_operation,
)
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.snapshot import Change, Snapshot
from lightning_app.parallel.torch_internals import (
    is_in_autograd_function,
    is_in_transform,
    set_caches_aside,
    write_count,
)
from lightning_app.parallel.trees import map_tensors, tensors_in


class Inner(NamedTuple):
    """A tensor that a block made but did not return, such as one kept in an attribute. It cannot cross a cut."""

    call: int


Source = Output | Inner | str
"""What a tensor was computed from. A string is the name of a parameter or buffer."""


@dataclass
class Call:
    name: str
    needs: set[Source]
    form: Packed | None = None
    """What the block returned, without its tensors."""
    specs: list[TensorSpec] = field(default_factory=list)
    seconds: float = 0.0
    begins: str = ""
    """The largest opened module whose first call this is. A cut before it need not open that module."""


class LossCall(NamedTuple):
    """A mean over targets that do not all count alike."""

    block: int | None
    """The call that it is part of."""
    field: int | None
    """Which tensor of the batch holds the targets, if they can be counted without running the step."""
    ignored: int


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    final_needs: set[Source] = field(default_factory=set)
    """What the loss, the logs and the metrics are computed from."""
    used_outside: set[str] = field(default_factory=set)
    """The weights that the step uses outside its network."""
    inseparable: dict[int, str] = field(default_factory=dict)
    """The calls that cannot begin a stage, each with the reason."""
    losses: list[LossCall] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    """What the step has changed besides metrics."""


class Tracer(TorchFunctionMode):
    """Follows every torch operation of a step. Subclasses decide where a block is really computed.

    A block is a call of a submodule that is not in ``opened``. Tensors are told apart by their storage, so views
    and in-place changes need no rules of their own.
    """

    is_idle = False

    def __init__(self, module: LightningModule, opened: Collection[str], device: torch.device) -> None:
        super().__init__()
        self.module, self.opened, self.device = module, opened, device
        self.modules = dict(module.named_modules())
        self.trace = Trace()
        self.paused = False
        self._sources: WeakKeyDictionary[Any, set[Source]] = WeakKeyDictionary()
        self._weights = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
        self._current: Call | None = None
        self._scopes: list[list[int]] = [[]]  # For each open module, how many calls there were at each of its reads.
        self._networks: set[str] = set()
        self._read: set[Source] = set()
        self._glue_seconds = 0.0
        self._writes = WeightWrites()
        self._batch: list[Tensor] = []
        self._is_step = True

    def compute(self, call: Call, run: Callable[[], Packed], arguments: tuple[Any, Any]) -> Packed:
        """Return the block's output. ``run`` computes it here."""
        raise NotImplementedError

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of a parameter or buffer, and None for any other tensor."""
        return self._weights.get(id(tensor))

    def is_users_code(self) -> bool:
        return not self.paused

    def run(self, call: Callable[[Any], Any], batch: Any, root: nn.Module | None = None) -> Trace:
        """Trace a step, or a call of the layer ``root``, on a copy of ``batch``. Its layers' attributes are put back.

        Raises:
            CannotOverlap: If a pipeline's stages could not overlap in this step.
        """
        snapshot, logged = Snapshot(self.module if root is None else root, of_forward=root is not None), list[Entry]()
        if snapshot.holds_iterator:
            raise CannotOverlap("it holds an iterator")
        hooked = {name: child for name, child in self.modules.items() if not isinstance(child, Metric)}
        self._writes, batch = WeightWrites(snapshot.uncopied), map_tensors(Tensor.clone, batch)
        self._batch, self._is_step = tensors_in(batch), root is None
        try:
            with Patches() as patches:
                divert_log(self.module, logged.append, patches)
                intercept(hooked, self._enter, patches)
                with torch.no_grad(), Patches() as aside, self:
                    set_caches_aside(aside)
                    output = call(batch)
            self.trace.changes = [change for change in snapshot.changes() if change.place.metric is None]
            states = [metric.metric_state for metric in snapshot.metrics.values()]
            self.trace.final_needs |= self._sources_of((output, logged, states)) | self._read
        finally:
            snapshot.restore()
        self._close_scope("the step", 0)
        self._keep_inner_tensors_home()
        return self.trace

    def _enter(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outermost = len(self._scopes) == 1
        if self._current or self.paused or (outermost and not count_parameters(self.modules[name])):
            return forward(*args, **kwargs)
        if outermost:
            self._require_first_call(name)
        if name not in self.opened:
            return self._block(name, forward, args, kwargs)
        first = len(self.trace.calls)
        self._scopes.append([])
        output = forward(*args, **kwargs)
        self._close_scope(name or "forward", first)
        if first < len(self.trace.calls):
            self.trace.calls[first].begins = name
        return output

    def _require_first_call(self, name: str) -> None:
        if name in self._networks:
            raise CannotOverlap(f"it calls {f'self.{name}' if name else 'self'}(...) more than once")
        self._networks.add(name)

    def _block(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if has_users_hooks_inside(self.modules[name]):
            raise CannotOverlap(f"a layer inside {name} has a forward hook")
        if is_in_autograd_function():
            raise CannotOverlap(f"it calls {name} inside an autograd function, as reentrant checkpointing does")
        call = Call(name, self._sources_of((args, kwargs)) | self._read)
        call.seconds, self._glue_seconds = 2 * self._glue_seconds, 0.0  # Twice, for its backward pass.
        self.trace.calls.append(call)
        index = len(self.trace.calls) - 1

        def run() -> Packed:
            self._current, self.paused = call, False
            try:
                output = forward(*args, **kwargs)
            finally:
                self._current, self.paused = None, True
            if (packed := pack(output)) is None:
                raise CannotOverlap(f"the output of {name} cannot be sent to another rank")
            call.needs |= self._sources_of(packed.tensors) - {Inner(index)}
            return packed

        def adopt(tensor: Tensor) -> Tensor:
            fresh = tensor.clone()  # A storage of its own, even if the block returned its input.
            self._mark(fresh, {Output(index, len(call.specs))})
            call.specs.append(TensorSpec(fresh, len(call.specs)))
            return fresh

        self.paused = True
        try:
            packed = self.compute(call, run, (args, kwargs))
            output = packed.unpack(list(map(adopt, packed.tensors)))
            call.form = packed._replace(tensors=[])
        finally:
            self.paused = False
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_users_code():
            return func(*args, **kwargs)
        if is_in_transform():
            raise CannotOverlap("it uses torch.func")
        self._refuse_untraceable(func, args, kwargs)
        name, sources = getattr(func, "__name__", ""), self._sources_of((args, kwargs))
        weights = set(filter(None, map(self.name_of, tensors_in((args, kwargs)))))
        if weights and name == "__get__" and func.__self__ is Tensor.device:
            return self.device
        if weights and self.device.type != "cpu" and name != "__get__":  # The model may still be on the CPU.
            args, kwargs = map_tensors(lambda t: t.to(self.device) if self.name_of(t) else t, (args, kwargs))
        start = perf_counter()
        result = func(*args, **kwargs)
        seconds = perf_counter() - start
        self._writes.note(name_of_operation(func), args, result)
        made = tensors_in(args[0] if name == "__setitem__" else result)
        if not made and name not in READS:
            return result  # A question about shape, type or device.
        if self._current:
            index = len(self.trace.calls) - 1
            self._current.needs |= sources - {Inner(index)}
            inputs = set() if is_in_place(name, kwargs) else {storage_of(t) for t in tensors_in((args, kwargs))}
            made, sources = [t for t in made if storage_of(t) not in inputs], {Inner(index)}
        else:
            self._note_glue(name, sources, weights, seconds)
        for tensor in made:
            self._mark(tensor, sources)
        return result

    def _refuse_untraceable(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._writes.is_write(name_of_operation(func), args, kwargs):
            raise CannotOverlap("it changes weights")
        if func is torch.autograd.grad or func is Tensor.backward:
            raise CannotOverlap("it runs a backward pass of its own")
        if not self._is_step:  # A call's losses and collectives see what they would in one process.
            return
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise CannotOverlap("it communicates with other ranks")
        if loss := counted_loss(func, args, kwargs):
            if any(not isinstance(source, str) for source in self._sources_of((loss.target, loss.weight))):
                raise CannotOverlap("the targets of its loss come from the network")
            fields = (
                number
                for number, tensor in enumerate(self._batch)
                if storage_of(tensor) is storage_of(loss.target) and tensor.numel() == loss.target.numel()
            )
            field = next(fields, None) if loss.weight is None and not write_count(loss.target) else None
            self.trace.losses.append(
                LossCall(len(self.trace.calls) - 1 if self._current else None, field, loss.ignored)
            )

    def _note_glue(self, name: str, sources: set[Source], weights: set[str], seconds: float) -> None:
        self._glue_seconds += seconds
        if len(self._scopes) == 1:
            self.trace.used_outside |= weights
        if name in READS:
            self._read |= sources
            if not all(isinstance(source, str) for source in sources):
                self._scopes[-1].append(len(self.trace.calls))

    def _close_scope(self, name: str, first: int) -> None:
        """A module that branches on an activation may call other blocks next time, so it stays in one stage."""
        end = len(self.trace.calls)
        if any(calls < end for calls in self._scopes.pop()):
            reason = f"{name} reads the values of a layer's output, and may branch on them"
            self.trace.inseparable |= dict.fromkeys(range(first + 1, end), reason)

    def _keep_inner_tensors_home(self) -> None:
        calls = self.trace.calls
        for last, needs in (*enumerate(call.needs for call in calls), (len(calls) - 1, self.trace.final_needs)):
            for maker in (source.call for source in needs if isinstance(source, Inner)):
                reason = f"a tensor that {calls[maker].name} does not return is used later"
                self.trace.inseparable |= dict.fromkeys(range(maker + 1, last + 1), reason)

    def _sources_of(self, nested: Any) -> set[Source]:
        found: set[Source] = set()
        paused, self.paused = self.paused, True
        for tensor in tensors_in(nested):
            found |= self._written(tensor)
            if name := self.name_of(tensor):
                found.add(name)
        self.paused = paused
        return found

    def _written(self, tensor: Tensor) -> set[Source]:
        return self._sources.get(storage_of(tensor), set())

    def _mark(self, tensor: Tensor, sources: Collection[Source]) -> None:
        self._sources[storage_of(tensor)] = self._written(tensor).union(sources)


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """torch keeps one Python object for a storage as long as the storage lives, so it can be a weak key."""
    dense = tensor if tensor.layout == torch.strided and not tensor.is_nested else tensor.values()
    return dense.untyped_storage()
