"""Shows what data parallelism does: the ranks train on different samples, and end each epoch with the same weights."""

import hashlib
from collections.abc import Sized
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.parallel.group import Group


class ShowReplicas(Callback):
    """After each epoch, prints the samples that each rank trained on, and compares the ranks' weights.

    It reads the whole training set to name the samples, so it is meant for small jobs.

    Args:
        limit: The most samples to list for each rank.
    """

    def __init__(self, limit: int = 16) -> None:
        if limit < 0:
            raise UserError(f"The limit of ShowReplicas is {limit}. Give a number of samples, 0 or more.")
        self.limit = limit
        self._count = 0
        self._first_rows: list[Tensor] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        inputs = _inputs(batch)
        share = getattr(trainer.strategy, "share", None)
        if inputs is None:
            return
        if share is not None and len(inputs) == share.total:  # The hook sees the whole batch.
            inputs = inputs[share.span]
        self._count += len(inputs)
        self._first_rows += inputs[: self.limit - len(self._first_rows)].detach().cpu().clone()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        numbers = _numbers_in(getattr(trainer.train_dataloader, "dataset", None), self._first_rows)
        listed = " ".join([*numbers, "..."] if self._count > len(numbers) else numbers)
        samples = f"{self._count} sample{'s' * (self._count != 1)}" + (f": {listed}" if numbers else "")
        self._count, self._first_rows = 0, []
        split = getattr(trainer.strategy, "splits_model", False) or any(
            isinstance(weight, DTensor) for weight in pl_module.parameters()
        )
        ranks = Group.world(trainer.world_size).all_gather_object((samples, None if split else _digest(pl_module)))

        for rank, (seen, digest) in enumerate(ranks):
            say(f"  rank {rank}: " + (f"weights {digest[:8]} after " if digest else "") + seen)
        if split:
            say("  Each rank holds its own part of the weights, so there are no copies to compare.")
        elif len(ranks) > 1:
            equal = len({digest for _, digest in ranks}) == 1
            say(f"  The weights {'are equal on all' if equal else 'DIFFER among the'} {len(ranks)} ranks.")


def _inputs(batch: Any) -> Tensor | None:
    """The first tensor of a batch or a sample, where it has one."""
    values = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else [batch]
    return next((value for value in values if isinstance(value, Tensor) and value.ndim), None)


def _numbers_in(dataset: Any, rows: list[Tensor]) -> list[str]:
    """Where each sample stands in the data set, or "?" for one that is not there, such as an augmented one."""
    if not (rows and isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        return []
    samples = (_inputs(dataset[number]) for number in range(len(dataset)))
    numbers = {_bytes(s.to(rows[0].dtype)): str(number) for number, s in enumerate(samples) if s is not None}
    return [numbers.get(_bytes(row), "?") for row in rows]


def _digest(module: LightningModule) -> str:
    digest = hashlib.sha256()
    for weight in module.parameters():
        digest.update(_bytes(weight))
    return digest.hexdigest()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
