"""One stage's part of a step: what it receives, which blocks it runs, and what it sends on."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_app.parallel.batches.seeds import reseed
from lightning_app.parallel.execution.stand_ins import StandIns
from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.elsewhere import View, seen_as
from lightning_app.parallel.planning.blocks import Output, Slot, intercept
from lightning_app.parallel.planning.plan import Obstacle, Plan
from lightning_app.parallel.planning.tracing import Inner, Trace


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
                        self.crossing[receiver][source] = slot = self.calls[source.call].slots[source.number]
                        if slot.dtype.is_complex:
                            raise Obstacle(f"the output of {self.calls[source.call].name} is complex")
                elif isinstance(source, Inner) and stages[source.call] != stage:
                    raise Obstacle(f"it uses a tensor that {self.calls[source.call].name} does not return")
                elif source in parameters and plan.rank_of(stage) not in plan.ranks_holding(str(source)):
                    raise Obstacle(f"it uses the weight {source} outside its stage")
        self.losses = trace.losses
        if any(loss.block is not None and stages[loss.block] < plan.stages - 1 for loss in self.losses):
            raise Obstacle("it computes a cross-entropy before the last stage")
        self.caches: set[str] = set()
        """The attributes in which the step keeps tensors that do not depend on its samples."""

    def size(self, stage: int) -> int:
        return sum(slot.shape.numel() for slot in self.crossing[stage].values())

    def dtype(self, stage: int) -> torch.dtype:
        """A type that holds all that ``stage`` receives exactly. float64 serves for indices and masks."""
        kinds = [
            slot.dtype if slot.dtype.is_floating_point else torch.float64 for slot in self.crossing[stage].values()
        ]
        return reduce(torch.promote_types, kinds) if kinds else torch.bfloat16


class StageEnded(BaseException):
    """Leaves the user's step. It is no ``Exception``, so that the step's own handlers let it pass."""


class StageRun:
    """Runs the module's step on one microbatch as ``stage`` sees it. With nothing ``received``, only its losses."""

    def __init__(
        self, route: Route, stage: int, received: Tensor | None, seed: tuple[int, ...], stand_ins: StandIns
    ) -> None:
        self.route, self.stage, self.seed, self.stand_ins = route, stage, seed, stand_ins
        self.is_dry = received is None
        slots = {} if received is None else route.crossing[stage]
        sizes = [slot.shape.numel() for slot in slots.values()]
        pieces = received[: sum(sizes)].split(sizes) if received is not None and slots else ()
        self.values = {key: slot.unflatten(piece) for (key, slot), piece in zip(slots.items(), pieces, strict=True)}
        self._next, self._inside = 0, False

    def __call__(self, step: Callable[[], Any]) -> Any:
        """Return the step's output on the last stage, and None on the others."""
        reseed(*self.seed)
        try:
            with Patches() as patches, self.stand_ins:
                intercept(self.route.blocks, self._block, patches)
                later = (
                    call.name for call, at in zip(self.route.calls, self.route.stages, strict=True) if at > self.stage
                )
                if end := next(later, None):  # Before FSDP's hook, which would gather that block's weights.
                    hook = self.route.blocks[end].register_forward_pre_hook(partial(self._end, end), prepend=True)
                    patches.on_undo(hook.remove)
                output = step()
        except StageEnded:
            return None
        if self._next != len(self.route.calls):
            raise Obstacle(f"it calls {self.route.calls[self._next].name} in some steps only")
        return output

    def outgoing(self, device: torch.device) -> list[Tensor]:
        return [slot.flatten(self.values[key]).to(device) for key, slot in self.route.crossing[self.stage + 1].items()]

    def _end(self, name: str, *hook_arguments: Any) -> None:
        calls, index = self.route.calls, self._next
        if (
            not self._inside
            and index < len(calls)
            and calls[index].name == name
            and self.route.stages[index] > self.stage
        ):
            raise StageEnded

    def _block(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:
            return forward(*args, **kwargs)
        index, calls = self._next, self.route.calls
        if index == len(calls) or calls[index].name != name:
            raise Obstacle(f"it calls {name} in some steps only")
        self._next += 1
        if self.route.stages[index] > self.stage:  # The step has called its forward method directly.
            raise StageEnded
        is_needed = any(loss.block == index for loss in self.route.losses) if self.is_dry else True
        with self.stand_ins.paused():
            if self.route.stages[index] < self.stage or not is_needed:
                form = calls[index].form
                assert form is not None
                output = form.unpack([self._answer(index, slot) for slot in calls[index].slots])
            else:
                self.stand_ins.require_real((args, kwargs), f"the input of {name}")
                self._inside = True
                with seen_as(View.PLANNED):
                    output = forward(*args, **kwargs)
                self._inside = False
                self._keep(index, output)
        # Random draws between blocks must agree among the stages, although only one of them ran this block.
        reseed(*self.seed, index)
        return output

    def _answer(self, index: int, slot: Slot) -> Tensor:
        value, device = self.values.get(Output(index, slot.number)), self.stand_ins.device
        return (
            self.stand_ins.add(slot.zeros(device))
            if value is None
            else value.to(slot.home(device), slot.dtype, copy=True)
        )

    def _keep(self, index: int, output: Any) -> None:
        call = self.route.calls[index]
        sent = [slot for slot in call.slots if Output(index, slot.number) in self.route.crossing[self.stage + 1]]
        tensors = packed.tensors if sent and (packed := pack(output)) else []
        for slot in sent:
            if len(tensors) != len(call.slots) or tensors[slot.number].shape != slot.shape:
                raise Obstacle(f"the shape of the output of {call.name} depends on the values of its input")
            self.values[Output(index, slot.number)] = tensors[slot.number].clone()  # The step may change it in place.
