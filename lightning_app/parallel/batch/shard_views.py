"""The views and copies of a ``BatchShard`` that stay divided, with the operators that their backward passes use.

A rule gets the operator, its arguments, a function that gives this rank's rows of a tensor, and each rank's number of
rows. It returns the result's rows and their numbers, or None if it does not apply.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Counts = tuple[int, ...]
Own = Callable[[Tensor], Tensor]
Found = tuple[Tensor, Counts] | None

NEW = frozenset(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full"))
"""These take only the type and the device from their tensor."""


def _within_rows(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    return func(own(args[0]), *args[1:], **kwargs), counts


def _copy(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    keeps_form = kwargs.get("memory_format") in (None, torch.contiguous_format, torch.preserve_format)
    stays = (args[0].is_cpu or (kwargs.get("device") or args[0].device) == args[0].device) and not kwargs.get(
        "pin_memory"
    )
    return _within_rows(func, args, kwargs, own, counts) if keeps_form and stays else None


def _along(*positions: int, added: int = 0) -> Callable[..., Found]:
    """For an operator whose arguments at ``positions`` are dimensions, of a result with ``added`` more of them."""

    def rule(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
        spares_rows = len(args) > max(positions) and all(args[at] % (args[0].ndim + added) for at in positions)
        return _within_rows(func, args, kwargs, own, counts) if spares_rows else None

    return rule


def _slice(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    given: list[Any] = [None, 0, None, None, 1]
    given[: len(args)] = args
    tensor, dimension, start, stop, step = given
    if dimension % tensor.ndim:
        return _within_rows(func, args, kwargs, own, counts)
    return (own(tensor), counts) if len(range(len(tensor))[start:stop:step]) == len(tensor) else None


def _permute(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    return None if args[1][0] % args[0].ndim else _within_rows(func, args, kwargs, own, counts)


def _view(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    """Such as (B, T, V) to (B * T, V) and back. No new row may lie on two ranks."""
    tensor, shape = args[0], torch.empty(args[0].shape, device="meta").view(args[1]).shape
    if not (shape and tensor.numel()) or any(count * shape[0] % len(tensor) for count in counts):
        return None
    return own(tensor).reshape(-1, *shape[1:]), tuple(count * shape[0] // len(tensor) for count in counts)


def _backward_of_part(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    gradient, sizes, dimension, *rest = args
    if not dimension % len(sizes):
        return (own(gradient), counts) if tuple(sizes) == gradient.shape else None
    rows = own(gradient)
    return func(rows, [len(rows), *sizes[1:]], dimension, *rest), counts


def _add(func: Any, args: Any, kwargs: dict[str, Any], own: Own, counts: Counts) -> Found:
    """Autograd adds up the gradients of a tensor that was used twice."""
    if not all(isinstance(tensor, Tensor) and tensor.shape == args[0].shape for tensor in args):
        return None
    return func(*map(own, args), **kwargs), counts


RULES: dict[str, Callable[..., Found]] = {
    **dict.fromkeys(("detach.default", "alias.default"), _within_rows),
    **dict.fromkeys(("clone.default", "_to_copy.default"), _copy),
    **dict.fromkeys(("view.default", "_unsafe_view.default"), _view),
    **dict.fromkeys(("select.int", "squeeze.dim"), _along(1)),
    **dict.fromkeys(("slice_backward.default", "select_backward.default"), _backward_of_part),
    "unsqueeze.default": _along(1, added=1),
    "transpose.int": _along(1, 2),
    "slice.Tensor": _slice,
    "permute.default": _permute,
    "add.Tensor": _add,
}
