"""The collectives that Lightning asks of a strategy, sent through the mesh."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from lightning_app.parallel.group import Group
from lightning_app.parallel.mesh import Mesh
from lightning_app.strategies.exact_logging import MERGED


class MeshCollectives(DDPStrategy):
    mesh: Mesh | None = None

    @property
    def world(self) -> Group:
        return self.mesh.world if self.mesh else Group.world(self.world_size)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.world.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self.world.broadcast_object(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or group is MERGED or not isinstance(tensor, Tensor):
            return tensor
        ranks = self.world if group is None else Group(group)
        if reduce_op not in ("mean", "avg"):
            return super().reduce(tensor, ranks.process_group, reduce_op)
        # Lightning's mean truncates integers, such as its own count of samples, and begins with a barrier.
        return ranks.all_reduce(tensor.clone() if tensor.is_floating_point() else tensor.float()) / ranks.size
