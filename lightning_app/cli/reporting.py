"""How a command ends: the user sees the original error once, however many processes fail because of it."""

import re
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from lightning_app.console import drop_closed_output, process_rank
from lightning_app.errors import UserError, is_out_of_device_memory, is_out_of_memory
from lightning_app.processes.ranks import Ranks

_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|remote process exited|Connection was likely closed"
    r"|pair closure|Socket (unexpectedly )?closed"
)
_TIMED_OUT = re.compile(r"Timed out (waiting|after)|wait timeout after|collective operation timeout")


def reported(command: Callable[[], int | None]) -> int:
    """Run ``command`` with the user's folder importable, report what it raises, and return the exit status."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # Last, so that a file there never stands in for an installed package.
    try:
        with warnings.catch_warnings():
            return command() or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if isinstance(error, BrokenPipeError) and drop_closed_output():
            return 1  # The reader of our output, such as head, has had enough.
        message, delay = _explain(error)
        # An error that all ranks share is printed by the first, whose exit ends the others while they wait here.
        rank = process_rank()
        time.sleep(delay + (2 + 0.5 * min(rank, 16) if rank else 0))
        print(message, file=sys.stderr, flush=True)
        Ranks.end_others()  # Python takes seconds to exit, in which they would speak up.
        return 1


def _is_users(error: Exception) -> bool:
    """Whether ``error`` comes from one of the user's files, or from the hook of a library that they have added."""
    installed = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package, code = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code
        is_installed = code.co_filename.startswith(installed) or "-packages" in code.co_filename
        if package not in ("lightning", "lightning_app") and (not is_installed or code.co_name.startswith("on_")):
            return True
    return False


def _explain(error: Exception) -> tuple[str, float]:
    """The text for ``error``, and how many seconds to leave to a process that knows better."""
    rank = process_rank()
    label = f"Error on rank {rank}" if rank else "Error"
    if isinstance(error, RuntimeError) and _TIMED_OUT.search(str(error)):
        return (
            f"{label}: another process did not answer in time, and may be stuck. If it is only slow, raise "
            "--trainer.strategy.timeout (seconds).",
            0,
        )
    if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
        return f"{label}: stopped because another process has ended.", 8 if rank else 1
    if "can be passed to its parent's `batch_size=...`" in str(error):  # Lightning's wording blames a subclass.
        return f"{label}: to predict, Lightning needs a loader's options by name: DataLoader(data, batch_size=...).", 0
    if match := re.match(r"`(\w+_dataloader)` must be implemented", str(error)):
        return f"{label}: the job has no {match[1]}. Give --data a data module that has one, or add it to the model.", 0
    is_about_a_file = isinstance(error, OSError) and not _is_users(error)
    if isinstance(error, UserError) or is_about_a_file or type(error).__name__ == "MisconfigurationException":
        return f"{label}: {error}", 0
    if is_out_of_memory(error) or is_out_of_device_memory(error):
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
        place = f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        advice = (
            "Lower the sizes of the model, the data or the batch. --print_config shows them, with those that a "
            "checkpoint brings."
        )
        return "\n".join([f"{label}: memory ran out{place}: {error}", advice, *getattr(error, "__notes__", ())]), 0
    text = "".join(traceback.format_exception(error)).rstrip()
    return f"{label}:\n{text}" if rank else text, 0
