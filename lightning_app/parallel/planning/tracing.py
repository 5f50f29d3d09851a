"""Running a step once to learn which blocks it calls, and which tensors and weights each of them needs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_app.errors import UserError
from lightning_app.parallel.entries import Entry, divert_log
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.planning.blocks import Output, Slot, count_parameters, intercept
from lightning_app.parallel.records import Records
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.trees import map_tensors, tensors_in

# Operations that hand a tensor's values to Python, which may then branch on them.
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}


class Inner(NamedTuple):
    """A tensor that a block made but did not return, such as one kept in an attribute. It cannot cross a cut."""

    call: int


Source = Output | Inner | str
"""What a tensor was computed from. A string is the name of a parameter or buffer."""


@dataclass
class Call:
    name: str
    needs: set[Source]
    form: Any = None
    """What the block returned, with a ``Slot`` for each tensor."""
    slots: list[Slot] = field(default_factory=list)
    seconds: float = 0.0
    begins: str = ""
    """The largest opened module whose first call this is. A cut before it need not open that module."""


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    final_needs: set[Source] = field(default_factory=set)
    """What the loss, the logs and the metrics are computed from."""
    used_outside: set[str] = field(default_factory=set)
    """The weights that the step uses outside its network."""
    inseparable: dict[int, str] = field(default_factory=dict)
    """The calls that cannot begin a stage, each with the reason."""
    logged: set[str] = field(default_factory=set)


class Tracer(TorchFunctionMode):
    """Follows every torch operation of a step. Subclasses decide where a block is really computed.

    A block is a call of a submodule that is not in ``opened``. Tensors are told apart by their storage, so views
    and in-place changes need no rules of their own.
    """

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

    def compute(self, call: Call, run: Callable[[], Any], arguments: tuple[Any, Any]) -> Any:
        """Return the block's output. ``run`` computes it here."""
        raise NotImplementedError

    def name_of(self, tensor: Tensor) -> str | None:
        """The name of a parameter or buffer, and None for any other tensor."""
        return self._weights.get(id(tensor))

    def is_users_code(self) -> bool:
        return not self.paused

    def run(self, step: Callable[[], Any]) -> Trace:
        """Trace ``step``, and take back whatever it did to the module."""
        records, snapshot = Records(self.module), Snapshot(self.module)
        logged: list[Entry] = []
        hooked = {name: child for name, child in self.modules.items() if not isinstance(child, Metric)}
        try:
            with Patches() as patches:
                divert_log(self.module, logged.append, patches)
                intercept(hooked, self._enter, patches)
                with torch.no_grad(), self:
                    output = step()
            self.trace.logged = {entry.name for entry in logged}
            states = [metric.metric_state for metric in records.metrics.values()]
            results = self._sources_of((output, logged, records.additions().lists, states))
            # A buffer that is only read belongs to its block; one that the step has written needs what went into it.
            written = {source for buffer in self.module.buffers() for source in self._written(buffer)}
            self.trace.final_needs |= results | self._read | {s for s in written if not isinstance(s, Inner)}
        finally:
            snapshot.restore()
        self._close_scope("the step", 0)
        self._keep_inner_tensors_home()
        return self.trace

    def _enter(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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
            raise UserError(
                f"The step calls {f'self.{name}' if name else 'self'}(...) twice, and a pipeline passes a batch "
                "through its network once. Concatenate the inputs and split the output, or use ddp or fsdp."
            )
        self._networks.add(name)

    def _block(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = Call(name, self._sources_of((args, kwargs)) | self._read)
        call.seconds, self._glue_seconds = 2 * self._glue_seconds, 0.0  # Twice, for its backward pass.
        self.trace.calls.append(call)
        index = len(self.trace.calls) - 1

        def run() -> Any:
            self._current, self.paused = call, False
            try:
                output = forward(*args, **kwargs)
            finally:
                self._current, self.paused = None, True
            call.needs |= self._sources_of(output) - {Inner(index)}
            return output

        def adopt(tensor: Tensor) -> Tensor:
            fresh = tensor.to(self.device, copy=True)  # A storage of its own, even if the block returned its input.
            self._mark(fresh, {Output(index, len(call.slots))})
            call.slots.append(Slot(fresh, len(call.slots)))
            return fresh

        self.paused = True
        try:
            output = map_tensors(adopt, self.compute(call, run, (args, kwargs)))
            slots = iter(call.slots)
            call.form = map_tensors(lambda _: next(slots), output)
        finally:
            self.paused = False
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_users_code():
            return func(*args, **kwargs)
        name, sources = getattr(func, "__name__", ""), self._sources_of((args, kwargs))
        weights = set(filter(None, map(self.name_of, tensors_in((args, kwargs)))))
        if weights and name == "__get__" and func.__self__ is Tensor.device:
            return self.device
        if weights and self.device.type != "cpu" and name != "__get__":  # The model may still be on the CPU.
            args, kwargs = map_tensors(lambda t: t.to(self.device) if self.name_of(t) else t, (args, kwargs))
        start = perf_counter()
        result = func(*args, **kwargs)
        seconds = perf_counter() - start
        made = tensors_in(args[0] if name == "__setitem__" else result)
        if not made and name not in _READS:
            return result  # A question about shape, type or device.
        if self._current:
            index = len(self.trace.calls) - 1
            self._current.needs |= sources - {Inner(index)}
            inputs = set() if _is_in_place(name, kwargs) else {_storage(t) for t in tensors_in((args, kwargs))}
            made, sources = [t for t in made if _storage(t) not in inputs], {Inner(index)}
        else:
            self._note_glue(name, sources, weights, seconds)
        for tensor in made:
            self._mark(tensor, sources)
        return result

    def _note_glue(self, name: str, sources: set[Source], weights: set[str], seconds: float) -> None:
        self._glue_seconds += seconds
        if len(self._scopes) == 1:
            self.trace.used_outside |= weights
        if name in _READS:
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
        return self._sources.get(_storage(tensor), set())

    def _mark(self, tensor: Tensor, sources: Collection[Source]) -> None:
        self._sources[_storage(tensor)] = self._written(tensor).union(sources)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    """torch keeps one Python object for a storage as long as the storage lives, so it can be a weak key."""
    dense = tensor if tensor.layout == torch.strided and not tensor.is_nested else tensor.values()
    return dense.untyped_storage()


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    special = name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return special or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))
