"""Writing a copy of a checkpoint in another thread, while training goes on."""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_app.parallel.group import local
from lightning_app.parallel.packing import pack
from lightning_app.parallel.sharding.spilling import is_spilled
from lightning_app.processes import tuning
from lightning_app.processes.ranks import UNFINISHED_WRITES


class BackgroundWriter:
    """One rank's writes and removals, in their order. After one has failed, the later ones are left out.

    Attributes:
        paths: Those that are being written.
        step: The step of their checkpoints.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.step: int | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._error: BaseException | None = None
        self._copies: list[Tensor] = []

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def copy(self, checkpoint: dict[str, Any], most_bytes: float) -> dict[str, Any] | None:
        """One in host memory that training cannot change, or None if it is too large or holds a layer.

        It shares the tensors that have not changed since a copy that is still being written.
        """
        if (packed := pack(checkpoint)) is None or any(isinstance(item, nn.Module) for item in packed.local):
            return None
        if not all(type(tensor) in (Tensor, DTensor) and tensor.layout == torch.strided for tensor in packed.tensors):
            return None
        distinct = {_identity(tensor): tensor for tensor in packed.tensors}  # A tied weight is stored once.
        if sum(local(tensor).nbytes for tensor in distinct.values() if not is_spilled(local(tensor))) > most_bytes:
            return None
        earlier = iter(self._copies)
        copies = {key: _on_host(tensor, next(earlier, None)) for key, tensor in distinct.items()}
        self._copies = list(copies.values())
        return packed.unpack([copies[_identity(tensor)] for tensor in packed.tensors])

    def submit(self, action: Callable[[], None]) -> None:
        def run(actions: list[Callable[[], None]]) -> None:
            try:
                actions.pop()() if self._error is None else actions.clear()
            except BaseException as error:
                self._error = error
            self._copies = []
            tuning.return_freed_memory()

        self._thread = self._thread or ThreadPoolExecutor(1, "checkpoint")
        UNFINISHED_WRITES.add(future := self._thread.submit(run, [action]))
        future.add_done_callback(UNFINISHED_WRITES.discard)

    def idle(self) -> None:
        """Wait until all is written, or has failed."""
        if self._thread:
            self._thread.shutdown()
        self._thread = None

    def wait(self) -> BaseException | None:
        """Like ``idle``. Returns the error of a write that has failed, once."""
        self.idle()
        error, self._error = self._error, None
        self.paths, self.step, self._copies = set(), None, []
        return error


def _identity(tensor: Tensor) -> Hashable:
    own = local(tensor)
    return (own.device, own.data_ptr(), own.shape, own.stride(), own.dtype) if own.numel() else id(tensor)


def _on_host(tensor: Tensor, earlier: Tensor | None) -> Tensor:
    """A spilled tensor has been gathered for this checkpoint, so it is a copy already."""
    copy = tensor if is_spilled(local(tensor)) else tensor.detach().to("cpu", copy=True)
    if earlier is None or type(earlier) is not type(copy) or _form(earlier) != _form(copy):
        return copy
    return earlier if local(earlier).equal(local(copy)) else copy


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, getattr(tensor, "placements", None)
