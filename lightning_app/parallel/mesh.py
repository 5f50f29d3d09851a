"""The ranks of a layout, arranged in torch's ``DeviceMesh``, and the groups in which they communicate."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_app.parallel.group import FOR_TARGETS, Group
from lightning_app.parallel.layout import Layout
from lightning_app.processes import rendezvous
from lightning_app.processes.shared_memory import SharedMemory


class Mesh:
    """All ranks build it together, once they have joined the default process group.

    The dimensions are replicate, stage, shard and tensor. Neighbours share a machine, so the last ones send the most.
    """

    def __init__(
        self, layout: Layout, device: torch.device, timeout: float = 1800.0, one_machine: bool = False
    ) -> None:
        self.layout, self.device, self.timeout = layout, device, timedelta(seconds=timeout)
        self.world = Group.world(None if layout.splits_model else layout.processes)
        self._ranks = ranks = torch.arange(layout.processes).view(
            -1, layout.pipeline_ranks, layout.shards, layout.tensor
        )
        self.replica, self.stage_rank, _ = self.coordinates(self.world.rank)
        self.replicas, self.pipeline, self.shards, self.tensor = self.world, Group(), Group(), Group()
        """The ranks with the same part of the model, this rank's pipeline, and those that shard or split weights."""
        self.fsdp: DeviceMesh | None = None
        self.tensor_mesh: DeviceMesh | None = None
        self.world.servers[FOR_TARGETS] = lambda requests: None  # A rank without that loss has nothing to add.
        if self.world.process_group:
            self.world.process_group.set_timeout(self.timeout)
        if layout.pipeline or layout.tensor > 1:
            mesh = self._device_mesh(ranks.transpose(1, 2).flatten(0, 1), ("replica", "stage", "tensor"))
            self.replicas, self.pipeline, self.tensor = (self._group(mesh, name) for name in mesh.mesh_dim_names or ())
        if layout.sharding:  # FSDP wants the weights' DTensors on the same mesh as its own.
            mesh = self._device_mesh(ranks, ("replicate", "stage", "shard", "tensor"))
            self.shards = self._group(mesh, "shard")
            self.fsdp = mesh["shard"] if len(ranks) == 1 else mesh["replicate", "shard"]
        if layout.tensor > 1:
            self.tensor_mesh = mesh["tensor"]
        if one_machine and (world := self.world).size > 1:
            world.transport = SharedMemory.connect(world.rank, world.size, world.all_gather_object, timeout)

    def coordinates(self, rank: int) -> tuple[int, int, int]:
        """A rank's replica, its place in its pipeline, and the number of its shard."""
        rest, shard = divmod(rank // self.layout.tensor, self.layout.shards)
        group, stage_rank = divmod(rest, self.layout.pipeline_ranks)
        return group * self.layout.shards + shard, stage_rank, shard

    def first_of_stage(self, stage_rank: int) -> int:
        return int(self._ranks[0, stage_rank, 0, 0])

    @property
    def has_copies(self) -> bool:
        """Whether several ranks have the same samples."""
        return not all(map(self.counts, range(self.world.size)))

    def counts(self, rank: int) -> bool:
        """Whether a rank's logs and metrics count. Earlier stages repeat them, and under whole_batch so do replicas."""
        replica, stage_rank, _ = self.coordinates(rank)
        is_first = rank % self.layout.tensor == 0 and not (replica and self.layout.whole_batch)
        return is_first and stage_rank == self.layout.pipeline_ranks - 1

    def by_replica(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each rank, those of the ranks that hold this rank's stage."""
        return [values[rank] for rank in self._ranks[:, self.stage_rank, :, self.tensor.rank].flatten().tolist()]

    def by_pipeline(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each rank, those of this rank's pipeline."""
        return [values[rank] for rank in self._pipelines()[self.replica, self.tensor.rank].tolist()]

    def part_of_pipeline(self, stage_ranks: Sequence[int]) -> Group | None:
        """The group of some ranks of this pipeline, such as those that hold a tied weight. All ranks ask together."""
        if len(stage_ranks) == self.pipeline.size:
            return self.pipeline
        meshes = [self._device_mesh(row[list(stage_ranks)], ("holders",)) for row in self._pipelines().flatten(0, 1)]
        own = meshes[self.replica * self.layout.tensor + self.tensor.rank]
        return self._group(own, "holders") if self.stage_rank in stage_ranks else None

    def own_group(self) -> Any:
        """A process group of this rank alone. All ranks ask together."""
        kept = rendezvous.kept_with(self.world.process_group)
        if "own" not in kept:
            kept["own"] = self.world.each_rank_alone()
        return kept["own"]

    def background_world(self) -> Group:
        """All ranks, for a thread that must not disturb the others' collectives. All ranks ask together."""
        if self.world.process_group is None:
            return Group()
        kept = rendezvous.kept_with(self.world.process_group)
        if "background" not in kept:
            kept["background"] = self.world.for_another_thread()
        kept["background"].set_timeout(self.timeout)
        return Group(kept["background"])

    def close(self, failed: bool = False) -> None:
        """The groups stay usable. After an error the transport stays open, so that this rank reports first."""
        if self.world.transport and not failed:
            self.world.transport.close()
        self.world.transport = None

    def _pipelines(self) -> Tensor:
        return self._ranks.permute(0, 2, 3, 1).flatten(0, 1)  # (replicas, tensor, stages)

    def _device_mesh(self, ranks: Tensor, names: tuple[str, ...]) -> DeviceMesh:
        kept, key = rendezvous.kept_with(self.world.process_group), (self.device.type, str(ranks.tolist()), names)
        if key not in kept:
            kept[key] = DeviceMesh(self.device.type, ranks, mesh_dim_names=names)
        for group in kept[key].get_all_groups() if self.world.rank in ranks else ():
            group.set_timeout(self.timeout)
        return kept[key]

    def _group(self, mesh: DeviceMesh, name: str) -> Group:
        group = mesh.get_group(name)
        return self.world if group.size() == self.world.size else Group(group)
