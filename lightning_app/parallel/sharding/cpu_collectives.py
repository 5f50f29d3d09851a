"""FSDP's two collectives for CPU ranks on one machine: through shared memory, and into buffers that are used again.

gloo copies each unit several times into fresh memory, whose page faults take longer than the exchange itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_app.parallel.group import Group
from lightning_app.parallel.torch_internals import has_aliases

LARGEST_KEPT = 64 << 20  # Bytes. A larger unit is most often the root, whose buffer would add to the peak.


class Buffers:
    """A buffer is free again once FSDP has dropped all its views of it."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []

    def take(self, size: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = torch.Size(size).numel() * dtype.itemsize
        if nbytes > LARGEST_KEPT or torch.is_inference_mode_enabled():
            return torch.empty(*size, dtype=dtype)
        number = next((n for n, buffer in enumerate(self._kept) if not has_aliases(buffer)), len(self._kept))
        if number == len(self._kept) or len(self._kept[number]) < nbytes:
            self._kept[number : number + 1] = [torch.empty(nbytes, dtype=torch.uint8)]
        return (
            torch.empty(0, dtype=dtype)
            .set_(self._kept[number].untyped_storage())[: nbytes // dtype.itemsize]
            .view(*size)
        )


class AllGather:
    def __init__(self, group: Group, buffers: Buffers) -> None:
        self.group, self.buffers = group, buffers

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.buffers.take(size, dtype)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        self.group.all_gather_into(output_tensor.view(self.group.size, -1), input_tensor)


class ReduceScatter:
    def __init__(self, group: Group, buffers: Buffers) -> None:
        self.group, self.buffers = group, buffers
        self._has_input = False

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input and then for the output, which it keeps as the gradients."""
        self._has_input = not self._has_input
        return self.buffers.take(size, dtype) if self._has_input else torch.empty(*size, dtype=dtype)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            raise NotImplementedError(f"FSDP has asked for the reduction {op}.")
        self.group.reduce_scatter(output_tensor, input_tensor.view(self.group.size, -1))
        if op == dist.ReduceOp.AVG:
            output_tensor.div_(self.group.size)
