"""Sharding a module with ``fully_shard``."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from lightning_app.parallel import torch_internals
from lightning_app.parallel.group import local
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding.cpu_collectives import AllGather, Buffers, ReduceScatter
from lightning_app.parallel.sharding.root_unit import RootUnit
from lightning_app.parallel.sharding.shard_access import GatherOnAccess

_BFLOAT16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, cast_forward_inputs=False)


def shard(
    module: LightningModule,
    units: Sequence[nn.Module],
    in_bfloat16: Collection[str],
    split: Callable[[list[nn.Parameter]], None],
    mesh: Mesh,
    weights: GatherOnAccess,
    remote: Collection[nn.Parameter],
    patches: Patches,
) -> RootUnit:
    """Shard all parameters but those that are ``remote``, on another stage. All ranks call it.

    A unit with any of the weights ``in_bfloat16`` leaves its others, such as a norm's, to the root.

    The user's own parameter objects are emptied. Undoing ``patches`` removes FSDP, and leaves the shards in the module.
    """
    options, device_mesh = mesh.layout.sharding, mesh.fsdp
    assert options is not None and device_mesh is not None
    originals = {name: p for name, p in module.named_parameters() if p not in remote}
    for parameter in originals.values():
        parameter.grad = None
        parameter.data = parameter.data.contiguous()  # A slice of rows must be one piece of memory.
    _prepare_layers(module, patches)
    # An LSTM's output always is a view. Set once: each change of the filters lets all warnings be shown again.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    offload = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if options.cpu_offload else OffloadPolicy()
    ignored = {*remote, *_replicate_scalars(module, device_mesh, home_of_shards(mesh), remote)}
    root, buffers = RootUnit(module, weights), Buffers()
    shares_memory = mesh.device.type == "cpu" and mesh.shards.transport is not None
    collectives = (AllGather(mesh.shards, buffers), ReduceScatter(mesh.shards, buffers)) if shares_memory else None
    lowered = {originals[name] for name in in_bfloat16 if name in originals}
    rounded = {layer for layer in module.modules() if not lowered.isdisjoint(layer.parameters(recurse=False))}
    names, members = {parameter: name for name, parameter in module.named_parameters()}, dict[nn.Module, list[str]]()
    left, exact, with_exact = set(names) - ignored, set[nn.Parameter](), set[nn.Module]()
    # checkpoint_sequential, for one, calls the layers of a Sequential and never the unit itself.
    for layer in rounded.union(*(unit.children() for unit in units if isinstance(unit, nn.Sequential))):
        patches.wrap(layer, "forward", weights.run_in_any_pass)
    with _undoing_fully_shard(module, patches):
        # Inner units first: each call takes the weights that no earlier one has, and moves those to the device.
        for unit in (*units, root):
            free = [
                parameter for parameter in unit.parameters() if parameter in (left | exact if unit is root else left)
            ]
            taken = [parameter for parameter in free if parameter in lowered] or free
            members[unit], left, exact = [names[p] for p in taken], left - set(free), (exact | set(free)) - set(taken)
            if unit is root:  # FSDP looks for the root's weights only outside the other units.
                root.inside_units.extend(one for one in module.modules() if one in with_exact)
                ignored |= {parameter for parameter in module.parameters() if parameter not in names}
            with_exact |= {one for one in unit.modules() if not exact.isdisjoint(one.parameters(recurse=False))}
            split(taken)
            # The root's backward pass begins as soon as its forward pass ends.
            reshard = mesh.layout.reshards and unit is not root
            torch_internals.allow_as_unit(type(unit))
            fully_shard(
                unit,
                mesh=device_mesh,
                mp_policy=MixedPrecisionPolicy() if lowered.isdisjoint(taken) else _BFLOAT16,
                offload_policy=offload,
                ignored_params=ignored | exact,
                reshard_after_forward=reshard,
            )
            torch_internals.leave_inputs_in_place(unit)  # Some belong on the CPU, such as a packed sequence's lengths.
            if collectives:
                unit.set_custom_all_gather(collectives[0])  # type: ignore[operator]
                unit.set_custom_reduce_scatter(collectives[1])  # type: ignore[operator]
            for parameter in taken:
                parameter.data = parameter.new_empty(0)
        torch_internals.hide_sharding(module)
        weights.copies.add_originals(module, originals, is_gathered=True)
        root.watch(units, patches)
    if not mesh.layout.pipeline:
        shards = {unit: list(map(module.get_parameter, own)) for unit, own in members.items()}
        root.allow_uneven_use(mesh.replicas, mesh.world, shards, mesh.layout.reshards, patches)
    weights.before_grad = root.keep_gathered
    return root


def synchronise_scaler(scaler: torch.amp.GradScaler, mesh: Mesh, patches: Patches) -> None:
    """Make all ranks skip a step in which any shard's gradient overflows.

    torch reduces that flag as the first gradient is laid out, which is not at all if that is a replicated scalar's.
    """

    def unscale(function: Callable[..., Any], optimizer: Any, inverse: Tensor, found: Tensor, *args: Any) -> Any:
        home = home_of_shards(mesh)  # The scaler would copy these from a GPU, and read them without waiting.
        flags = function(optimizer, inverse.to(home), found.to(home), *args)
        return {device: mesh.tensor.all_reduce(mesh.shards.all_reduce(f, "max"), "max") for device, f in flags.items()}

    def on_parts(function: Callable[..., Any], gradients: list[Tensor], *args: Any) -> None:
        function(list(map(local, gradients)), *args)

    patches.wrap(torch, torch_internals.FIND_OVERFLOWS, on_parts)
    patches.wrap(scaler, torch_internals.UNSCALE, unscale)


def home_of_shards(mesh: Mesh) -> torch.device:
    return torch.device("cpu") if mesh.layout.sharding and mesh.layout.sharding.cpu_offload else mesh.device


def _prepare_layers(module: nn.Module, patches: Patches) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            # For cuDNN it would move the gathered weights to a buffer of its own, which FSDP never refills.
            patches.set(layer, "flatten_parameters", lambda: None)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            patches.set(layer, "sparse", False)  # FSDP can only scatter dense gradients.


@contextmanager
def _undoing_fully_shard(module: nn.Module, patches: Patches) -> Iterator[None]:
    """torch has no inverse of ``fully_shard``. So note the classes, attributes and hooks that the block adds."""

    def keys(layer: nn.Module) -> list[tuple[dict[Any, Any], set[Any]]]:
        return [(holder, set(holder)) for holder in (vars(layer), *torch_internals.hook_tables(layer))]

    def undo(layer: nn.Module, kind: type[nn.Module], added: list[tuple[dict[Any, Any], set[Any]]]) -> None:
        layer.__class__ = kind
        torch_internals.forget_sharding(layer)
        for holder, new in added:
            for key in new:
                holder.pop(key, None)

    before = {layer: (type(layer), keys(layer)) for layer in module.modules()}
    yield
    for layer, (kind, holders) in before.items():
        patches.on_undo(partial(undo, layer, kind, [(holder, holder.keys() - old) for holder, old in holders]))


def _replicate_scalars(
    module: nn.Module, mesh: DeviceMesh, device: torch.device, remote: Collection[nn.Parameter]
) -> set[nn.Parameter]:
    """A scalar has no rows to shard. As a replicated DTensor it can still share an optimizer with the shards."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for owner in module.modules():
        for name, scalar in list(owner.named_parameters(recurse=False)):
            if scalar not in remote and scalar.ndim == 0:
                copies = DTensor.from_local(scalar.detach(), mesh, [Replicate()] * mesh.ndim).to(device)
                setattr(owner, name, replaced.setdefault(scalar, nn.Parameter(copies, scalar.requires_grad)))
    return set(replaced.values())
