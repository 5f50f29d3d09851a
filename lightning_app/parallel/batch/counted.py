"""Cross-entropy, whose mean is over the targets that count and not over the samples."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.torch_internals import innermost_mode


class CountedLoss(NamedTuple):
    """One call of ``cross_entropy`` or ``nll_loss`` that takes a mean over class indices."""

    target: Tensor
    weight: Tensor | None
    ignored: int
    compute: Callable[..., Tensor]

    def counted(self) -> Tensor:
        """What the mean divides by. It stays on the device, so that nothing waits for it."""
        counted = self.target != self.ignored
        terms = counted if self.weight is None else self.weight[self.target.long() * counted] * counted
        return terms.detach().sum(dtype=torch.float64)

    def as_usual(self) -> Tensor:
        return self.compute()

    def over(self, divisor: Tensor) -> Tensor:
        """The sum of the targets' losses, divided by ``divisor``. In float16 that sum alone could overflow."""
        terms = self.compute(reduction="none")
        return (terms.sum(dtype=torch.float64) / divisor).to(terms.dtype)


def counted_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> CountedLoss | None:
    """torch hands these two functions to a mode with all options as keywords."""
    if (func is not F.cross_entropy and func is not F.nll_loss) or args[0].ndim < 2 or args[1].is_floating_point():
        return None
    if (kwargs["reduction"], kwargs["size_average"], kwargs["reduce"]) != ("mean", None, None):
        return None
    return CountedLoss(args[1], kwargs["weight"], kwargs["ignore_index"], lambda **new: func(*args, **kwargs | new))


class OnCountedLoss(TorchFunctionMode):
    """Hands each such call to ``replace``, wherever the step or its networks make it."""

    def __init__(self, replace: Callable[[CountedLoss], Tensor]) -> None:
        super().__init__()
        self.replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is F.cross_entropy or func is F.nll_loss) and (loss := counted_loss(func, args, kwargs)):
            return self.replace(loss)
        return func(*args, **kwargs) if kwargs else func(*args)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """torch's TransformerEncoder takes another path under any mode, with other values at padded positions."""
        if innermost_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()


def call_site() -> Hashable:
    """The line outside torch and this package's core from which the running operation was called."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "lightning_app.parallel.")):
        frame = frame.f_back
    return (frame.f_code.co_name, frame.f_lineno) if frame else None
