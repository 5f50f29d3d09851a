"""Averaging the replicas' gradients with torch's DDP, which overlaps that with the backward pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from lightning_app.parallel.group import Group


class GradientAverager:
    """Averages whatever gradients a backward pass makes, also if the ranks use different parameters.

    DDP serves one fixed set of dense parameters, so a new one is built when layers are frozen, unfrozen or replaced.

    Args:
        module: The replica.
        group: The ranks of all replicas.
        manual: Whether the module optimizes manually. It may then keep a gradient, which must be no view of DDP's
            buckets, and switch between sets of parameters in every step, as a GAN does.
    """

    def __init__(self, module: nn.Module, group: Group, manual: bool) -> None:
        self.module, self.group, self.manual = module, group, manual
        self._reducers: dict[tuple[int, ...], _Reducer] = {}
        self._sparse = _sparse_weights(module)

    def run(self, backward: Callable[[], None]) -> None:
        """Run ``backward``, after which each parameter's gradient is the mean of the ranks'."""
        dense = [p for p in self.module.parameters() if p.requires_grad and id(p) not in self._sparse]
        key = tuple(map(id, dense))
        if dense and key not in self._reducers:
            self.close(keep=3 if self.manual else 0)
            self._reducers[key] = _Reducer(dense, self.group, views=not self.manual)
        self._reducers[key].run(backward) if dense else backward()
        if self._sparse:
            self.group.sum_gradients([p for p in self._sparse.values() if p.requires_grad], divisor=self.group.size)

    def close(self, keep: int = 0) -> None:
        while len(self._reducers) > keep:
            self._reducers.pop(next(iter(self._reducers))).close()


def _sparse_weights(module: nn.Module) -> dict[int, Tensor]:
    tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    return {id(table.weight): table.weight for table in tables if table.sparse}


class _Parameters(nn.Module):
    """All that DDP needs to see. Its forward pass only tells DDP that a backward pass follows."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(parameters)

    def forward(self) -> None:
        pass


class _Reducer:
    """One DDP. It waits for a gradient of every parameter, so the unused ones get zeros in a second backward pass."""

    def __init__(self, parameters: list[nn.Parameter], group: Group, views: bool) -> None:
        self.parameters, self.group = parameters, group
        self.ddp = DistributedDataParallel(
            _Parameters(parameters), process_group=group.process_group, init_sync=False, gradient_as_bucket_view=views
        )
        self.ddp.register_comm_hook(group, _average)
        self.reached: set[int] = set()
        self.nodes = [get_gradient_edge(parameter).node for parameter in parameters]
        self.handles = [node.register_prehook(partial(_note, self.reached, i)) for i, node in enumerate(self.nodes)]
        self.handles += [p.register_post_accumulate_grad_hook(_make_dense) for p in parameters if p.ndim == 2]

    def run(self, backward: Callable[[], None]) -> None:
        self.reached.clear()
        with torch.enable_grad():
            self.ddp()
        backward()
        unreached = [parameter for i, parameter in enumerate(self.parameters) if i not in self.reached]
        idle = {i for i, parameter in enumerate(self.parameters) if parameter.grad is None}
        if unreached:
            torch.autograd.backward(unreached, [*map(torch.zeros_like, unreached)])
        # What no rank has used keeps no gradient, or momentum and weight decay would move it.
        for i in set.intersection(*self.group.meet("ending a backward pass", idle)):
            self.parameters[i].grad = None

    def close(self) -> None:
        for handle in self.handles:
            handle.remove()


def _note(reached: set[int], index: int, gradients: Any) -> None:
    reached.add(index)


def _make_dense(parameter: Tensor) -> None:
    """A bucket is dense, and ``F.embedding(sparse=True)`` can make the gradient of any matrix sparse."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


def _average(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return group.average(bucket.buffer())
