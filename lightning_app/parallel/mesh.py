"""The ranks of a layout, arranged in torch's ``DeviceMesh``, and the groups in which they communicate."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_app.parallel.group import FOR_TARGETS, Group
from lightning_app.parallel.layout import Layout
from lightning_app.processes import rendezvous, tuning


class Mesh:
    """All ranks build it together, once they have joined the default process group.

    The grid's dimensions are replicate, stage and shard. Neighbouring ranks shard a stage, since that sends the most
    bytes and neighbours share a machine. A tensor-parallel dimension would come last, for the same reason.
    """

    def __init__(
        self, layout: Layout, device: torch.device, timeout: float = 1800.0, one_machine: bool = False
    ) -> None:
        self.layout, self.device, self.timeout = layout, device, timedelta(seconds=timeout)
        self.world = Group.world(None if layout.splits_model else layout.processes)
        self.grid = torch.arange(layout.processes).view(-1, layout.pipeline_ranks, layout.shards)
        self.replica, self.stage_rank, _ = self.coordinates(self.world.rank)
        self.replicas, self.pipeline, self.shards = self.world, Group(), Group()
        """The ranks that hold this rank's stage, those of its pipeline, and those that share its weights."""
        self.fsdp: DeviceMesh | None = None
        """The mesh for ``fully_shard``."""
        self.world.servers[FOR_TARGETS] = lambda requests: None  # A rank without that loss has nothing to add.
        if self.world.process_group:
            self.world.process_group.set_timeout(self.timeout)
        if layout.pipeline:
            by_replica = self.grid.transpose(1, 2).reshape(layout.replicas, layout.pipeline_ranks)
            mesh = self._device_mesh(by_replica, ("replica", "stage"))
            self.replicas, self.pipeline = self._group(mesh, "replica"), self._group(mesh, "stage")
        if layout.sharding:
            mesh = self._device_mesh(self.grid, ("replicate", "stage", "shard"))
            self.shards = self._group(mesh, "shard")
            self.fsdp = mesh["shard"] if len(self.grid) == 1 else mesh["replicate", "shard"]
        if one_machine and (world := self.world).size > 1:
            world.transport = tuning.quick_transport(world.rank, world.size, world.all_gather_object, timeout)

    def coordinates(self, rank: int) -> tuple[int, int, int]:
        """A rank's replica, its place in its pipeline, and the number of its shard."""
        rest, shard = divmod(rank, self.layout.shards)
        group, stage_rank = divmod(rest, self.layout.pipeline_ranks)
        return group * self.layout.shards + shard, stage_rank, shard

    @property
    def has_copies(self) -> bool:
        """Whether several ranks have the same samples."""
        return not all(map(self.counts, range(self.world.size)))

    def counts(self, rank: int) -> bool:
        """Whether a rank's logs and metrics count. Earlier stages repeat them, and under whole_batch so do replicas."""
        replica, stage_rank, _ = self.coordinates(rank)
        return stage_rank == self.layout.pipeline_ranks - 1 and not (replica and self.layout.whole_batch)

    def by_replica(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each rank, those of the ranks that hold this rank's stage."""
        return [value for rank, value in enumerate(values) if self.coordinates(rank)[1] == self.stage_rank]

    def by_pipeline(self, values: Sequence[Any]) -> list[Any]:
        """Of a value for each rank, those of this rank's pipeline."""
        return [value for rank, value in enumerate(values) if self.coordinates(rank)[0] == self.replica]

    def part_of_pipeline(self, stage_ranks: Sequence[int]) -> Group | None:
        """The group of some ranks of this pipeline, such as those that hold a tied weight. All ranks ask together."""
        if len(stage_ranks) == self.pipeline.size:
            return self.pipeline
        rows = self.grid.transpose(1, 2).flatten(0, 1)[:, list(stage_ranks)]
        meshes = [self._device_mesh(row, ("holders",)) for row in rows]
        return self._group(meshes[self.replica], "holders") if self.stage_rank in stage_ranks else None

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
