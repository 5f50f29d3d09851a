"""For a step that sees the whole batch: each replica runs a network on its share, and all get the whole output.

Outside such a call every rank computes the same, and has the true gradient of each tensor. Inside, a gradient is larger
by the number of replicas. So the replicas' mean of a weight's gradients is that of one process, wherever it was used.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_app.parallel.batch.agreement import InputChecksum
from lightning_app.parallel.batch.autograd import AddDependency
from lightning_app.parallel.batch.batch_shard import BatchCollectives, BatchShard, plain, with_scaled_gradient
from lightning_app.parallel.batch.calls import CallHandler, LayerCall
from lightning_app.parallel.batch.collation import Collation
from lightning_app.parallel.batch.division_rules import Rule
from lightning_app.parallel.batch.known_rules import KnownRules
from lightning_app.parallel.batch.rows import ShardScope, key_of
from lightning_app.parallel.batch.seeds import RankRNG
from lightning_app.parallel.batch.shares import share_sizes
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.torch_internals import (
    has_saved_tensor_hooks,
    is_in_autograd_function,
    is_in_backward,
    never_compiled,
)

Cut = tuple[int, tuple[int, ...]] | None
"""The dimension along which a tensor is divided, and each rank's length in it."""


class Divider(CallHandler):
    """Divides calls among the ranks of ``scope``.

    Attributes:
        collation: That of the running step's batch.
        checksum: Of the inputs that this step has divided, which must be the same on all ranks.
        on_last_collective: Called in a backward pass once the rest of it needs no other rank.
    """

    takes_own_forward = True

    def __init__(self, module: nn.Module, mesh: Mesh, scope: ShardScope) -> None:
        super().__init__(module)
        self.scope, self.group, self.replicas = scope, scope.group, mesh.replicas.size
        self.rules = KnownRules(mesh.world, self._refused)
        self.collation: Collation | None = None
        self.checksum = InputChecksum(mesh.device)
        self.on_last_collective: Callable[[], None] | None = None
        self._is_dividing, self._count = False, 0
        self._were_divided: dict[nn.Module, bool] = {}

    def is_divided(self, layer: nn.Module) -> bool:
        """Whether a BatchNorm that is being called has a share of the samples. A recomputed one has what it had."""
        if not is_in_backward():
            self._were_divided[layer] = self._is_dividing
        self.scope.communicates_in_backward |= self._is_dividing and torch.is_grad_enabled()
        return self.is_active and self._were_divided.get(layer, False)

    @never_compiled
    def handle(self, call: LayerCall) -> tuple[Any] | None:
        # Recomputation repeats a call's collectives in the backward pass.
        self.scope.communicates_in_backward |= is_in_autograd_function() or has_saved_tensor_hooks()
        if not any(size > 1 for tensor in call.inputs.tensors for size in tensor.shape[:2]):
            return None
        call = call.with_tensors([tensor if _is_divided(tensor) else plain(tensor) for tensor in call.inputs.tensors])
        with self.inside():
            return self.serve(call._replace(kind=(call.kind, *map(_is_divided, call.inputs.tensors))))

    def serve(self, call: LayerCall, run: Callable[[LayerCall, Rule], Any] | None = None) -> tuple[Any] | None:
        """Divide the call if it has a rule. ``run`` takes the place of the layer's forward for this rank's share."""
        if self.group.size == 1:  # The ranks split the layers, and no batch.
            self.checksum.add(call.inputs.tensors)
            return (call.forward(*call.arguments[0], **call.arguments[1]),)
        rule = self.rules.find(call, self.collation)
        return self.follow(call, rule, run) if rule else None

    def follow(self, call: LayerCall, rule: Rule, run: Callable[[LayerCall, Rule], Any] | None) -> tuple[Any]:
        if (samples := rule.samples(call, self.collation) or 0) >= self.group.size:
            self.checksum.add(call.inputs.tensors)
            inputs, cuts = self._cuts(call, rule, samples)
            if output := self._divide(call._replace(inputs=inputs), rule, cuts, run or (lambda own, _: own.run())):
                return output
        return (call.with_tensors(list(map(plain, call.inputs.tensors))).run(),)

    def _refused(self, call: LayerCall, reason: str) -> None:
        """A layer without weights of its own costs little: those inside it are divided in its place."""
        if next(call.layer.parameters(recurse=False), None) is not None and call.name and self.replicas > 1:
            if any(isinstance(argument, PackedSequence) for argument in call.arguments[0]):
                reason = "it gets a PackedSequence, and pad_packed_sequence may lack its total_length"
            self.scope.notice(
                f"Notice: every rank runs {call.name} on the whole batch, because {reason}. That costs time.",
                f"undivided {call.name.partition('.')[0]}",
            )

    def _cuts(self, call: LayerCall, rule: Rule, samples: int) -> tuple[Packed, list[Cut]]:
        counts, rank = share_sizes(samples, self.group.size), self.group.rank
        if rule.inputs is not None:
            given = (tensor.rows.counts for tensor in call.inputs.tensors if isinstance(tensor, BatchShard))
            counts = next(filter(min, given), counts)
            return call.inputs, [None if at is None else (at, counts) for at in rule.inputs]
        assert self.collation is not None
        inputs, lengths = self.collation.part(call.arguments, sum(counts[:rank]), sum(counts[: rank + 1]))
        by_tensor = zip(
            *self.group.all_gather_checked(f"dividing the rows for {call.name}", list(filter(None, lengths))),
            strict=True,
        )
        return inputs, [(0, next(by_tensor)) if length else None for length in lengths]

    def _divide(
        self, call: LayerCall, rule: Rule, cuts: list[Cut], run: Callable[[LayerCall, Rule], Any]
    ) -> tuple[Any] | None:
        """None if the shares' outputs do not fit together this time."""
        group, self._count = self.group, self._count + 1
        entered = [
            self._enter_call(t, cut, n) for n, (t, cut) in enumerate(zip(call.inputs.tensors, cuts, strict=True))
        ]
        own = [tensor.clone() if cut else tensor for tensor, cut in zip(entered, cuts, strict=True)]
        self._is_dividing = True
        try:
            with RankRNG(group.rank, rule.draws) as rank_rng:
                output = pack(run(call.with_tensors(own), rule))
        finally:
            self._is_dividing = False
        tensors = output.tensors if output else []
        about = output and zlib.crc32(output.form), [(*t.shape,) for t in tensors], [t.requires_grad for t in tensors]
        forms, shapes, differentiable, draws = zip(
            *group.all_gather_checked("joining a network's outputs", (*about, rank_rng.has_drawn)), strict=True
        )
        if not output or len(set(forms)) > 1 or not all(rule.fits(own, shapes[0]) for own in shapes):
            return None
        if any(draws) or rule.draws:
            torch.rand(())  # So that a second call gets other draws.
        is_first = not self.scope.communicates_in_backward
        ties = [tensor for tensor in entered if tensor.requires_grad] if torch.is_grad_enabled() else []
        elements = sum(torch.Size(shape).numel() for own in shapes for shape in own)
        joined = list(tensors)
        for number, at in ((number, at) for number, at in enumerate(rule.outputs) if at is not None):
            if any(flags[number] for flags in differentiable):  # All ranks take part in its backward pass.
                joined[number] = AddDependency.apply(joined[number], *ties, torch.empty(0, requires_grad=True))
                self.scope.communicates_in_backward = True
                if is_first and self.on_last_collective:
                    joined[number].register_hook(lambda _, done=self.on_last_collective: done())
            ranks = BatchCollectives(self.scope, tuple(own[number][at] for own in shapes), key_of(self._count, number))
            joined[number] = call.like_input(
                self._leave_call(joined[number], at, ranks, elements), rule.like_inputs[number]
            )
        return (output.unpack(joined),)

    def _enter_call(self, tensor: Tensor, cut: Cut, number: int) -> Tensor:
        at, counts = cut or (0, ())
        ranks = BatchCollectives(
            self.scope, counts, tensor.rows.key if isinstance(tensor, BatchShard) else key_of(self._count, -number)
        )
        if cut and not (tensor.requires_grad or isinstance(tensor, BatchShard)):
            return tensor.narrow(at, sum(counts[: self.group.rank]), counts[self.group.rank])
        own = _moved(ranks.rows_of(_moved(tensor, at, 0)), 0, at) if cut else ranks.shared(plain(tensor))
        return with_scaled_gradient(own, 1 / self.replicas)

    def _leave_call(self, own: Tensor, at: int, ranks: BatchCollectives, elements: int) -> Tensor:
        """``elements`` are those of all the call's outputs, such as each layer's keys and values."""
        kind, smallest = type(own), self.scope.smallest
        rows = _moved(with_scaled_gradient(own if kind is Tensor else own.as_subclass(Tensor), self.replicas), at, 0)
        is_large = elements >= smallest and sum(ranks.counts) * rows.shape[1:].numel() >= smallest // 64
        whole = ranks.from_call(rows, is_large and at == 0 and kind is Tensor)
        whole = whole.movedim(0, at).contiguous() if at else whole
        return whole if kind is Tensor else whole.as_subclass(kind)


def _moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


def _is_divided(tensor: Tensor) -> bool:
    return isinstance(tensor, BatchShard) and tensor.is_divided
