"""Letting a hook use the weights and gradients of all stages, as it could in one process."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_app.errors import UserError
from lightning_app.parallel.group import FOR_WEIGHTS, unsharded
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.operations import Gathering, is_in_place, name_of_operation
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding.remote import View, bring_back, needs_values, seen_as, send_away
from lightning_app.parallel.sharding.stages import Stages
from lightning_app.parallel.trees import map_tensors, tensors_in

_BUFFERS, _WHICH_GRADIENTS = "the buffers", "which weights have gradients"  # These are small, and any rank may ask.
_GRADIENT = ".grad"
_AT_ONCE = 1 << 22  # Elements. A hook that uses one weight mostly goes on to the next, so those come along.
_KEPT = 1 << 26  # Elements that a rank holds for other stages, before it frees the oldest.
_ALIASES = ("data__get__", "detach")


class BorrowOnAccess(TorchFunctionMode):
    """When the hook uses a weight or a gradient, its stage sends it to the others, where it is then an ordinary tensor.

    All ranks run the same code on the same values, so what that writes is written on the weight's own stage too. The
    other copies are dropped when the hook ends.

    Args:
        mesh: The ranks.
        name_of: The name of a parameter in any of its forms.
    """

    stages: Stages

    def __init__(self, mesh: Mesh, name_of: Callable[[Tensor], str | None]) -> None:
        super().__init__()
        self.mesh, self.name_of = mesh, name_of
        self.lends_to_one = True
        """Until a run's first step, one rank may read weights alone, for instance to save or to draw the model."""
        self.paused = True
        self.in_step = False
        """Whether the code is a step in lock step, whose backward pass has to reach each weight on one rank only."""
        self.in_graph: set[str] = set()
        """The weights that such a step has used with gradients."""
        self._in_hook = False
        self._parameters: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}
        self._other_names: dict[int, str] = {}
        self._borrowed: dict[str, bool] = {}
        """The same on all ranks. True for what has to stay, such as a weight that a backward pass may need."""

    @property
    def is_idle(self) -> bool:
        return self.paused

    def serve(self, stages: Stages, patches: Patches) -> None:
        """Lend the weights of a module that has been placed, until ``patches`` are undone."""
        self.stages, self._parameters = stages, dict(stages.module.named_parameters())
        with seen_as(View.GUARDED):
            self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self.mesh.world.servers[FOR_WEIGHTS] = self._answer
        patches.on_undo(self._stop_serving)

    @contextmanager
    def active(self) -> Iterator[None]:
        """All ranks run the block and synchronise after it, but some may do less in it than others."""
        outer = self._in_hook, self.paused
        self._in_hook, self.paused = True, False
        if self._parameters:
            self._other_names |= {id(buffer): _BUFFERS for buffer in self.stages.module.buffers()}
        try:
            with self:
                yield
        finally:
            self.paused = True
            self._give_all_back()
            self._in_hook, self.paused = outer
            if not self._in_hook:
                self._other_names = {}

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For code that knows about stages, such as a step or an optimizer, which a hook has called."""
        before, self.paused = self.paused, True
        try:
            self._give_all_back()
            yield
        finally:
            self.paused = before

    @contextmanager
    def in_block(self, has_buffers: bool) -> Iterator[None]:
        """Around a block that its own stage runs alone."""
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before
            if has_buffers:
                self._borrowed.pop(_BUFFERS, None)

    def before_layer(self, layer: nn.Module, *hook_arguments: Any) -> None:
        """FSDP gathers a layer's weights before any operation uses them. A rank that is alone must learn so first."""
        if not (self.paused or self.in_step or Gathering.now):
            self._use(self._names_of(layer.parameters()), stays=torch.is_grad_enabled())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self.paused or Gathering.now) and needs_values(name := name_of_operation(func)):
            if name == "equal" and len(args) == 2 and args[0].shape != args[1].shape:
                return False  # BaseFinetuning compares every pair of weights.
            clears_gradient = name == "grad__set__" and args[1] is None
            if name not in ("backward", "grad") and not clears_gradient:
                args, kwargs = self._prepare(name, args, kwargs)
        return func(*args, **kwargs)

    def _prepare(self, operation: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not (names := self._names_of(tensors_in((args, kwargs)))):
            return args, kwargs
        if operation == "grad__get__":
            self._use([_WHICH_GRADIENTS], stays=False)
            if self.in_step and names[0] + _GRADIENT in self._gradients:  # A step may keep it past a backward pass.
                self._use([names[0] + _GRADIENT], stays=True)
            return args, kwargs
        differentiated = torch.is_grad_enabled() and operation not in _ALIASES and not operation.endswith("__set__")
        writes = operation.endswith("__set__") or is_in_place(operation, kwargs)
        self._use(names, operation == "grad__set__" or (differentiated and not self.in_step), writes)
        self.in_graph.update(names if differentiated else ())
        return map_tensors(self._for_graph, (args, kwargs)) if differentiated and self.in_step else (args, kwargs)

    def _for_graph(self, tensor: Tensor) -> Tensor:
        """All ranks compute the same gradient for it, and only the first of the weight's own ranks keeps that."""
        name = self.name_of(tensor)
        if name is None or self._holders(name)[0] == self.mesh.stage_rank:
            return tensor
        if not tensor.requires_grad:  # The backward pass may need its values, after the weight has been given back.
            return tensor.detach()
        return (
            tensor.detach().clone().requires_grad_()
            if isinstance(tensor, DTensor)
            else tensor.detach().requires_grad_()
        )

    def _names_of(self, tensors: Iterable[Tensor]) -> list[str]:
        found = (self._other_names.get(id(tensor)) or self.name_of(tensor) for tensor in tensors)
        return list(dict.fromkeys(filter(None, found)))

    def _use(self, names: list[str], stays: bool, writes: bool = False) -> None:
        self.paused, gathering, Gathering.now = True, Gathering.now, True
        try:
            while wanted := [name for name in names if name not in self._borrowed or self._is_sharded(name)]:
                requests = self.mesh.world.all_gather_checked(FOR_WEIGHTS, (wanted, writes))
                if all(request and request[0] == wanted for request in requests) and not {
                    _BUFFERS,
                    _WHICH_GRADIENTS,
                } & set(wanted):
                    self._borrow([name for name in wanted if name not in self._borrowed], names)
                    break
                if self._answer(requests):
                    break
        finally:
            self.paused, Gathering.now = False, gathering
        self._borrowed |= {name: True for name in names if stays and name in self._borrowed}

    def _answer(self, requests: list[tuple[list[str], bool] | None]) -> bool:
        """Serve requests for weights that differ between the ranks. Returns whether this rank needs nothing more."""
        wanted = {rank: request[0] for rank, request in enumerate(requests) if request}
        for small, share in ((_BUFFERS, self.stages.share_buffers), (_WHICH_GRADIENTS, self._list_gradients)):
            if any(small in names for names in wanted.values()):
                paused, self.paused = self.paused, True
                share()
                self._borrowed |= {small: True} if self._in_hook else {}
                self.paused = paused
                return False
        lacking = {rank: [name for name in names if self._lacks(rank, name)] for rank, names in wanted.items()}
        if all(lacking.values()):
            rank = min(lacking)
            if self.lends_to_one and not self._is_sharded(lacking[rank][0]) and not any(r and r[1] for r in requests):
                return self._lend_to_one(lacking[rank], rank)
            raise UserError(
                f"Rank {rank} uses {lacking[rank][0]} and other ranks do not, but fetching it needs all of them. Run "
                "that code on all ranks, or let all ranks enter `with trainer.strategy.whole_model():` around it."
            )
        return lacking.get(self.mesh.world.rank) == []

    @torch.no_grad()
    def _lend_to_one(self, names: list[str], rank: int) -> bool:
        paused, self.paused = self.paused, True
        for name in names:
            values = (
                self._parameters[name].cpu() if self.mesh.world.rank == (holder := self._first_holder(name)) else None
            )
            values = self.mesh.world.send_object(values, holder, rank)
            if values is not None:
                bring_back(self._parameters[name], self.mesh.device)
                self._parameters[name].copy_(values)
                self._borrowed[name] = True
        self.paused = paused
        return False

    def _first_holder(self, name: str) -> int:
        return self.mesh.first_of_stage(self._holders(name)[0])

    def _list_gradients(self) -> None:
        """Give each of the other stages' weights an empty gradient, if it has one there."""
        own = [name for name, parameter in self._parameters.items() if parameter.grad is not None]
        found = set().union(*self.mesh.pipeline.all_gather_object(own))
        for name, parameter in self._parameters.items() if self._in_hook else ():
            if name in found and not self.stages.holds(name) and parameter.grad is None:
                with seen_as(View.EMPTY):
                    parameter.grad = torch.empty_like(parameter)
                send_away(name + _GRADIENT, parameter.grad, self.mesh.device, self._shapes[name])
            elif name in found and not self.stages.holds(name):  # The hook has made it, on all ranks.
                self._borrowed[name + _GRADIENT] = True
            if name in found:
                self._gradients[name + _GRADIENT] = gradient = parameter.grad  # type: ignore[assignment]
                self._other_names[id(gradient)] = name + _GRADIENT

    def _is_sharded(self, name: str) -> bool:
        return self.mesh.shards.size * self.mesh.tensor.size > 1 and name not in (_BUFFERS, _WHICH_GRADIENTS)

    def _holders(self, name: str) -> list[int]:
        return self.stages.plan.ranks_holding(name.removesuffix(_GRADIENT))

    def _size(self, name: str) -> int:
        return self._shapes.get(name.removesuffix(_GRADIENT), torch.Size([0])).numel()

    def _lacks(self, rank: int, name: str) -> bool:
        return self._is_sharded(name) or self.mesh.coordinates(rank)[1] not in self._holders(name)

    @torch.no_grad()
    def _borrow(self, names: list[str], needed: Collection[str]) -> None:
        names = self._with_following(names)
        size = sum(map(self._size, [*names, *self._borrowed]))
        for name in [name for name, stays in self._borrowed.items() if not stays and name not in needed]:
            if size > _KEPT:
                size -= self._size(name)
                self._give_back(name)
        for source in range(self.mesh.pipeline.size):
            tensors = [self._to_send(name, source) for name in names if self._holders(name)[0] == source]
            self.mesh.pipeline.broadcast(tensors, source)
        self._borrowed |= dict.fromkeys(names, False)

    def _with_following(self, names: list[str]) -> list[str]:
        order, size = [*self._parameters, *self._gradients], sum(map(self._size, names))
        for name in order[order.index(names[-1]) :] if names else ():
            if name not in names and name not in self._borrowed:
                if (size := size + self._size(name)) > _AT_ONCE or (name in self._shapes) != (
                    names[-1] in self._shapes
                ):
                    break
                names = [*names, name]
        return names

    def _to_send(self, name: str, source: int) -> Tensor:
        tensor, device = self._parameters.get(name, self._gradients.get(name)), self.mesh.device
        if self.mesh.stage_rank == source:
            return unsharded(tensor, device).to_dense()  # type: ignore[arg-type]
        if self.mesh.stage_rank in self._holders(name):  # A tied weight, of which this rank has its own copy.
            weight = name.removesuffix(_GRADIENT)
            return torch.empty(self._shapes[weight], dtype=self._parameters[weight].dtype, device=device)
        assert tensor is not None
        bring_back(tensor, device)
        return tensor

    def _give_back(self, name: str) -> None:
        del self._borrowed[name]
        tensor = self._parameters.get(name, self._gradients.get(name))
        if tensor is not None and self.mesh.stage_rank not in self._holders(name):
            send_away(name, tensor, self.mesh.device)

    def _give_all_back(self) -> None:
        if not self._borrowed:
            return
        for name in self._parameters.keys() & self._borrowed.keys():
            self._give_back(name)
        for parameter in self.stages.remote:
            parameter.grad = None
        self._other_names = {key: name for key, name in self._other_names.items() if name == _BUFFERS}
        self._borrowed, self._gradients = {}, {}

    def _stop_serving(self) -> None:
        self._give_all_back()
        self._parameters, self._other_names = {}, {}
        del self.mesh.world.servers[FOR_WEIGHTS]
