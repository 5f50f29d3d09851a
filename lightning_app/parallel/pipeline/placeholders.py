"""Following the zeros that stand in for other stages' tensors, so that none of them can reach a result unnoticed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.operations import READS, WeightWrites, name_of_operation
from lightning_app.parallel.pipeline.tracing import storage_of
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.sharding.remote import RemoteParameter, needs_values
from lightning_app.parallel.trees import tensors_in


class Placeholders(TorchFunctionMode):
    """Watches the code between blocks. A trace has shown what each stage needs, but a later step may need more."""

    def __init__(self, device: torch.device, is_gathering: Callable[[], bool]) -> None:
        super().__init__()
        self.device, self.is_gathering = device, is_gathering
        self.misuse: str | None = None
        """Where a placeholder was first used. The step goes on, since other ranks may be waiting for this one."""
        self.weighed: dict[int, Any] = {}
        """By ``id``, the losses that were scaled for their number of targets, and what was computed from them."""
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()
        self._writes = WeightWrites()
        self.is_idle = False

    def add(self, tensor: Tensor) -> Tensor:
        self._storages.add(storage_of(tensor))
        return tensor

    def require_real(self, nested: Any, what: str) -> None:
        if self.misuse is None and any(map(self._is_placeholder, tensors_in(nested))):
            self.misuse = f"in some steps only, {what} depends on a tensor of another stage"

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_idle = self.is_idle, True
        try:
            yield
        finally:
            self.is_idle = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_idle or self.is_gathering():
            return func(*args, **kwargs)
        name, tensors = name_of_operation(func), tensors_in((args, kwargs))
        if self._writes.is_write(name, args, kwargs):
            raise CannotOverlap("it changes weights")
        if name in READS:
            self.require_real(tensors, "a number that the step reads")
        result = func(*args, **kwargs)
        self._writes.note(name, args, result)
        if needs_values(name) and any(map(self._is_placeholder, tensors)):
            for tensor in tensors_in(args[0] if name in ("__setitem__", "data__set__") else result):
                self.add(tensor)
        if self.weighed and any(id(tensor) in self.weighed for tensor in tensors):
            self.weighed[id(result)] = result
        return result

    def _is_placeholder(self, tensor: Tensor) -> bool:
        return isinstance(tensor, RemoteParameter) or (bool(self._storages) and storage_of(tensor) in self._storages)
