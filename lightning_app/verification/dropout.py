"""Turning dropout off, since each layout draws masks of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batch.trials import dropout_rates

_FUNCTIONS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout}


def zero_dropout_rates(module: nn.Module) -> None:
    for layer, name in list(dropout_rates(module)):
        setattr(layer, name, 0.0)


class NoDropout(TorchFunctionMode):
    """While it is entered, dropout that is called as a function, with a rate written into the code, does nothing."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FUNCTIONS:
            return args[0] if args else kwargs["input"]
        if function is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)
