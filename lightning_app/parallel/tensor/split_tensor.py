"""An activation that reports its whole shape, and holds only this rank's heads, columns or part of the sequence.

So a model's own ``view(B, T, heads, size)`` works. An operation that ``split_rules`` does not know gets the gathered
tensor, which costs time and never changes a result. To autograd it is an ordinary tensor of the part's shape, which
makes it cheaper than a DTensor. That also has no rule for the CPU's fused attention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from lightning_app.errors import UserError
from lightning_app.parallel.operations import VIEWS, is_in_place, name_of_operation
from lightning_app.parallel.packing import PartOfTensor
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.tensor import split_rules
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.parallel.torch_internals import (
    is_in_autograd_function,
    is_in_backward_kernel,
    never_compiled,
    without_subclasses,
    write_count,
)
from lightning_app.parallel.trees import map_instances, tensors_in

_OF_THE_SHAPE: dict[str, Callable[..., Any]] = {
    "shape__get__": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],  # type: ignore[misc]
    "numel": torch.Size.numel,
    "nelement": torch.Size.numel,
    "__len__": lambda shape: shape[0],
}
_WITHOUT_VALUES = {"dim", "ndimension", "stride", "element_size", "is_contiguous", "is_floating_point", "is_complex"}
_WITHOUT_VALUES |= {
    "is_inference",
    "__hash__",
    *(f"new_{kind}" for kind in ("empty", "zeros", "ones", "full", "tensor")),
}
_PROPERTIES_WITH_VALUES = {*VIEWS, "grad__get__", "__cuda_array_interface____get__"}


class Gather(NamedTuple):
    """Why a tensor was gathered."""

    origin: str
    operation: str
    heads: int | None
    """Their number, if the ranks could not divide them."""


class SplitTensor(PartOfTensor):
    """Under ``without_subclasses`` it is this rank's part.

    Attributes:
        at: The dimension that is split, counted from the end.
        total: Its whole length.
        origin: The name of the layer that it comes from.
    """

    axis: Axis
    at: int
    total: int
    origin: str
    _gathered: tuple[Tensor, int] | None = None  # With its count of writes.
    _view_of: "tuple[SplitTensor, Callable[[Tensor], Tensor]] | None" = None

    @classmethod
    def of(cls, part: Tensor, axis: Axis, at: int, total: int, origin: str) -> Tensor:
        """Turns ``part`` itself into one. torch counts no writes to an inference tensor, so that is gathered."""
        if part.is_inference():
            return axis.gather(part, at, total)
        part.__class__ = cls
        vars(part).update(axis=axis, at=at, total=total, origin=origin)
        return part

    def like(self, part: Tensor, at: int | None = None, total: int | None = None) -> Tensor:
        return self.of(part, self.axis, at or self.at, total or self.total, self.origin)

    def whole_shape(self) -> torch.Size:
        sizes = list(self.shape)
        sizes[self.at] = self.total
        return torch.Size(sizes)

    def whole(self) -> Tensor:
        """An ordinary tensor. Once that has been written to, it takes the place of the part, in all views too."""
        with without_subclasses(), torch.inference_mode(False), torch.enable_grad():
            if self._view_of:
                return self._view_of[1](self._view_of[0].whole())
            if self._gathered is None:
                whole = self._gather(self)
                self._gathered = whole, write_count(whole)
            return self._gathered[0]

    def as_subclass(self, cls: Any) -> Any:
        """torch does not pass this method to ``__torch_function__``."""
        return self.whole().as_subclass(cls)

    def is_outdated(self, by_a_write: bool = False) -> bool:
        """Whether only the gathered tensor has its values, now or after a write."""
        if self._view_of:
            return self._view_of[0].is_outdated(by_a_write)
        return self._gathered is not None and (by_a_write or write_count(self._gathered[0]) != self._gathered[1])

    def _gather(self, part: Tensor) -> Tensor:
        if not self.axis.mode.keeps_split:  # Outside the layers, the user's code may run on one rank.
            self.axis.group.all_gather_checked(f"using all of the output of {self.origin}, which is split")
        return self.axis.gather(part, self.at, self.total)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        if name == "data__get__":  # Unlike that, this shares the count of writes.
            return args[0].detach()
        if name == "grad":
            return cls._differentiate(func, *args, **kwargs)
        with without_subclasses():
            if is_in_backward_kernel():  # Autograd has saved this rank's part.
                return func(*args, **kwargs)
            if answer := _OF_THE_SHAPE.get(name):
                return answer(args[0].whole_shape(), *args[1:], **kwargs)
            is_property = name.endswith("__get__") and name not in _PROPERTIES_WITH_VALUES
            if is_property or name in _WITHOUT_VALUES or (name == "register_hook" and _is_fsdps(args[1])):
                return func(*args, **kwargs)
            parts = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            first, writes = parts[0], is_in_place(name, kwargs)
            needs_gradient = name not in ("view_as", "detach") and any(part.requires_grad for part in parts)
            if needs_gradient and is_in_autograd_function() and first.axis.gathers is None:
                raise UserError(
                    f"An autograd function has got a part of the output of {first.origin}, which is split. Call it "
                    "as TheFunction.apply(...), and not under a name that was bound before the run."
                )
            call = split_rules.Call(func, name.strip("_"), args, kwargs, first, [])
            is_current = not any(part.is_outdated(writes and part is args[0]) for part in parts)
            if is_current and all(kind in (cls, Tensor, nn.Parameter) for kind in types):
                if name in ("register_hook", "retain_grad", "grad__get__"):
                    return first._on_gradient(func, *args[1:])
                if (rule := split_rules.RULES.get(call.name)) and (result := rule(call)) is not None:
                    return first._note_views(result, call) if call.name in split_rules.MAY_RETURN_VIEWS else result
            if (gathers := first.axis.gathers) is not None:
                gathers += [Gather(part.origin, call.name, next(iter(call.heads), None)) for part in parts]
            args, kwargs = map_instances(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    def _note_views(self, result: Any, call: split_rules.Call) -> Any:
        func, (_, *rest), kwargs = call.func, call.args, call.kwargs

        def view(number: int, base: Tensor) -> Tensor:
            return tensors_in(func(base, *rest, **kwargs))[number]

        for number, one in enumerate(tensors_in(result)):
            if isinstance(one, SplitTensor) and one is not self and one.untyped_storage() is self.untyped_storage():
                one._view_of = self, partial(view, number)
        return result

    def _on_gradient(self, func: Any, hook: Callable[[Tensor], Tensor | None] | None = None) -> Any:
        """All gradients pass through the part, and the user's code gets them whole."""
        axis, at, total = self.axis, self.at, self.total
        self._view_of = None
        if axis.gathers is not None:
            axis.gathers.append(Gather(self.origin, "its gradient", None))
        if hook is None:
            return None if (gradient := func(self)) is None else self._gather(gradient)

        def on_part(gradient: Tensor) -> Tensor | None:
            changed = hook(axis.gather(gradient, at, total))
            return None if changed is None else axis.scatter(changed, at)

        return func(self, on_part)

    @classmethod
    def _differentiate(cls, func: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """``torch.autograd.grad``."""
        inputs = [current(one) for one in inputs]
        with without_subclasses():
            edges = [get_gradient_edge(one) if isinstance(one, cls) else one for one in inputs]
        gradients = func(whole(outputs), edges, *whole(args), **whole(kwargs))
        pairs = zip(inputs, gradients, strict=True)
        return tuple(one._gather(own) if isinstance(one, cls) and own is not None else own for one, own in pairs)


def current(tensor: Any) -> Any:
    """``tensor``, or the gathered one if that has taken its place."""
    return tensor.whole() if isinstance(tensor, SplitTensor) and tensor.is_outdated() else tensor


def whole(nested: Any) -> Any:
    """``nested`` with ordinary tensors."""
    is_split = any(isinstance(tensor, SplitTensor) for tensor in tensors_in(nested))
    return map_instances(SplitTensor, SplitTensor.whole, nested) if is_split else nested


def gather_for_autograd_functions(patches: Patches) -> None:
    """torch does not tell a subclass of such a call, and the function's backward pass would get a part."""
    original = vars(torch.autograd.Function)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        if SplitTensor in map(type, args) and not _is_fsdps(cls):
            args = whole(args)
        return original.__get__(None, cls)(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)
    patches.on_undo(lambda: setattr(torch.autograd.Function, "apply", original))


def _is_fsdps(code: Any) -> bool:
    """FSDP and recomputation only pass a tensor on, or note when its gradient comes."""
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.startswith("torch.distributed.") or getattr(code, "__name__", "") == "_NoopSaveInputs"
