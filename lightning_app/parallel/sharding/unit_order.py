"""Predicting the order in which a step calls its units, so that the ranks need not compare each call."""

from collections import Counter, deque
from collections.abc import Callable


class UnitOrder:
    """A *run* is a row of units that all ranks once called with no other exchange in between.

    When all ranks agree on a run's first unit, they gather the rest in that order. A rank that skips some of them
    gathers them all the same, for the others' sake.

    Attributes:
        skipped: The units that this rank has gathered only for the others, since the last backward pass.
        has_missed: Whether that has happened since the ranks last compared a unit.
    """

    def __init__(self, gather_for_others: Callable[[int], None]) -> None:
        self.gather_for_others = gather_for_others
        self.skipped: Counter[int] = Counter()
        self.has_missed = False
        self._runs: dict[int, list[int]] = {}
        self._expected: deque[int] = deque()
        self._recording: list[int] = []

    def take(self, unit: int) -> bool:
        """Whether all ranks are sure to gather ``unit`` next. Any that come before it have then been gathered."""
        if is_expected := unit in self._expected:
            while (earlier := self._expected.popleft()) != unit:
                self._skip(earlier)
        return is_expected

    def finish_run(self) -> None:
        """Before any exchange, which the other ranks reach only after the run."""
        while self._expected:
            self._skip(self._expected.popleft())

    def agreed(self, unit: int, pinned: set[int]) -> None:
        if unit in self._runs:
            self.interrupt()
            self._expected = deque(other for other in self._runs[unit] if other not in pinned)
        else:
            self._recording.append(unit)

    def interrupt(self) -> None:
        """The ranks have synchronised for another reason, or have disagreed."""
        if self._recording:
            first, *rest = self._recording
            self._runs[first], self._recording = rest, []

    def forget(self) -> None:
        self._runs, self._recording = {}, []

    def _skip(self, unit: int) -> None:
        self.skipped[unit] += 1
        self.has_missed = True
        self.gather_for_others(unit)
