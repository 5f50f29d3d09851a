"""Applying a plan to a module: every kind of parallelism, in its order."""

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
from lightning_app.parallel.sharding.root_unit import Root
from lightning_app.parallel.sharding.stages import Stages
from lightning_app.parallel.torch_internals import BatchNorm


def parallelize(
    module: LightningModule, plan: Plan, mesh: Mesh, direct: DirectCalls, patches: Patches
) -> tuple[Stages | None, Root | None]:
    """Cut, compile, recompute and shard a module whose weights are the same on all ranks. All of them call it.

    Returns the stages of a pipeline, and FSDP's outermost unit. Undoing ``patches`` leaves the weights where they are.
    """
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm:  # torch's own refuses CPUs. The executor synchronises it.
            patches.set(layer, "forward", partial(BatchNorm.forward, layer))

    # The cut comes first, so that no device gets more than its stage.
    stages = Stages(module, plan, mesh) if mesh.layout.pipeline else None
    elsewhere = stages.elsewhere if stages else set()
    units = [unit for unit in map(module.get_submodule, plan.units) if elsewhere.isdisjoint(unit.parameters())]

    # These two wrap a layer's forward, and so run inside FSDP's hooks. A recomputation runs the compiled layer again.
    direct.install(module, units, patches)
    for name in plan.recomputed:
        recompute(module.get_submodule(name), patches)

    if direct.weights is None:
        if stages:
            stages.move_to_device()
        return stages, None
    with seen_as(View.EMPTY):
        root = shard(module, units, plan.in_bfloat16, mesh, direct.weights, elsewhere, patches)
    patches.wrap(module, "forward", root.run)  # For calls from outside any step or hook.
    return stages, root
