"""The collectives that Lightning, the user's code and torchmetrics ask of a strategy, sent through the mesh."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batch.autograd import concatenate
from lightning_app.parallel.batch.step import Step
from lightning_app.parallel.group import Group
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.one_process import OneProcess
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.strategies import guards
from lightning_app.strategies.logs import MERGED
from lightning_app.strategies.reusing import Reusable


class MeshCollectives(Reusable):
    mesh: Mesh | None = None
    placed: PlacedModel
    say_once: SayOnce
    one_process: OneProcess | None = None
    """What the user's code sees of ``torch.distributed``, while every rank runs the step on the whole batch."""
    _is_alone = False

    @property
    def world(self) -> Group:
        if self._is_alone:
            return Group()
        if self.mesh and self.placed.runs_alone:
            raise CannotOverlap("it communicates with other ranks")
        return self.mesh.world if self.mesh else Group.world(self.world_size)

    @property
    def world_size(self) -> int:
        """Code that divides a sum over the ranks by it must get what the sum is over."""
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        caller = caller.f_back if caller.f_code is vars(Trainer)["world_size"].fget.__code__ else caller
        return 1 if self.one_process and self.one_process.applies_to(caller) else super().world_size

    @property
    def sees_one_process(self) -> bool:
        return self.one_process is not None and self.one_process.is_active

    def on_first_rank(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Run code that writes what all ranks have. It may wait for the others, who do not run it."""
        self._is_alone = True
        try:
            function(*args, **kwargs) if self.is_global_zero else None
        finally:
            self._is_alone = False

    def running_step(self) -> Step | None:
        """The step of the batch whose step or hook is running."""
        raise NotImplementedError

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.world.broadcast_object(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self.world.all_gather_checked("taking a decision", bool(decision)))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or self.sees_one_process or group is MERGED or not isinstance(tensor, Tensor):
            return tensor
        ranks = self.world if group is None else Group(group)
        if reduce_op not in ("mean", "avg"):
            return super().reduce(tensor, ranks.process_group, reduce_op)
        # Lightning's mean truncates integers, such as its own count of samples, and begins with a barrier.
        return ranks.all_reduce(tensor.clone() if tensor.is_floating_point() else tensor.float()) / ranks.size

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """By default ``tensor`` itself, as in one process. Under ``whole_batch: false``, the ranks' tensors, stacked.

        Each sample then appears once, although several stages may have it. Tensors of different lengths are joined
        instead, behind a first dimension of size 1.
        """
        if self.one_process and self.sees_one_process:
            self.one_process.was_used = True
            return tensor
        world = self.world
        if not (self._is_connected and self.mesh and world.size > 1 and group in (None, world.process_group)):
            return super().all_gather(tensor, group, sync_grads)
        step, tensor = self.running_step(), tensor if sync_grads else tensor.detach()
        is_whole = step is not None and step.is_whole
        checksum = guards.checksums({0: tensor.detach()})[0] if is_whole or self.mesh.layout.pipeline else None
        ranks = world.all_gather_checked("gathering a tensor", (tuple(tensor.shape), checksum))
        originals = [0 if is_whole else self.mesh.coordinates(rank)[0] for rank in range(world.size)]
        copies = [(ranks[originals.index(original)], own) for original, own in zip(originals, ranks, strict=True)]
        if checksum and all(first[0] == own[0] and first[1].matches(own[1]) for first, own in copies):
            if is_whole:
                return tensor[None]
            world, ranks = self.mesh.replicas, self.mesh.by_replica(ranks)
        shapes = [shape for shape, _ in ranks]
        is_stacked = len(set(shapes)) == 1
        if not is_stacked and (len({shape[1:] for shape in shapes}) > 1 or () in shapes):
            raise UserError(
                f"all_gather was given tensors of the shapes {', '.join(map(str, shapes))}, which differ in more than "
                "their number of samples. Pad them to one size, or leave whole_batch at its default."
            )
        sizes = [1 if is_stacked else shape[0] for shape in shapes]
        joined = concatenate(tensor[None] if is_stacked else tensor, 0, sizes, world)
        return joined if is_stacked else joined[None]

    def count_metrics_once(self, *owners: Any) -> None:
        """A torchmetric adds up the states of all ranks, but in some layouts several have the same samples."""
        mesh = self.placed.mesh

        def gather(state: Tensor, group: Any = None) -> list[Tensor]:
            states = gather_all_tensors(state, self.world.process_group)
            return [one for rank, one in enumerate(states) if mesh.counts(rank)]

        if mesh.has_copies and not mesh.layout.whole_batch:
            for metric in Snapshot(*owners).metrics.values():
                if metric.dist_sync_fn is None and metric.process_group is None:
                    self.placed.patches.set(metric, "dist_sync_fn", gather)
