"""Small Python objects that all ranks swap: logged values, checksums and flags."""

import pickle
import struct
from typing import Any

import torch
import torch.distributed as dist

from lightning_app.errors import UserError
from lightning_app.strategies.shared_memory import SharedMemory

_MESSAGE_BYTES = 2048  # Enough for some thirty logged values. A longer message takes a second collective.
_HEADER = struct.Struct("<8sQ")
_MAGIC = b"lapp-msg"


class Exchange:
    """An all-gather of objects in one collective, through shared memory where the ranks have it.

    Each message says what its sender is doing. So ranks that have taken different paths get an error, where a bare
    collective would hang or mix up unrelated numbers.
    """

    def __init__(self, ranks: int = 1, shared: SharedMemory | None = None) -> None:
        self.ranks, self.shared = ranks, shared

    def all_gather(self, activity: str, payload: Any = None) -> list[Any]:
        """Every rank's ``payload``. ``activity`` completes the sentence "This rank is ..."."""
        if self.ranks == 1:
            return [payload]
        messages = self._swap(pickle.dumps((activity, payload)))
        for rank, (other, _) in enumerate(messages):
            if other != messages[0][0]:
                raise UserError(
                    f"The ranks have taken different paths: rank 0 is {messages[0][0]}, and rank {rank} is {other}. "
                    "Code that needs the other ranks must run on all of them, so move it out of conditions on the "
                    "rank or on the data, such as `if trainer.is_global_zero`."
                )
        return [payload for _, payload in messages]

    def _swap(self, message: bytes) -> list[tuple[str, Any]]:
        packet = (_HEADER.pack(_MAGIC, len(message)) + message)[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        own = torch.frombuffer(bytearray(packet), dtype=torch.uint8)
        if self.shared:
            packets = self.shared.gather(own).numpy()
        else:
            joined = own.new_empty(self.ranks, _MESSAGE_BYTES)
            dist.all_gather(list(joined), own)
            packets = joined.numpy()
        headers = [_HEADER.unpack_from(packet) for packet in packets]
        if any(magic != _MAGIC for magic, _ in headers):
            own_message = pickle.loads(message)
            return [own_message if magic == _MAGIC else ("in an optimizer step", None) for magic, _ in headers]
        if any(_HEADER.size + length > _MESSAGE_BYTES for _, length in headers):
            whole: list[Any] = [None] * self.ranks
            dist.all_gather_object(whole, message)
            return [pickle.loads(item) for item in whole]
        return [pickle.loads(packet[_HEADER.size :]) for packet in packets]
