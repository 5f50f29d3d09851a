"""Where the samples lie in a batch, learned from the data set's own samples and not from sizes that happen to match."""

from typing import Any

import numpy as np
from torch import Tensor

from lightning_app.parallel.batch.shares import Share, count_rows, take_rows
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.trees import children, map_with_paths

Path = tuple[Any, ...]


class Form:
    """The form of a batch whose samples cannot be seen one by one. They are taken to lie along the first dimension."""

    def rows(self, batch: Any) -> int | None:
        """The number of samples in ``batch``, or None if it cannot be cut."""
        return count_rows(batch)

    def take(self, batch: Any, share: Share) -> Any:
        return take_rows(batch, share)


class Indivisible(Form):
    def rows(self, batch: Any) -> None:
        return None


class LearnedForm(Form):
    """For each array or list, the dimension in which the samples lie, or None if it is the same for all samples."""

    def __init__(self, dimensions: dict[Path, int | None]) -> None:
        self.dimensions = dimensions

    def rows(self, batch: Any) -> int | None:
        sizes: set[int | None] = set()

        def visit(node: Any, path: Path) -> None:
            if (dimension := self.dimensions.get(path, -1)) is None:
                return
            if dimension >= 0:
                shape = node.shape if _is_array(node) else (len(node),) if isinstance(node, list | tuple) else ()
                sizes.add(shape[dimension] if dimension < len(shape) else None)
            elif (contents := children(node)) is None:  # A hook has added it.
                sizes.add(None)
            else:
                for key, value in contents.items():
                    visit(value, (*path, key))

        visit(batch, ())
        return sizes.pop() if len(sizes) == 1 else None

    def take(self, batch: Any, share: Share, path: Path = ()) -> Any:
        if path not in self.dimensions:
            return map_with_paths(
                lambda inner, node: self.take(node, share, inner),
                batch,
                is_leaf=lambda node: node is not batch,
                path=path,
            )
        if (dimension := self.dimensions[path]) is None:
            return batch
        part = batch[(slice(None),) * dimension + (share.span,)] if dimension else batch[share.span]
        return part.contiguous() if dimension and isinstance(part, Tensor) else part


def learn_form(two: Any, three: Any) -> Form:
    """From batches that hold the same sample two times and three times."""
    dimensions: dict[Path, int | None] = {}

    def learn(small: Any, large: Any, path: Path) -> bool:
        if _is_array(small) and _is_array(large) and small.ndim == large.ndim:
            differing = [i for i in range(small.ndim) if small.shape[i] != large.shape[i]]
            dimensions[path] = differing[0] if differing else None
            return (
                [(small.shape[i], large.shape[i]) for i in differing] == [(2, 3)] if differing else same(small, large)
            )
        if type(small) in (list, tuple) and type(large) is type(small) and (len(small), len(large)) == (2, 3):
            dimensions[path] = 0
            return True
        ours, theirs = children(small), children(large)
        if ours is None or theirs is None:
            dimensions[path] = None
            return isinstance(small, int | float | str | None) and small == large
        return ours.keys() == theirs.keys() and all(learn(ours[key], theirs[key], (*path, key)) for key in ours)

    return LearnedForm(dimensions) if learn(two, three, ()) else Indivisible()


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)
