"""Messages for the user, printed once however many processes run."""

import os


def process_rank() -> int:
    """This process's rank as its launcher gave it. It is known before any process group exists."""
    for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"):
        if name in os.environ:
            return int(os.environ[name])
    return 0


def say(message: str) -> None:
    """Print ``message`` on the first process only."""
    if process_rank() == 0:
        print(message, flush=True)
