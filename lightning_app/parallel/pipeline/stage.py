"""One stage's part of a step: what it receives, which blocks it runs, and what it sends on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_app.parallel.batch.seeds import reseed, torch_generators
from lightning_app.parallel.blocks import Output, TensorSpec, intercept
from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.pipeline.placeholders import Placeholders
from lightning_app.parallel.pipeline.routes import Route
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.sharding.remote import View, seen_as
from lightning_app.parallel.torch_internals import has_saved_tensor_hooks, without_modes


class StageEnded(BaseException):
    """Leaves the user's step. It is no ``Exception``, so that the step's own handlers let it pass."""


class StageRun:
    """Runs the module's step on one microbatch as ``stage`` sees it. With nothing ``received``, only its losses."""

    def __init__(
        self,
        route: Route,
        stage: int,
        received: dict[Output, Tensor] | None,
        seed: tuple[int, ...],
        placeholders: Placeholders,
    ) -> None:
        self.route, self.stage, self.seed, self.placeholders = route, stage, seed, placeholders
        self.is_dry, self.may_be_recomputed = received is None, True
        self.values = received or {}
        self._next, self._inside = 0, False
        self.has_drawn = False
        """Whether it has drawn from torch's generators, as for dropout."""
        self._seeded: list[Tensor] = []

    def __call__(self, step: Callable[[], Any]) -> Any:
        """Return the step's output on the last stage, and None on the others."""
        self._reseed()
        try:
            with Patches() as patches, self.placeholders:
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
        finally:
            self._note_draws()
        if self._next != len(self.route.calls):
            raise CannotOverlap(f"it calls {self.route.calls[self._next].name} in some steps only")
        return output

    def outgoing(self, device: torch.device) -> list[Tensor]:
        return [spec.flatten(self.values[key]).to(device) for key, spec in self.route.crossing[self.stage + 1].items()]

    def _end(self, name: str, *hook_arguments: Any) -> None:
        calls, index = self.route.calls, self._next
        if (
            not self._inside
            and index < len(calls)
            and calls[index].name == name
            and self.route.stages[index] > self.stage
        ):
            raise StageEnded

    def _block(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.may_be_recomputed and has_saved_tensor_hooks():
            raise CannotOverlap(f"it recomputes {name} by itself, in place of the strategy's activation_checkpointing")
        if self._inside:
            return forward(*args, **kwargs)
        index, calls = self._next, self.route.calls
        if index == len(calls) or calls[index].name != name:
            raise CannotOverlap(f"it calls {name} in some steps only")
        self._next += 1
        if self.route.stages[index] > self.stage:  # The step has called its forward method directly.
            raise StageEnded
        is_needed = any(loss.block == index for loss in self.route.losses) if self.is_dry else True
        with self.placeholders.paused():
            if self.route.stages[index] < self.stage or not is_needed:
                form = calls[index].form
                assert form is not None
                output = form.unpack([self._answer(index, spec) for spec in calls[index].specs])
            else:
                self.placeholders.require_real((args, kwargs), f"the input of {name}")
                self._inside = True
                with seen_as(View.PLANNED):
                    output = forward(*args, **kwargs)
                self._inside = False
                self._keep(index, output)
        # Random draws between blocks must agree among the stages, although only one of them ran this block.
        self._reseed(index)
        return output

    def _reseed(self, *block: int) -> None:
        self._note_draws()
        reseed(*self.seed, *block)
        self._seeded = [] if self.has_drawn else [generator.get_state() for generator in torch_generators()]

    def _note_draws(self) -> None:
        with without_modes():
            pairs = zip(torch_generators(), self._seeded, strict=False)
            self.has_drawn |= not all(generator.get_state().equal(state) for generator, state in pairs)

    def _answer(self, index: int, spec: TensorSpec) -> Tensor:
        value, device = self.values.get(Output(index, spec.number)), self.placeholders.device
        return (
            self.placeholders.add(spec.zeros(device))
            if value is None
            else value.to(spec.home(device), spec.dtype, copy=True)
        )

    def _keep(self, index: int, output: Any) -> None:
        call = self.route.calls[index]
        sent = [spec for spec in call.specs if Output(index, spec.number) in self.route.crossing[self.stage + 1]]
        packed = pack(output) if sent or self.route.is_predicted else None
        tensors = packed.tensors if packed else []
        if self.route.is_predicted:
            expected = call.form, [(spec.shape, spec.dtype) for spec in call.specs]
            if not packed or (packed._replace(tensors=[]), [(t.shape, t.dtype) for t in tensors]) != expected:
                raise CannotOverlap(f"the output of {call.name} does not follow from its outputs for other shapes")
        for spec in sent:
            if len(tensors) != len(call.specs) or tensors[spec.number].shape != spec.shape:
                raise CannotOverlap(f"the shape of the output of {call.name} depends on the values of its input")
            self.values[Output(index, spec.number)] = tensors[spec.number].clone()  # The step may change it in place.
