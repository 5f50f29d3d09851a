"""Sharded data parallelism: each rank keeps a slice of every weight, gradient and optimizer state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_app.errors import UserError
from lightning_app.strategies import guards, hooks, internals
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.collectives import copy_from_first_rank
from lightning_app.strategies.fsdp.access import NO_ACCUMULATION_HOOKS, WholeWeights
from lightning_app.strategies.fsdp.root import Root
from lightning_app.strategies.fsdp.sharding import Sharding
from lightning_app.strategies.fsdp.units import choose_units, default_threshold, innermost
from lightning_app.strategies.patches import HookOwner, defined_hooks, package_of_hook
from lightning_app.strategies.placement import move_all_but_parameters

_HOOKS = hooks.IN_BATCH + hooks.BETWEEN_BATCHES + hooks.OTHERS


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
        self._sharding: Sharding | None = None

    @property
    def _root(self) -> Root:
        assert self._sharding is not None
        return self._sharding.root

    def check_setup(self) -> None:
        super().check_setup()
        if any(internals.has_accumulation_hooks(parameter) for parameter in self.module.parameters()):
            raise UserError(NO_ACCUMULATION_HOOKS)
        if self.shard_size is not None and (self.shard_size < 1 or self.world_size % self.shard_size):
            sizes = ", ".join(str(size) for size in range(1, self.world_size + 1) if self.world_size % size == 0)
            raise UserError(
                f"shard_size={self.shard_size} does not divide the {self.world_size} processes. Choose from: {sizes}."
            )

    def describe_layout(self) -> str:
        groups = self.world_size // (self.shard_size or self.world_size)
        return super().describe_layout() + (f", {groups} groups of {self.shard_size} shards" if groups > 1 else "")

    # Sharding and joining

    def place_model(self) -> None:
        module = self.module
        move_all_but_parameters(module, self.root_device)
        self._sharding = Sharding.of(module) or self._shard()
        self._root.weights.meet = self._meet
        self.copy_buffers()
        internals.set_device(module, self.root_device)
        own = sum(p.to_local().numel() for p in module.parameters() if isinstance(p, DTensor))
        held = " + ".join(f"{count:,}" for count in self.exchange.all_gather("setting up", own))
        total = sum(parameter.numel() for parameter in module.parameters())
        self.say_once(f"Parameters: {total:,} in all; each rank holds {held}")

    def _shard(self) -> Sharding:
        module = self.module
        min_params = default_threshold(module) if self.min_params is None else self.min_params
        units = choose_units(module, min_params, self.layer_classes)
        recomputed = innermost(units or choose_units(module, 1, None)) if self.activation_checkpointing else []
        copy_from_first_rank(module.parameters())
        weights = WholeWeights(self.root_device, self._meet)
        return Sharding(module, self._mesh(), weights, units, recomputed, self.reshard_after_forward, self.cpu_offload)

    def _mesh(self) -> DeviceMesh:
        """From groups of our own, since those of ``init_device_mesh`` would not have the run's timeout."""
        grid, kind = torch.arange(self.world_size).view(-1, self.shard_size or self.world_size), self.root_device.type
        shards = [self.group_of(tuple(row)) for row in grid.tolist()][self.global_rank // grid.shape[1]]
        if len(grid) == 1:
            return DeviceMesh.from_group(shards, kind)
        copies = [self.group_of(tuple(column)) for column in grid.T.tolist()][self.global_rank % grid.shape[1]]
        return DeviceMesh.from_group([copies, shards], kind, grid, mesh_dim_names=("replicate", "shard"))

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self._adopt()
        if any(isinstance(optimizer, torch.optim.SparseAdam) for optimizer in self.optimizers):
            raise UserError("fsdp has no sparse gradients, which SparseAdam needs. Use Adam, or ddp or pipeline.")
        for optimizer in self.optimizers:
            self.patches.wrap(optimizer, "step", self._step_on_shards)

    def release_devices(self) -> None:
        sharding, self._sharding = self._sharding, None
        if sharding and not self.trainer.interrupted:  # After an error, another rank may not be there to answer.
            sharding.join(self.optimizers)
            super().release_devices()

    # The user's code

    def wrap_hooks(self, owners: list[HookOwner]) -> None:
        def on_whole_weights(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = self._root.run(hook, *args, **kwargs)
            if not self.logs.is_collecting:  # Else their exchange tells a rank that still waits for weights.
                self.exchange.all_gather(f"past the hook {name}")
            return output

        owners_of_code = [owner for owner in owners if not isinstance(owner, Checkpoint | EarlyStopping | ProgressBar)]
        for owner, name in defined_hooks(owners_of_code, _HOOKS):
            if package_of_hook(owner, name) != "lightning_app":
                self.patches.wrap(owner, name, partial(on_whole_weights, name))
        self.patches.wrap(self.trainer, "save_checkpoint", self._on_shards)
        super().wrap_hooks(owners)

    def call_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        root = self._root
        root.gather()
        with self.precision_plugin.forward_context():
            output = root.run(getattr(self.module, name), *args, **kwargs)
        if name != "training_step" or not self.module.automatic_optimization:
            root.free()
        self._adopt()
        return output

    def _adopt(self) -> None:
        """The user's code may have given an optimizer a parameter group."""
        assert self._sharding is not None
        self._on_shards(self._sharding.adopt, self.optimizers)

    def run_backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        with self._root.weights.pause():
            super().run_backward(roots, partial(self._root.backward, backward=backward))

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if not self.module.automatic_optimization:
            closure = partial(self._root.run, closure)
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def on_constant_loss(self, counts: bool) -> None:
        raise UserError(
            "training_step returned a constant on some ranks only, and under fsdp all ranks must run the same "
            "backward pass. Call the network and return 0 * output.sum() instead, or use ddp."
        )

    def _step_on_shards(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adopt()
        output = self._on_shards(step, *args, **kwargs)
        self._root.free()  # What is still gathered is out of date.
        return output

    def _on_shards(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run code that knows about shards, although the user's code has called it."""
        if self._sharding is None:
            return function(*args, **kwargs)
        with self._root.weights.pause():
            return function(*args, **kwargs)

    def _meet(self) -> None:
        with self._root.weights.pause():
            self.exchange.all_gather("using weights that fsdp has to gather from all ranks")

    # State

    def copy_buffers(self) -> None:
        copy_from_first_rank(self.module.buffers())

    def gather_named(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return self._on_shards(super().gather_named, entries)

    def own_checksums(self) -> dict[tuple[str, Any], guards.Checksum]:
        if self._sharding is None:
            return super().own_checksums()
        self._root.free()
        written = self._root.weights.written
        total, norm = written.tolist()
        written.zero_()
        return super().own_checksums() | {
            ("the weights that your code wrote to", ()): guards.Checksum(total, norm, 0, 0)
        }
