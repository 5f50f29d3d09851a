"""Keeping each weight on the stages that use it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.parallel.blocks import TensorSpec
from lightning_app.parallel.group import Group
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.sharding.remote import bring_back, send_away
from lightning_app.parallel.sharding.spilling import is_spilled


def move_whole_weights(module: nn.Module, remote: set[nn.Parameter], device: torch.device) -> None:
    """Those of this rank that are not divided."""
    for parameter in module.parameters():
        if parameter not in remote and not isinstance(parameter, DTensor):
            parameter.data = parameter.data.to(device, copy=is_spilled(parameter))
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase) and remote.isdisjoint(layer.parameters()):
            layer.flatten_parameters()


class Stages:
    """A module that has been cut. All ranks build it together."""

    def __init__(self, module: nn.Module, plan: Plan, mesh: Mesh) -> None:
        self.module, self.mesh = module, mesh
        self.remote: set[nn.Parameter] = set()
        """The parameters of other ranks' stages."""
        self._repeated_sums: list[nn.Parameter] = []
        self._tied: dict[tuple[int, ...], tuple[Group | None, list[str]]] = {}
        for parameter in module.parameters():
            parameter.grad = None
        self._follow(plan)

    def move(self, plan: Plan, optimizers: Sequence[Optimizer]) -> None:
        """Send weights without gradients to their ranks in another plan, with their optimizer state. Not for shards."""
        group, device = self.mesh.pipeline, self.mesh.device
        self.share_buffers()
        for name, parameter in self.module.named_parameters():
            source, *others = self.plan.ranks_holding(name)
            for target in sorted(set(plan.ranks_holding(name)) - {source, *others}):
                if group.rank == target:
                    self.remote.remove(parameter)
                    bring_back(parameter, device)
                if group.rank in (source, target):
                    group.send(TensorSpec(parameter, 0).flatten(parameter.data), source, target)
                states = group.send_object([one.state.get(parameter) for one in optimizers], source, target)
                for optimizer, state in zip(optimizers, states or (), strict=False):
                    optimizer.state.update({parameter: state} if state else {})
            if parameter not in self.remote and group.rank not in plan.ranks_holding(name):
                self._send_away(name, parameter)  # At once, so that no rank needs room for two plans.
        self._follow(plan)
        move_whole_weights(self.module, self.remote, device)

    def _follow(self, plan: Plan) -> None:
        self.plan, self._tied = plan, {}
        for name, parameter in self.module.named_parameters():
            if len(ranks := tuple(plan.ranks_holding(name))) > 1:
                if ranks not in self._tied:
                    self._tied[ranks] = self.mesh.part_of_pipeline(ranks), []
                self._tied[ranks][1].append(name)
            if not (self.holds(name) or parameter in self.remote):
                self._send_away(name, parameter)

    def _send_away(self, name: str, parameter: nn.Parameter) -> None:
        self.remote.add(parameter)
        send_away(name, parameter, self.mesh.device)

    def holds(self, name: str) -> bool:
        return self.mesh.stage_rank in self.plan.ranks_holding(name)

    def own_entries(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return {key: value for key, value in entries.items() if value is not None and self.holds(key)}

    def sum_tied_gradients(self) -> None:
        """Add up the gradients of a weight that several stages hold, so that it stays one weight."""
        self._repeated_sums = []
        for ranks, (group, names) in self._tied.items():
            if group:
                group.sum_gradients(tied := [self.module.get_parameter(name) for name in names])
                self._repeated_sums += tied if self.mesh.stage_rank != ranks[0] else []

    def keep_one_sum(self) -> None:
        """Keep a tied weight's summed gradient on one stage only, or the next sum would count it several times."""
        while self._repeated_sums:  # Not by name, which during a step gives FSDP's gathered parameter.
            self._repeated_sums.pop().grad = None

    def align_gradients(self) -> None:
        """Zero bubble's gradients can have other strides than their weights. Fused optimizers walk both by address."""
        for parameter in self.module.parameters():
            gradient = None if parameter in self.remote else parameter.grad
            if type(gradient) is torch.Tensor and not gradient.is_sparse and gradient.stride() != parameter.stride():
                parameter.grad = torch.empty_like(parameter).copy_(gradient)

    def share_buffers(self) -> None:
        """Every rank has all buffers, but only the stage that uses one keeps it up to date."""
        buffers = [(self.plan.ranks_holding(name)[0], buffer) for name, buffer in self.module.named_buffers()]
        for source in range(self.plan.ranks):
            self.mesh.pipeline.broadcast([buffer for holder, buffer in buffers if holder == source], source)
