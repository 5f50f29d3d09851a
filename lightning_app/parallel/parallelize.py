"""Applying a plan to a module: every kind of parallelism, in its order."""

from collections.abc import Iterable
from functools import partial

from lightning.pytorch import LightningModule
from torch import nn

from lightning_app.parallel.direct_calls import DirectCalls
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.recomputing import recompute
from lightning_app.parallel.sharding.fsdp import shard
from lightning_app.parallel.sharding.remote import View, seen_as
from lightning_app.parallel.sharding.root_unit import RootUnit
from lightning_app.parallel.sharding.stages import Stages, move_whole_weights
from lightning_app.parallel.tensor.splitting import TensorParallel
from lightning_app.parallel.torch_internals import BatchNorm


def parallelize(
    module: LightningModule,
    plan: Plan,
    mesh: Mesh,
    tensor: TensorParallel | None,
    direct: DirectCalls,
    patches: Patches,
) -> tuple[Stages | None, RootUnit | None]:
    """Cut, split, compile, recompute and shard a module whose weights are the same on all ranks. All of them call it.

    Returns the stages of a pipeline, and FSDP's outermost unit. Undoing ``patches`` leaves the weights where they are.
    """
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm:  # torch's own refuses CPUs. The executor synchronises it.
            patches.set(layer, "forward", partial(BatchNorm.forward, layer))

    # The cut comes first, so that no device gets more than its stage.
    stages = Stages(module, plan, mesh) if mesh.layout.pipeline else None
    remote = stages.remote if stages else set()
    units = [unit for unit in map(module.get_submodule, plan.units) if remote.isdisjoint(unit.parameters())]

    # These wrap a layer's forward, from the inside out, and so run inside FSDP's hooks. A block is examined before
    # it is compiled, and a recomputation runs the compiled block again.
    if tensor:
        tensor.install_layers(patches)
    direct.install(module, units, patches)
    if tensor:
        tensor.install_calls(module, units, direct.compiles, patches)
    for name in plan.recomputed:
        recompute(module.get_submodule(name), patches)

    def split(weights: Iterable[nn.Parameter]) -> None:
        if tensor and mesh.tensor_mesh:
            tensor.split(module, plan.split, mesh.tensor_mesh, weights)

    with seen_as(View.EMPTY):
        if direct.weights and mesh.layout.sharding:  # Each unit is split just before it is sharded, to save memory.
            return stages, shard(module, units, plan.in_bfloat16, split, mesh, direct.weights, remote, patches)
        originals = {name: weight for name, weight in module.named_parameters() if weight not in remote}
        split(originals.values())
        if direct.weights:
            direct.weights.copies.add_originals(module, originals, is_gathered=False)
        if mesh.layout.splits_model:
            move_whole_weights(module, remote, mesh.device)
    return stages, None
