"""Stepping an optimizer that needs more than a rank's own part of the weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.parallel.group import Group, local, unsharded
from lightning_app.parallel.optimizers.needs import Needs, StepScope
from lightning_app.parallel.optimizers.references import rewrite, swap
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placed_model import PlacedModel, laid_out_like
from lightning_app.parallel.sharding.fsdp import home_of_shards
from lightning_app.parallel.sharding.optimizer_states import parameters_of
from lightning_app.parallel.sharding.remote import RemoteParameter, View, seen_as
from lightning_app.parallel.torch_internals import step_hooks
from lightning_app.parallel.trees import leaves, map_instances, map_tensors


class GatheredOptimizer:
    """During its step, the optimizer has whole copies in the place of the weights. Its state stays whole.

    If it needs all weights, every rank takes the same step. Otherwise each weight has an owner among its shards' ranks,
    and is empty on the others.
    """

    def __init__(self, optimizer: Optimizer, needs: Needs, placed: PlacedModel) -> None:
        self.optimizer, self.needs, self.placed = optimizer, needs, placed
        self.has_all = needs.sees is StepScope.ALL_WEIGHTS
        self.stages = placed.mesh.pipeline if self.has_all else Group()
        self.owners = Group() if self.has_all else placed.mesh.shards
        self.home = home_of_shards(placed.mesh)
        self._copies: dict[str, nn.Parameter] = {}  # The same objects in each step, since an optimizer may keep them.
        self._weights: dict[str, Tensor] = {}
        self._owner_of: dict[str, int] = {}
        self._loads = [0] * self.owners.size

    def notice(self) -> str:
        name = type(self.optimizer).__name__
        with seen_as(View.PLANNED):
            size = sum(p.numel() * p.element_size() for p in parameters_of(self.optimizer) if p.requires_grad) / 1e6
        if self.has_all:
            return (
                f"Notice: {name} works on all weights together. So every rank keeps all of its state, and gathers "
                f"{2 * size:,.0f} MB of weights and gradients for each step. That costs time and memory."
            )
        return (
            f"Notice: {name} works on whole weights. So each is gathered on one rank for the step, with its gradient: "
            f"about {2 * size / self.owners.size / self.placed.mesh.pipeline.size:,.0f} MB a rank. That costs time and "
            "memory."
        )

    def step(self, step: Callable[..., Any], closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Its hooks run outside, where the model has its own weights."""
        before, after = (list(table.values()) for table in step_hooks(self.optimizer))
        for hook in before:
            hook(self.optimizer, (), options)

        def on_split_model() -> Any:
            self._scatter()
            loss = closure and closure()
            self._gather()
            return loss

        if closure and self.needs.begins_with_closure:
            with torch.enable_grad():
                loss = closure()
            options["closure"] = lambda: loss
        elif closure:
            options["closure"] = on_split_model
        with Patches() as patches:
            for table in step_hooks(self.optimizer):
                patches.on_undo(partial(table.update, dict(table)))
                table.clear()
            output = self.run(step, **options)
        for hook in after:
            hook(self.optimizer, (), options)
        return output

    def run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call one of the optimizer's methods that use the weights."""
        if self._weights:  # Another one has called it.
            return method(*args, **kwargs)
        self._gather()
        try:
            output = method(*args, **kwargs)
        except BaseException:
            self._swap_back()
            raise
        self._scatter()
        return output

    @torch.no_grad()
    def _gather(self) -> None:
        placed, optimizer = self.placed, self.optimizer
        placed.adopt([optimizer])
        named = ((placed.name_of(weight), weight) for weight in parameters_of(optimizer) if placed.is_split)
        self._weights = {n: w for n, w in named if n and (self.has_all or not isinstance(w, RemoteParameter))}
        own = {name: (w.grad is not None, bool(optimizer.state.get(w))) for name, w in self._weights.items()}
        stages = self.stages.all_gather_checked("gathering weights for an optimizer", own)
        for name, weight in self._weights.items():
            source = placed.plan.ranks_holding(name)[0] if self.stages.size > 1 else 0
            has_gradient, has_state = stages[source][name]
            if name not in self._copies:
                self._add_copy(name, weight)
            whole = self._copies[name].requires_grad_(weight.requires_grad)
            vars(whole).update(vars(weight))
            if has_gradient or weight.requires_grad:
                whole.data = self._whole(name, weight, weight, source)
                gradient = self._whole(name, weight, weight.grad, source) if has_gradient else None
                whole.grad = gradient if self._owns(name) else None
            self._gather_state(name, weight, source if has_state and not all(one[name][1] for one in stages) else None)
        copies = {id(weight): self._copies[name] for name, weight in self._weights.items()}
        swap(optimizer, copies)
        rewrite(optimizer, lambda item: self._unsharded(item) if isinstance(item, DTensor) else item)

    def _add_copy(self, name: str, weight: Tensor) -> None:
        self._copies[name] = nn.Parameter(torch.empty(0, dtype=weight.dtype, device=self.home), False)
        self._owner_of[name] = owner = self._loads.index(min(self._loads))
        self._loads[owner] += weight.numel()

    def _owns(self, name: str) -> bool:
        return self._owner_of[name] == self.owners.rank

    def _whole(self, name: str, weight: Tensor, part: Tensor | None, source: int) -> Tensor:
        """The weight or its gradient, from this rank's ``part`` of it. Empty if another rank is to update it."""
        if isinstance(weight, RemoteParameter) or part is None:
            whole = self._room_for(weight)
        else:
            whole = unsharded(part.detach(), self.placed.device).to_dense()
        self.stages.broadcast([whole], source)
        return (whole if self._owns(name) else whole.new_empty(0)).to(self.home)

    def _gather_state(self, name: str, weight: Tensor, source: int | None) -> None:
        """A resumed run has loaded it like the weight. ``source`` is the stage that has it, if others do not."""
        states = self.optimizer.state
        if leaves(states.get(weight), lambda item: isinstance(item, DTensor)):
            states[weight] = map_instances(DTensor, self._unsharded, states[weight])
        if source is not None:
            state = self.stages.broadcast_object(states.get(weight), source)
            states[weight] = map_tensors(lambda tensor: tensor.to(self.home) if tensor.ndim else tensor, state)
        if not self._owns(name):
            states.pop(weight, None)

    @torch.no_grad()
    def _scatter(self) -> None:
        """The optimizer may have changed or cleared the gradients too."""
        own = {name: (self._copies[name].numel() > 0, self._copies[name].grad is not None) for name in self._weights}
        ranks = self.owners.all_gather_checked("scattering an optimizer's weights", own)
        for name, weight in self._weights.items():
            has_values, has_gradient = ranks[self._owner_of[name]][name]
            if has_values and not isinstance(weight, RemoteParameter):
                local(weight).copy_(local(self._own_part(name, weight, self._copies[name])))
                weight.grad = self._own_part(name, weight, self._copies[name].grad) if has_gradient else None
        self._swap_back()

    def _own_part(self, name: str, weight: Tensor, whole: Tensor | None) -> Tensor:
        whole = whole.to(self.placed.device) if whole is not None and self._owns(name) else self._room_for(weight)
        self.owners.broadcast([whole], self._owner_of[name])
        return laid_out_like(weight, whole.detach())

    def _swap_back(self) -> None:
        weights, self._weights = {id(self._copies[name]): weight for name, weight in self._weights.items()}, {}
        swap(self.optimizer, weights)
        for whole in self._copies.values():
            whole.grad, whole.data = None, whole.new_empty(0)

    def _room_for(self, weight: Tensor) -> Tensor:
        with seen_as(View.GUARDED):
            return torch.empty(weight.shape, dtype=weight.dtype, device=self.placed.device)

    def _unsharded(self, tensor: Tensor) -> Tensor:
        return unsharded(tensor, self.placed.device).to(self.home)
