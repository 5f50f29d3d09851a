"""Reasons to stop or to save that one rank can have and all must act on together."""

import os
import select
import signal
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning_app.parallel.group import Group
from lightning_app.parallel.patches import Patches

_HANGUP = getattr(signal, "SIGHUP", None)

Report = tuple[int, bool]
"""A rank's signal, and whether it asks for a save."""


class StopSignals:
    """The ranks exchange their ``report`` at the end of each training step.

    A signal handler only sets a flag. A collective inside the handler would hang the ranks that got no signal.
    """

    def __init__(self) -> None:
        self.signal = 0
        """The signal that some rank has received, as all ranks know since the last ``merge``."""
        self.save_due = False
        self._own_signal = 0
        self._own_save = False

    def handle_signals(self, patches: Patches) -> None:
        """Take Ctrl-C and a closed terminal as a request to stop, until ``patches`` are undone."""
        if threading.current_thread() is not threading.main_thread():
            return
        numbers = [signal.SIGINT]
        if _HANGUP and signal.getsignal(_HANGUP) == signal.SIG_DFL:  # nohup has it ignored.
            numbers.append(_HANGUP)
        for number in numbers:
            # Lightning restores them too, but not after the Tuner's runs.
            if (before := signal.signal(number, self.on_signal)) is not None:
                patches.on_undo(partial(signal.signal, number, before))

    def on_signal(self, number: int, frame: Any = None) -> None:
        if number == signal.SIGINT == self._own_signal:
            raise KeyboardInterrupt  # The second Ctrl-C does not wait.
        self._own_signal = number
        if number == _HANGUP:
            _drop_closed_output()

    def ask_for_save(self) -> None:
        self._own_save = True

    def report(self) -> Report:
        asks, self._own_save = self._own_save, False
        return self._own_signal, asks

    def merge(self, reports: Sequence[Report]) -> None:
        """Take in all ranks' reports."""
        self.signal, save = map(max, zip(*reports, strict=True))
        if self.signal == _HANGUP:
            _drop_closed_output()
        self.save_due |= bool(save)

    def exchange(self, world: Group) -> None:
        self.merge(world.meet("looking for a signal to stop", self.report()))


def _drop_closed_output() -> None:
    """Printing to a terminal or pipe that is gone would raise, before the run is saved."""
    poller = select.poll()
    for stream in (1, 2):
        poller.register(stream, select.POLLHUP | select.POLLERR)
    for stream, _ in poller.poll(0):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream)
        os.close(nowhere)
