"""Answers for code that reads the values of tensors which have none.

A step is run with low answers and with high ones. If both runs allocate the same, the values do not matter.
"""

import inspect
from collections import Counter
from pathlib import Path

_MOST_READS = 300  # From one line in one step. More are taken for a loop that waits for a value to change.
_HIGH_FLOAT = 32
_BYSTANDERS = ("lightning.", "torchmetrics.", "lightning_app.parallel.", "lightning_app.strategies.")
_MODES = ("__torch_function__", "__torch_dispatch__")  # They only pass on what the code before them has called.


class EndlessLoop(Exception):
    pass


class Guesses:
    """A place is a line of the user's code, or of a library that the user's code calls."""

    def __init__(self) -> None:
        self.high = False
        self.reads: Counter[str] = Counter()
        """How often each place has read a value in this run."""
        self.shapes: list[str] = []
        """The places at which the size of a result has depended on values, in any run."""
        self._latest: tuple[str, bool] | None = None
        self._flags: dict[str, bool] = {}
        self._raised: set[str] = set()

    def begin(self, high: bool) -> None:
        self.high, self._latest = high, None
        self.reads.clear()

    def read(self, is_flag: bool) -> int | None:
        """0 or 1 for a flag, and a small number otherwise. None for code that only logs, which may read zeros."""
        if (place := caller()) is None:
            return None
        self._latest = place, is_flag
        self.reads[place] += 1
        if self.reads[place] > _MOST_READS * (100 if place in self._flags else 1):
            raise EndlessLoop
        return int(self._flags.get(place, self.high)) if is_flag else self.high + (place in self._raised)

    def as_float(self, answer: int) -> float:
        """A high answer passes the usual thresholds for a loss or a length."""
        return float(answer * (_HIGH_FLOAT if self.high else 1))

    def shape(self) -> bool:
        """Note an operation such as ``nonzero``. Returns whether it is to see ones in place of zeros."""
        if (place := caller()) is not None and place not in self.shapes:
            self.shapes.append(place)
        return self.high and place is not None

    def revise(self) -> bool:
        """After a run has failed, as at an assertion: change the latest answer for good, unless that has been tried."""
        if self._latest is None:
            return False
        place, is_flag = self._latest
        if place in self._flags or place in self._raised or (self.high and not is_flag):
            return False
        if is_flag:
            self._flags[place] = not self.high
        else:
            self._raised.add(place)
        return True

    def latest_place(self) -> str | None:
        return self._latest[0] if self._latest else None


def caller(ignored: tuple[str, ...] = ()) -> str | None:
    """The place whose code is running. None if that is Lightning's, ours or in one of the packages ``ignored``."""
    frame = inspect.currentframe()
    while frame:
        name = frame.f_globals.get("__name__", "")
        is_ours = (
            name.startswith(("lightning_app.planner.", "lightning_app.parallel.patches"))
            or frame.f_code.co_name in _MODES
        )
        if name.startswith(_BYSTANDERS + ignored) and not is_ours:
            return None
        if not is_ours and (name.partition(".")[0] not in ("torch", "contextlib") or name.startswith("torch.optim.")):
            return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        frame = frame.f_back
    return None
