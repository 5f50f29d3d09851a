"""A placed model's gradients: the backward pass, averaging them over the replicas, and their norm."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_app.parallel import torch_internals
from lightning_app.parallel.group import local, unsharded
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placed_model import PlacedModel, laid_out_like
from lightning_app.parallel.sharding.averaging import GradientAverager
from lightning_app.parallel.sharding.remote import RemoteParameter

Backward = Callable[[list[Tensor]], None]


class BackwardPasses:
    """It lasts as long as the model's plan."""

    def __init__(self, placed: PlacedModel) -> None:
        self.placed, self.module, self.mesh, self.layout = placed, placed.module, placed.mesh, placed.layout
        self._averager: GradientAverager | None = None
        self._has_hooks = False

    def run(self, roots: list[Tensor], backward: Backward, exchange: bool, is_local: bool) -> None:
        """Run a backward pass. With ``exchange``, or in a sharded stage, average the gradients.

        Under ddp that overlaps with the pass: from its start if it ``is_local``, and else from ``release``.
        """
        placed, replicas = self.placed, self.mesh.replicas
        with placed.as_placed() if self.layout.splits_model else nullcontext(), Patches() as patches:
            is_divided = placed.tensor is not None or (self.layout.whole_batch and replicas.size > 1)
            self._has_hooks = is_divided and self._average_before_hooks(patches)
            if placed.stages:
                placed.stages.keep_one_sum()
            if placed.root:
                with placed.root.one_exchange() if placed.stages and not self.layout.reshards else nullcontext():
                    placed.root.backward(roots, backward, exchange)
            elif exchange and replicas.size > 1 and not self.layout.splits_model:
                if self._averager is None:
                    self._averager = GradientAverager(self.module, replicas, not self.module.automatic_optimization)
                    placed.until_joined.on_undo(self._averager.close)
                return self._averager.run(partial(backward, roots), is_local)
            else:
                backward(roots)
            placed.keep_order()
            if exchange:
                exchange_gradients(placed)

    def release(self) -> None:
        """The rest of the running backward pass has no collectives of the step's."""
        if self._averager and not self._has_hooks:
            self._averager.release()

    def _average_before_hooks(self, patches: Patches) -> bool:
        """A hook on a weight, such as a clamp, is to see the whole batch's gradient. Returns whether there is any."""
        placed, replicas, found = self.placed, self.mesh.replicas, False

        def average(name: str, gradient: Tensor | None) -> Tensor | None:
            replicas.all_gather_checked(f"running the gradient hook of {name}, which needs all ranks' samples")
            if gradient is None:
                return None
            return replicas.all_reduce(unsharded(gradient, placed.device).to_dense() / replicas.size)

        def split_again(like: Tensor, gradient: Tensor | None) -> Tensor | None:
            return laid_out_like(like, gradient) if type(gradient) is Tensor else None

        for name, parameter in self.module.named_parameters():
            copies = placed.weights.copies if placed.weights and isinstance(parameter, DTensor) else None
            hooked = copies.original(parameter) if copies else parameter
            if hooked is not None and hooked.requires_grad and torch_internals.has_gradient_hooks(hooked):
                torch_internals.run_before_gradient_hooks(hooked, partial(average, name), patches)
                if copies and isinstance(like := copies.in_graph(parameter), DTensor):
                    patches.on_undo(hooked.register_hook(partial(split_again, like)).remove)
                found = True
        return found


def exchange_gradients(placed: PlacedModel) -> None:
    """Average over the replicas, unless FSDP has, and add up the gradients of weights that several stages hold."""
    own = list({id(one): one for _, one in placed.parameter_entries() if not isinstance(one, RemoteParameter)}.values())
    unsharded = [parameter for parameter in own if parameter.ndim == 0] if placed.root else own
    placed.mesh.replicas.sum_gradients(unsharded, divisor=placed.mesh.replicas.size)
    if placed.tensor and placed.device.type != "cpu":  # Some of a GPU's kernels add up in no fixed order.
        copies = [one for one in own if not _is_divided_along(one, "tensor")]
        placed.mesh.tensor.sum_gradients(copies, divisor=placed.mesh.tensor.size)
    if placed.stages:
        placed.stages.sum_tied_gradients()


@torch.no_grad()
def clip_by_norm(placed: PlacedModel, parameters: Sequence[Tensor], limit: float) -> None:
    factor = (limit / (gradient_norm(placed, parameters) + 1e-6)).clamp(max=1.0)
    with placed.as_placed():
        for gradient in (local(parameter.grad) for parameter in parameters if parameter.grad is not None):
            gradient.mul_(factor.to(gradient.device))


@torch.no_grad()
def gradient_norm(placed: PlacedModel, parameters: Sequence[Tensor]) -> Tensor:
    """Over all stages and shards, in which each element counts once. It stays on the device."""
    with placed.as_placed():
        own = [local(one.grad) for one in parameters if one.grad is not None and _is_first_copy(placed, one)]
        norm = nn.utils.get_total_norm([one.coalesce().values() if one.is_sparse else one for one in own])
        square = norm.to(placed.device, torch.float64, non_blocking=True) ** 2
        for group in (placed.mesh.tensor, placed.mesh.shards, placed.mesh.pipeline):
            group.all_reduce(square)
        return square.sqrt()


def _is_first_copy(placed: PlacedModel, parameter: Tensor) -> bool:
    groups = {"shard": placed.mesh.shards, "tensor": placed.mesh.tensor}
    is_first = all(group.rank == 0 or _is_divided_along(parameter, name) for name, group in groups.items())
    first_stage = placed.plan.ranks_holding(placed.name_of(parameter) or "")[0]
    return first_stage == placed.mesh.stage_rank and is_first


def _is_divided_along(tensor: Tensor, dimension: str) -> bool:
    if not isinstance(tensor, DTensor):
        return False
    placements = dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True))
    return dimension in placements and not placements[dimension].is_replicate()
