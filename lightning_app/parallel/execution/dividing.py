"""For a step that sees the whole batch: each replica runs a network on its share, and all get the whole output.

Every replica computes the same loss. The gradient that comes back to a share is the sum of the replicas', and so the
replicas' mean of a weight's gradients is that of one process, inside a divided call and outside.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batches.seeds import get_random_state, has_drawn_since, reseed, set_random_state
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.execution.autograd import SumOverRanks, Tie, concatenate, with_mean_gradient
from lightning_app.parallel.execution.calls import CallHandler, call_with
from lightning_app.parallel.execution.division_rules import NoRule, Rule, find_rule
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.packing import Packed, pack
from lightning_app.parallel.torch_internals import is_in_backward, is_in_transform

# A rule is tried again at these calls, since weights that begin at zero can hide that samples depend on each other.
_TRIED_AT = (0, 1, 8, 128, 2048)


class Divider(CallHandler):
    def __init__(self, module: nn.Module, mesh: Mesh, notice: Callable[[str, str], None]) -> None:
        super().__init__(module)
        self.mesh, self.group, self.notice = mesh, mesh.replicas, notice
        self._rules: dict[Hashable, Rule | NoRule] = {}
        self._calls: Counter[Hashable] = Counter()
        self._is_dividing = False
        self._were_divided: dict[nn.Module, bool] = {}

    def is_divided(self, layer: nn.Module) -> bool:
        """Whether a layer that is being called has a share of the samples. A recomputed layer has what it had."""
        if not is_in_backward():
            self._were_divided[layer] = self._is_dividing
        return self._were_divided.get(layer, False)

    def handle(self, name: str, forward: Callable[..., Any], inputs: Packed, kind: Hashable) -> tuple[Any] | None:
        if not any(size > 1 for tensor in inputs.tensors for size in tensor.shape[:2]):
            return None
        rule = self._rule(name, forward, inputs, kind)
        if isinstance(rule, NoRule):
            return None
        with self.inside():
            samples = rule.samples(inputs.tensors) or 0
            output = self._divide(forward, inputs, rule, samples) if samples >= self.group.size else None
            return output or (call_with(forward, inputs, inputs.tensors),)

    def _rule(self, name: str, forward: Callable[..., Any], inputs: Packed, kind: Hashable) -> Rule | NoRule:
        rule, layer = self._rules.get(kind), self.layers[name]
        if rule is not None and is_in_backward():
            return rule
        if has_users_hooks_inside(layer):  # They are to see the whole batch.
            self._rules[kind] = NoRule(None)
            return self._rules[kind]
        if isinstance(rule, Rule) and (rule.samples(inputs.tensors) or 2) < 2:
            return rule
        is_due = isinstance(rule, Rule) and (self._calls[kind] in _TRIED_AT or rule.samples(inputs.tensors) is None)
        self._calls[kind] += 1
        if rule is not None and not is_due:
            return rule
        with self.inside():
            found = self.mesh.world.meet(f"finding out how to divide {name}", find_rule(layer, forward, inputs))
        was_divided = isinstance(rule, Rule) and self._calls[kind] - 1 in _TRIED_AT
        self._rules[kind] = rule = next((one for one in found if isinstance(one, NoRule)), found[0])
        if isinstance(rule, NoRule) and rule.reason and was_divided:
            self.notice(
                f"Notice: the call of {name} runs whole from now on, because {rule.reason}. Earlier batches did not "
                "show that and were divided, so the result may differ from one process's.",
                f"was divided {name}",
            )
        elif isinstance(rule, NoRule) and rule.reason:
            self.notice(
                f"Notice: the call of {name} cannot be divided among the ranks, because {rule.reason}. It runs whole "
                "on each, except for any layers inside it that can. The result is still that of one process.",
                f"undivided {name.partition('.')[0]}",
            )
        return rule

    def _divide(self, forward: Callable[..., Any], inputs: Packed, rule: Rule, samples: int) -> tuple[Any] | None:
        """None if the shares' outputs do not fit together this time."""
        group, share = self.group, Share.of(samples, self.group.rank, self.group.size)
        shared = [with_mean_gradient(tensor, group) for tensor in inputs.tensors]
        own = [
            t if at is None else t.narrow(at, share.start, share.rows).clone()
            for t, at in zip(shared, rule.inputs, strict=True)
        ]
        # The step's own draws go on alike on all ranks. Those inside the call, such as dropout's, differ.
        outside = get_random_state()
        reseed(int(torch.randint(2**31, ())), group.rank)
        before, self._is_dividing = get_random_state(), True
        try:
            output = pack(call_with(forward, inputs, own))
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
        if not output or len(set(forms)) > 1 or not all(_fit(own, shapes[0], rule) for own in shapes):
            return None
        if any(draws):
            torch.rand(())  # So that a second call gets other draws.
        ties = [tensor for tensor in shared if tensor.requires_grad] if torch.is_grad_enabled() else []
        joined = []
        for number, (tensor, at) in enumerate(zip(tensors, rule.outputs, strict=True)):
            if at is not None and any(
                flags[number] for flags in differentiable
            ):  # All ranks take part in its backward pass.
                tensor = Tie.apply(tensor, *ties, tensor.new_empty(0, requires_grad=True))
            joined.append(tensor if at is None else concatenate(tensor, at, [own[number][at] for own in shapes], group))
        return (output.unpack(joined),)


def _fit(shapes: list[tuple[int, ...]], first: list[tuple[int, ...]], rule: Rule) -> bool:
    """Whether one rank's outputs have the shapes of the first rank's, but for their samples."""
    if tuple(map(len, shapes)) != rule.output_ranks or tuple(map(len, first)) != rule.output_ranks:
        return False
    triples = zip(shapes, first, rule.outputs, strict=True)
    return all(size == other[i] for own, other, at in triples for i, size in enumerate(own) if i != at)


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
            if gradient is not None and (isinstance(given, nn.Parameter) or not self.divider.is_inside)
            else gradient
            for gradient, given in zip(result, args[1], strict=True)
        )
