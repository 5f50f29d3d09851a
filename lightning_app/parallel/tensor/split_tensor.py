"""An activation that reports its whole shape, and holds only this rank's heads, columns or part of the sequence.

So a model's own ``view(B, T, heads, size)`` works. An operation that ``split_rules`` does not know gets the gathered
tensor, which costs time and never changes a result. To autograd it is an ordinary tensor of the part's shape, which
makes it cheaper than a DTensor. That also has no rule for the CPU's fused attention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel.operations import VIEWS, name_of_operation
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
_PROPERTIES_WITH_VALUES = {*VIEWS, "data__get__", "grad__get__", "__cuda_array_interface____get__"}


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
    _gathered: tuple[Tensor, int, int] | None = None

    @classmethod
    def of(cls, part: Tensor, axis: Axis, at: int, total: int, origin: str) -> Tensor:
        """Turns ``part`` itself into one."""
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
        """An ordinary tensor. What is written to it reaches this one."""
        with without_subclasses(), torch.enable_grad():
            self.catch_up()
            if self._gathered is None:
                if not self.axis.mode.keeps_split:  # Outside the layers, the user's code may run on one rank.
                    self.axis.group.all_gather_checked(f"using all of the output of {self.origin}, which is split")
                whole = self.axis.gather(self, self.at, self.total)
                self._gathered = whole, write_count(whole), write_count(self)
            return self._gathered[0]

    def as_subclass(self, cls: Any) -> Any:
        """torch does not pass this method to ``__torch_function__``."""
        return self.whole().as_subclass(cls)

    def catch_up(self) -> None:
        """After a write to the part or to the gathered tensor."""
        if self._gathered is not None:
            whole, whole_writes, own_writes = self._gathered
            if write_count(whole) != whole_writes:
                self.copy_(self.axis.scatter(whole, self.at))
                self._gathered = whole, write_count(whole), write_count(self)
            elif write_count(self) != own_writes:
                self._gathered = None

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        with without_subclasses():
            if is_in_backward_kernel():  # Autograd has saved this rank's part.
                return func(*args, **kwargs)
            if answer := _OF_THE_SHAPE.get(name):
                return answer(args[0].whole_shape(), *args[1:], **kwargs)
            is_property = name.endswith("__get__") and name not in _PROPERTIES_WITH_VALUES
            if is_property or name in _WITHOUT_VALUES or (name == "register_hook" and _is_fsdps(args[1])):
                return func(*args, **kwargs)
            parts = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            for part in parts:
                if part.requires_grad and name not in ("view_as", "detach") and is_in_autograd_function():
                    raise UserError(
                        f"An autograd function has got a part of the output of {part.origin}, which is split. Call it "
                        "as TheFunction.apply(...), and not under a name that was bound before the run."
                    )
                part.catch_up()
            call = split_rules.Call(func, name.strip("_"), args, kwargs, parts[0], [])
            rule = (
                split_rules.RULES.get(call.name) if all(kind in (cls, Tensor, nn.Parameter) for kind in types) else None
            )
            if rule and (result := rule(call)) is not None:
                return result
            if (gathers := parts[0].axis.gathers) is not None:
                gathers += [Gather(part.origin, call.name, next(iter(call.heads), None)) for part in parts]
            args, kwargs = map_instances(cls, cls.whole, (args, kwargs))
        result = func(*args, **kwargs)
        with without_subclasses():
            for part in parts:
                part.catch_up()
        return result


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
