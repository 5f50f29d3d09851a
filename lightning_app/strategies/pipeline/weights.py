"""Keeping each parameter on the ranks that use it. Elsewhere it stays in the module and the optimizer, but empty."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.strategies import internals
from lightning_app.strategies.collectives import copy_from_first_rank, sum_gradients
from lightning_app.strategies.pipeline.plan import Plan
from lightning_app.strategies.rows import map_tensors


class StageWeights:
    """The module's weights from the moment that they are cut until ``join``. All ranks build it together."""

    def __init__(
        self,
        module: LightningModule,
        plan: Plan,
        device: torch.device,
        group_of: Callable[[tuple[int, ...]], dist.ProcessGroup],
    ) -> None:
        self.module, self.plan, self.device = module, plan, device
        self.rank, world = dist.get_rank() % plan.ranks, dist.get_world_size()
        self.layouts = {name: torch.empty_like(p, device="meta") for name, p in module.named_parameters()}
        self._numbers: dict[Tensor, int] = {parameter: i for i, parameter in enumerate(module.parameters(), 1)}
        self.foreign: dict[str, nn.Parameter] = {}
        self.shared: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
        """The parameters that have copies on other ranks, in other replicas or tied to another stage."""
        for name, parameter in module.named_parameters():
            ranks = plan.ranks_holding(name)
            copies = tuple(rank for rank in range(world) if rank % plan.ranks in ranks)
            group = group_of(copies) if len(copies) > 1 else None
            if self.rank not in ranks:
                self.foreign[name] = parameter
            elif group:
                self.shared.setdefault(group, []).append(parameter)
            parameter.grad = None
            parameter.data = self._empty(parameter) if name in self.foreign else parameter.data.to(device)
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase) and all(parameter.numel() for parameter in layer.parameters()):
                layer.flatten_parameters()
        columns = [group_of(tuple(range(rank, world, plan.ranks))) for rank in range(plan.ranks)]
        self.replicas = columns[self.rank]

    def of_stage(self, stage: int) -> list[nn.Parameter]:
        return [p for name, p in self.module.named_parameters() if stage in self.plan.holders[name] and p.requires_grad]

    def own_entries(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        def held(key: Any) -> bool:
            return key not in self.plan.holders or self.rank in self.plan.ranks_holding(key)

        return {key: value for key, value in entries.items() if value is not None and held(key)}

    @contextmanager
    def stand_ins(self) -> Iterator[None]:
        """During a step other stages' parameters have their shapes, in one element of memory, for code that asks."""
        for name, parameter in self.foreign.items():
            parameter.data = parameter.data.new_zeros(()).expand(self.layouts[name].shape)
        try:
            yield
        finally:
            for parameter in self.foreign.values():
                parameter.data, parameter.grad = self._empty(parameter), None

    def sum_gradients(self) -> None:
        """Add up the gradients of each weight's copies, so that they stay one weight."""
        for group, parameters in self.shared.items():
            sum_gradients(parameters, group)

    def align_gradients(self) -> None:
        """Zero bubble's gradients can have other strides than their weights. Fused optimizers walk both by address."""
        for parameter in self.module.parameters():
            gradient = parameter.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)

    def place_state(self, optimizer: Optimizer) -> None:
        """Some optimizers, such as Adagrad, make their state when they are built, which is before the cut."""
        for name, parameter in self.module.named_parameters():
            if name in self.foreign:
                optimizer.state.pop(parameter, None)
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and key != "step":
                    optimizer.state[parameter][key] = value.to(self.device)

    def clip_by_norm(self, parameters: list[Tensor], limit: float, group: dist.ProcessGroup) -> None:
        """Clip by the norm over all stages, in which a tied weight counts once."""
        counted = {p for name, p in self.module.named_parameters() if self.plan.ranks_holding(name)[0] == self.rank}
        gradients = [p.grad for p in parameters if p in counted and p.grad is not None]
        square = nn.utils.get_total_norm(gradients).to(self.device, torch.float64) ** 2
        dist.all_reduce(square, group=group)
        nn.utils.clip_grads_with_norm_(parameters, limit, square.sqrt())

    def copy_buffers_from_first_replica(self) -> None:
        copy_from_first_rank(self.module.buffers(), self.replicas)

    def join(self) -> None:
        """Give every rank the whole model again, on the CPU, so that it is an ordinary module."""
        self.module.zero_grad()
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            data = torch.empty_like(self.layouts[name], device="cpu") if name in self.foreign else tensor.data.cpu()
            dense = data.contiguous()
            dist.broadcast(dense, self.plan.ranks_holding(name)[0])
            tensor.data = data.copy_(dense)
        internals.set_device(self.module, torch.device("cpu"))

    def _empty(self, parameter: Tensor) -> Tensor:
        """Each has a shape of its own, since BaseFinetuning tells parameters apart with ``torch.equal``."""
        return torch.empty(0, self._numbers[parameter], dtype=parameter.dtype, device=self.device)


def gather_by_key(entries: Mapping[Any, Any], order: list[Any]) -> dict[Any, Any]:
    """Bring each entry to rank 0 from the first rank that has it, one at a time."""
    keys: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(keys, list(entries))
    owners = {key: rank for rank, held in reversed(list(enumerate(keys))) for key in held}
    rank, gathered = dist.get_rank(), {}
    for key in (key for held in keys for key in held if key in owners):
        owner = owners.pop(key)
        message = [map_tensors(lambda tensor: tensor.detach().cpu(), entries[key]) if rank == owner else None]
        if rank == owner != 0:
            dist.send_object_list(message, dst=0, device=torch.device("cpu"))
        elif rank == 0 != owner:
            dist.recv_object_list(message, src=owner, device=torch.device("cpu"))
        if rank == 0:
            gathered[key] = message[0]
    return {**{key: gathered[key] for key in order if key in gathered}, **gathered}
