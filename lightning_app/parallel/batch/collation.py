"""Dividing a call whose arguments have no dimension of samples, such as a batch of graphs.

Where they are parts of the batch, the call gets the same parts of some samples that were collated by themselves.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.torch_internals import write_count
from lightning_app.parallel.trees import children, map_leaves

Path = tuple[Any, ...]


class Collation:
    """A batch as it has arrived on the device.

    Args:
        batch: The whole batch.
        samples: How many it has.
        collate: Makes the batch of the samples from a start to a stop, on the device.
    """

    def __init__(self, batch: Any, samples: int, collate: Callable[[int, int], Any]) -> None:
        self.batch, self.samples, self.collate = batch, samples, collate
        self._tensors = _tensors_of(batch)
        self._writes = list(map(write_count, self._tensors))

    def serves(self, inputs: Packed) -> bool:
        """Whether a call has any tensor of the batch, and the user's code has not changed the batch."""
        own = list(map(id, self._tensors))
        is_unchanged = own == list(map(id, _tensors_of(self.batch)))
        is_unchanged &= self._writes == list(map(write_count, self._tensors))
        return is_unchanged and not set(own).isdisjoint(map(id, inputs.tensors))

    def part(self, arguments: Any, start: int, stop: int) -> tuple[Packed, list[int | None]]:
        """A call's ``arguments`` for some samples, and how many rows those need of each tensor that is not the batch's.

        Such a tensor, like a layer's output for each node, goes with the first of the batch's that is as long.
        """
        whole, own = dict(_items(self.batch)), dict(_items(self.collate(start, stop)))
        paths = {id(item): path for path, item in whole.items()}
        inputs = pack(map_leaves(lambda item: own[paths[id(item)]], arguments, is_leaf=lambda item: id(item) in paths))
        if inputs is None:
            raise TypeError("The samples cannot be copied.")
        lengths = {
            len(item): len(own[path])
            for path, item in reversed(whole.items())
            if isinstance(item, Tensor) and item.ndim and path in own and len(own[path]) != len(item)
        }
        collated = set(map(id, own.values()))
        return inputs, [None if id(t) in collated or not t.ndim else lengths.get(len(t)) for t in inputs.tensors]


def _tensors_of(item: Any) -> list[Tensor]:
    return packed.tensors if (packed := pack(item)) else []


def _items(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that has a tensor in it, from the batch down to the tensors."""
    if tensors := _tensors_of(item):
        yield path, item
        if not isinstance(item, Tensor):
            for key, part in (children(item) or dict(enumerate(tensors))).items():
                yield from _items(part, (*path, key))
