"""For a step that sees the whole batch: each replica runs a network on its share, and all get the whole output.

A large output stays divided, as a ``BatchShard``.

Every replica computes the same loss. The gradient that comes back to a share is the sum of the replicas', and so the
replicas' mean of a weight's gradients is that of one process, inside a divided call and outside.
"""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batches.batch_shard import BatchShard, Ranks, plain
from lightning_app.parallel.batches.rows import Scope, key_of
from lightning_app.parallel.batches.seeds import get_random_state, has_drawn_since, reseed, set_random_state
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.execution.autograd import SumOverRanks, Tie, concatenate, with_mean_gradient
from lightning_app.parallel.execution.calls import CallHandler, call_with
from lightning_app.parallel.execution.division_rules import NoRule, Rule
from lightning_app.parallel.execution.known_rules import KnownRules
from lightning_app.parallel.execution.overlapped import Overlap
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.torch_internals import is_in_backward, is_in_transform, never_compiled


class Divider(CallHandler):
    def __init__(self, module: nn.Module, mesh: Mesh, notice: Callable[[str, str], None]) -> None:
        super().__init__(module)
        self.group, self.notice = mesh.replicas, notice
        self._rules = KnownRules(mesh.world, notice)
        self.overlap: Overlap | None = None
        """Under a pipeline, it divides each share once more."""
        self.scope = Scope(self.group, notice)
        self._is_dividing, self._count = False, 0
        self._were_divided: dict[nn.Module, bool] = {}

    def begin_step(self) -> None:
        self.scope.is_latest, self.scope = False, Scope(self.group, self.notice)
        if self.overlap:
            self.overlap.begin_step()

    def is_divided(self, layer: nn.Module) -> bool:
        """Whether a layer that is being called has a share of the samples. A recomputed layer has what it had."""
        if not is_in_backward():
            self._were_divided[layer] = self._is_dividing
        return self._were_divided.get(layer, False)

    @never_compiled
    def handle(self, name: str, forward: Callable[..., Any], inputs: Packed, kind: Hashable) -> tuple[Any] | None:
        if not any(size > 1 for tensor in inputs.tensors for size in tensor.shape[:2]):
            return None
        layer = self.layers[name]
        overlap = self.overlap if self.overlap and self.overlap.may_serve(name, layer, inputs, kind) else None
        if self.group.size == 1 and not overlap:
            return None
        inputs = inputs._replace(tensors=[t if _is_divided(t) else plain(t) for t in inputs.tensors])
        with self.inside():
            rule = self._rules.find(name, layer, forward, inputs, (kind, *map(_is_divided, inputs.tensors)))
            if isinstance(rule, NoRule):
                return None
            samples = rule.samples(inputs.tensors) or 0

            def run(own: list[Tensor]) -> Any:
                is_suitable = rule.is_self_contained and samples >= 2 * self.group.size
                output = is_suitable and overlap and overlap.run(name, layer, inputs._replace(tensors=own), rule, kind)
                return output[0] if output else call_with(forward, inputs, own)

            if self.group.size == 1:
                return (run(inputs.tensors),)
            output = self._divide(run, inputs, rule, samples) if samples >= self.group.size else None
            return output or (call_with(forward, inputs, list(map(plain, inputs.tensors))),)

    def _divide(self, run: Callable[..., Any], inputs: Packed, rule: Rule, samples: int) -> tuple[Any] | None:
        """None if the shares' outputs do not fit together this time."""
        group, self._count = self.group, self._count + 1
        given = (tensor.rows.counts for tensor in inputs.tensors if isinstance(tensor, BatchShard))
        even = tuple(Share.of(samples, rank, group.size).rows for rank in range(group.size))
        counts = next(filter(min, given), even)
        shared, own = [], []
        for tensor, at in zip(inputs.tensors, rule.inputs, strict=True):
            if isinstance(tensor, BatchShard):
                shared.append(Ranks(self.scope, counts, tensor.rows.key).into_call(tensor))
                own.append(shared[-1].clone())
            else:
                shared.append(with_mean_gradient(tensor, group))
                span = sum(counts[: group.rank]), counts[group.rank]
                own.append(shared[-1] if at is None else shared[-1].narrow(at, *span).clone())
        # The step's own draws go on alike on all ranks. Those inside the call, such as dropout's, differ.
        outside = get_random_state()
        reseed(int(torch.randint(2**31, ())), group.rank)
        before, self._is_dividing = get_random_state(), True
        try:
            output = pack(run(own))
        finally:
            self._is_dividing = False
        drew = has_drawn_since(before)
        set_random_state(outside)
        tensors = output.tensors if output else []
        about = (
            output and zlib.crc32(output.form),
            [tuple(t.shape) for t in tensors],
            [t.requires_grad for t in tensors],
            drew,
        )
        forms, shapes, differentiable, draws = zip(*group.meet("joining a network's outputs", about), strict=True)
        if not output or len(set(forms)) > 1 or not all(rule.fits(own, shapes[0]) for own in shapes):
            return None
        if any(draws):
            torch.rand(())  # So that a second call gets other draws.
        ties = [tensor for tensor in shared if tensor.requires_grad] if torch.is_grad_enabled() else []
        joined = []
        for number, (tensor, at) in enumerate(zip(tensors, rule.outputs, strict=True)):
            if at is not None and any(flags[number] for flags in differentiable):
                # All ranks take part in its backward pass.
                tensor = Tie.apply(tensor, *ties, tensor.new_empty(0, requires_grad=True))
            joined.append(tensor if at is None else self._join(tensor, at, [own[number][at] for own in shapes], number))
        return (output.unpack(joined),)

    def _join(self, own: Tensor, at: int, sizes: list[int], number: int) -> Tensor:
        is_large = sum(sizes) * own.shape[1:].numel() >= self.scope.smallest
        if at == 0 and is_large and type(own) is Tensor and own.layout == torch.strided:
            return Ranks(self.scope, tuple(sizes), key_of(self._count, number)).out_of_call(own)
        return concatenate(own, at, sizes, self.group)


def _is_divided(tensor: Tensor) -> bool:
    return isinstance(tensor, BatchShard) and tensor.is_divided


class WholeWeightGradients(TorchFunctionMode):
    """``torch.autograd.grad`` would give each replica its own term of a gradient. This takes their mean."""

    def __init__(self, divider: Divider) -> None:
        super().__init__()
        self.divider, self.group = divider, divider.group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.autograd.grad or is_in_transform():
            return result
        return tuple(
            SumOverRanks.apply(gradient, self.group) / self.group.size
            if type(gradient) is Tensor and (isinstance(given, nn.Parameter) or not self.divider.is_inside)
            else gradient
            for gradient, given in zip(result, args[1], strict=True)
        )
