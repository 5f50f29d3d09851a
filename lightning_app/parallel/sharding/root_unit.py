"""The outermost FSDP unit, which lets the user's code use the module in any way that it could on one device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_app.parallel.batch.trials import Trial
from lightning_app.parallel.group import FOR_UNIT, Group
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding.shard_access import GatherOnAccess
from lightning_app.parallel.sharding.uneven_units import UnevenUnits
from lightning_app.parallel.torch_internals import is_in_backward, parameter_table, set_in_forward


class RootUnit(nn.Module):
    """The unit of all weights that are in no other.

    FSDP gathers weights and prepares the backward pass in forward hooks. But a step is no single forward pass: it calls
    any submodule, and under manual optimization it runs several backward passes. So the root's own forward pass does
    nothing. It is run once to gather the root's weights, and again on the loss just before each backward pass.
    """

    def __init__(self, module: LightningModule, weights: GatherOnAccess) -> None:
        super().__init__()
        self.module, self.weights = module, weights
        self.inside_units = nn.ModuleList()
        """The layers within other units whose weights are the root's."""
        self.units: Sequence[nn.Module] = ()
        self.is_gathered = False
        self.uneven: UnevenUnits | None = None
        self.in_step = False
        self._running = False
        self._pairings: list[Callable[..., None]] = []
        self._pauses: list[bool] = []

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()

    def watch(self, units: Sequence[nn.Module], patches: Patches) -> None:
        """Add hooks around those of ``fully_shard``."""
        self.weights.after_write = partial(set_in_forward, self, False)
        patches.on_undo(partial(setattr, self.weights, "after_write", lambda: None))
        self.units, chosen = units, set(units)  # A torchmetric claims to equal any item of a list.
        entries = {layer: _entries(layer) for layer in self.module.modules()}
        inside = {layer for unit in units for layer in unit.modules()}
        handles = []
        for unit in units:
            self._pairings.append(partial(self._pair, [entry for layer in unit.modules() for entry in entries[layer]]))
            handles += [
                unit.register_forward_pre_hook(self._pause, prepend=True),
                unit.register_forward_pre_hook(self._pairings[-1]),
                unit.register_forward_pre_hook(self._resume),
                unit.register_forward_hook(self._pause, prepend=True),
                unit.register_forward_hook(self._resume),
            ]
        for layer in entries:
            if layer in chosen or (entries[layer] and layer not in inside):
                handles.append(layer.register_forward_pre_hook(self._gather_if_running, prepend=True))
        for handle in handles:
            patches.on_undo(handle.remove)
        self.gather()
        self._pair([entry for own in entries.values() for entry in own])
        self.free()

    def allow_uneven_use(
        self,
        group: Group,
        world: Group,
        members: Mapping[nn.Module, list[nn.Parameter]],
        reshards: bool,
        patches: Patches,
    ) -> None:
        """Let the ranks of ``group`` use different weights in a step. ``members`` are each unit's shards."""
        units = [self, *filter(set(self.units).__contains__, self.module.modules())]
        shards = [members[unit] for unit in units]
        self.uneven = uneven = UnevenUnits(group, units, shards, self.weights.copies, reshards, self._after_pinning)

        def before_forward(number: int, *hook_arguments: Any) -> None:
            if self.in_step and not self.weights.paused and not is_in_backward():
                with self.weights.pause():
                    uneven.before_forward(number, is_trial=bool(Trial.running))

        def serve(requests: list[Any]) -> None:
            with self.weights.pause():
                uneven.serve(requests)

        def before_exchange(activity: str) -> None:
            with self.weights.pause():
                uneven.before_exchange(activity)

        for ranks in {group, world}:
            patches.set(ranks, "before_exchange", before_exchange)
        for number, unit in enumerate(units[1:], 1):
            patches.on_undo(unit.register_forward_pre_hook(partial(before_forward, number), prepend=True).remove)
        group.servers[FOR_UNIT] = serve
        patches.on_undo(partial(group.servers.pop, FOR_UNIT))

    def keep_gathered(self) -> None:
        """Before ``torch.autograd.grad``, which FSDP would take for the step's backward pass."""
        if self.uneven and self.in_step:
            self.uneven.before_exchange("")
            self.uneven.pin(range(len(self.uneven.units)))

    def _after_pinning(self) -> None:
        for pair in self._pairings:
            pair()

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the user's code. What it gathers is freed again, unless the root was gathered already."""
        if self._running and not self.weights.paused:  # A second mode would hide operations from those in between.
            return function(*args, **kwargs)
        running, gathered, self._running = self._running, self.is_gathered, True
        try:
            with self.weights.active():
                return function(*args, **kwargs)
        finally:
            self._running = running
            if self.is_gathered and not gathered and not running:
                self.free()

    def gather(self) -> None:
        with self.weights.pause():
            self(lambda: None)
        self.is_gathered = True

    def begin_step(self) -> None:
        """On a GPU the step counts as one forward pass, until it writes a weight. That keeps one more buffer."""
        self.gather()
        set_in_forward(self, self.weights.device.type != "cpu")

    def prepare_backward(self, roots: list[Tensor]) -> list[Tensor]:
        """Copies of ``roots``. A backward pass from them ends with all weights freed and all gradients sharded."""
        with self.weights.pause(), torch.enable_grad():
            return self(lambda: [root.clone() for root in roots])

    def backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None], exchange: bool) -> None:
        """Without ``exchange``, the gradients stay whole and unaveraged, and a later pass adds to them."""
        with self.weights.pause():
            if self.uneven:
                self.uneven.set_exchange_of_others(exchange)
                self.uneven.before_backward(roots)
            backward(self.prepare_backward(roots))
            if self.uneven and self.uneven.after_backward():
                self._scatter_gradients()
        self.is_gathered = False

    @contextmanager
    def one_exchange(self) -> Iterator[None]:
        """The block's backward passes keep the weights gathered, and their gradients are scattered once at its end."""
        self._exchange_after_backward(False)
        yield
        self._exchange_after_backward(True)
        self._scatter_gradients()
        self.is_gathered = False

    def _scatter_gradients(self) -> None:
        """At the end of any backward pass, FSDP scatters the gradients that it finds."""
        with self.weights.pause():
            torch.autograd.backward(
                self.prepare_backward([torch.zeros((), device=self.weights.device, requires_grad=True)])
            )

    def _exchange_after_backward(self, exchange: bool) -> None:
        assert isinstance(self, FSDPModule)
        self.set_requires_gradient_sync(exchange)
        self.set_reshard_after_backward(exchange)

    def free(self) -> None:
        """Free gathered weights that no backward pass will free."""
        set_in_forward(self, False)
        with self.weights.pause():
            if self.uneven:
                self.uneven.unpin()
            for unit in (self, *self.units):
                assert isinstance(unit, FSDPModule)
                unit.reshard()
        self.is_gathered = False

    def _gather_if_running(self, *hook_arguments: Any) -> None:
        if self._running and not self.is_gathered and not self.weights.paused:
            self.weights.before_gather("the module's weights")
            self.gather()

    def _pair(self, entries: list[tuple[nn.Module, str, DTensor]], *hook_arguments: Any) -> None:
        """FSDP makes a gathered parameter once, so each entry is needed only until that is seen."""
        for layer, name, shard in entries:
            if self.weights.is_ready(current := parameter_table(layer).get(name, shard)):
                self.weights.copies.add_gathered(shard, current)
        entries[:] = [entry for entry in entries if self.weights.copies.gathered(entry[2]) is None]

    def _pause(self, *hook_arguments: Any) -> None:
        self._pauses.append(self.weights.paused)
        self.weights.paused = True
        self.weights.step_aside()

    def _resume(self, *hook_arguments: Any) -> None:
        self.weights.paused = self._pauses.pop()
        self.weights.step_in()


def _entries(layer: nn.Module) -> list[tuple[nn.Module, str, DTensor]]:
    parameters = layer.named_parameters(recurse=False)
    return [(layer, name, parameter) for name, parameter in parameters if isinstance(parameter, DTensor)]
