"""Small collectives that more than one strategy needs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_app.errors import UserError

Result = TypeVar("Result")


@torch.no_grad()
def copy_from_first_rank(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    """Give every rank of ``group`` its first rank's values, one tensor at a time."""
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, group=group, group_src=0)
        if not tensor.is_contiguous():
            tensor.copy_(dense)


def result_of(rank: int, function: Callable[[], Result], group: dist.ProcessGroup | None = None) -> Result:
    """Call ``function`` on one rank of ``group``. All its ranks return the result, or raise its ``UserError``."""
    message: list[Any] = [None, None]
    if dist.get_rank(group) == rank:
        try:
            message[0] = function()
        except UserError as error:  # Any other error keeps its traceback, and the launcher ends the other ranks.
            message[1] = str(error)
    dist.broadcast_object_list(message, group=group, group_src=rank, device=torch.device("cpu"))
    if message[1] is not None:
        raise UserError(message[1])
    return message[0]
