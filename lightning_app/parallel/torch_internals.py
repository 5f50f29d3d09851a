"""Every private name of torch that the package relies on."""

import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader as FsspecReader
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fully_shard import get_cls_to_fsdp_cls
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from lightning_app.parallel.patches import Patches

BatchNorm = _BatchNorm
"""The base of the BatchNorm layers of all dimensions."""

never_compiled = torch._disable_dynamo
"""A decorator like ``torch.compiler.disable``, which imports the compiler only at the first call."""

BOOKKEEPING = frozenset({"_flat_weights", "_flat_weight_refs"})
"""Attributes in which an RNN lists its own parameters."""

RUN_BACKWARD = "_engine_run_backward"
"""The function of ``torch.autograd`` through which ``backward`` and ``grad`` both start their pass."""

UNSCALE = "_unscale_grads_"
"""The method of a ``GradScaler`` that looks for overflows. It returns a flag for each device."""

FIND_OVERFLOWS = "_amp_foreach_non_finite_check_and_unscale_"
"""The function of ``torch`` that it calls on a list of gradients."""

PICKLED_IN_FOLDER_METADATA = (
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What ``module.to`` does, with any function. It reaches the states of torchmetrics too."""
    module._apply(convert)


def forget_sharding(layer: nn.Module) -> None:
    """Remove a layer from the table of those that ``fully_shard`` has seen, so that it can be sharded again."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(layer, None)


def hide_sharding(module: nn.Module) -> None:
    """transformers takes another path in a layer that FSDP has marked: Wav2Vec2, for one, then drops no layers."""
    for layer in module.modules():
        vars(layer).pop("_is_fsdp_managed_module", None)


def allow_as_unit(kind: type[nn.Module]) -> None:
    """FSDP derives a class with its mixin first, which a layer cannot take on if, say, ABC is its own first base."""
    first: Any = kind
    while first not in (nn.Module, object):
        first = first.__base__
    if first is object and kind not in (classes := get_cls_to_fsdp_cls()):
        members = {"__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
        classes[kind] = types.new_class(f"FSDP{kind.__name__}", (kind, FSDPModule), {}, lambda own: own.update(members))


def wrap_recomputed_functions(wrap: Callable[[Callable[..., Any]], Callable[..., Any]], patches: Patches) -> None:
    """At each call of torch's ``checkpoint``, ``wrap`` gets the function that the backward pass will call."""
    checkpoint, reentrant = torch.utils.checkpoint, torch.utils.checkpoint.CheckpointFunction

    def frame(kind: Any, function: Any, early_stop: Any, on_error: Any, describe: Any) -> Any:
        def describe_own(tensor: Tensor) -> Any:  # A split activation would report its whole shape in only one pass.
            with without_subclasses():
                return describe(tensor)

        return kind(wrap(function), early_stop, on_error, describe and describe_own)

    patches.wrap(checkpoint, "_CheckpointFrame", frame)
    apply = staticmethod(lambda function, *args: reentrant.apply(wrap(function), *args))
    patches.set(checkpoint, "CheckpointFunction", kind := type(reentrant.__name__, (reentrant,), {"apply": apply}))
    # A class lives until a garbage collection, and would keep ``wrap``.
    patches.on_undo(partial(delattr, kind, "apply"))


def set_caches_aside(patches: Patches) -> None:
    """A weight that a trial has parametrized or cast would serve the real call too, and lose its gradient."""
    patches.on_undo(partial(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled()))
    torch.set_autocast_cache_enabled(False)
    patches.set(parametrize, "_cache", dict(parametrize._cache))


def group_tensors_by_mesh(patches: Patches) -> None:
    """The foreach kernels of optimizers and clipping cannot mix DTensors of two meshes, or with plain ones."""

    def by_mesh(group: Callable[..., Any], lists: list[list[Any]], with_indices: bool = False) -> dict[Any, Any]:
        found = {}
        meshes = [getattr(tensor, "device_mesh", None) for tensor in lists[0]]
        for mesh in dict.fromkeys(meshes):
            chosen = [at for at, other in enumerate(meshes) if other == mesh]
            own = [[tensors[at] for at in chosen] if tensors else [] for tensors in lists]
            for (device, dtype), (tensors, indices) in group(own, with_indices).items():
                found[device, (dtype, mesh)] = tensors, [chosen[at] for at in indices]
        return found

    for user in (sys.modules["torch.optim.optimizer"], torch.nn.utils.clip_grad):
        patches.wrap(user, "_group_tensors_by_device_and_dtype", by_mesh)


def silence_advice_on_gathers() -> None:
    """DTensor calls it suboptimal that a weight which is split and sharded takes two all-gathers."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    """Those before its step, and those after it."""
    return [vars(optimizer).get(name, {}) for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")]


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    return layer._parameters


def leave_inputs_in_place(unit: Any) -> None:
    """Keep an FSDP unit from moving its arguments to the device, as it does if no other unit's forward is running."""
    state = unit._get_fsdp_state()
    begin = state._root_pre_forward

    def begin_without_inputs(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        begin(module, (None,), {})  # It also orders the streams. torch 2.11 needs an argument.
        return args, kwargs

    state._root_pre_forward = begin_without_inputs


def set_in_forward(root: Any, is_running: bool) -> None:
    """While FSDP's root is in its forward pass, the other units' all-gathers do not wait for the computing stream."""
    state = root._get_fsdp_state()
    state._state_ctx.iter_forward_root = state if is_running else None


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def run_before_gradient_hooks(parameter: Tensor, first: Callable[[Tensor], Any], patches: Patches) -> None:
    """Put a hook in front of those that ``parameter`` has. Without any of those, in front of its accumulation."""
    handle = parameter.register_hook(first)
    patches.on_undo(handle.remove)
    hooks: Any = parameter._backward_hooks
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)  # torch reads them in the order of insertion, and ignores move_to_end.


def will_be_accumulated(node: Any) -> bool:
    """Whether the running backward pass adds to the gradient of the weight that ``node`` accumulates."""
    return torch._C._will_engine_execute_node(node)


def swap_parameters(layer: nn.Module, replace: Callable[[Any], Tensor], patches: Patches) -> None:
    """Let a layer and its children compute with other tensors in place of their parameters."""
    replacements = {parameter: replace(parameter) for parameter in layer.parameters()}

    def restore(inner: nn.Module, before: dict[str, Any]) -> None:
        for name in before:  # Removing a parametrization turns a plain tensor into a buffer.
            inner._buffers.pop(name, None)
            inner._parameters.pop(name, None)
        inner._parameters.update(before)

    for inner in layer.modules():
        patches.on_undo(partial(restore, inner, dict(table := inner._parameters)))
        table.update({name: replacements[p] for name, p in table.items() if p is not None})  # type: ignore[misc]


def own_tensors(layer: nn.Module) -> list[Any]:
    """The values of its tables of parameters and buffers."""
    return [*layer._parameters.values(), *layer._buffers.values()]


def global_hooks() -> list[dict[int, Any]]:
    """The tables of the hooks that run for every layer."""
    hooks = nn.modules.module
    return [hooks._global_forward_pre_hooks, hooks._global_forward_hooks, hooks._global_backward_hooks]


def layers_in(module: nn.Module) -> list[nn.Module]:
    """Those of ``module.modules()``, level by level. It is several times as fast, for what runs at each step."""
    layers, seen = [module], {id(module)}
    for layer in layers:
        for child in layer._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return layers


def pop_mode(mode: Any) -> bool:
    """Take a ``TorchFunctionMode`` off the stack, if it is the innermost."""
    is_innermost = active_modes()[-1:] == [mode]
    if is_innermost:
        torch.overrides._pop_mode()
    return is_innermost


def backward_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return layer._backward_pre_hooks, layer._backward_hooks


def choose_default_group(choose: Callable[[Any, FrameType | None], Any], patches: Patches) -> None:
    """``choose`` gets the real default process group and the frame that asks for it, and returns the one to use."""
    world = torch.distributed.distributed_c10d._world
    base: Any = type(world)
    asked = property(lambda self: choose(self._default_pg, sys._getframe(1)), base.default_pg.fset)
    world.__class__ = type(base.__name__, (base,), {"default_pg": asked})
    patches.on_undo(partial(setattr, world, "__class__", base))


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """Run the hooks of ``source`` on the gradients of ``target``. Removing one removes it from both."""
    if target._backward_hooks is not source._backward_hooks:
        target._backward_hooks = source._backward_hooks


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def unsaved_buffers(layer: nn.Module) -> dict[str, Any]:
    return {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}


def write_count(tensor: Tensor) -> int:
    """A number that grows with each in-place change of ``tensor``."""
    return 0 if tensor.is_inference() else tensor._version


def hook_tables(layer: nn.Module) -> list[dict[Any, Any]]:
    """The dictionaries in which a layer keeps its forward pre-hooks, its forward hooks and their options."""
    return [
        layer._forward_pre_hooks,
        layer._forward_pre_hooks_with_kwargs,
        layer._forward_hooks,
        layer._forward_hooks_with_kwargs,
        layer._forward_hooks_always_called,
        layer._state_dict_pre_hooks,
        layer._load_state_dict_pre_hooks,
        layer._load_state_dict_post_hooks,
    ]


def forward_hooks(layer: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return layer._forward_pre_hooks, layer._forward_hooks


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_backward_kernel() -> bool:
    """Whether a ``TorchDispatchMode``, such as a FLOP counter, is handling an operation of a backward pass."""
    return is_in_backward() and torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality)


def is_in_autograd_function() -> bool:
    """Whether the forward pass of a custom function is running, such as that of reentrant checkpointing."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def without_modes() -> Any:
    """A context in which no ``TorchFunctionMode`` sees any operation."""
    return torch._C.DisableTorchFunction()


def without_subclasses() -> Any:
    """A context in which no tensor subclass's ``__torch_function__`` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def call_with_subclasses(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch._C._EnableTorchFunction():
        return function(*args, **kwargs)


def without_storage(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has the form of ``like``, and no values of its own."""
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def without_dispatch_modes() -> Any:
    return torch._C._DisableTorchDispatch()


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which this thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def active_modes() -> list[Any]:
    """The ``TorchFunctionMode`` objects, from the outermost to the innermost."""
    return torch.overrides._get_current_function_mode_stack()


@contextmanager
def without_some_modes(is_lifted: Callable[[Any], bool]) -> Iterator[None]:
    def replace_all(modes: list[Any]) -> None:
        for _ in range(torch._C._len_torch_function_stack()):
            torch.overrides._pop_mode()
        for mode in modes:
            torch.overrides._push_mode(mode)

    before = active_modes()
    replace_all([mode for mode in before if not is_lifted(mode)])
    try:
        yield
    finally:
        replace_all(before)


def run_if_compiled(call: Callable[[], Any]) -> tuple[Any] | None:
    """The result of a compiled function's call, or None if none of its graphs serves that call."""
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            return (call(),)
    except RuntimeError as error:
        if "fail_on_recompile" not in str(error):
            raise
        return None


def run_as_one_graph(call: Callable[[], Any]) -> tuple[Any] | None:
    """The result of a compiled function's call, or None if that cannot be compiled without a graph break."""
    try:
        with torch._dynamo.error_on_graph_break(True):
            return (call(),)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit):
        return None


def compiler_of(layer: nn.Module) -> Callable[..., Any] | None:
    """For a layer that the user has compiled: a function like ``torch.compile``, with the same options."""
    attributes = vars(layer)
    if in_place := attributes.get("_compiled_call_impl"):
        found = inspect.getclosurevars(in_place).nonlocals.get("self", torch.compile)
    else:  # Lightning unwraps a compiled LightningModule, and keeps the options.
        found = (attributes.get("_compiler_ctx") or attributes).get("dynamo_ctx")
    return None if type(found).__name__ == "DisableContext" else found


def innermost_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def buffer_table(layer: nn.Module) -> dict[str, Any]:
    return layer._buffers


def schema_of(operator: Any) -> Any:
    return operator._schema


def copy_layer_versions(source: Any, target: Any) -> None:
    """torch attaches them to a state dict, and migrates old layers' entries by them."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


def pickled_children(attributes: Mapping[str, Any]) -> Any:
    """The submodules among the attributes of a pickled module."""
    return attributes.get("_modules", {})


def pickled_weights(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters and saved buffers among the attributes of a pickled module."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    tensors = {**attributes.get("_parameters", {}), **attributes.get("_buffers", {})}
    return {name: tensor for name, tensor in tensors.items() if name not in unsaved}


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor shares the memory of ``tensor``. The storage's Python object counts as a user too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def is_in_transform() -> bool:
    """Whether ``torch.func`` is running the code, as in ``vmap``. Its tensors then have no memory of their own."""
    return torch._C._are_functorch_transforms_active()


def groups_made() -> int:
    """torch names a new process group by this number, which must therefore be the same on all ranks."""
    return torch.distributed.distributed_c10d._world.group_count


def set_groups_made(count: int) -> None:
    torch.distributed.distributed_c10d._world.group_count = count


def has_saved_tensor_hooks() -> bool:
    """Whether something intercepts the tensors that autograd saves, as activation checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
