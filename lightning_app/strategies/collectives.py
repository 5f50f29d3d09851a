"""Small collectives that more than one strategy needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_app.errors import UserError

Result = TypeVar("Result")
Group = dist.ProcessGroup | None

_BUCKET = 1 << 22  # Elements in one collective: few calls for a small model, and little spare memory for a large one.


def copy_from_first_rank(tensors: Iterable[Tensor], group: Group = None) -> None:
    """Give every rank of ``group`` its first rank's values."""
    if dist.get_world_size(group) > 1:
        _in_buckets(tensors, lambda flat: dist.broadcast(flat, group=group, group_src=0))


def sum_gradients(parameters: Sequence[Tensor], group: Group, divisor: int = 1) -> None:
    """Add up the gradients of each parameter's copies. One that has no gradient on any rank keeps none."""
    kinds = torch.tensor([0 if p.grad is None else 1 if p.grad.is_sparse else 2 for p in parameters], dtype=torch.int32)
    dist.all_reduce(kinds, dist.ReduceOp.MAX, group=group)
    dense = []
    for parameter, kind in zip(parameters, kinds.tolist(), strict=True):
        if kind == 1:
            parameter.grad = _sum_sparse(parameter, group) / divisor
        elif kind == 2:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            dense.append(parameter.grad)
    _in_buckets(dense, lambda flat: dist.all_reduce(flat if divisor == 1 else flat.div_(divisor), group=group))


def result_of(rank: int, function: Callable[[], Result], group: Group = None) -> Result:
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


def _sum_sparse(parameter: Tensor, group: Group) -> Tensor:
    """NCCL has no sparse all-reduce, so the rows go by way of the CPU."""
    own = None if parameter.grad is None else parameter.grad.coalesce()
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, None if own is None else (own.indices().cpu(), own.values().cpu()), group)
    indices, values = zip(*filter(None, parts), strict=True)
    total = torch.sparse_coo_tensor(torch.cat(indices, 1), torch.cat(values), parameter.shape, check_invariants=False)
    return total.coalesce().to(parameter.device)


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], Any]) -> None:
    """Apply an in-place ``collective`` to ``tensors``, several small ones at a time."""
    for bucket in _buckets([tensor.data for tensor in tensors if tensor.layout == torch.strided]):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0])
            continue
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            if 0 not in tensor.stride():  # An expanded tensor, such as a row of positions, cannot be written to.
                tensor.copy_(values.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        bucket: list[Tensor] = []
        size = 0
        for tensor in (tensor for tensor in tensors if (tensor.dtype, tensor.device) == kind):
            if bucket and size + tensor.numel() > _BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.numel()
        yield bucket
