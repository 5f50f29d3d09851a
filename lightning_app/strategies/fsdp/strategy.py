"""Sharded data parallelism: each rank keeps a slice of every weight, gradient and optimizer state."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

from lightning_app.errors import UserError
from lightning_app.strategies import internals
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.collectives import copy_from_first_rank
from lightning_app.strategies.fsdp.root import Root
from lightning_app.strategies.fsdp.units import choose_units, default_threshold
from lightning_app.strategies.placement import move_all_but_parameters


class FSDP2Strategy(GlobalBatchStrategy):
    """Shards any LightningModule with torch's ``fully_shard``, on CPUs and GPUs alike.

    Args:
        min_params: A submodule with this many parameters forms a unit, whose weights are gathered only while it runs.
            By default a sixteenth of the model, and between 100,000 and 100 million.
        layer_classes: Form a unit from each layer of these classes instead, such as ``[TransformerEncoderLayer]``.
        reshard_after_forward: Free a unit's weights between its forward and backward pass. Turning it off saves one
            gather a step, and holds the whole model during the step.
        cpu_offload: Keep shards, gradients and optimizer state in host memory.
        activation_checkpointing: Recompute each unit's activations in the backward pass instead of keeping them.
        shard_size: Shard within groups of this many ranks, such as one machine's, and replicate across the groups.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Not available under this strategy.
    """

    label = "fsdp"
    splits_model = True

    def __init__(
        self,
        min_params: int | None = None,
        layer_classes: list[str] | None = None,
        reshard_after_forward: bool = True,
        cpu_offload: bool = False,
        activation_checkpointing: bool = False,
        shard_size: int | None = None,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
    ) -> None:
        super().__init__(sharded_checkpoints, timeout, compile)
        if min_params is not None and layer_classes:
            raise UserError("fsdp forms its units by min_params or by layer_classes. Give only one of the two.")
        self.min_params, self.shard_size = min_params, shard_size
        self.layer_classes = [getattr(kind, "__name__", kind) for kind in layer_classes or []]
        self.reshard_after_forward, self.cpu_offload = reshard_after_forward, cpu_offload
        self.activation_checkpointing = activation_checkpointing

    def check_setup(self) -> None:
        super().check_setup()
        if self.shard_size is not None and (self.shard_size < 1 or self.world_size % self.shard_size):
            sizes = ", ".join(str(size) for size in range(1, self.world_size + 1) if self.world_size % size == 0)
            raise UserError(
                f"shard_size={self.shard_size} does not divide the {self.world_size} processes. Choose from: {sizes}."
            )

    def place_model(self) -> None:
        module = self.module
        if Root.of(module) is None:
            copy_from_first_rank(module.parameters())
            self._shard()
        move_all_but_parameters(module, self.root_device)
        copy_from_first_rank(module.buffers())
        internals.set_device(module, self.root_device)
        held: list[Any] = [None] * self.world_size
        dist.all_gather_object(held, sum(p.to_local().numel() for p in module.parameters() if isinstance(p, DTensor)))
        total = sum(parameter.numel() for parameter in module.parameters())
        self.say_once(f"Parameters: {total:,} in all; each rank holds {' + '.join(f'{count:,}' for count in held)}")

    def _shard(self) -> None:
        module, mesh = self.module, self._mesh()
        min_params = default_threshold(module) if self.min_params is None else self.min_params
        units = choose_units(module, min_params, self.layer_classes)
        if self.activation_checkpointing:
            _recompute(units or choose_units(module, 1, None))
        for parameter in module.parameters():
            parameter.data = parameter.data.contiguous()  # A slice of rows must be one piece of memory.
        offload = CPUOffloadPolicy(pin_memory=self.root_device.type == "cuda") if self.cpu_offload else OffloadPolicy()
        scalars = _replicate_scalars(module, mesh, torch.device("cpu") if self.cpu_offload else self.root_device)
        shard = partial(fully_shard, mesh=mesh, offload_policy=offload, ignored_params=scalars)
        # Inner units first: each call takes the weights that no earlier one has, and moves only those to the device.
        for unit in units:
            shard(unit, reshard_after_forward=self.reshard_after_forward)
        root = Root(module, self.root_device)
        shard(root, reshard_after_forward=False)  # Its backward pass begins as soon as its forward ends.
        root.watch(units)

    def _mesh(self) -> DeviceMesh:
        size, kind = self.shard_size or self.world_size, self.root_device.type
        if size == self.world_size:
            return init_device_mesh(kind, (size,))
        return init_device_mesh(kind, (self.world_size // size, size), mesh_dim_names=("replicate", "shard"))

    def describe_layout(self) -> str:
        groups = self.world_size // (self.shard_size or self.world_size)
        return super().describe_layout() + (f", {groups} groups of {self.shard_size} shards" if groups > 1 else "")

    def call_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        root = Root.of(self.module)
        assert root is not None
        with self.precision_plugin.forward_context():
            return root.run(getattr(self.module, name), *args, **kwargs)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        copy_from_first_rank(self.module.buffers())  # As DDP does, so that every rank evaluates the same model.

    def release_devices(self) -> None:
        """The shards stay where they are, ready for the next ``validate``, ``test`` or ``predict``."""


def _recompute(units: Sequence[nn.Module]) -> None:
    """Checkpoint the innermost units. The wrapper sits inside FSDP's hooks, and changes no parameter's name."""
    for unit in units:
        if not any(inner is not unit and inner in units for inner in unit.modules()):
            vars(unit)["forward"] = partial(checkpoint, unit.forward, use_reentrant=False)


def _replicate_scalars(module: nn.Module, mesh: DeviceMesh, device: torch.device) -> set[nn.Parameter]:
    """A scalar has no rows to shard. As a replicated DTensor it can still share an optimizer with the shards."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for owner in module.modules():
        for name, scalar in list(owner.named_parameters(recurse=False)):
            if scalar.ndim == 0:
                copies = DTensor.from_local(scalar.detach(), mesh, [Replicate()] * mesh.ndim).to(device)
                setattr(owner, name, replaced.setdefault(scalar, nn.Parameter(copies, scalar.requires_grad)))
    return set(replaced.values())
