"""One stage's part of a step: what it receives, which blocks it runs, and what it sends on."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.batches.seeds import reseed
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.planning.blocks import Output, Slot, fill_slots, intercept
from lightning_app.parallel.planning.plan import Plan
from lightning_app.parallel.planning.tracing import Inner, Trace
from lightning_app.parallel.trees import map_tensors


class Route:
    """The way of one kind of microbatch through the stages.

    All that crosses a cut travels as one flat tensor. That keeps it and its gradient contiguous, which gloo needs, and
    lets microbatches of different sizes share a receive buffer.
    """

    def __init__(self, module: LightningModule, trace: Trace, stages: Sequence[int], plan: Plan) -> None:
        self.calls, self.stages = trace.calls, stages
        self.blocks = {call.name: module.get_submodule(call.name) for call in self.calls}
        self.crossing: list[dict[Output, Slot]] = [{} for _ in range(plan.stages + 1)]
        """For each stage, what it receives. A skip connection appears at every cut that it passes."""
        parameters = dict(module.named_parameters())
        for stage, needs in (
            *zip(stages, (c.needs for c in self.calls), strict=True),
            (plan.stages - 1, trace.final_needs),
        ):
            for source in sorted(needs, key=str):
                if isinstance(source, Output):
                    for receiver in range(stages[source.call] + 1, stage + 1):
                        self.crossing[receiver][source] = self.calls[source.call].slots[source.number]
                elif isinstance(source, Inner) and stages[source.call] != stage:
                    raise _unplanned(f"a tensor that {self.calls[source.call].name} does not return")
                elif source in parameters and plan.rank_of(stage) not in plan.ranks_holding(str(source)):
                    raise _unplanned(f"the parameter {source}")

    def size(self, stage: int) -> int:
        return sum(slot.shape.numel() for slot in self.crossing[stage].values())

    def dtype(self, stage: int) -> torch.dtype:
        """A type that holds all that ``stage`` receives exactly. float64 serves for indices and masks."""
        kinds = [
            slot.dtype if slot.dtype.is_floating_point else torch.float64 for slot in self.crossing[stage].values()
        ]
        return reduce(torch.promote_types, kinds) if kinds else torch.bfloat16


class _StageEnded(BaseException):
    """Leaves the user's step. It is no ``Exception``, so that the step's own handlers let it pass."""


class StageRun:
    """Runs the module's step on one microbatch as ``stage`` sees it."""

    def __init__(self, route: Route, stage: int, received: Tensor, seed: tuple[int, ...]) -> None:
        self.route, self.stage, self.seed, self.device = route, stage, seed, received.device
        slots = route.crossing[stage]
        pieces = received[: route.size(stage)].split([slot.shape.numel() for slot in slots.values()]) if slots else ()
        self.values = {key: slot.unflatten(piece) for (key, slot), piece in zip(slots.items(), pieces, strict=True)}
        self._next, self._inside = 0, False

    def __call__(self, step: Callable[[], Any]) -> Any:
        """Return the step's output on the last stage, and None on the others."""
        reseed(*self.seed)
        try:
            with Patches() as patches:
                intercept(self.route.blocks, self._block, patches)
                later = (
                    call.name for call, at in zip(self.route.calls, self.route.stages, strict=True) if at > self.stage
                )
                if end := next(later, None):  # Before FSDP's hook, which would gather that block's weights.
                    hook = self.route.blocks[end].register_forward_pre_hook(partial(self._end, end), prepend=True)
                    patches.on_undo(hook.remove)
                output = step()
        except _StageEnded:
            return None
        if self._next != len(self.route.calls):
            raise _other_path("nothing more", self.route.calls[self._next].name)
        return output

    def outgoing(self) -> list[Tensor]:
        return [slot.flatten(self.values[key]) for key, slot in self.route.crossing[self.stage + 1].items()]

    def _end(self, name: str, *hook_arguments: Any) -> None:
        calls, index = self.route.calls, self._next
        if (
            not self._inside
            and index < len(calls)
            and calls[index].name == name
            and self.route.stages[index] > self.stage
        ):
            raise _StageEnded

    def _block(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        index, calls = self._next, self.route.calls
        if index == len(calls) or calls[index].name != name:
            raise _other_path(name, calls[index].name if index < len(calls) else "nothing more")
        self._next += 1
        if self.route.stages[index] > self.stage:  # The step has called its forward method directly.
            raise _StageEnded
        if self.route.stages[index] < self.stage:
            output = fill_slots(calls[index].form, lambda slot: self._answer(index, slot))
        else:
            self._inside = True
            output = forward(*args, **kwargs)
            self._inside = False
            self._keep(index, output)
        # Random draws between blocks must agree among the stages, although only one of them ran this block.
        reseed(*self.seed, index)
        return output

    def _answer(self, index: int, slot: Slot) -> Tensor:
        value = self.values.get(Output(index, slot.number))
        return slot.zeros(self.device) if value is None else value.to(slot.dtype, copy=True)

    def _keep(self, index: int, output: Any) -> None:
        slots = iter(self.route.calls[index].slots)

        def keep(tensor: Tensor) -> Tensor:
            slot = next(slots)
            if Output(index, slot.number) in self.route.crossing[self.stage + 1]:
                if tensor.shape != slot.shape:
                    raise UserError(
                        f"The shape of the output of {self.route.calls[index].name} depends on the values of its "
                        "input, so it cannot cross a cut. Set split_at to another place, or use ddp or fsdp."
                    )
                self.values[Output(index, slot.number)] = tensor.clone()  # The step may go on to change it in place.
            return tensor

        map_tensors(keep, output)


def _other_path(called: str, expected: str) -> UserError:
    return UserError(
        f"The step called {called} where it called {expected} before, on inputs of the same shape. A pipeline needs "
        "the same layers in the same order. Move the branch inside one submodule, or use ddp or fsdp."
    )


def _unplanned(what: str) -> UserError:
    return UserError(
        f"This step needs {what} on a stage that does not have it. Use it only inside the network and alike in all "
        "steps, set split_at to another place, or use ddp or fsdp."
    )
