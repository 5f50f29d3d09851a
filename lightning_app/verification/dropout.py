"""Turning dropout off, since each layout draws masks of its own."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batch.trials import dropout_rates
from lightning_app.parallel.operations import without_dropout


def zero_dropout_rates(module: nn.Module) -> None:
    for layer, name in list(dropout_rates(module)):
        setattr(layer, name, 0.0)


class NoDropout(TorchFunctionMode):
    """While it is entered, dropout that is called as a function, with a rate written into the code, does nothing."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return without_dropout(function)(*args, **kwargs or {})
