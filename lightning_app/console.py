"""Messages for the user, printed once however many processes run."""

import os
import select
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_block: ContextVar["SayOnce | None"] = ContextVar("block", default=None)


def process_rank() -> int:
    """This process's rank as its launcher gave it. It is known before any process group exists."""
    for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def say(message: str) -> None:
    """Print ``message`` on the first process only."""
    block = _block.get()
    if (block is None or block.is_new(message)) and process_rank() == 0:
        print(message, flush=True)


def drop_closed_output() -> bool:
    """Whether the output's terminal or pipe is gone. It is then discarded from now on, since printing would raise."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    for stream in (1, 2):
        poller.register(stream, select.POLLHUP | select.POLLERR)
    for stream, _ in (closed := poller.poll(0)):
        nowhere = os.open(os.devnull, os.O_WRONLY)
        if nowhere != stream:
            os.dup2(nowhere, stream)
            os.close(nowhere)
    return bool(closed)


def listing(names: Iterable[str], limit: int = 5, separator: str = ", ") -> str:
    """The first ``limit`` of ``names``, and how many more there are."""
    names = list(names)
    return separator.join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def in_prose(names: Sequence[str], limit: int = 5) -> str:
    """A ``listing`` for the middle of a sentence: "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if 1 < len(names) <= limit else listing(names, limit)


class SayOnce:
    """A ``say`` that drops what it has printed before. Messages with the same ``topic`` count as one."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str | None = None) -> None:
        if self.is_new(topic or message):
            say(message)

    def is_new(self, topic: str) -> bool:
        """True the first time that it is asked about ``topic``."""
        known = topic in self._topics
        self._topics.add(topic)
        return not known


@contextmanager
def nothing_twice() -> Iterator[None]:
    """Inside the block, every ``say`` goes through one ``SayOnce``."""
    token = _block.set(SayOnce())
    try:
        yield
    finally:
        _block.reset(token)
