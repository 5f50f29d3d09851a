"""Synchronise stop signals and save requests across ranks."""

import signal
import threading
from functools import partial
from typing import Any

from lightning_app.console import drop_closed_output
from lightning_app.parallel.group import Group
from lightning_app.parallel.patches import Patches
from lightning_app.strategies.writing import CheckpointWriter

_HANGUP = getattr(signal, "SIGHUP", None)


class StopSignals:
    """The ranks tell each other of stop signals after each optimizer step, and before each validation batch and save.

    A signal handler only sets a flag. A collective inside the handler would hang the ranks that got no signal.
    """

    def __init__(self) -> None:
        self.signal = 0
        """The signal that some rank has received, as all ranks know since the last ``exchange``."""
        self.requeues = False
        """Whether that signal asks for the SLURM job to be queued again."""
        self.save_due = False
        self.writes: CheckpointWriter | None = None
        """One that has failed in the background stops the run too."""
        self._own_signal = 0
        self._own_requeue = False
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
        drop_closed_output()

    def on_requeue_signal(self, number: int, frame: Any = None) -> None:
        self._own_signal, self._own_requeue = number, True

    def ask_for_save(self) -> None:
        self._own_save = True

    def exchange(self, world: Group) -> None:
        asks, self._own_save = self._own_save, False
        own = self._own_signal, self._own_requeue, asks, bool(self.writes and self.writes.writer.has_failed)
        signals, requeues, saves, failures = zip(
            *world.all_gather_checked("looking for a signal to stop", own), strict=True
        )
        if self.writes and any(failures):
            self.writes.finish()
        self.signal, self.requeues = max(signals), any(requeues)
        self.save_due |= any(saves)
        drop_closed_output()
