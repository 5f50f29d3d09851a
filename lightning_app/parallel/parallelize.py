"""Applying a plan to a module: every kind of parallelism, in its order."""

from functools import partial

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.recomputing import recompute
from lightning_app.parallel.sharding.fsdp import shard
from lightning_app.parallel.sharding.remote import View, seen_as
from lightning_app.parallel.sharding.root_unit import Root
from lightning_app.parallel.sharding.shard_access import WholeWeights
from lightning_app.parallel.sharding.stages import Stages
from lightning_app.parallel.torch_internals import BatchNorm


def parallelize(
    module: LightningModule, plan: Plan, mesh: Mesh, weights: WholeWeights | None, patches: Patches
) -> tuple[Stages | None, Root | None]:
    """Cut, recompute, compile and shard a module whose weights are the same on all ranks. All of them call it.

    Returns the stages of a pipeline, and FSDP's outermost unit. Undoing ``patches`` leaves the weights where they are.
    """
    for layer in module.modules():
        if type(layer) is nn.SyncBatchNorm:  # torch's own refuses CPUs. The executor synchronises it.
            patches.set(layer, "forward", partial(BatchNorm.forward, layer))

    # The cut comes first, so that no device gets more than its stage.
    stages = Stages(module, plan, mesh) if mesh.layout.pipeline else None

    # These two wrap a layer's forward, and so run inside FSDP's hooks, which are added last.
    for name in plan.recomputed:
        recompute(module.get_submodule(name), patches)
    for network in module.children() if mesh.layout.compile else ():
        if next(network.parameters(), None) is not None:
            patches.set(network, "forward", torch.compile(network.forward))  # The parameters' names stay.

    if weights is None:
        if stages:
            stages.move_to_device()
        return stages, None
    elsewhere = stages.elsewhere if stages else set()
    units = [unit for unit in map(module.get_submodule, plan.units) if elsewhere.isdisjoint(unit.parameters())]
    with seen_as(View.EMPTY):
        root = shard(module, units, set(map(module.get_submodule, plan.in_bfloat16)), mesh, weights, elsewhere, patches)
    patches.wrap(module, "forward", root.run)  # For calls from outside any step or hook.
    return stages, root
