"""Letting the user's code read and write sharded weights as if they were whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.overrides import TorchFunctionMode

from lightning_app.errors import UserError
from lightning_app.strategies import internals

# These need no values, or give an alias that is gathered when it is used.
_PASSED = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "detach"}
_PASSED |= {"is_floating_point", "is_complex", "is_contiguous", "is_pinned", "is_inference", "detach_", "data_ptr"}
_PASSED |= {"untyped_storage", "register_hook", "register_post_accumulate_grad_hook", "retain_grad", "backward"}
_PASSED |= {"__hash__", "__len__", "__repr__", "__dir__"}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
# Each rank can do these on its own shards.
_ELEMENTWISE = {"add_", "sub_", "mul_", "div_", "lerp_", "copy_", "zero_", "fill_", "nan_to_num_", "addcmul_"}
_ELEMENTWISE |= {"clamp_", "clamp_min_", "clamp_max_", "clip_", "__iadd__", "__isub__", "__imul__", "__idiv__"}
# These need only a number from each rank.
_NORMS = {"norm", "linalg_vector_norm"}


class WholeWeights(TorchFunctionMode):
    """Gathers a sharded tensor for each operation that reads it, and writes changes of a gathered copy back.

    So ``x @ self.embedding.weight.T`` works outside the embedding's unit, and a momentum teacher's update lasts.

    Args:
        device: Where gathered copies go.
        meet: Called before the ranks communicate. It raises if the others are not coming.
    """

    def __init__(self, device: torch.device, meet: Callable[[], None]) -> None:
        super().__init__()
        self.device, self.meet = device, meet
        self.paused = False
        self.replacements: dict[int, Tensor] = {}
        """The shard for each parameter from before the sharding, by ``id``, since the user's code may have kept it."""
        self.written = torch.zeros(2, dtype=torch.float64, device=device)
        """The sum and the norm of all that was written back. Each rank keeps a slice, so they must write the same."""
        self._shards: WeakKeyDictionary[torch.UntypedStorage, DTensor] = WeakKeyDictionary()  # By gathered storage.
        self._copies: dict[torch.UntypedStorage, Tensor] = {}  # FSDP's gathered parameters, by the shard's storage.

    def pair(self, shard: DTensor, gathered: Tensor) -> None:
        """Note the parameter that FSDP puts in the place of ``shard`` while its unit runs."""
        self._shards[gathered.untyped_storage()] = shard
        self._copies[_local(shard).untyped_storage()] = gathered

    @contextmanager
    def pause(self, paused: bool = True) -> Iterator[None]:
        before, self.paused = self.paused, paused
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.pause(False), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **kwargs or {})
        self.paused = True
        try:
            return self._dispatch(func, args, kwargs or {})
        finally:
            self.paused = False

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, tensors = getattr(func, "__name__", ""), _tensors_in(args, kwargs)
        if name != "__hash__" and any(id(tensor) in self.replacements for tensor in tensors):
            args, kwargs = _map(lambda tensor: self.replacements.get(id(tensor), tensor), args, kwargs)
            tensors = _tensors_in(args, kwargs)
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else ""
        if name == "__set__":
            return self._set(attribute, *args)
        if name == "requires_grad_":
            self._set("requires_grad", args[0], *args[1:] or kwargs.values() or [True])
            return args[0]
        if attribute == "device" and isinstance(args[0], DTensor):
            return self.device  # Under cpu_offload too, since that is where its layer computes.
        if name in _PASSED or (name == "__get__" and attribute not in _VIEWS):
            return func(*args, **kwargs)
        if not any(isinstance(tensor, DTensor) for tensor in tensors):
            return self._watching_writes(func, args, kwargs, tensors)
        if name.startswith("_foreach_"):
            return self._one_by_one(func, name, args, kwargs)
        return self._on_shards(func, name, args, kwargs, tensors)

    def _one_by_one(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation on lists, which must not gather them all at once."""
        results: list[Tensor] = []
        for index in range(len(args[0])):
            own = [[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args]
            result = self._on_shards(func, name.removeprefix("_foreach_"), own, kwargs, _tensors_in(own, kwargs))
            results += result or []
        return args[0] if name.endswith("_") else tuple(results)

    def _on_shards(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        first = tensors[0]
        differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if name == "__deepcopy__":
            copy = self._whole(first.detach())
            return nn.Parameter(copy, first.requires_grad) if isinstance(first, nn.Parameter) else copy
        if name == "equal" and all(isinstance(tensor, DTensor) for tensor in tensors):
            self.meet()  # BaseFinetuning compares every pair of weights, so they are not gathered for it.
            return first.shape == tensors[1].shape and func(*args)
        if name in _NORMS and not differentiated and len(tensors) == 1:
            return _map(self._whole, [func(*args, **kwargs)], {})[0][0]
        if name in _ELEMENTWISE and not differentiated and self._are_aligned(tensors):
            home = _local(first).device
            args, kwargs = _map(lambda tensor: _local(tensor).to(home), args, kwargs)
            result = func(*args, **kwargs)
            return first if isinstance(result, Tensor) else result
        args, kwargs = _map(self._whole, args, kwargs)
        tensors = _tensors_in(args, kwargs)
        result = self._watching_writes(func, args, kwargs, tensors)
        return first if result is tensors[0] and name.endswith("_") else result

    def _are_aligned(self, tensors: list[Tensor]) -> bool:
        """Whether all are sharded like the first, or are scalars, and FSDP holds no gathered copy of the first."""
        first = tensors[0]
        if not isinstance(first, DTensor) or self._live_copy(first) is not None:
            return False
        layout = (first.shape, first.placements)
        return all((t.shape, t.placements) == layout if isinstance(t, DTensor) else not t.ndim for t in tensors)

    def _watching_writes(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        counts = [internals.write_count(tensor) for tensor in tensors]
        result = func(*args, **kwargs)
        for tensor, count in zip(tensors, counts, strict=True):
            if internals.write_count(tensor) != count and (shard := self._shard_of(tensor)) is not None:
                # The tensor may be a view of a part, and the whole begins where its storage does.
                self._store(shard, tensor.data.as_strided([shard.numel()], [1], 0).view(shard.shape))
        return result

    def _set(self, attribute: str, target: Tensor, value: Any) -> None:
        shard = target if isinstance(target, DTensor) else self._shard_of(target)
        if attribute == "requires_grad" and shard is not None and isinstance(target, nn.Parameter):
            for parameter in (shard, self._copies.get(_local(shard).untyped_storage(), shard)):
                parameter.requires_grad = value
        elif attribute == "data" and shard is not None and isinstance(target, nn.Parameter | DTensor):
            if (value.shape, value.dtype) != (shard.shape, shard.dtype):
                raise UserError(
                    f"Under fsdp a weight of shape {tuple(shard.shape)} and type {shard.dtype} cannot become one of "
                    f"shape {tuple(value.shape)} and type {value.dtype}. Change it before the run, or use ddp."
                )
            self._store(shard, self._whole(value.detach()))
        elif attribute == "grad" and isinstance(target, DTensor) and type(value) is Tensor:
            target.grad = _distribute(value, target).to(_local(target).device)
        else:
            setattr(target, attribute, value if value is None or shard is target else self._whole(value))

    def _whole(self, tensor: Any) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        mesh = tensor.device_mesh
        if not all(placement.is_replicate() for placement in tensor.placements):
            self.meet()
        # Each rank's gradient is for its own rows. A sum and a division, since gloo has no averaging reduction.
        moved: Any = tensor.to(self.device)
        whole = moved.full_tensor(grad_placements=[Partial()] * mesh.ndim)
        if whole.untyped_storage() is _local(tensor).untyped_storage() or not whole.is_contiguous():
            whole = whole.clone(memory_format=torch.contiguous_format)
        if whole.requires_grad:
            whole.register_hook(lambda gradient: gradient / mesh.size())
        if not any(placement.is_partial() for placement in tensor.placements):
            self._shards[whole.untyped_storage()] = tensor
        return whole

    @torch.no_grad()
    def _store(self, shard: DTensor, whole: Tensor) -> None:
        _local(shard).copy_(_distribute(whole, shard).to_local())
        if (copy := self._live_copy(shard)) is not None and copy.untyped_storage() is not whole.untyped_storage():
            copy.data.copy_(whole)
        finite = whole.to(self.device).nan_to_num(0, 0, 0).real
        self.written += torch.stack([finite.sum(dtype=torch.float64), finite.float().norm().double()])

    def _shard_of(self, tensor: Tensor) -> DTensor | None:
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        return self._shards.get(tensor.untyped_storage()) if plain else None

    def _live_copy(self, shard: DTensor) -> Tensor | None:
        copy = self._copies.get(_local(shard).untyped_storage())
        return copy if copy is not None and copy.untyped_storage().nbytes() else None


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _distribute(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part of ``whole``. No ranks talk."""
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)


def _tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """An operation takes tensors and flat lists of them. This runs for each one, so it looks no deeper."""
    found = []
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, Tensor):
            found.append(arg)
        elif type(arg) in (list, tuple):
            found += [item for item in arg if isinstance(item, Tensor)]
    return found


def _map(function: Callable[[Tensor], Any], args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    def visit(arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(visit, arg))
        return function(arg) if isinstance(arg, Tensor) else arg

    return [visit(arg) for arg in args], {name: visit(arg) for name, arg in kwargs.items()}
