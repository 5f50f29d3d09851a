"""Checks that the ranks have equal weights, learning rates and data."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from lightning_app.errors import UserError
from lightning_app.parallel.batch.fingerprints import fingerprint

_CHUNK, _CPU_CHUNK = 1 << 20, 1 << 15  # Elements that are converted to float64 at once.
# Machines with different processors round the same optimizer step differently. That much is no disagreement.
_TOLERANCE = 1e-5
_PROBES = 16  # Samples by which two data sets are compared.

LOADERS_DIFFER = (
    "The strategy divides every batch among the ranks itself, so most of these samples would be lost. Let the data set "
    "and its sampler yield all samples on every rank: remove the split by rank (such as split_dataset_by_node or "
    "split_by_node), and keep any split by worker. If they shuffle or augment with a generator of their own, give it a "
    "fixed seed. If the samples are random draws anyway, as from a replay buffer, set differs_by_rank = True on the "
    "data set."
)


class Checksum(NamedTuple):
    total: float
    norm: float
    nans: int
    infinities: int

    def matches(self, other: "Checksum") -> bool:
        limit = _TOLERANCE * max(self.norm, other.norm)
        return abs(self.total - other.total) <= limit and abs(self.norm - other.norm) <= limit


@torch.no_grad()
def checksums(tensors: Mapping[Any, Tensor]) -> dict[Any, Checksum]:
    """A checksum of each tensor's finite values, and counts of the others."""
    sums = _fetch([_sums(tensor) for tensor in tensors.values()])
    result = {}
    for (key, tensor), (total, squares) in zip(tensors.items(), sums, strict=True):
        nans = infinities = 0
        if not math.isfinite(total):
            nans, infinities = int(tensor.isnan().sum()), int(tensor.isinf().sum())
            total, squares = _sums(tensor.nan_to_num(0, 0, 0)).tolist()
        result[key] = Checksum(total, math.sqrt(squares), nans, infinities)
    return result


def _sums(tensor: Tensor) -> Tensor:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    chunk_size = _CPU_CHUNK if flat.is_cpu else _CHUNK
    buffer, sums = (
        flat.new_empty(min(len(flat), chunk_size), dtype=torch.float64),
        flat.new_zeros(2, dtype=torch.float64),
    )
    for part in flat.split(chunk_size):
        chunk = buffer[: len(part)].copy_(part)
        sums += torch.stack([chunk.sum(), chunk.dot(chunk)])
    return sums


def _fetch(pairs: list[Tensor]) -> list[list[float]]:
    return torch.stack([pair.to(pairs[0].device) for pair in pairs]).tolist() if pairs else []


def require_equal_replicas(ranks: Sequence[tuple[dict[Any, Checksum], list[float]]], step: int) -> None:
    """Compare each rank's weights and learning rates. Weights under the same ``(name, shard)`` are copies."""
    for rank, (_, rates) in enumerate(ranks):
        if len(rates) != len(ranks[0][1]) or not np.allclose(rates, ranks[0][1], rtol=1e-6, atol=0, equal_nan=True):
            raise UserError(
                f"After step {step} the learning rates differ between the ranks: {ranks[0][1]} on rank 0 and {rates} "
                f"on rank {rank}. The run stops, and no checkpoint is replaced. Look for code that sets the learning "
                "rate on one rank only, and for a scheduler that watches a value which differs between the ranks."
            )
    first: dict[Any, tuple[int, Checksum]] = {}
    for rank, (weights, _) in enumerate(ranks):
        for key, checksum in weights.items():
            holder, expected = first.setdefault(key, (rank, checksum))
            if not checksum.matches(expected):
                raise UserError(
                    f"After step {step} the ranks {holder} and {rank} hold different values of {key[0]}. The run "
                    "stops, and no checkpoint is replaced. Likely causes: code that changes weights or gradients on "
                    "one rank only, or with numbers from an unseeded generator; or, under whole_batch false, a step "
                    "that changes them from its own samples. Make such a change the same on all ranks."
                )


def require_equal_batches(ranks: Sequence[tuple[Hashable, int]], place: str) -> None:
    """Compare each rank's ``(replica, fingerprint)`` of a batch. The stages of one pipeline share a replica."""
    if len(set(ranks)) > len({replica for replica, _ in ranks}):
        raise UserError(
            f"Ranks that need the same samples loaded different batches for {place}, so one rank's inputs would get "
            "another's labels. Likely causes: the data set shuffles or augments with a generator of its own that is "
            "not seeded, or depends on the rank, the time or the order of files in a folder. Draw from the global "
            "generators of Python, NumPy or torch, or give your generator a fixed seed."
        )


def require_equal_loaders(fingerprints: Sequence[Hashable]) -> None:
    """Compare what each rank's loader gave before the strategy divided it."""
    if len(set(fingerprints)) > 1:
        raise UserError(f"A data loader gives each rank different samples. {LOADERS_DIFFER}")


def require_equal_data_sets(ranks: Sequence[dict[str, int]]) -> None:
    """Compare each rank's ``columns``."""
    for name in ranks[0]:
        if all(name in columns for columns in ranks) and len({columns[name] for columns in ranks}) > 1:
            raise UserError(f"The ranks' data sets differ in their {name}. {LOADERS_DIFFER}")


def columns(dataset: Any) -> dict[str, int]:
    """Fingerprints of the lists and arrays in which a map-style data set has an entry for each sample.

    They tell whether the ranks hold the same samples, without loading or augmenting any.
    """
    length = 0 if isinstance(dataset, IterableDataset) else sized_len(dataset) or 0
    indices, found = list(range(0, length, length // _PROBES + 1)), {}
    while isinstance(dataset, Subset):
        indices, dataset = [int(dataset.indices[index]) for index in indices], dataset.dataset
        found = {"indices": indices}
    attributes = {"samples": dataset, **getattr(dataset, "__dict__", {})}
    if isinstance(dataset, TensorDataset):
        attributes = {f"tensor {number}": tensor for number, tensor in enumerate(dataset.tensors)}
    lists = {name: value for name, value in attributes.items() if type(value) in (list, tuple, Tensor, np.ndarray)}
    for name, values in lists.items() if indices else ():
        dense = not isinstance(values, Tensor) or values.layout == torch.strided
        if dense and getattr(values, "shape", None) != () and len(values) == sized_len(dataset):
            entries = [values[index] for index in indices]
            if not any(entry is None for entry in entries):  # Otherwise it is a cache, which each rank fills.
                found = {**{key: kept for key, kept in found.items() if key != "indices"}, name: entries}
    return {name: fingerprint(entries) for name, entries in found.items()}
