"""Loaders with ``state_dict`` and ``load_state_dict``, which find their own way back to where they stopped."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lightning_app.parallel.batch.seeds import remember_random_state


def is_stateful(loader: Any) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


class LoaderState:
    """The state of ``loader`` after the last batch that was trained on.

    Args:
        loader: The user's loader.
        fetches_ahead: Whether the loop holds one more batch than it has used, as it does if it knows no length.
    """

    def __init__(self, loader: Any, fetches_ahead: Callable[[], bool]) -> None:
        self.loader, self.fetches_ahead = loader, fetches_ahead
        self.stored: list[Any] = []
        """A checkpoint's state, until a batch has been used. The loop may begin several passes before that."""
        self._before_fetch: list[Any] = []

    def current(self) -> Any:
        return (self.stored or self._before_fetch or [self.loader.state_dict()])[0]

    def batches(self, source: Iterable[Any], resumes: bool, is_new_epoch: bool) -> Iterator[Any]:
        """A pass over ``source``, which runs the loader."""
        batches = self._resume(source, is_new_epoch) if resumes else iter(source)
        for batch in batches:
            yield batch
            if self.fetches_ahead():
                self._before_fetch = [copy.deepcopy(self.loader.state_dict())]

    def _resume(self, source: Iterable[Any], is_new_epoch: bool) -> Iterator[Any]:
        restore_random_state = remember_random_state()
        self.loader.load_state_dict(copy.deepcopy(self.stored[0]))
        if is_new_epoch:
            iter(source)  # The pass that the state belongs to, which the stopped run had left.
            restore_random_state()
        if first := list(islice(rest := iter(source), 1)):
            return chain(first, rest)
        restore_random_state()  # The state was that of a pass's end.
        return iter(source)
