"""A parameter whose values are on another stage. It stays in the module and the optimizer, and raises if it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_app.errors import UserError
from lightning_app.parallel.operations import VIEWS, name_of_operation
from lightning_app.parallel.trees import map_instances, tensors_in

_OF_THE_SHAPE = {"shape__get__", "ndim__get__", "size", "dim", "ndimension", "__len__"}
_OF_THE_SHAPE |= {f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")}
_COUNTS = {"numel", "nelement", "nbytes__get__"}
_WITHOUT_VALUES = {
    "__hash__",
    "__repr__",
    "__dir__",
    "element_size",
    "is_floating_point",
    "is_complex",
    "is_contiguous",
}
_WITHOUT_VALUES |= {"requires_grad_", "requires_grad__set__", "register_hook", "register_post_accumulate_grad_hook"}
_WITHOUT_VALUES |= {"untyped_storage", "data_ptr", "stride", "is_inference", "is_pinned", "retain_grad"}
_WITHOUT_VALUES |= {f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "tensor")}
_GRADIENT = {"grad__get__", "grad__set__"}

REMEDY = (
    "To use it here, let all ranks enter `with trainer.strategy.whole_model():` first. After a run that has failed, "
    "load its checkpoint instead."
)


class RemoteWeightError(UserError):
    """A weight of another stage was used."""


class View(Enum):
    """What code sees of such a parameter."""

    GUARDED = auto()
    """Its shape. ``numel`` says what this rank holds, which is nothing, and any use of its values raises."""
    PLANNED = auto()
    """The same, but ``numel`` is that of the whole weight. For code that counts parameters before a run begins."""
    ZEROS = auto()
    """Zeros. A stage also runs the step's code for earlier stages, whose results it does not use."""
    EMPTY = auto()
    """The empty tensor that it really is."""


class _Form(NamedTuple):
    name: str
    kind: type[Tensor]
    like: Tensor
    """Its shape and strides, on the meta device."""


_view = ContextVar("view", default=View.GUARDED)
_forms = WeakIdKeyDictionary()


@contextmanager
def seen_as(view: View) -> Iterator[None]:
    token = _view.set(view)
    try:
        yield
    finally:
        _view.reset(token)


def current_view() -> View:
    return _view.get()


def needs_values(operation: str) -> bool:
    """Whether an operation reads or writes a weight or its gradient, and does not just ask about its form."""
    if operation.endswith("__get__"):
        return operation in VIEWS or operation in ("data__get__", "grad__get__")
    return not (operation in _OF_THE_SHAPE or operation in _COUNTS or operation in _WITHOUT_VALUES)


class RemoteParameter(nn.Parameter):
    """The class that the user's parameter object has while it is empty."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # A copy has values of its own.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, view, kwargs = name_of_operation(func), _view.get(), kwargs or {}
        if view is not View.EMPTY and name not in _GRADIENT:
            if needs_values(name) and view is not View.ZEROS:
                raise _not_here(next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls)))
            if needs_values(name) or name in _OF_THE_SHAPE or (name in _COUNTS and view is not View.GUARDED):
                args, kwargs = map_instances(cls, _zeros, (args, kwargs))
        return nn.Parameter.__torch_function__(func, (), args, kwargs)


def send_away(name: str, tensor: Tensor, device: torch.device, shape: torch.Size | None = None) -> None:
    """Free the memory of a parameter or gradient on this rank. ``shape`` is for one that never had its values."""
    like = torch.empty_like(tensor, device="meta") if shape is None else tensor.new_empty(shape, device="meta")
    _forms[tensor] = _Form(name, type(tensor), like)
    tensor.data = torch.empty(0, dtype=tensor.dtype, device=device)
    tensor.__class__ = RemoteParameter


def bring_back(tensor: Tensor, device: torch.device) -> None:
    """Make it an ordinary tensor again, with memory that has yet to be filled."""
    form = _forms.pop(tensor)
    tensor.__class__ = form.kind
    tensor.data = torch.empty_like(form.like, device=device)


def _zeros(parameter: Tensor) -> Tensor:
    return parameter.new_zeros(()).expand(_forms[parameter].like.shape)


def _not_here(parameter: Tensor) -> UserError:
    return RemoteWeightError(f"{_forms[parameter].name} is on another stage of the pipeline. {REMEDY}")
