"""Sharding a module with ``fully_shard``, and making it an ordinary module again."""

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from lightning_app.strategies import internals
from lightning_app.strategies.fsdp.access import WholeWeights
from lightning_app.strategies.fsdp.root import Root
from lightning_app.strategies.patches import Patches

_WORTH_COLLECTING = 10_000_000  # parameters


class Sharding:
    """A module from the moment that it is sharded until ``join``. All ranks build it together."""

    def __init__(
        self,
        module: LightningModule,
        mesh: DeviceMesh,
        weights: WholeWeights,
        units: Sequence[nn.Module],
        recomputed: Sequence[nn.Module],
        reshard_after_forward: bool,
        cpu_offload: bool,
    ) -> None:
        self.module, self.device, self.patches = module, weights.device, Patches()
        self.originals = dict(module.named_parameters())
        """The user's own parameter objects. They stay empty meanwhile, and get the trained weights in the end."""
        self._prepare_layers(recomputed, weights)
        offload = CPUOffloadPolicy(pin_memory=self.device.type == "cuda") if cpu_offload else OffloadPolicy()
        scalars = _replicate_scalars(module, mesh, torch.device("cpu") if cpu_offload else self.device)
        self.root = Root(module, weights)
        with _undoing_fully_shard(module, self.patches):
            # Inner units first: each call takes the weights that no earlier one has, and moves those to the device.
            for unit in (*units, self.root):
                taken = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
                # The root's backward pass begins as soon as its forward pass ends.
                reshard = reshard_after_forward and unit is not self.root
                fully_shard(
                    unit, mesh=mesh, offload_policy=offload, ignored_params=scalars, reshard_after_forward=reshard
                )
                for parameter in taken:
                    parameter.data = parameter.new_empty(0)
            for name, shard in module.named_parameters():
                assert isinstance(shard, DTensor)
                weights.copies.add_original(shard, self.originals[name])
            self.root.watch(units, self.patches)
        self.patches.wrap(module, "forward", self.root.run)  # For calls from outside any step or hook.
        self.patches.set(module, "_sharding", self)

    @staticmethod
    def of(module: LightningModule) -> "Sharding | None":
        """The sharding that a failed run has left."""
        return vars(module).get("_sharding")

    def adopt(self, optimizers: Iterable[Optimizer]) -> None:
        """Give optimizers the shards of parameters that were listed before the sharding, or while gathered."""
        _replace_parameters(optimizers, self.root.weights.copies.shards)

    def join(self, optimizers: Iterable[Optimizer]) -> None:
        """Give every rank the whole model again, on the CPU. Optimizer state stays sharded."""
        self.root.free()
        self.module.zero_grad()
        wholes = {id(p): self.originals.get(name, nn.Parameter()) for name, p in self.module.named_parameters()}
        _replace_parameters(optimizers, wholes)
        self.patches.undo()
        del self.root
        if sum(parameter.numel() for parameter in self.module.parameters()) > _WORTH_COLLECTING:
            gc.collect()  # FSDP's own state refers to the shards, which are to be freed one by one.
        filled = set()
        for layer in self.module.modules():
            for name, shard in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
                if not isinstance(shard, DTensor):
                    continue
                whole = wholes[id(shard)]
                if id(shard) not in filled:
                    filled.add(id(shard))
                    moved: Any = shard.detach().to(self.device)
                    whole.requires_grad_(False).data = moved.full_tensor().to("cpu", copy=True)
                    whole.requires_grad_(shard.requires_grad)
                setattr(layer, name, whole)

    def _prepare_layers(self, recomputed: Sequence[nn.Module], weights: WholeWeights) -> None:
        for parameter in self.originals.values():
            parameter.grad = None
            parameter.data = parameter.data.contiguous()  # A slice of rows must be one piece of memory.
        # The wrapper sits inside FSDP's hooks, and changes no parameter's name.
        recompute = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), weights.active()))
        for layer in self.module.modules():
            if layer in recomputed:
                self.patches.wrap(layer, "forward", recompute)
            if isinstance(layer, nn.RNNBase):
                # For cuDNN it would move the gathered weights to a buffer of its own, which FSDP never refills.
                self.patches.set(layer, "flatten_parameters", lambda: None)
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
                self.patches.set(layer, "sparse", False)  # FSDP can only scatter dense gradients.


@contextmanager
def _undoing_fully_shard(module: nn.Module, patches: Patches) -> Iterator[None]:
    """torch has no inverse of ``fully_shard``. So note the classes, attributes and hooks that the block adds."""

    def keys(layer: nn.Module) -> list[tuple[dict[Any, Any], set[Any]]]:
        hooks = [value for name, value in vars(layer).items() if "_hooks" in name and isinstance(value, dict)]
        return [(holder, set(holder)) for holder in (vars(layer), *hooks)]

    def undo(layer: nn.Module, kind: type[nn.Module], added: list[tuple[dict[Any, Any], set[Any]]]) -> None:
        layer.__class__ = kind
        internals.forget_sharding(layer)
        for holder, new in added:
            for key in new:
                holder.pop(key, None)

    before = {layer: (type(layer), keys(layer)) for layer in module.modules()}
    yield
    for layer, (kind, holders) in before.items():
        patches.on_undo(partial(undo, layer, kind, [(holder, holder.keys() - old) for holder, old in holders]))


def _replace_parameters(optimizers: Iterable[Optimizer], by_id: Mapping[int, Tensor]) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                if id(old) in by_id:
                    group["params"][index] = new = by_id[id(old)]
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)


def _replicate_scalars(module: nn.Module, mesh: DeviceMesh, device: torch.device) -> set[nn.Parameter]:
    """A scalar has no rows to shard. As a replicated DTensor it can still share an optimizer with the shards."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for owner in module.modules():
        for name, scalar in list(owner.named_parameters(recurse=False)):
            if scalar.ndim == 0:
                copies = DTensor.from_local(scalar.detach(), mesh, [Replicate()] * mesh.ndim).to(device)
                setattr(owner, name, replaced.setdefault(scalar, nn.Parameter(copies, scalar.requires_grad)))
    return set(replaced.values())
