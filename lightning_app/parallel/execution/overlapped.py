"""A pipeline's stages overlap inside one call of a network, while the step runs once on the whole batch.

The call's samples pass through the stages as microbatches, in GPipe's order. Autograd goes through the same nodes in
reverse, so the backward pass overlaps too. A call that this cannot serve runs in lock step.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.console import SayOnce
from lightning_app.parallel.batches.microbatches import count_microbatches
from lightning_app.parallel.batches.seeds import remember_random_state
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.execution.batch_norm import training_batch_norms
from lightning_app.parallel.execution.calls import call_with
from lightning_app.parallel.execution.chain import Chain
from lightning_app.parallel.execution.division_rules import Rule
from lightning_app.parallel.execution.route_finding import RouteFinder
from lightning_app.parallel.execution.routes import Route
from lightning_app.parallel.execution.stage import StageRun, without_fused_encoder
from lightning_app.parallel.execution.stand_ins import StandIns
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.elsewhere import View
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.blocks import ancestors, intercept
from lightning_app.parallel.planning.plan import Obstacle
from lightning_app.parallel.snapshot import same
from lightning_app.parallel.step_snapshot import StepSnapshot
from lightning_app.parallel.torch_internals import has_saved_tensor_hooks, is_in_autograd_function, is_in_backward

_SETBACKS = 3  # After so many calls of one kind that had to run in lock step, overlapping is not tried again.


class Overlap:
    """All ranks call its methods together.

    Args:
        placed: The cut model.
        anchor: As for ``Chain``.
        outside_lock_step: A context in which the ranks run layers by themselves.
        say_once: For notices.
    """

    def __init__(
        self,
        placed: PlacedModel,
        anchor: Tensor,
        outside_lock_step: Callable[[], AbstractContextManager[None]],
        say_once: SayOnce,
    ) -> None:
        self.placed, self.anchor, self.outside_lock_step, self.say_once = placed, anchor, outside_lock_step, say_once
        self.group, self._cut = placed.mesh.pipeline, ancestors(placed.plan.cuts)
        self._finder_for = cache(partial(RouteFinder, placed))
        self._setbacks: Counter[Hashable] = Counter()
        self._chains: list[Chain] = []

    def begin_step(self) -> None:
        while self._chains:
            self._chains.pop().close()

    def may_serve(self, name: str, layer: nn.Module, inputs: Packed, kind: Hashable) -> bool:
        placed = self.placed
        if name not in self._cut or placed.root or placed.plan.stages != self.group.size:
            return False
        # Recomputation would repeat the exchanges in the middle of a backward pass.
        if is_in_backward() or has_saved_tensor_hooks() or is_in_autograd_function() or training_batch_norms(layer):
            return False
        return self._setbacks[kind] < _SETBACKS and not any(map(placed.name_of, inputs.tensors))

    def run(self, name: str, layer: nn.Module, inputs: Packed, rule: Rule, kind: Hashable) -> tuple[Any] | None:
        """The call's output on all stages, or None if it is to run in lock step. It has then changed nothing."""
        samples = rule.samples(inputs.tensors) or 0
        count = count_microbatches(samples, samples, self.placed.layout, 1)[1]
        # Each microbatch draws from a seed of its own, and the step's draws go on as if the call had made none.
        restore, seed = remember_random_state(), (int(torch.randint(2**31, ())), len(self._chains))
        self._chains.append(chain := Chain(self.group, self.anchor))
        with self.outside_lock_step(), self.placed.as_placed(View.ZEROS), without_fused_encoder():
            entered = iter(chain.enter([tensor for tensor in inputs.tensors if tensor.requires_grad]))
            tensors = [next(entered) if tensor.requires_grad else tensor for tensor in inputs.tensors]
            sizes = [Share.of(samples, index, count).rows for index in range(count)]
            by_tensor = (
                [tensor] * count if at is None else tensor.split(sizes, at)
                for tensor, at in zip(tensors, rule.inputs, strict=True)
            )
            parts = [list(part) for part in zip(*by_tensor, strict=True)]

            def call(part: list[Tensor]) -> Any:
                return call_with(layer.forward, inputs, part)

            modes = tuple(inner.training for inner in layer.modules())
            finder = self._finder_for(layer)
            routes, obstacle = finder.find((kind, modes), seed, call, parts, not self._setbacks[kind])
            before = StepSnapshot(layer)
            output, problem = (
                (None, str(obstacle)) if obstacle else self._pass_through(chain, routes, call, parts, seed, rule)
            )
            # Each microbatch would make such a change once more, and only on one stage.
            paths = (change.place.path for change in before.changes())
            if changed := [path for path in paths if not any(path in route.caches for route in routes)]:
                problem = problem or f"it changes {changed[0]}"
            ranks = self.placed.mesh.world.meet(f"ending the call of {name}", (problem, output and output.form))
            restore()
            if problem := next((problem for problem, _ in ranks if problem), None):
                before.restore()
                finder.forget()
                self._fall_back(name, kind, problem)
                return None
            form = self.placed.mesh.by_pipeline(ranks)[-1][1]
            return (
                Packed(form, [], []).unpack(chain.broadcast(output.tensors if output else (), self.group.size - 1)),
            )

    def _fall_back(self, name: str, kind: Hashable, problem: str) -> None:
        self._setbacks[kind] += 1
        if self._setbacks[kind] == _SETBACKS:
            self.say_once(
                f"Notice: the call of {name} cannot be divided among microbatches, because {problem}. So the "
                "pipeline's stages take turns in it. The result is still that of one process."
            )

    def _pass_through(
        self,
        chain: Chain,
        routes: list[Route],
        call: Callable[[list[Tensor]], Any],
        parts: list[list[Tensor]],
        seed: tuple[int, ...],
        rule: Rule,
    ) -> tuple[Packed | None, str | None]:
        """The joined output on the last stage, and any problem. After one, the stages still exchange empty messages."""
        stage, is_last, problem = self.group.rank, self.group.rank == self.group.size - 1, None
        outputs: list[Packed | None] = []
        for index, (route, part) in enumerate(zip(routes, parts, strict=True)):
            received, sent = chain.receive(stage - 1) if stage else [], list[Tensor | None]([None])
            if any(tensor is None for tensor in received):
                problem = problem or ""  # The earlier stage says which.
            if problem is None:
                stand_ins = StandIns(self.placed.device, lambda: False)
                values = dict(zip(route.crossing[stage], received, strict=True))
                run = StageRun(route, stage, values, (*seed, index), stand_ins)
                try:
                    outputs.append(self._run_stage(run, partial(call, [tensor.clone() for tensor in part])))
                    sent = [run.values[key] for key in route.crossing[stage + 1]]
                except Exception as error:  # If it is the user's, lock step raises it on all ranks.
                    problem = str(error) if isinstance(error, Obstacle) else f"it fails on a microbatch ({error})"
            if not is_last:
                chain.send(sent, stage + 1)
        if problem is not None or not is_last:
            return None, problem
        joined = _join(outputs, rule)
        return joined, None if joined else "its outputs cannot be joined"

    def _run_stage(self, run: StageRun, call: Callable[[], Any]) -> Packed | None:
        def watched() -> Any:
            with Patches() as patches:
                intercept(run.route.blocks, _outside_recomputation, patches)
                patches.on_undo(partial(setattr, Tensor, "register_hook", Tensor.register_hook))
                Tensor.register_hook = _refuse_hook  # type: ignore[method-assign]
                return call()

        with self.placed.alone():
            output = pack(run(watched))
        run.stand_ins.require_real(output and output.tensors, "its output")
        if run.stand_ins.misuse:
            raise Obstacle(run.stand_ins.misuse)
        return output


def _outside_recomputation(name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if has_saved_tensor_hooks():
        raise Obstacle(f"it recomputes {name} by itself, in place of the strategy's activation_checkpointing")
    return forward(*args, **kwargs)


def _refuse_hook(*args: Any) -> None:
    raise Obstacle("it has a hook on a gradient, which is to see all samples")


def _join(outputs: list[Any], rule: Rule) -> Packed | None:
    first = outputs[0]
    if not all(output and output.form == first.form and not output.local for output in outputs):
        return None
    shapes = [[tensor.shape for tensor in output.tensors] for output in outputs]
    if not all(rule.fits(own, shapes[0]) for own in shapes):
        return None
    by_tensor = list(zip(rule.outputs, zip(*(output.tensors for output in outputs), strict=True), strict=True))
    if not all(same(parts[0], part) for at, parts in by_tensor if at is None for part in parts):  # Such as a draw.
        return None
    return first._replace(tensors=[parts[0] if at is None else torch.cat(parts, at) for at, parts in by_tensor])
