"""Letting the user's code read and write sharded weights as if they were whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_app.errors import UserError
from lightning_app.parallel import torch_internals
from lightning_app.parallel.group import local
from lightning_app.parallel.operations import VIEWS, Gathering, changes_nothing, name_of_operation
from lightning_app.parallel.sharding.remote import needs_values
from lightning_app.parallel.sharding.shard_copies import ShardAliases
from lightning_app.parallel.tensor import layers
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.parallel.trees import map_tensors, tensors_in

NO_ACCUMULATION_HOOKS = (
    "fsdp and tensor parallelism cannot run a parameter's post-accumulate-grad hook, since they divide the gradients. "
    "Do that work in on_before_optimizer_step."
)
# These need no values.
_PASSED = {"size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "storage_offset", "detach_"}
_PASSED |= {"is_floating_point", "is_complex", "is_contiguous", "is_pinned", "is_inference", "data_ptr"}
_PASSED |= {"untyped_storage", "retain_grad", "__len__", "__repr__", "__dir__"}
# A gathered parameter has no gradient outside the backward pass, so these go to its shard.
_OF_THE_SHARD = {"grad__get__", "grad__set__", "register_hook", "register_post_accumulate_grad_hook"}
_SPECIAL = {
    "device__get__": "_device",
    "data__get__": "_alias",
    "detach": "_alias",
    "requires_grad_": "_requires_grad",
    "register_hook": "_register_hook",
    "register_post_accumulate_grad_hook": "_register_hook",
    "backward": "_backward",
    "grad": "_grad",
}
# Each rank can do these on its own shards.
_ELEMENTWISE = {"add_", "sub_", "mul_", "div_", "lerp_", "copy_", "zero_", "fill_", "nan_to_num_", "addcmul_"}
_ELEMENTWISE |= {"clamp_", "clamp_min_", "clamp_max_", "clip_", "__iadd__", "__isub__", "__imul__", "__idiv__"}
# Autocast rounds the weights for these. Any other operation gets a weight in the precision of its shard.
_ROUNDED = {"linear", "addmm", "multi_head_attention_forward"}
_ROUNDED |= {f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in (1, 2, 3)}
# These need only a number from each rank.
_NORMS = {"norm", "linalg_vector_norm"}


class GatherOnAccess(TorchFunctionMode):
    """Gathers a sharded tensor for each operation that reads it, and writes changes of a gathered copy back.

    So ``x @ self.embedding.weight.T`` works outside the embedding's unit, and a momentum teacher's update lasts.

    Args:
        device: Where gathered copies go.
        before_gather: Gets a weight's name. It raises if the other ranks want another weight, or none.
        axis: The ranks of tensor parallelism, if there are any.
    """

    is_idle = True  # ``DirectCalls`` watches ``interventions`` to see which layers need it.

    def __init__(self, device: torch.device, before_gather: Callable[[str], None], axis: Axis | None) -> None:
        super().__init__()
        self.device, self.before_gather, self.axis = device, before_gather, axis
        self.before_grad: Callable[[], None] = lambda: None
        self.after_write: Callable[[], None] = lambda: None
        self.copies, self._is_aside = ShardAliases(), False
        self.interventions = 0
        """Counts the operations that would have gone wrong without it."""
        self.written = torch.zeros(2, dtype=torch.float64, device=device)
        """The sum and the norm of all that was written back. Each rank keeps a slice, so they must write the same."""

    @property
    def paused(self) -> bool:
        return Gathering.now

    @paused.setter
    def paused(self, paused: bool) -> None:
        Gathering.now = paused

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
            try:
                yield
            finally:
                self.step_in()

    def step_aside(self) -> None:
        """For FSDP's hooks, whose thousands of small operations would each pass through this mode."""
        self._is_aside = self._is_aside or torch_internals.pop_mode(self)

    def step_in(self) -> None:
        if self._is_aside:
            self._is_aside = False
            self.__enter__()

    def may_be_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter | DTensor)

    def is_ready(self, weight: Tensor) -> bool:
        """Whether a layer can compute with its own ``weight`` as it is."""
        return not isinstance(weight, DTensor) or weight.device_mesh.mesh_dim_names == ("tensor",)

    def write_back(self, weight: Tensor) -> None:
        """After a write to a gathered parameter that this mode has not seen."""
        if (shard := self.copies.shards.get(id(weight))) is not None:
            self._store(shard, weight.detach())

    def run_in_any_pass(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a layer with rounded or sharded weights, which the user's checkpointing may call during backward."""
        is_needed = not torch.compiler.is_compiling() and self.paused and torch_internals.is_in_backward()
        with self.active() if is_needed else nullcontext():
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **kwargs or {})
        self.paused = True
        try:
            return self._dispatch(func, args, kwargs or {})
        finally:
            self.paused = False

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch_internals.is_in_transform():
            raise UserError(
                "Sharded weights cannot go through torch.func, such as vmap. Use torch.autograd.grad, or plain ddp."
            )
        name, tensors, copies = name_of_operation(func), tensors_in((args, kwargs)), self.copies
        if name == "__hash__":
            return func(*args)
        if name == "__deepcopy__":  # Its second argument holds all that has been copied so far.
            return self._deep_copy(func, copies.exact(args[0], whole=True), args[1])
        if name == "set_" and changes_nothing(name, args):
            return args[0]
        if name in _OF_THE_SHARD and id(args[0]) in copies.shards:
            args, self.interventions = (copies.shards[id(args[0])], *args[1:]), self.interventions + 1
        if any(id(tensor) in copies.shards for tensor in tensors):
            is_rounded = name in _ROUNDED and torch.is_autocast_enabled(self.device.type)
            exact = partial(copies.exact, whole=name not in ("linear", "embedding") and needs_values(name))
            args, kwargs = map_tensors(
                copies.usable if is_rounded and (name == "linear" or not self.axis) else exact, (args, kwargs)
            )
            given, tensors = tensors, tensors_in((args, kwargs))
            self.interventions += any(map(is_not, given, tensors))
        self.interventions += name in _SPECIAL and any(map(self.may_be_weight, tensors)) and name != "device__get__"
        if name.endswith("__set__"):
            self.interventions += self.may_be_weight(args[0])
            return self._set(name.removesuffix("__set__"), *args)
        if name in _SPECIAL:
            self.interventions += name == "grad"
            return getattr(self, _SPECIAL[name])(func, *args, **kwargs)
        if name in _PASSED or (name.endswith("__get__") and name not in VIEWS):
            return func(*args, **kwargs)
        if name in ("embedding", "embedding_bag") and kwargs.get("sparse"):
            kwargs["sparse"] = False  # FSDP can only scatter dense gradients.
            self.interventions += 1
        if not any(isinstance(tensor, DTensor) for tensor in tensors):
            return self._watching_writes(func, args, kwargs, tensors)
        if (
            self.axis
            and all(map(self.is_ready, tensors))
            and (result := self._on_split(func, self.axis, args, kwargs)) is not None
        ):
            return result
        self.interventions += 1
        self.after_write()  # It may be one.
        if name.startswith("_foreach_"):
            return self._one_by_one(func, name, args, kwargs)
        return self._on_shards(func, name, args, kwargs, tensors)

    def _on_split(self, func: Any, axis: Axis, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The operations for which tensor parallelism needs no whole weight."""
        if func is layers.linear:
            return func(*args)
        if len(args) < 2 or isinstance(args[0], DTensor) or not (isinstance(args[1], DTensor) and args[1].ndim == 2):
            return None
        self.interventions += 1
        if func is F.linear:
            role: layers.Role = "rows" if args[1].placements[0].is_shard(1) else "columns"
            return layers.head(args[0], args[1], (*args, kwargs.get("bias"))[2], role, axis)
        is_plain = {name for name, value in kwargs.items() if value} <= {"padding_idx", "norm_type"}
        if func is F.embedding and is_plain and args[1].placements[0].is_shard(0):
            return layers.embedding(args[0], args[1], kwargs.get("padding_idx"), axis)
        return None

    def _deep_copy(self, func: Any, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        if not isinstance(tensor, DTensor):
            return func(tensor, memo)
        self.interventions += 1
        copy = self._whole(tensor.detach()).clone()  # A write to the gathered tensor itself would reach the shard.
        return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy

    def _device(self, func: Any, tensor: Tensor) -> torch.device:
        """Under cpu_offload too, a weight says where its layer computes."""
        return self.device if isinstance(tensor, DTensor) else func(tensor)

    def _alias(self, func: Any, input: Tensor) -> Tensor:
        alias, source = func(input), input if isinstance(input, DTensor) else self.copies.source_of(input)
        if source is not None:
            self.copies.add_alias(source, alias)
        return alias

    def _requires_grad(self, func: Any, tensor: Tensor, requires_grad: bool = True) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return func(tensor, requires_grad)
        self._set("requires_grad", tensor, requires_grad)
        return tensor

    def _register_hook(self, func: Any, tensor: Tensor, hook: Any) -> Any:
        original = self.copies.original(tensor)
        if original is None:
            return func(tensor, hook)
        if func is not Tensor.register_hook:
            raise UserError(NO_ACCUMULATION_HOOKS)
        handle = func(original.requires_grad_(tensor.requires_grad), hook)
        self.copies.share_hooks(tensor)
        return handle

    def _backward(self, func: Any, *args: Any, inputs: Any = None, **kwargs: Any) -> None:
        """A weight among ``inputs`` is in the graph as its gathered parameter, or outside its unit as itself."""
        if inputs is not None:
            given = [inputs] if isinstance(inputs, Tensor) else inputs
            inputs = [self.copies.shards.get(id(tensor), tensor) for tensor in given]
            inputs += [g for t in inputs if isinstance(t, DTensor) and (g := self.copies.gathered(t)) is not None]
        func(*args, inputs=inputs, **kwargs)

    def _grad(self, func: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(tensor, DTensor) for tensor in inputs):
            raise UserError("torch.autograd.grad cannot reach sharded weights. Call backward instead.")
        self.before_grad()
        return func(outputs, inputs, *args, **kwargs)

    def _one_by_one(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation on lists, which must not gather them all at once."""
        results: list[Tensor] = []
        for index in range(len(args[0])):
            own = [[arg[index]] if isinstance(arg, list | tuple) else arg for arg in args]
            result = self._on_shards(func, name.removeprefix("_foreach_"), own, kwargs, tensors_in((own, kwargs)))
            results += result or []
        return args[0] if name.endswith("_") else tuple(results)

    def _on_shards(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        first = tensors[0]
        differentiated = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if name == "equal" and all(isinstance(tensor, DTensor) for tensor in tensors):
            # BaseFinetuning compares every pair of weights, so they are not gathered for it.
            self.before_gather(self.copies.describe(first))
            return first.shape == tensors[1].shape and func(*args)
        if name in _NORMS and not differentiated and len(tensors) == 1:
            return map_tensors(self._whole, func(*args, **kwargs))
        if name in _ELEMENTWISE and not differentiated and self._are_aligned(tensors):
            home = local(first).device
            args, kwargs = map_tensors(lambda tensor: local(tensor).to(home), (args, kwargs))
            result = func(*args, **kwargs)
            return first if isinstance(result, Tensor) else result
        args, kwargs = map_tensors(self._whole, (args, kwargs))
        tensors = tensors_in((args, kwargs))
        result = self._watching_writes(func, args, kwargs, tensors)
        return first if result is tensors[0] and name.endswith("_") else result

    def _are_aligned(self, tensors: list[Tensor]) -> bool:
        """Whether all are sharded like the first, or are scalars, and FSDP holds no gathered copy of the first."""
        first = tensors[0]
        if not isinstance(first, DTensor) or self.copies.live(first) is not None:
            return False
        layout = (first.shape, first.placements)
        return all((t.shape, t.placements) == layout if isinstance(t, DTensor) else not t.ndim for t in tensors)

    def _watching_writes(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        counts = [torch_internals.write_count(tensor) for tensor in tensors]
        result = func(*args, **kwargs)
        for tensor, count in zip(tensors, counts, strict=True):
            if torch_internals.write_count(tensor) != count and (shard := self.copies.source_of(tensor)) is not None:
                # The tensor may be a view of a part, and the whole begins where its storage does.
                self._store(shard, tensor.data.as_strided([shard.numel()], [1], 0).view(shard.shape))
        return result

    def _set(self, attribute: str, target: Tensor, value: Any) -> None:
        shard = target if isinstance(target, DTensor) else self.copies.shards.get(id(target))
        if attribute == "requires_grad" and shard is not None and isinstance(target, nn.Parameter):
            for parameter in (shard, self.copies.gathered(shard)):
                if parameter is not None:
                    parameter.requires_grad = value
        elif attribute == "data" and shard is not None:
            if (value.shape, value.dtype) != (shard.shape, shard.dtype):
                raise UserError(
                    f"A sharded weight of shape {tuple(shard.shape)} and type {shard.dtype} cannot become one of "
                    f"shape {tuple(value.shape)} and type {value.dtype}. Change it before the run, or use plain ddp."
                )
            whole = self._whole(value.detach())
            self.copies.part_from_aliases(shard)
            self._store(shard, whole)
        elif attribute == "grad" and isinstance(target, DTensor) and type(value) is Tensor:
            self._note_written(value)
            target.grad = _distribute(value, target).to(local(target).device)
        else:
            setattr(target, attribute, value if value is None or shard is target else self._whole(value))

    def _whole(self, tensor: Any) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        mesh = tensor.device_mesh
        is_split = not all(placement.is_replicate() for placement in tensor.placements)
        if is_split:
            self.before_gather(self.copies.describe(tensor))
        # Each rank's gradient is for its own rows. A sum and a division, since gloo has no averaging reduction.
        moved: Any = tensor.to(self.device)
        # A scalar parameter, which some ranks may not use, gets its average after the backward pass.
        whole = moved.full_tensor(grad_placements=[Partial()] * mesh.ndim) if is_split else moved.to_local()
        if whole.untyped_storage() is local(tensor).untyped_storage() or not whole.is_contiguous():
            whole = whole.clone(memory_format=torch.contiguous_format)
        if not whole.requires_grad:
            whole = whole.detach()  # As a view from DTensor's autograd function, it could not be written to.
        else:
            whole.register_hook(lambda gradient: gradient / mesh.size() if is_split else gradient)
            original = self.copies.original(tensor)
            is_hooked = original is not None and self.copies.in_graph(tensor) is not tensor
            for hook in torch_internals.gradient_hooks(original) if original is not None and is_hooked else ():
                whole.register_hook(hook)
        if not any(placement.is_partial() for placement in tensor.placements):
            self.copies.add_temporary(tensor, whole)
        return whole

    @torch.no_grad()
    def _store(self, shard: DTensor, whole: Tensor) -> None:
        self.interventions += 1
        self.after_write()
        local(shard).copy_(_distribute(whole, shard).to_local())
        if (copy := self.copies.live(shard)) is not None and copy.untyped_storage() is not whole.untyped_storage():
            local(copy).data.copy_(_distribute(whole, copy).to_local() if isinstance(copy, DTensor) else whole)
        self._note_written(whole)

    @torch.no_grad()
    def _note_written(self, whole: Tensor) -> None:
        finite = whole.to(self.device).nan_to_num(0, 0, 0).real
        self.written += torch.stack([finite.sum(dtype=torch.float64), finite.float().norm().double()])


def _distribute(whole: Tensor, like: DTensor) -> DTensor:
    """This rank's part of ``whole``. No ranks talk."""
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)
