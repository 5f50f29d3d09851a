"""The plain process that a layout is compared with: it loads its own data, and cannot see the other ranks."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_app.parallel.batch.loading import Position, SharedLoader
from lightning_app.parallel.group import Group
from lightning_app.parallel.torch_internals import groups_made, set_groups_made
from lightning_app.strategies import internals

_PROCESS_COUNTS = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS")


@contextmanager
def first_rank_alone() -> Iterator[None]:
    """All ranks enter. To the code that rank 0 runs inside, the world is one process.

    The default group is replaced and not removed, so code that calls ``torch.distributed`` unguarded still runs.
    """
    world = Group.world()
    with ExitStack() as undo:
        if world.size > 1:
            group: Any = world.each_rank_alone()
            undo.callback(dist.destroy_process_group, group)
            if world.rank == 0:
                counts = {name: os.environ[name] for name in _PROCESS_COUNTS if name in os.environ}
                undo.callback(setattr, dist.group, "WORLD", dist.group.WORLD)
                undo.callback(os.environ.update, counts)
                os.environ.update(dict.fromkeys(counts, "1"))
                dist.group.WORLD = group
        yield
    if world.size > 1:  # Lightning makes a group around prepare_data.
        set_groups_made(max(world.all_gather_object(groups_made())))


class PlainStrategy(SingleDeviceStrategy):
    """Lightning's strategy for one device, with loaders that shuffle and augment from the layout's ``seed``."""

    def __init__(self, device: torch.device, seed: int) -> None:
        super().__init__(device)
        self.seed = seed
        self._loaders: list[SharedLoader] = []

    def process_dataloader(self, dataloader: object) -> object:
        loader = dataloader.loader if isinstance(dataloader, _SeededLoader) else dataloader
        self._loaders.append(SharedLoader(loader, 0, 1, self._position, self._siblings))
        return _SeededLoader(self._loaders[-1])

    def teardown(self) -> None:
        for loader in self._loaders:
            loader.end_workers()
        super().teardown()

    def _siblings(self) -> list[Any]:
        assert self.lightning_module is not None
        return [getattr(loader, "_whole", None) for loader in internals.running_loaders(self.lightning_module.trainer)]

    def _position(self) -> Position:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if trainer.training:
            return Position(self.seed, trainer.current_epoch, 0)
        return Position(self.seed + 1, trainer.global_step, 0)


class _SeededLoader:
    """Yields the batches of the only replica there is, so nothing is divided and each batch is collated whole."""

    def __init__(self, whole: SharedLoader) -> None:
        self._whole = whole

    def __getattr__(self, name: str) -> Any:
        if name == "_whole":
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return len(self._whole)

    def __iter__(self) -> Iterator[Any]:
        if not internals.is_called_by_loop():
            return iter(self._whole.loader)
        return (loaded.batch for loaded in self._whole)
