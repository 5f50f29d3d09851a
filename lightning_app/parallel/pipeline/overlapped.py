"""A pipeline's stages overlap inside one call of a network, while the step runs once on the whole batch.

The call's samples pass through the stages as microbatches, in GPipe's order. Autograd goes through the same nodes in
reverse, so the backward pass overlaps too.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.batch.batch_shard import BatchCollectives
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.batch.division_rules import Rule
from lightning_app.parallel.batch.rows import ShardScope, key_of
from lightning_app.parallel.batch.shares import Share
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.pipeline.accumulation import AddingInPlace, large_weights
from lightning_app.parallel.pipeline.chain import ExchangeChain
from lightning_app.parallel.pipeline.deferred import marked_objects, with_deferred_objects
from lightning_app.parallel.pipeline.placeholders import Placeholders
from lightning_app.parallel.pipeline.routes import Route
from lightning_app.parallel.pipeline.schedules import Event
from lightning_app.parallel.pipeline.stage import StageRun
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap
from lightning_app.parallel.snapshot import Snapshot, same


class _Outputs(NamedTuple):
    """What the last stage has of a call's outputs."""

    form: bytes
    dimensions: list[int | None]
    pieces: list[tuple[Tensor, ...]]
    """For each output, that of each microbatch."""


class OverlappedCall:
    """One such call. All ranks make it together.

    Args:
        placed: The cut model.
        chain: A new one.
        scope: Its group is the pipeline if large outputs are to be divided among the stages.
        timeline: Gets this stage's passes.
    """

    def __init__(self, placed: PlacedModel, chain: ExchangeChain, scope: ShardScope, timeline: list[Event]) -> None:
        self.placed, self.chain, self.scope, self.timeline = placed, chain, scope, timeline
        self.group, self.last = placed.mesh.pipeline, placed.mesh.pipeline.size - 1
        self.has_drawn = False
        """Whether any rank has drawn random numbers in the call."""

    def microbatches(self, call: LayerCall, rule: Rule, count: int) -> list[list[Tensor]]:
        samples, given = rule.samples(call, None) or 0, call.inputs.tensors
        entered = iter(self.chain.enter([tensor for tensor in given if tensor.requires_grad]))
        tensors = [next(entered) if tensor.requires_grad else tensor for tensor in given]
        sizes = [Share.of(samples, index, count).rows for index in range(count)]
        by_tensor = (
            [tensor] * count if at is None else tensor.split(sizes, at)
            for tensor, at in zip(tensors, rule.inputs or (), strict=True)
        )
        return [list(part) for part in zip(*by_tensor, strict=True)]

    def run(
        self,
        call: LayerCall,
        rule: Rule,
        routes: list[Route],
        parts: list[list[Tensor]],
        seed: tuple[int, ...],
        in_lock_step: Callable[[], Any],
    ) -> Any:
        """The call's output on all stages. ``in_lock_step`` runs it again, for any object that the stages have shared.

        Raises:
            CannotOverlap: On all ranks. The call has then changed nothing.
        """
        before = Snapshot(call.layer, by_value=False, of_forward=True)
        outputs, problem = self._pass_through(call, rule, routes, parts, seed)
        # Each microbatch would make such a change once more, and only on one stage.
        paths = (change.place.path for change in before.changes())
        if changed := [path for path in paths if not any(path in route.caches for route in routes)]:
            problem = problem or f"it changes {changed[0]}"
        about = (outputs.form, list(map(self._rows_by_stage, outputs.dimensions, outputs.pieces))) if outputs else None
        own = problem, about, self.has_drawn
        ranks = self.placed.mesh.world.all_gather_checked(f"ending the call of {call.name}", own)
        if problem := next((problem for problem, *_ in ranks if problem), None):
            self.has_drawn = False
            before.restore()
            raise CannotOverlap(problem)
        self.has_drawn = any(has_drawn for *_, has_drawn in ranks)
        form, counts = self.placed.mesh.by_pipeline(ranks)[-1][1]
        tensors = self._hand_out(call, outputs, counts)
        if len(tensors) == len(rule.like_inputs):
            tensors = list(map(call.like_input, tensors, rule.like_inputs))
        return with_deferred_objects(Packed(form, [], []).unpack(tensors), in_lock_step)

    def _pass_through(
        self, call: LayerCall, rule: Rule, routes: list[Route], parts: list[list[Tensor]], seed: tuple[int, ...]
    ) -> tuple[_Outputs | None, str | None]:
        """The outputs on the last stage, and any problem. After one, the stages still exchange empty messages."""
        placed, chain, stage, problem = self.placed, self.chain, self.group.rank, None
        in_place = set() if placed.weights or placed.direct.compiles else large_weights(call.layer.parameters())
        outputs: list[Any] = []
        for index, (route, part) in enumerate(zip(routes, parts, strict=True)):
            received, sent = chain.receive(stage - 1) if stage else [], list[Tensor | None]([None])
            if any(tensor is None for tensor in received):
                problem = problem or ""  # The earlier stage says which.
            if problem is None:
                placeholders = Placeholders(placed.device, lambda: placed.is_gathering)
                run = StageRun(
                    route, stage, dict(zip(route.crossing[stage], received, strict=True)), (*seed, index), placeholders
                )
                try:
                    outputs.append(self._timed(index, partial(self._run_stage, run, call, part, in_place)))
                    sent = [run.values[key] for key in route.crossing[stage + 1]]
                except Exception as error:  # If it is the user's, lock step raises it on all ranks.
                    problem = str(error) if isinstance(error, CannotOverlap) else f"it fails on a microbatch ({error})"
            if problem is not None and placed.mesh.shards.size > 1:  # The stage's other shards may be waiting.
                raise UserError(
                    f"Sharded stages cannot go on in {call.name}, because {problem or 'one has failed'}. Use fsdp."
                )
            if stage < self.last:
                chain.send(sent, stage + 1)
        if problem is not None or stage < self.last:
            return None, problem
        joined = _collect(outputs, rule)
        return joined, None if joined else "its outputs cannot be joined"

    def _timed(self, index: int, run: Callable[[], Any]) -> Any:
        starts = [time.time()]

        def end(kind: Any) -> None:
            self.timeline.append(Event(self.group.rank, index, kind, starts[-1], time.time()))

        self.chain.on_backward(partial(end, "backward"))
        output = run()
        end("forward")
        self.chain.on_backward(lambda: starts.append(time.time()))
        return output

    def _run_stage(self, run: StageRun, call: LayerCall, part: list[Tensor], in_place: set[int]) -> Any:
        run.may_be_recomputed = False
        with self.placed.alone(), AddingInPlace.of(in_place):
            output = self.placed.run_step(run, lambda: run_forward(call, [tensor.clone() for tensor in part]))
        self.has_drawn |= run.has_drawn
        run.placeholders.require_real(output, "its output")
        if run.placeholders.misuse:
            raise CannotOverlap(run.placeholders.misuse)
        return output

    def _rows_by_stage(self, at: int | None, pieces: tuple[Tensor, ...]) -> tuple[int, ...] | None:
        """How many rows of an output each stage is to have. None if each gets them all."""
        is_large = sum(piece.numel() for piece in pieces) >= self.scope.smallest and type(pieces[0]) is Tensor
        if not (is_large and at == 0 and self.scope.group is self.group and len(pieces) > self.last):
            return None
        return tuple(sum(map(len, self._of_stage(pieces, stage))) for stage in range(self.group.size))

    def _of_stage(self, pieces: tuple[Tensor, ...], stage: int) -> tuple[Tensor, ...]:
        return pieces[Share.of(len(pieces), stage, self.group.size).span]

    def _hand_out(
        self, call: LayerCall, outputs: _Outputs | None, counts: list[tuple[int, ...] | None]
    ) -> list[Tensor]:
        chain, own = self.chain, list[Any]()
        triples = list(zip(outputs.dimensions, outputs.pieces, counts, strict=True)) if outputs else []
        for stage in range(self.group.size) if any(counts) else ():
            if outputs:
                own = [torch.cat(self._of_stage(pieces, stage)) for _, pieces, rows in triples if rows]
                chain.send(own, stage) if stage < self.last else None
            elif stage == self.group.rank:
                own = chain.receive(self.last)
        small = [pieces[0] if at is None else torch.cat(pieces, at) for at, pieces, rows in triples if not rows]
        whole, divided = iter(chain.broadcast(small, self.last)), iter(chain.keep(own))
        return [
            BatchCollectives(self.scope, rows, key_of(call.name, number)).from_call(next(divided), True)
            if rows
            else next(whole)
            for number, rows in enumerate(counts)
        ]


def run_forward(call: LayerCall, tensors: list[Tensor]) -> Any:
    """Through the layer's present ``forward``, where a trace or a stage has stepped in."""
    return call._replace(forward=call.layer.forward).with_tensors(tensors).run()


def _collect(outputs: list[Any], rule: Rule) -> _Outputs | None:
    packed: list[Any] = [pack(output) for output in outputs]
    if packed[0] and len(packed[0].tensors) < len(rule.outputs):  # Each stage has added its own part to some object.
        packed, kept = [pack(marked_objects(output)) for output in outputs], [not one for one in rule.in_objects]
        rule = Rule(None, tuple(compress(rule.outputs, kept)), tuple(compress(rule.output_ranks, kept)))
    if not all(one and one.form == packed[0].form and not one.local for one in packed):
        return None
    shapes = [[tensor.shape for tensor in one.tensors] for one in packed]
    if not all(rule.fits(own, shapes[0]) for own in shapes):
        return None
    pieces = list(zip(*(one.tensors for one in packed), strict=True))
    if not all(
        same(own[0], piece) for at, own in zip(rule.outputs, pieces, strict=True) if at is None for piece in own
    ):
        return None
    return _Outputs(packed[0].form, list(rule.outputs), pieces)
