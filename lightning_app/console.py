"""Messages for the user, printed once however many processes run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_said: ContextVar[set[str]] = ContextVar("said")


def process_rank() -> int:
    """This process's rank as its launcher gave it. It is known before any process group exists."""
    for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def say(message: str) -> None:
    """Print ``message`` on the first process only."""
    said = _said.get(set())
    if process_rank() == 0 and message not in said:
        said.add(message)
        print(message, flush=True)


@contextmanager
def nothing_twice() -> Iterator[None]:
    """Inside the block, ``say`` drops a message that it has printed before."""
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)
