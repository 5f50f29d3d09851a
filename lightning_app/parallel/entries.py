"""Calls of ``self.log`` as values, which can be held back and merged before Lightning sees them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_app.parallel.patches import Patches

_POSITIONAL = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")


class Entry(NamedTuple):
    """One call of ``self.log``."""

    name: str
    value: Any
    options: dict[str, Any]
    is_weighed: bool = False
    """Whether the value is scaled for its number of targets already, so ``batch_size`` must not weigh it."""


class LoggedMetric(NamedTuple):
    """A logged torchmetric as it was after one microbatch."""

    attribute: str
    step_value: Any


def entry_of(name: str, value: Any, *args: Any, **options: Any) -> Entry:
    """Takes the arguments of ``self.log``. A tensor is copied, since the step may go on to change it."""
    value = value.detach().clone() if isinstance(value, Tensor) else value
    return Entry(name, value, {**dict(zip(_POSITIONAL, args, strict=False)), **options})


def divert_log(module: nn.Module, receive: Callable[[Entry], None], patches: Patches) -> None:
    """Send the module's ``log`` and ``log_dict`` to ``receive``."""
    patches.set(module, "log", lambda *args, **options: receive(entry_of(*args, **options)))
