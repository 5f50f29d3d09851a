"""News that any rank can raise and all must act on together: a signal, a save that is due, a loss gone wrong."""

import math
import os
import select
import signal
import threading
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.strategies.patches import Patches
from lightning_app.strategies.shared_memory import SharedMemory

_HANGUP = getattr(signal, "SIGHUP", None)


class Watch:
    """The ranks exchange three numbers after each optimizer step, while they go on to fetch the next batch.

    A signal handler only sets a flag. A collective inside the handler would hang the ranks that got no signal.
    """

    def __init__(self) -> None:
        self.signal = 0
        """The signal that some rank has received, as all ranks know since the last ``receive``."""
        self.save_due = False
        self.shared: SharedMemory | None = None
        """A quicker way than a collective, if the strategy has one."""
        self._own_signal = 0
        self._own_save = False
        self._losses: list[tuple[int, Tensor]] = []
        self._pending: tuple[Tensor, Any] | None = None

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

    def note_loss(self, step: int, loss: Tensor) -> None:
        self._losses.append((step, loss.detach()))

    def send(self) -> None:
        self.receive()
        bad_step = next((step for step, loss in self._losses if not math.isfinite(loss.sum())), 0)
        news = torch.tensor([self._own_signal, self._own_save, bad_step])
        self._losses.clear()
        self._own_save = False
        if self.shared:
            self._pending = self.shared.gather(news).amax(0), None
        elif dist.is_initialized() and dist.get_world_size() > 1:
            self._pending = news, dist.all_reduce(news, dist.ReduceOp.MAX, async_op=True)
        else:
            self._pending = news, None

    def receive(self) -> None:
        """Take in what ``send`` sent, if anything. Raises on every rank if any had a loss that is not finite."""
        if self._pending is None:
            return
        (news, work), self._pending = self._pending, None
        if work:
            work.wait()
        number, save, bad_step = news.tolist()
        self.signal = number
        if number == _HANGUP:
            _drop_closed_output()
        self.save_due |= bool(save)
        if bad_step:
            raise UserError(
                f"The loss is not finite at step {bad_step}, so the run stops; its checkpoints are from before that. "
                "Check the data for NaN, lower the learning rate, or set --trainer.gradient_clip_val."
            )

    def settle(self) -> None:
        """Exchange the news now."""
        self.send()
        self.receive()


def _drop_closed_output() -> None:
    """Printing to a terminal or pipe that is gone would raise, before the run is saved."""
    poller = select.poll()
    for stream in (1, 2):
        poller.register(stream, select.POLLHUP | select.POLLERR)
    for stream, _ in poller.poll(0):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream)
        os.close(nowhere)
