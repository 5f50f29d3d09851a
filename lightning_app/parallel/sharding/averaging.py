"""Averaging the replicas' gradients in buckets, while the backward pass goes on."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_app.parallel.group import Group
from lightning_app.parallel.torch_internals import has_aliases

_BUCKET_BYTES = 25 << 20  # As in torch's DDP.


class _Bucket:
    """The gradients of some parameters are views of its memory."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        offsets = list(accumulate((parameter.numel() for parameter in parameters), initial=0))
        strides = (torch.empty_like(parameter, device="meta").stride() for parameter in parameters)
        self.places = dict(zip(parameters, zip(strides, offsets, strict=False), strict=True))
        self.memory = parameters[0].new_empty(offsets[-1])
        self.missing: set[nn.Parameter] = set()
        self.future: torch.futures.Future[Tensor] | None = None

    def begin(self) -> None:
        self.missing, self.future = set(self.places), None
        if has_aliases(self.memory):  # The user's code may have kept a gradient.
            self.memory = torch.empty_like(self.memory)

    @torch.no_grad()
    def take(self, parameter: nn.Parameter) -> None:
        """``F.embedding(sparse=True)`` can make the gradient of any matrix sparse."""
        view, gradient = self.memory.as_strided(parameter.shape, *self.places[parameter]), parameter.grad
        if gradient is None or gradient.is_sparse or gradient.data_ptr() != view.data_ptr():
            parameter.grad = view.zero_() if gradient is None else view.copy_(gradient.to_dense())


class GradientAverager:
    """Averages whatever gradients a backward pass makes, also if the ranks use different parameters.

    All ranks send the buckets in one order: last layers first, each once it is full, and the rest at the end. The
    backward pass may have collectives of its own, so no bucket goes before ``release`` says that those are over.

    Args:
        module: The replica.
        group: The ranks of all replicas.
        manual: Whether the module optimizes manually. It may then switch between sets of parameters, as a GAN does.
    """

    def __init__(self, module: nn.Module, group: Group, manual: bool) -> None:
        self.module, self.group, self.manual = module, group, manual
        tables = (layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag))
        self._sparse = dict.fromkeys(table.weight for table in tables if table.sparse)
        self._layouts: dict[tuple[int, ...], list[_Bucket]] = {}
        self._nodes: dict[nn.Parameter, tuple[Any, ...]] = {}
        self._running: list[_Bucket] = []
        self._bucket_of: dict[nn.Parameter, _Bucket] = {}
        self._sent, self._is_released, self._is_stale = 0, False, False

    def run(self, backward: Callable[[], None], is_released: bool) -> None:
        """Run ``backward``, after which each parameter's gradient is the mean of the ranks'."""
        dense = [p for p in self.module.parameters() if p.requires_grad and p not in self._sparse]
        self._running = buckets = self._buckets_for(dense)
        self._sent, self._is_released, self._is_stale = 0, is_released, False
        self._bucket_of = {parameter: bucket for bucket in buckets for parameter in bucket.places}
        for bucket in buckets:
            bucket.begin()
        try:
            backward()
        finally:
            self._running, self._bucket_of = [], {}
        idle = {number for number, parameter in enumerate(dense) if parameter.grad is None}
        self._finish(buckets[self._sent :], buckets)
        idle_on, are_stale = zip(
            *self.group.all_gather_checked("ending a backward pass", (idle, self._is_stale)), strict=True
        )
        if any(are_stale):  # The mean of a mean and of what each rank has added since is the mean of it all.
            self._finish(buckets, buckets)
        # What no rank has used keeps no gradient, or momentum and weight decay would move it.
        for number in set.intersection(*idle_on):
            dense[number].grad = None
        self.group.sum_gradients([p for p in self._sparse if p.requires_grad], divisor=self.group.size)

    def release(self) -> None:
        self._is_released = True
        while self._sent < len(self._running) and not (bucket := self._running[self._sent]).missing:
            bucket.future, self._sent = self.group.average(bucket.memory), self._sent + 1

    def close(self) -> None:
        for _, *handles in self._nodes.values():
            for handle in handles:
                handle.remove()

    def _buckets_for(self, parameters: list[nn.Parameter]) -> list[_Bucket]:
        if (key := tuple(map(id, parameters))) not in self._layouts:
            while len(self._layouts) > (3 if self.manual else 0):
                del self._layouts[next(iter(self._layouts))]
            self._layouts[key] = [_Bucket(group) for group in _in_groups(parameters[::-1])]
            for parameter in (parameter for parameter in parameters if parameter not in self._nodes):
                node = get_gradient_edge(parameter).node  # It lives only as long as something refers to it.
                before, after = partial(self._before_gradient, parameter), partial(self._after_gradient, parameter)
                self._nodes[parameter] = node, node.register_prehook(before), node.register_hook(after)
        return self._layouts[key]

    def _before_gradient(self, parameter: nn.Parameter, *gradients: Any) -> None:
        """Reentrant checkpointing can bring a weight a second gradient, after its bucket has gone."""
        if (bucket := self._bucket_of.get(parameter)) and bucket.future:
            bucket.future.wait()
            self._is_stale = True

    def _after_gradient(self, parameter: nn.Parameter, *gradients: Any) -> None:
        if (bucket := self._bucket_of.get(parameter)) and parameter.grad is not None:
            bucket.take(parameter)
            bucket.missing.discard(parameter)
            if self._is_released:
                self.release()

    def _finish(self, unsent: list[_Bucket], buckets: list[_Bucket]) -> None:
        for bucket in unsent:
            for parameter in bucket.places:
                bucket.take(parameter)
            bucket.future = self.group.average(bucket.memory)
        torch.futures.wait_all([bucket.future for bucket in buckets if bucket.future])


def _in_groups(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    groups: dict[tuple[torch.dtype, torch.device], list[nn.Parameter]] = {}
    for parameter in parameters:
        group = groups.setdefault(kind := (parameter.dtype, parameter.device), [])
        group.append(parameter)
        if sum(member.nbytes for member in group) >= _BUCKET_BYTES:
            yield groups.pop(kind)
    yield from groups.values()
