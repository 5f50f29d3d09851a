"""Blocking loggers and iterators during a trial run of a step, since their use cannot be undone."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lightning_app.parallel.patches import Patches


class ReadsStream(Exception):
    def __init__(self, path: str) -> None:
        super().__init__(f"it reads the iterator {path}")


class BlockedStream:
    """Takes the place of an iterator."""

    def __init__(self, stream: Iterator[Any], path: str) -> None:
        self.stream, self.path = stream, path

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise ReadsStream(self.path)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("stream"), name)


def unblocked(value: Any) -> Any:
    return value.stream if type(value) is BlockedStream else value


class _Muted:
    """Takes the place of a logger, or with no ``logger`` of its experiment, and only notes the calls."""

    def __init__(self, logger: Any, calls: list[Any]) -> None:
        self._logger, self._calls = logger, calls

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _Muted if self._logger is None else type(self._logger)

    def __getattr__(self, name: str) -> Any:
        if self._logger is None or name == "experiment":
            return _Muted(None, self._calls)
        value = getattr(self._logger, name)
        return self if callable(value) and name.startswith("log") else value

    def __getitem__(self, key: Any) -> "_Muted":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._calls.append((args, kwargs))


def mute_loggers(module: nn.Module, patches: Patches) -> list[Any]:
    """Returns a list that gets the arguments of each direct call of a logger, until ``patches`` are undone."""
    calls: list[Any] = []
    with suppress(RuntimeError):  # It has no Trainer.
        if isinstance(module, LightningModule) and (loggers := module.trainer.loggers):
            patches.on_undo(partial(setattr, module.trainer, "loggers", loggers))
            module.trainer.loggers = [_Muted(logger, calls) for logger in loggers]  # type: ignore[misc]
    return calls
