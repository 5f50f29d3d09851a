"""Writing what ``predict_step`` returns."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import move_data_to_device

from lightning_app.console import say
from lightning_app.files import set_aside, write_atomically
from lightning_app.locations import location
from lightning_app.parallel.group import Group
from lightning_app.strategies import GlobalBatchStrategy

_NESTED = (torch.Tensor, np.ndarray, Mapping, list, tuple)
_WIDEST_TABLE = 1024  # columns for one output, which takes in ImageNet's 1,000 classes


class PredictionWriter(BasePredictionWriter):
    """Writes ``predictions.csv`` into the run folder: a row for each sample, in the data's order.

    A dict's keys name the columns, and an output with several values a sample gives ``NAME_0``, ``NAME_1`` and so on.
    Outputs that fit no table, such as images, go by name into ``predictions.pt``. The files of a second loader end in
    ``_1``. The writer stands back for another callback whose ``writes_predictions`` is true.
    """

    def __init__(self) -> None:
        super().__init__("batch")
        self._batches: dict[int, list[tuple[Sequence[int], dict[str, Any]]]] = defaultdict(list)
        self._replaced = False

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches.clear()
        self._replaced = any(getattr(other, "writes_predictions", False) for other in trainer.callbacks)  # type: ignore[attr-defined]

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._replaced or outputs is None or not (trainer.is_global_zero or _is_scattered(trainer)):
            return
        indices = trainer.predict_loop.current_batch_indices
        self._batches[dataloader_idx].append((indices, _by_name(outputs, "")))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = location(str(trainer.log_dir))
        ranks = Group.world().all_gather_object(self._batches) if _is_scattered(trainer) else [self._batches]
        if not trainer.is_global_zero:
            return
        for loader in sorted({loader for rank in ranks for loader in rank}):
            batches = [batch for rank in ranks for batch in rank.get(loader, [])]
            outputs = {name: _join(_column(name, batches)) for name in {n: None for _, own in batches for n in own}}
            indices = [index for own, _ in batches for index in own]
            if len(ranks) > 1:
                order = np.unique(indices, return_index=True)[1].tolist()
                outputs = {name: _take(values, order) for name, values in outputs.items()}
                indices = _take(indices, order)
            _write(outputs, indices, folder / f"predictions{f'_{loader}' if loader else ''}")
        self._batches.clear()


def _is_scattered(trainer: Trainer) -> bool:
    """Whether each rank has seen only its own samples, as under Lightning's strategies."""
    return trainer.world_size > 1 and not isinstance(trainer.strategy, GlobalBatchStrategy)


def _by_name(value: Any, name: str) -> dict[str, Any]:
    """Flatten a step's outputs into tensors and lists that have a row for each sample."""
    if isinstance(value, np.ndarray | np.generic):
        value = torch.as_tensor(value) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Mapping):
        parts = {f"{name}_{key}" if name else str(key): item for key, item in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _by_name(value._asdict(), name)
    elif isinstance(value, tuple | list) and any(isinstance(item, _NESTED) for item in value):
        if isinstance(value, list):  # an item for each sample, such as a detector's boxes
            return {name or "prediction": move_data_to_device(value, "cpu")}
        parts = {f"{name or 'output'}_{index}": item for index, item in enumerate(value)}
    elif torch.is_tensor(value):
        return {name or "prediction": torch.atleast_1d(value.detach().cpu())}
    else:
        return {name or "prediction": list(value) if isinstance(value, tuple | list) else [value]}
    return {key: leaf for part, item in parts.items() for key, leaf in _by_name(item, part).items()}


def _column(name: str, batches: list[tuple[Sequence[int], dict[str, Any]]]) -> list[Any]:
    """One output of each batch. The samples of a batch that lacks it get empty cells."""
    if all(name in own for _, own in batches):
        return [own[name] for _, own in batches]
    parts = (own.get(name, [None] * max(map(len, own.values()), default=0)) for _, own in batches)
    return [part.tolist() if torch.is_tensor(part) and part.ndim == 1 else part for part in parts]


def _join(batches: list[Any]) -> Any:
    if all(torch.is_tensor(batch) and batch.shape[1:] == batches[0].shape[1:] for batch in batches):
        return torch.cat(batches)
    return [row for batch in batches for row in batch]


def _take(values: Any, order: list[int]) -> Any:
    if len(values) < len(order) or not order:
        return values
    return values[order] if torch.is_tensor(values) else [values[index] for index in order]


def _write(outputs: dict[str, Any], indices: list[Any], stem: Path) -> None:
    """``indices`` are the samples' in the data set, if the loader tells them."""
    rows = max(map(len, outputs.values()), default=0)
    columns: dict[str, Any] = {}
    rest = {}
    for name, values in outputs.items():
        if len(values) != rows:
            rest[name] = values
        elif not torch.is_tensor(values):
            fits = not any(isinstance(value, _NESTED) for value in values)
            (columns if fits else rest)[name] = values
        elif values.ndim <= 2 and values[:1].numel() <= _WIDEST_TABLE:
            table = (values.float() if values.dtype == torch.bfloat16 else values).reshape(rows, -1).numpy()
            width = table.shape[1]
            columns |= {f"{name}_{index}" if width > 1 else name: table[:, index] for index in range(width)}
        else:
            rest[name] = values
    for suffix, contents in ((".csv", columns), (".pt", rest)):
        if not contents:  # It would pass for a result of this run.
            set_aside(stem.with_suffix(suffix))
    if columns:
        are_known = len(indices) == rows and all(isinstance(index, int | np.integer) for index in indices)
        columns = columns if "index" in columns else {"index": indices if are_known else range(rows), **columns}
        with write_atomically(stem.with_suffix(".csv"), is_result=True) as file:
            text = io.TextIOWrapper(file, encoding="utf-8", newline="")
            writer = csv.writer(text)
            writer.writerow(map(_cell, columns))
            writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))
            text.detach()
        say(f"Wrote {rows} predictions to {stem.name}.csv")
    if rest:
        with write_atomically(stem.with_suffix(".pt"), is_result=True) as file:
            torch.save(rest, file)
        say(f"Wrote {', '.join(rest)} to {stem.name}.pt")


def _cell(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else "" if value is None else str(value)
