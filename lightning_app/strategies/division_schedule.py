"""When a step is checked again. Its first batch need not show all that it does."""

from collections.abc import Collection

from lightning_app.strategies.division_check import Findings

_FIRST_REPEAT = 1000


class Checks:
    """The latest findings about one kind of step.

    A check is due at the first batch of passes 1, 2, 4, 8 and so on, where a sanity check is pass 0. It is also due at
    batches 1,000, 10,000 and so on, and after a step that first stores a tensor, such as an RNN's state.
    """

    def __init__(self) -> None:
        self.findings: Findings | None = None
        self._batches = self._passes = 0
        self._next_batch, self._is_due = _FIRST_REPEAT, True
        self._names: set[str] | None = None

    def is_due(self, begins_pass: bool, is_sanity_check: bool) -> bool:
        """Asked once before each step."""
        self._batches += 1
        if begins_pass and not is_sanity_check:
            self._passes += 1
            self._is_due |= self._passes.bit_count() == 1
        if self._batches == self._next_batch:
            self._next_batch, self._is_due = 10 * self._next_batch, True
        return self._is_due and not self._has_spoken()

    def record(self, findings: Findings) -> None:
        """A later check that fails, as on a state that fits only the real shares, leaves the earlier one standing."""
        self._is_due = findings.starts_state and self.findings is None
        if self.findings is None or not findings.failure:
            self.findings = findings

    def has_new(self, logged: Collection[str]) -> bool:
        """Whether a step has logged a name that no earlier one has. It is then to be checked at once."""
        known = set(logged) if self._names is None else self._names
        self._names = known.union(logged)
        return self._names != known and not self._has_spoken()

    def _has_spoken(self) -> bool:
        return self.findings is not None and bool(self.findings.by_replicas and self.findings.by_microbatches)
