"""Keeping a whole model out of a rank's own memory, while it is built, loaded or gathered.

The user's code runs as it is, on real values. Once it has moved on from a weight, that weight *spills*: its bytes go to
a scratch file, which is mapped copy-on-write in their place. Ranks that have computed the same values share the file.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.parallel.operations import is_in_place, name_of_operation
from lightning_app.parallel.torch_internals import has_aliases, without_modes
from lightning_app.parallel.trees import tensors_in
from lightning_app.processes import scratch, tuning

BUDGET = 32 << 20
"""Bytes of weights that may be in a rank's own memory. A smaller model never touches the disk."""
_SMALLEST = 64 << 10
_MOST_WITHOUT_DISK = 1 << 30
# Hugging Face would read ahead in threads, and convert the whole model before its first weight can spill.
_ONE_BY_ONE = "HF_DEACTIVATE_ASYNC_LOAD"

_active: ContextVar["Spiller | None"] = ContextVar("spiller", default=None)
_spilled: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Spiller:
    """Knows which tensors have been written since they last spilled."""

    def __init__(self) -> None:
        self._written: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Tensor]] = weakref.WeakKeyDictionary()
        self._is_large = False
        self._failure: OSError | None = None

    def watch(self, tensor: Tensor) -> None:
        """Note a tensor that has new memory, which may be a file's already, as that of ``from_pretrained`` is."""
        with without_modes():
            if can_spill(tensor):
                storage = tensor.untyped_storage()
                self._owners[storage] = weakref.ref(tensor)
                if storage.resizable() or not (storage in _spilled or scratch.is_mapped_file(storage.data_ptr())):
                    self.add(tensor)

    def add(self, tensor: Tensor) -> Tensor:
        """Note a write to ``tensor``, or to the one that it is a view of. Earlier ones spill if there are too many."""
        with without_modes():
            if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
                reference = self._owners.get(tensor.untyped_storage())
                owner = reference() if reference else None
            else:
                owner = tensor
            if owner is not None and can_spill(owner):
                self._written.pop(id(owner), None)
                earlier = list(self._written.values())
                self._written[id(owner)] = owner
                if owner.nbytes + sum(other.nbytes for other in earlier) > BUDGET:
                    self._is_large = True
                    self._spill(earlier)
        return tensor

    def finish(self) -> None:
        with without_modes():
            self._spill(list(self._written.values()) if self._is_large else [])

    def _spill(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            # A view that the user's code holds must go on sharing the tensor's memory.
            if self._failure or not can_spill(tensor) or has_aliases(tensor):
                continue
            try:
                tensor.data = _mapped_copy(tensor)
            except OSError as error:
                self._failure = error
                say(f"{_explain(error)} The weights stay in memory for now.")
            else:
                self._owners[tensor.untyped_storage()] = weakref.ref(tensor)
                del self._written[id(tensor)]
        if tensors:
            tuning.return_freed_memory()
        if self._failure and sum(tensor.nbytes for tensor in tensors) > _MOST_WITHOUT_DISK:
            scratch.SCRATCH.clear()
            raise UserError(_explain(self._failure))


class _OnWrite(TorchFunctionMode):
    def __init__(self, spiller: Spiller) -> None:
        super().__init__()
        self.spiller = spiller

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), name_of_operation(func)
        if name == "data__set__" and isinstance(args[0], nn.Parameter):
            self.spiller.watch(args[0])
        elif name != "requires_grad_" and not (name == "copy_" and len(args) > 1 and args[0] is args[1]):
            first = (args[0] if args else kwargs.get("tensor")) if is_in_place(name, kwargs) else None
            for tensor in tensors_in((first, kwargs.get("out"))):
                self.spiller.add(tensor)
        return result


@contextmanager
def spilling(module: nn.Module | None = None) -> Iterator[None]:
    """The parameters that the block makes or writes to spill, and so do those of ``module``."""
    outer = _active.get()
    spiller = outer or Spiller()
    with ExitStack() as stack:
        if outer is None:
            stack.callback(_active.reset, _active.set(spiller))
            stack.enter_context(reporting_parameters(spiller.watch))
            if _ONE_BY_ONE not in os.environ:
                os.environ[_ONE_BY_ONE] = "1"
                stack.callback(os.environ.pop, _ONE_BY_ONE, None)
            stack.enter_context(_OnWrite(spiller))
        for parameter in module.parameters() if module is not None else ():
            spiller.watch(parameter)
        yield
    if outer is None:
        spiller.finish()


def note_whole(tensor: Tensor) -> Tensor:
    """For a tensor that has just been read or gathered. Inside ``spilling`` it may spill, once the next one comes."""
    if spiller := _active.get():
        spiller.watch(tensor)
    return tensor


def note_written(parameter: nn.Parameter) -> None:
    """For a write that is no operation of torch's, such as a collective."""
    if spiller := _active.get():
        spiller.add(parameter)


def is_spilled(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() in _spilled


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a dense tensor on the CPU, in the order in which it lies."""
    ordered = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return ordered.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data


@contextmanager
def reporting_parameters(report: Callable[[Tensor], None]) -> Iterator[None]:
    """Report each parameter that this thread makes. torch's own hook for that misses those of a deep copy."""
    original, make, thread = vars(nn.Parameter)["__new__"], nn.Parameter.__new__, threading.current_thread()

    def new(cls: type[nn.Parameter], *args: Any, **kwargs: Any) -> nn.Parameter:
        parameter = make(cls, *args, **kwargs)
        if threading.current_thread() is thread:
            report(parameter)
        return parameter

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        nn.Parameter.__new__ = original  # type: ignore[method-assign]


def can_spill(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return scratch.IS_AVAILABLE and is_plain and tensor.is_cpu and not tensor.is_quantized and tensor.nbytes > _SMALLEST


def _mapped_copy(tensor: Tensor) -> Tensor:
    path = scratch.SCRATCH.store(bytes_of(tensor))
    flat = torch.from_file(str(path), shared=False, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    _spilled.add(flat.untyped_storage())
    weakref.finalize(flat.untyped_storage(), scratch.SCRATCH.release, path)
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return flat.view([tensor.shape[at] for at in order]).permute([order.index(at) for at in range(tensor.ndim)])


def _explain(error: OSError) -> str:
    return (
        f"A model that is to be split passes through scratch files in {scratch.location()}, and they cannot be "
        f"written: {error.strerror}. Free as much space as the weights take, or set TMPDIR to a larger disk."
    )
