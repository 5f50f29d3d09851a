"""Shows what a strategy does to the weights: the part of each one that each rank holds."""

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_app.console import say
from lightning_app.parallel.group import Group


class ShowShards(Callback):
    """At the end of training, prints a table with the shape that each parameter has on each rank."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        weights = dict(pl_module.named_parameters())
        ranks = Group.world(trainer.world_size).all_gather_object([_held(weight) for weight in weights.values()])
        columns = [["Parameter", *weights], *([f"Rank {rank}", *held] for rank, held in enumerate(ranks))]
        widths = [max(map(len, column)) for column in columns]
        for row in zip(*columns, strict=True):
            say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _held(weight: Tensor) -> str:
    part = weight.to_local() if isinstance(weight, DTensor) else weight
    return ("×".join(map(str, part.shape)) or "1") if part.numel() else "-"
