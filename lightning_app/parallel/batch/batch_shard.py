"""A tensor that has the whole batch's shape, and holds only this rank's samples.

An operation takes the first of three ways that serves it:

1. ``shard_rules`` computes it on the rows, above autograd, so that its backward pass needs no more memory either.
2. ``shard_views`` makes a view or a copy of the rows, below autograd, which thus knows what shares memory.
3. The rows are gathered, also below autograd, and stay so. Writes, hooks and custom functions then work as ever.

So a missing rule costs memory and never changes a result. Every rank has the true gradient of an undivided tensor, and
its own rows of the true gradient of a divided one.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_app.errors import UserError
from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch import shard_rules, shard_views
from lightning_app.parallel.batch.rows import Order, Rows, ShardScope, in_order, key_of, order_of, own_rows
from lightning_app.parallel.operations import name_of_operation
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import map_instances, map_tensors, tensors_in

# These hand the memory to Python or to another library, or torch refuses them for a subclass.
_NEED_A_PLAIN_TENSOR = {"cpu", "numpy", "tolist", "data_ptr", "untyped_storage", "storage", "apply_"}
_NEED_A_PLAIN_TENSOR |= {"__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_NEED_A_PLAIN_TENSOR |= {"share_memory_", "is_shared", "__cuda_array_interface____get__"}


class BatchShard(Tensor):
    rows: Rows
    has_own_layout: bool
    """False once an operation such as ``squeeze_`` has changed its shape in place."""

    def __new__(cls, rows: Rows, like: Tensor) -> Self:
        """``like`` has the whole's sizes and strides. They are the same on all ranks."""
        self = torch_internals.without_storage(cls, like, rows.device)
        self.rows, self.has_own_layout = rows, True
        if "__setattr__" not in vars(Tensor):  # For good, since such a tensor can outlive its run.
            Tensor.__setattr__ = _set_attribute  # type: ignore[assignment]
        return self

    @property
    def is_divided(self) -> bool:
        """Whether operations work on the rows. That is alike before and after a gather, for recomputation's sake."""
        return self.has_own_layout and self.rows.is_active

    def plain(self) -> Tensor:
        """An ordinary tensor that shares the gathered memory and the gradient."""
        with torch_internals.without_subclasses():
            return self.as_strided(self.shape, self.stride(), self.storage_offset())

    def as_subclass(self, cls: Any) -> Any:
        """torch does not pass this method to ``__torch_function__``."""
        return self.plain().as_subclass(cls)

    def replace_values(self, values: Tensor) -> None:
        """What ``self.data = values`` does, but as a copy."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise UserError(
                "The .data of a large output cannot get another shape, type or device, since it is divided among the "
                "ranks. Use the new tensor in its place."
            )
        memory = _memory_for(self, self.device).copy_(values.detach())
        self.rows, self.has_own_layout = copy.copy(self.rows), False  # Its views keep the earlier values.
        self.rows.replace(memory)

    @classmethod
    @torch_internals.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        if name in _NEED_A_PLAIN_TENSOR or not all(kind in (cls, Tensor, nn.Parameter) for kind in types):
            args, kwargs = map_instances(cls, cls.plain, (args, kwargs))
            if not any(isinstance(tensor, cls) for tensor in tensors_in((args, kwargs))):
                return func(*args, **kwargs)
        with torch_internals.without_subclasses():
            if name == "data__set__":
                return args[0].replace_values(args[1])
            if name == "retain_grad" and args[0].requires_grad:  # One rank alone may read that gradient.
                args[0].register_hook(plain)
            if shards := [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]:
                first = shards[0].rows
                first.scope.operation = name.strip("_")
                are_alike = all(one.is_divided and one.rows.counts == first.counts for one in shards)
                are_alike &= not torch_internals.is_in_transform()
                if are_alike and (rule := shard_rules.RULES.get(name.removeprefix("__").removesuffix("__"))):
                    ranks = BatchCollectives(first.scope, first.counts, key_of(name, *(one.rows.key for one in shards)))
                    if (result := rule(shard_rules.Call(func, args, kwargs, shards, ranks))) is not None:
                        return result
            if name not in ("backward", "grad"):
                return func(*args, **kwargs)
            with Patches() as patches:  # Hooks and recomputation run inside, and are to get the rules again.
                patches.wrap(torch.autograd, torch_internals.RUN_BACKWARD, torch_internals.call_with_subclasses)
                return func(*args, **kwargs)

    @classmethod
    @torch_internals.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        with torch_internals.without_subclasses():
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # Autograd has, unless it is off.
                return result
            if func.overloadpacket.__name__ in shard_views.NEW and isinstance(first, cls):
                return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
            shards = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            if all(one.is_divided for one in shards) and (result := _below_autograd(func, args, kwargs, shards)):
                return result[0]
            whole_args, whole_kwargs = map_instances(cls, _gathered, (args, kwargs))
            if torch.Tag.inplace_view in func.tags and isinstance(first, cls):
                first.has_own_layout = False
                with torch_internals.without_dispatch_modes():
                    return func(first, *whole_args[1:], **whole_kwargs)
            return func(*whole_args, **whole_kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.plain() if isinstance(tensor, BatchShard) else tensor


def _set_attribute(tensor: Tensor, name: str, value: Any) -> None:
    """torch does not tell a subclass of ``other.data = shard``, and would give ``other`` memory that does not exist."""
    super(Tensor, tensor).__setattr__(name, plain(value) if name == "data" else value)


def _gathered(shard: BatchShard) -> Tensor:
    whole = shard.rows.whole()
    return whole if shard.has_own_layout else whole.as_strided(shard.shape, shard.stride(), shard.storage_offset())


def _below_autograd(func: Any, args: Any, kwargs: dict[str, Any], shards: list[BatchShard]) -> tuple[Tensor] | None:
    first, rule = shards[0], shard_views.RULES.get(str(func).removeprefix("aten."))
    rows = first.rows
    if rule is None or any((one.shape, one.rows.counts) != (first.shape, rows.counts) for one in shards):
        return None

    def own(tensor: Tensor) -> Tensor:
        return (
            tensor.rows.local() if isinstance(tensor, BatchShard) else own_rows(tensor, rows.counts, rows.scope.group)
        )

    if (found := rule(func, args, kwargs, own, rows.counts)) is None:
        return None
    (local, counts), key = found, key_of(str(func), *(one.rows.key for one in shards))
    if not (func.is_view or func.overloadpacket.__name__ == "_unsafe_view"):
        keeps_order = kwargs.get("memory_format") != torch.contiguous_format and local.shape[1:] == first.shape[1:]
        return (_wrap(rows.scope, counts, key, local, order_of(first) if keeps_order else None),)
    view = partial(_view, func, args[1:], kwargs)
    with torch.inference_mode(first.is_inference()):  # A view of an ordinary tensor is one too.
        like = view(_memory_for(first, torch.device("meta")))
        return (BatchShard(Rows(local, counts, rows.scope, key, (rows, view)), like),)


def _view(func: Any, rest: Any, kwargs: dict[str, Any], whole: Tensor) -> Tensor:
    return func(whole, *rest, **kwargs)


def _memory_for(tensor: Tensor, device: torch.device) -> Tensor:
    """An empty tensor with the same sizes, strides and offset."""
    extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = torch.empty(tensor.storage_offset() + extent, dtype=tensor.dtype, device=device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _wrap(scope: ShardScope, counts: tuple[int, ...], key: int, local: Tensor, order: Order) -> BatchShard:
    rows = Rows(local.detach(), counts, scope, key, order=order)
    return BatchShard(
        rows, torch.empty_permuted(rows.shape, order or [*range(local.ndim)], dtype=local.dtype, device="meta")
    )


class _Linear(torch.autograd.Function):
    """A linear map with its transpose. The backward pass is the same with the two swapped, so it has a gradient too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Callable[..., Tensor], transposed: Callable[..., Tensor]) -> Tensor:
        ctx.maps = transposed, apply
        ctx.save_for_backward(torch.empty(0))  # So that all ranks recompute alike under activation checkpointing.
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.saved_tensors  # noqa: B018
        return _Linear.apply(gradient, *ctx.maps), None, None


def with_scaled_gradient(tensor: Tensor, factor: float) -> Tensor:
    """Only the first derivative is scaled. So a gradient of a gradient is larger by the same factor, not its square."""
    is_needed = factor != 1 and tensor.requires_grad
    return _Linear.apply(tensor, Tensor.detach, partial(torch.mul, other=factor)) if is_needed else tensor


class BatchCollectives:
    """The differentiable ways between tensors of the whole batch and the ranks' own rows."""

    def __init__(self, scope: ShardScope, counts: tuple[int, ...], key: int, order: Order = None) -> None:
        self.scope, self.group, self.counts, self.key, self.order = scope, scope.group, counts, key, order

    def rows_of(self, tensor: Tensor) -> Tensor:
        self.scope.communicates_in_backward |= tensor.requires_grad
        if isinstance(tensor, BatchShard):
            return _Linear.apply(tensor, self._take, self._wrap)
        return _Linear.apply(tensor, self._take, self._gather) if tensor.requires_grad else self._take(tensor)

    def shared(self, tensor: Tensor) -> Tensor:
        """For a tensor that serves all rows, such as a weight."""
        self.scope.communicates_in_backward |= tensor.requires_grad
        return _Linear.apply(tensor, Tensor.detach, self._add_up_in_order) if tensor.requires_grad else tensor

    def joined(self, local: Any, counts: tuple[int, ...] | None = None, like: Tensor | None = None) -> Any:
        """The tensors of which ``local`` has this rank's rows, in the order of ``like``. Small ones are gathered."""
        numbers, order = count(), None if like is None else order_of(like)

        def join(tensor: Tensor) -> Tensor:
            ranks = BatchCollectives(self.scope, counts or self.counts, key_of(self.key, next(numbers)), order)
            return _Linear.apply(tensor, ranks._wrap if ranks._is_large(tensor) else ranks._gather, ranks._take)

        return map_tensors(join, local)

    def sum(self, local: Tensor) -> Tensor:
        self.scope.agree(self.key, sum(self.counts))
        return _Linear.apply(local, self._add_up, Tensor.detach)

    def from_call(self, local: Tensor, stays_divided: bool) -> Tensor:
        """For the output of a call, at whose end the ranks have just synchronised."""
        return _Linear.apply(local, self._wrap if stays_divided else self._concatenate, self._take)

    def from_loader(self, local: Tensor) -> Tensor:
        return self._wrap(local) if self._is_large(local) else self._concatenate(local)

    def _is_large(self, local: Tensor) -> bool:
        return sum(self.counts) * local.shape[1:].numel() >= self.scope.smallest

    def _take(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, BatchShard) and tensor.has_own_layout and tensor.rows.counts == self.counts:
            return tensor.rows.local().detach()
        return own_rows(plain(tensor), self.counts, self.group).detach()

    def _wrap(self, local: Tensor) -> Tensor:
        return _wrap(self.scope, self.counts, self.key, local, self.order)

    def _gather(self, local: Tensor) -> Tensor:
        self.scope.agree(self.key, sum(self.counts))
        return self._concatenate(local)

    def _concatenate(self, local: Tensor) -> Tensor:
        return in_order(self.group.concatenate(local, self.counts), self.order)

    def _add_up_in_order(self, gradient: Tensor) -> Tensor:
        """A backward method may rely on the order in memory that it gets in one process, as torch's all_gather does."""
        return in_order(self._add_up(gradient), order_of(gradient) if 0 not in gradient.stride() else None)

    def _add_up(self, local: Tensor) -> Tensor:
        return self.group.all_reduce(local.clone(memory_format=torch.contiguous_format))
