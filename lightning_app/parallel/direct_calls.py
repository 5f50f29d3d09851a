"""Running a model's layers with none of this package's modes watching their operations, and compiled if that is asked.

A mode costs the host some microseconds for each operation, and torch.compile would have to trace it. So a layer is
called *directly* wherever all modes would let its operations pass. Each says so through its attribute ``is_idle``.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_app.parallel import torch_internals
from lightning_app.parallel.blocks import has_forward, has_parameters, repeated_layers
from lightning_app.parallel.forward_code import code_of_forward
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding.shard_access import GatherOnAccess
from lightning_app.parallel.tensor.splitting import TensorParallel
from lightning_app.parallel.trees import tensors_in

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# Code with these names may reach a weight's shard in a later call, in a way that leaves no trace on the weight.
_REACH_SHARDS = frozenset({"data", "grad", "requires_grad", "requires_grad_", "register_hook", "backward"})


class DirectCalls:
    """The layers of one module that can be called directly.

    Attributes:
        step: Counts the steps.
        may_compile: Whether a step is running, and nothing steps in at the calls of a layer's children.
        uninterrupted: A context in which nothing does.
        notice: Prints a text once for each topic.
    """

    def __init__(self, layout: Layout, weights: GatherOnAccess | None, tensor: TensorParallel | None) -> None:
        self.layout, self.weights, self.tensor, self.step = layout, weights, tensor, 0
        self.may_compile: Callable[[], bool] = bool
        self.uninterrupted: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.notice: Callable[[str, str], None] = lambda text, topic: None
        self.compiles = self._takes_over = False

    def install(self, module: nn.Module, units: Collection[nn.Module], patches: Patches) -> None:
        """What the user has compiled is compiled layer by layer instead, with the user's options."""
        compilers: dict[nn.Module, Compiler] = dict.fromkeys(
            module.modules() if self.layout.compile else (), torch.compile
        )
        for outer in module.modules() if self.layout.splits_model or self.layout.processes > 1 else ():
            if compiler := torch_internals.compiler_of(outer):
                compilers |= dict.fromkeys(outer.modules(), compiler)
                self._takes_over = True
        self.compiles = bool(compilers)
        layers = dict.fromkeys(_layers_in(module, set(units), repeated_layers(module), self.layout, is_top=True))
        for layer in layers:
            if layer in compilers or self.layout.splits_model:
                compiled = compilers[layer](layer.forward) if layer in compilers else None
                patches.wrap(layer, "forward", _Layer(self, layer, compiled))
        if compilers and compilers.keys().isdisjoint(layers):
            self.notice(
                f"Notice: nothing is compiled. Under {self.layout.name} that needs blocks of several layers, which "
                "lie within one unit and one stage. That costs time.",
                "nothing compiled",
            )

    def eager(self) -> AbstractContextManager[Any]:
        """Around the user's code, so that only direct calls are compiled."""
        return torch.compiler.set_stance("force_eager") if self._takes_over else nullcontext()

    def run_compiled(self, layer: nn.Module, eager: partial[Any], compiled: Callable[[], Any]) -> tuple[Any] | None:
        with self.uninterrupted(), torch.compiler.set_stance("default") if self._takes_over else nullcontext():
            return self.tensor.run_compiled(layer, eager, compiled) if self.tensor else (compiled(),)


class _Layer:
    """With split weights, its first step of each kind is watched, to see that it only reads its own weights."""

    def __init__(self, calls: DirectCalls, layer: nn.Module, compiled: Callable[..., Any] | None) -> None:
        self.calls, self.layer, self.compiled, self.weights = calls, layer, compiled, calls.weights
        self._tables = [table for table in map(torch_internals.parameter_table, layer.modules()) if table]
        self._needs_shards = any(map(_may_reach_shards, set(map(type, layer.modules()))))
        # Split weights are DTensors, which only their own layers can use without a mode.
        parents = {type(one) for one in layer.modules() if any(map(has_parameters, one.children()))}
        names = {name for kind in parents for name in code_of_forward(kind).names}
        self._needs_shards |= calls.tensor is not None and not names.isdisjoint({"weight", "bias"})
        self._watched_at: dict[tuple[bool, bool], int] = {}
        self._latest: Callable[..., Any] | None = None

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        if torch_internals.is_in_backward():  # A recomputation must save the same tensors as the first pass.
            chosen, is_watched = self._latest, False
        else:
            chosen, is_watched = self._choose(forward, (args, kwargs))
            if torch.is_grad_enabled() or torch_internals.is_in_autograd_function():
                self._latest = chosen
        if is_watched:
            return self._watch(partial(forward, *args, **kwargs))
        return forward(*args, **kwargs) if chosen is None else self._direct(partial(chosen, *args, **kwargs))

    def _choose(self, forward: Callable[..., Any], arguments: Any) -> tuple[Callable[..., Any] | None, bool]:
        """What to call directly, if anything, and whether the call is to be watched."""
        if not all(getattr(mode, "is_idle", True) for mode in torch_internals.active_modes()):
            return None, False
        if has_users_hooks_inside(self.layer):
            return None, False
        if weights := self.weights:
            if self._needs_shards or any(map(weights.may_be_weight, tensors_in(arguments))):
                self._explain("it may write to split weights, or use those of another layer")
                return None, False
            if not all(map(weights.is_ready, self._parameters())):
                return None, False
            if self._watched_at.get(self._kind(), self.calls.step) == self.calls.step:
                return None, not weights.paused
        tensor = self.calls.tensor
        is_compiled = self.compiled and self.calls.may_compile() and (not tensor or tensor.is_compilable(self.layer))
        return partial(self._run_compiled, forward) if is_compiled else forward, False

    def _run_compiled(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert self.compiled is not None
        eager = partial(forward, *args, **kwargs)
        if output := self.calls.run_compiled(self.layer, eager, partial(self.compiled, *args, **kwargs)):
            return output[0]
        self._explain("its split form has dropout or a graph break, or needs whole activations")
        return eager()

    def _explain(self, reason: str) -> None:
        if self.compiled:
            name = type(self.layer).__name__.removeprefix("FSDP")
            self.calls.notice(f"Notice: {name} is not compiled, because {reason}. That costs time.", f"compile {name}")

    def _watch(self, run: Callable[[], Any]) -> Any:
        assert self.weights is not None
        before, output = self.weights.interventions, run()
        self._needs_shards |= self.weights.interventions != before
        self._watched_at.setdefault(self._kind(), self.calls.step)
        return output

    def _direct(self, run: Callable[[], Any]) -> Any:
        with torch_internals.without_some_modes(lambda mode: hasattr(mode, "is_idle")):
            if self.weights is None:
                return run()
            before = [(weight, torch_internals.write_count(weight)) for weight in self._parameters()]
            output = run()
            for weight, count in before:
                if torch_internals.write_count(weight) != count:
                    self.weights.write_back(weight)
                    self._needs_shards = True
            return output

    def _parameters(self) -> list[nn.Parameter]:
        return [weight for table in self._tables for weight in table.values() if weight is not None]

    def _kind(self) -> tuple[bool, bool]:
        return self.layer.training, torch.is_grad_enabled()


def _layers_in(
    parent: nn.Module, units: set[nn.Module], repeated: Collection[nn.Module], layout: Layout, is_top: bool
) -> Iterator[nn.Module]:
    """The repeated layers, and the largest other parts. None has a unit inside, or is likely to have a cut."""
    for layer in (child for child in parent.children() if has_parameters(child) and not isinstance(child, Metric)):
        inner, is_repeated = set(layer.modules()) - {layer}, layer in repeated
        is_stack = not is_repeated and (not inner.isdisjoint(repeated) or (is_top and layout.pipeline is not None))
        if is_stack or not (has_forward(layer) and inner.isdisjoint(units)):
            yield from _layers_in(layer, units, repeated, layout, is_top and not has_forward(layer))
        elif is_repeated or any(map(has_parameters, inner)) or (is_top and not layout.splits_model):
            yield layer


def _may_reach_shards(kind: type) -> bool:
    code = code_of_forward(kind)
    helpers = (scope[name] for scope, name in code.globals if isinstance(scope.get(name), FunctionType))
    own = (helper for helper in helpers if not (helper.__module__ or "").startswith("torch"))
    return not _REACH_SHARDS.isdisjoint([*code.names, *(name for helper in own for name in helper.__code__.co_names)])
