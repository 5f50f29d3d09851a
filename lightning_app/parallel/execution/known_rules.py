"""Remembering how each kind of call can be divided, and trying that again later in the run."""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from lightning_app.parallel.execution.division_rules import NoRule, Rule, find_rule
from lightning_app.parallel.group import Group
from lightning_app.parallel.operations import has_users_hooks_inside
from lightning_app.parallel.packing import Packed
from lightning_app.parallel.torch_internals import is_in_backward

# A rule is tried again at these calls, since weights that begin at zero can hide that samples depend on each other.
_TRIED_AT = (0, 1, 8, 128, 2048)


class KnownRules:
    """All ranks of ``group`` ask together, and get the same answer. ``notice`` prints a text once for each topic."""

    def __init__(self, group: Group, notice: Callable[[str, str], None]) -> None:
        self.group, self.notice = group, notice
        self._rules: dict[Hashable, Rule | NoRule] = {}
        self._calls: Counter[Hashable] = Counter()
        self._latest: dict[Hashable, Hashable] = {}

    def _note(self, name: str, kind: Hashable, layer: nn.Module) -> None:
        """A call that has a rule is tried afresh once a switch in its layers has flipped, as after a warm-up."""
        values = (value for inner in layer.modules() for value in vars(inner).values())
        switches = zlib.crc32(bytes(bool(value) for value in values if type(value) in (bool, int, float)))
        self._latest[kind] = kind, *self.group.meet(f"about to call {name}", switches)

    def find(
        self, name: str, layer: nn.Module, forward: Callable[..., Any], inputs: Packed, kind: Hashable
    ) -> Rule | NoRule:
        if not isinstance(self._rules.get(self._latest.get(kind)), NoRule) and not is_in_backward():
            self._note(name, kind, layer)
        kind = self._latest.get(kind, kind)
        rule = self._rules.get(kind)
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
        was_divided = isinstance(rule, Rule) and self._calls[kind] - 1 in _TRIED_AT
        self._rules[kind] = rule = find_rule(name, layer, forward, inputs, self.group)
        if isinstance(rule, NoRule) and rule.reason and was_divided:
            self.notice(
                f"Notice: the call of {name} runs whole from now on, because {rule.reason}. Earlier batches did not "
                "show that and were divided, so the result may differ from one process's.",
                f"was divided {name}",
            )
        elif isinstance(rule, NoRule) and rule.reason:
            self.notice(
                f"Notice: the call of {name} cannot be divided among the ranks, because {rule.reason}. It runs on the "
                "whole batch, except for any layers inside it that can. The result is still that of one process.",
                f"undivided {name.partition('.')[0]}",
            )
        return rule
