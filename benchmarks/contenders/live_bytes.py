"""Counting the bytes of all living tensors of a real run. It shares no code with the planner."""

import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Follows each storage from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._resize = torch.UntypedStorage.resize_

    def __enter__(self) -> "LiveBytes":
        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            """FSDP frees and refills its gathered weights in this way, which is no operation."""
            result = self._resize(storage, size)
            if id(storage) in self._sizes:
                self._count(id(storage), size)
            return result

        torch.UntypedStorage.resize_ = resize  # type: ignore[method-assign]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on the shards.
        result = func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            given = {id(storage) for storage in _storages((args, kwargs))}
            for storage in _storages(result):
                if id(storage) in self._sizes or id(storage) not in given:
                    self._follow(storage)
        return result

    def include(self, tensors: list[torch.Tensor]) -> None:
        """Count tensors that were made out of sight, such as the weights that transformers loads in other threads."""
        with torch._C.DisableTorchFunction():
            for storage in _storages(tensors):
                self._follow(storage)

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
        self._count(id(storage), storage.nbytes())

    def _count(self, key: int, size: int) -> None:
        self.now += size - self._sizes[key]
        self._sizes[key], self.peak = size, max(self.peak, self.now)

    def _forget(self, key: int) -> None:
        self.now -= self._sizes.pop(key)


def _storages(nested: Any) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(nested) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
