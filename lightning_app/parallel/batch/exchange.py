"""Making the whole batch from the samples that each replica has loaded."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.batch.batch_shard import BatchCollectives
from lightning_app.parallel.batch.rows import ShardScope, key_of
from lightning_app.parallel.group import Group
from lightning_app.parallel.trees import leaves, map_instances, map_leaves, map_with_paths


def is_joinable(share: Any, rows: int) -> bool:
    """Whether a collated share holds nothing but ordinary tensors and lists of text, with an entry for each sample."""
    found = leaves(share, lambda item: _is_column(item) or not isinstance(item, dict | list | tuple))
    return bool(found) and all(((_is_plain(one) and one.ndim) or _is_text(one)) and len(one) == rows for one in found)


def join_shares(share: Any, counts: tuple[int, ...], scope: ShardScope) -> tuple[Any] | None:
    """The batch of which each replica has collated ``counts`` samples. Its large tensors stay divided.

    None if the shares do not fit together, or if ``share`` is None on any replica.
    """
    columns: list[Any] = []

    def note(path: tuple[Any, ...], column: Any) -> None:
        columns.append((path, tuple(column.shape[1:]), column.dtype) if isinstance(column, Tensor) else path)

    map_with_paths(note, share, is_leaf=_is_column)
    if set(scope.group.all_gather_checked("joining a batch", share is not None and key_of(columns))) != {
        key_of(columns)
    }:
        return None
    if texts := leaves(share, _is_text):
        by_column = zip(*scope.group.all_gather_object(texts), strict=True)
        share = map_leaves(lambda own: type(own)(t for part in next(by_column) for t in part), share, is_leaf=_is_text)
    ranks = (BatchCollectives(scope, counts, key_of("batch", number)) for number in range(len(columns)))
    return (map_instances(Tensor, lambda own: next(ranks).from_loader(own), share),)


def gather_samples(samples: list[Any] | None, group: Group) -> list[Any] | None:
    """All replicas' samples in their order. None if any has none to give, or has one that cannot be pickled."""
    file = io.BytesIO()
    try:
        _SamplePickler(file).dump(samples)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        samples = None
    if not all(sizes := group.all_gather_checked("joining a batch", samples is not None and file.tell())):
        return None
    parts = group.concatenate(torch.frombuffer(file.getbuffer(), dtype=torch.uint8), sizes).split(sizes)
    return [sample for part in parts for sample in pickle.loads(part.numpy().data)]


class _SamplePickler(pickle.Pickler):
    """torch would pickle all of the memory that a sample is a view of, which is often the whole data set."""

    def reducer_override(self, value: Any) -> Any:
        if not (_is_plain(value) and value.numel()):
            return NotImplemented
        memory = value.cpu().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        return _from_bytes, (bytearray(memory), value.dtype, tuple(value.shape), value.device.type)


def _from_bytes(memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device_type: str) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape).to(device_type, copy=True)


def _is_plain(item: Any) -> bool:
    return type(item) is Tensor and item.layout == torch.strided and not (item.is_nested or item.requires_grad)


def _is_text(item: Any) -> bool:
    return type(item) in (list, tuple) and len(item) > 0 and all(isinstance(entry, str | bytes) for entry in item)


def _is_column(item: Any) -> bool:
    return isinstance(item, Tensor) or _is_text(item)
