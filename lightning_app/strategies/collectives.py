"""The collectives that Lightning, the user's code and torchmetrics ask of a strategy, sent through the mesh."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution.autograd import concatenate
from lightning_app.parallel.group import Group
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.strategies import guards, internals
from lightning_app.strategies.exact_logging import MERGED


class MeshCollectives(DDPStrategy):
    mesh: Mesh | None = None
    placed: PlacedModel
    say_once: SayOnce
    _is_connected = False

    @property
    def world(self) -> Group:
        if self.mesh and self.placed.runs_alone:
            raise Obstacle("it communicates with other ranks")
        return self.mesh.world if self.mesh else Group.world(self.world_size)

    def running_step(self) -> Step | None:
        """The step of the batch whose step or hook is running."""
        raise NotImplementedError

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.world.broadcast_object(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or group is MERGED or not isinstance(tensor, Tensor):
            return tensor
        ranks = self.world if group is None else Group(group)
        if reduce_op not in ("mean", "avg"):
            sums_all = group is None and str(reduce_op).lower().endswith("sum")
            if sums_all and self.mesh and self.mesh.has_copies and not internals.is_called_by_lightning():
                self.say_once(
                    "Notice: strategy.reduce adds up the values of all ranks, but in this layout several ranks have "
                    "the same samples, so a count of samples comes out too high. self.log, self.all_gather and "
                    "torchmetrics count each sample once."
                )
            return super().reduce(tensor, ranks.process_group, reduce_op)
        # Lightning's mean truncates integers, such as its own count of samples, and begins with a barrier.
        return ranks.all_reduce(tensor.clone() if tensor.is_floating_point() else tensor.float()) / ranks.size

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """The ranks' tensors, stacked. Each sample appears once, although several stages or replicas may have it.

        Tensors of different lengths cannot be stacked. They are joined instead, behind a first dimension of size 1.
        """
        world = self.world
        if not (self._is_connected and self.mesh and world.size > 1 and group in (None, world.process_group)):
            return super().all_gather(tensor, group, sync_grads)
        step, layout, tensor = self.running_step(), self.mesh.layout, tensor if sync_grads else tensor.detach()
        is_whole = layout.whole_batch or (step is not None and step.is_whole)
        checksum = guards.checksums({0: tensor.detach()})[0] if is_whole or layout.pipeline else None
        ranks = world.meet("gathering a tensor", (tuple(tensor.shape), is_whole or not step or step.counts, checksum))
        originals = [0 if is_whole else self.mesh.coordinates(rank)[0] for rank in range(world.size)]
        copies = [(ranks[originals.index(original)], own) for original, own in zip(originals, ranks, strict=True)]
        if checksum and all(first[0] == own[0] and first[2].matches(own[2]) for first, own in copies):
            if is_whole:
                return tensor[None]
            world, ranks = self.mesh.replicas, self.mesh.by_replica(ranks)
        shapes = [shape for shape, counts, _ in ranks if counts]
        is_stacked = len(set(shapes)) == 1
        if not is_stacked and (len({shape[1:] for shape in shapes}) > 1 or () in shapes):
            raise UserError(
                f"all_gather was given tensors of the shapes {', '.join(map(str, shapes))}, which differ in more than "
                "their number of samples. Pad them to one size, or set whole_batch."
            )
        sizes = [0 if not counts else 1 if is_stacked else shape[0] for shape, counts, _ in ranks]
        own = tensor[None] if is_stacked else tensor
        if not sizes[world.rank]:  # A filler sample, which stays in the graph.
            own = own.flatten()[:0].view(0, *shapes[0][not is_stacked :])
        joined = concatenate(own, 0, sizes, world)
        return joined if is_stacked else joined[None]

    def count_metrics_once(self, *owners: Any) -> None:
        """A torchmetric adds up the states of all ranks, but in some layouts several have the same samples."""
        mesh = self.placed.mesh

        def gather(state: Tensor, group: Any = None) -> list[Tensor]:
            states = gather_all_tensors(state, self.world.process_group)
            return [one for rank, one in enumerate(states) if mesh.counts(rank)]

        if mesh.has_copies:
            for metric in Snapshot(*owners, largest_array=0).metrics.values():
                if metric.dist_sync_fn is None and metric.process_group is None:
                    self.placed.patches.set(metric, "dist_sync_fn", gather)
