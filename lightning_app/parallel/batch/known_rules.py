"""Remembering how each kind of call can be divided, and trying that again when the network may have changed."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from lightning_app.errors import UserError
from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch.calls import LayerCall
from lightning_app.parallel.batch.collation import Collation
from lightning_app.parallel.batch.division_rules import COUPLED, NoRule, Rule, RuleSearch
from lightning_app.parallel.batch.switches import checksum_of_switches, sizes_that_could_switch
from lightning_app.parallel.group import Group

# Weights that begin at zero can hide that samples depend on each other, so a rule is tried again at these calls.
_TRIED_AT = (1, *(8 * 16**power for power in range(6)))


@dataclass
class _Known:
    rule: Rule | NoRule | None = None
    calls: int = 0
    last_trial: int = 0
    settings: set[Hashable] = field(default_factory=set)
    """Those with which the rule has been tried."""
    extremes: list[tuple[int, int]] = field(default_factory=list)
    """The least and the greatest of each size so far. A branch on a size has been tried on both sides."""

    def is_beyond_extremes(self, sizes: list[int]) -> bool:
        earlier = self.extremes or [(size, size) for size in sizes]
        self.extremes = [(min(least, n), max(most, n)) for (least, most), n in zip(earlier, sizes, strict=False)]
        return self.extremes != earlier


class KnownRules:
    """All ranks of ``world`` ask together, and get the same answer. ``refused`` is told of each new ``NoRule``."""

    def __init__(self, world: Group, refused: Callable[[LayerCall, str], None]) -> None:
        self.world, self.refused = world, refused
        self._known: dict[Hashable, _Known] = {}
        self._latest: dict[Hashable, Rule | None] = {}

    def find(self, call: LayerCall, collation: Collation | None) -> Rule | None:
        """A call that is recomputed in a backward pass gets the answer that it had."""
        if not (torch_internals.is_in_backward() and call.kind in self._latest):
            rule = self._find(call, collation, self._known.setdefault(call.kind, _Known()))
            self._latest[call.kind] = rule if isinstance(rule, Rule) else None
        return self._latest[call.kind]

    def _find(self, call: LayerCall, collation: Collation | None, known: _Known) -> Rule | NoRule | None:
        rule, number = known.rule, known.calls
        known.calls += 1
        if isinstance(rule, NoRule) and (number != 1 or rule.reason in (None, COUPLED)):
            return rule  # Any other reason may be a cache, which the first call has filled.
        settings = tuple(self.world.all_gather_checked(f"about to call {call.name}", checksum_of_switches(call)))
        if None in settings:
            return None
        is_new = known.is_beyond_extremes(sizes_that_could_switch(call)) or settings not in known.settings
        samples = rule.samples(call, collation) if isinstance(rule, Rule) else None
        if isinstance(rule, Rule) and samples is not None:
            if samples < 2 or not (is_new or number in _TRIED_AT):
                return rule
            is_late = not is_new and number > known.last_trial + 1
            found = RuleSearch(call, collation, self.world, is_late).check(rule)
            if is_late and found == NoRule(COUPLED):
                raise UserError(
                    f"The call of {call.title} now mixes the samples of a batch, although it did not at first and "
                    "none of its attributes or arguments has changed. Its latest calls were divided among the ranks, "
                    "so the run stops. Pass what switches this on as an argument, or move that code into the step."
                )
        else:
            found = RuleSearch(call, collation, self.world).first_that_holds()
        known.rule, known.last_trial = found, number
        known.settings.add(settings)
        is_one_sample = call.inputs.tensors[0].shape[:1] == (1,)
        if isinstance(found, NoRule) and found.reason and (number or found.reason == COUPLED) and not is_one_sample:
            self.refused(call, found.reason)
        return found
