"""The executor for a pipeline whose stages do not overlap. It serves any step, since that runs once and on every rank.

A block runs on the stage that holds it, which sends its output to the others, and later the gradient of its input. A
weight that the step uses outside such a block is borrowed.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.seeds import get_random_state, has_drawn_since, set_random_state
from lightning_app.parallel.counted import CountedLoss, OnCountedLoss
from lightning_app.parallel.execution.calls import CallHandler, call_with
from lightning_app.parallel.execution.direct import DirectExecutor
from lightning_app.parallel.execution.executor import Call
from lightning_app.parallel.execution.handover import Handover
from lightning_app.parallel.execution.overlapped import Overlap
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.blocks import Slot
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.torch_internals import is_in_transform
from lightning_app.parallel.trials import trial


class LockStepExecutor(DirectExecutor):
    def __init__(self, placed: PlacedModel, say_once: SayOnce) -> None:
        super().__init__(placed, say_once)
        self._blocks = _Blocks(placed)
        if placed.layout.whole_batch and placed.mesh.pipeline.size > 1:
            self._divider.overlap = Overlap(placed, self._blocks.anchor, self._blocks.inside, say_once)

    def _call(self, call: Call, batch: Any) -> Any:
        placed, borrowing = self.placed, self.placed.borrowing
        if borrowing is None:
            return placed.run_step(call, batch)

        def anchored() -> Any:
            with _ThroughAllStages(self._blocks.anchor):
                return call(batch)

        outer, borrowing.in_step = borrowing.in_step, True
        try:
            output = placed.run_step(placed.run_hook, anchored)
            self.mesh.pipeline.meet("past its last layer")
            return output
        finally:
            borrowing.in_step = outer

    def _intercept_blocks(self, patches: Patches, for_backward: bool) -> None:
        if self.mesh.pipeline.size > 1:
            self._blocks.install(patches, for_backward)


class _Blocks(CallHandler):
    """A block is a call whose weights are all on one rank, and that has no effect but its output and its buffers."""

    def __init__(self, placed: PlacedModel) -> None:
        # FSDP wraps each argument of a unit, so on its own stage a tensor that is passed twice arrives as two.
        super().__init__(placed.module, repeats=placed.layout.sharding is not None)
        self.placed, self.group = placed, placed.mesh.pipeline
        self.anchor = torch.empty(0, device=placed.device, requires_grad=True)
        """Every block's output depends on it, so that all ranks take part in its backward pass."""
        self._handovers: list[Handover] = []
        self._owners: dict[Hashable, int | None] = {}

    def install(self, patches: Patches, for_backward: bool) -> None:
        while self._handovers and not for_backward:  # Those of the step before.
            self._handovers.pop().ties.clear()
        super().install(patches, for_backward)

    def handle(self, name: str, forward: Callable[..., Any], inputs: Packed, kind: Hashable) -> tuple[Any] | None:
        layer, borrowing = self.layers[name], self.placed.borrowing
        assert borrowing is not None
        if has_users_hooks_inside(layer):
            return None
        # A trial gathers weights, so the replicas that share them run it together, even if the call is new to only one.
        is_new = any(self.placed.mesh.shards.meet(f"calling {name}", kind not in self._owners))
        if not is_new and self._owners[kind] is None:
            return None
        self.group.meet(f"calling {name}")
        # An operation on a weight that is an argument borrows it.
        tensors = [tensor.clone() if self.placed.name_of(tensor) else tensor for tensor in inputs.tensors]
        with borrowing.in_block(next(layer.buffers(), None) is not None), self.inside():
            if is_new:
                self._owners[kind] = self._find_owner(name, forward, inputs._replace(tensors=tensors))
            owner = self._owners[kind]
            return None if owner is None else (self._run_on(owner, name, forward, inputs, tensors),)

    def _find_owner(self, name: str, forward: Callable[..., Any], inputs: Packed) -> int | None:
        layer, plan = self.layers[name], self.placed.plan
        holders = [set(plan.ranks_holding(weight)) for weight, _ in layer.named_parameters(name)]
        holders += [{plan.ranks_holding(buffer)[0]} for buffer, _ in layer.named_buffers(name)]
        if not (common := set.intersection(*holders)):
            return None

        def has_no_other_effect() -> bool:
            args, kwargs = inputs.unpack([tensor.detach().clone() for tensor in inputs.tensors])
            try:
                with torch.no_grad(), trial(layer, args, kwargs) as watch, OnCountedLoss(_needs_all_ranks):
                    output = pack(forward(*args, **kwargs))
                    only_buffers = all(change.place.is_buffer for change in watch.state.changes())
            except Exception:
                return False
            return output is not None and not output.local and only_buffers and not watch.has_hidden_inputs

        return min(common) if self.group.result_of(min(common), has_no_other_effect) else None

    def _run_on(self, owner: int, name: str, forward: Callable[..., Any], inputs: Packed, tensors: list[Tensor]) -> Any:
        handover, output, about = Handover(self.group, owner, self.anchor), None, None
        self._handovers.append(handover)
        tensors = handover.to_owner(tensors)
        if self.group.rank == owner:
            before = get_random_state()
            try:
                output = pack(call_with(forward, inputs, tensors))
                if output is None or output.local:
                    raise UserError(f"The output of {name} cannot be sent to the other stages. Use ddp or fsdp.")
            except Exception as error:  # The step may catch it, and must then do so on all ranks.
                self.group.broadcast_object(f"{name} has raised {error!r} on another stage.", owner)
                raise
            slots = [(Slot(tensor, number), tensor.requires_grad) for number, tensor in enumerate(output.tensors)]
            about = output.form, slots, get_random_state() if has_drawn_since(before) else None
        about = self.group.broadcast_object(about, owner)
        if isinstance(about, str):
            raise RuntimeError(about)
        form, slots, random_state = about
        if random_state:
            set_random_state(random_state)
        return Packed(form, [], []).unpack(handover.from_owner(output.tensors if output else None, slots))


def _needs_all_ranks(loss: CountedLoss) -> Tensor:
    raise Obstacle("it counts the targets of all replicas")


class _ThroughAllStages(TorchFunctionMode):
    """A backward pass to some inputs skips what does not lead to them, which must be the same on all ranks."""

    def __init__(self, anchor: Tensor) -> None:
        super().__init__()
        self.anchor = anchor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_in_transform():
            raise UserError(
                "A pipeline's stages cannot go through torch.func, such as vmap. Use torch.autograd.grad, or ddp."
            )
        if func is torch.autograd.grad and any(isinstance(tensor, torch.nn.Parameter) for tensor in args[1]):
            raise UserError(
                "Under a pipeline, torch.autograd.grad cannot reach the weights of other stages. Call backward instead."
            )
        if func in (Tensor.backward, torch.autograd.backward) and (inputs := kwargs.get("inputs")) is not None:
            kwargs = kwargs | {"inputs": [*([inputs] if isinstance(inputs, Tensor) else inputs), self.anchor]}
        return func(*args, **kwargs)
