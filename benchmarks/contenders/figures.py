"""How a contender measures itself and tells the harness. Importing this loads nothing heavy."""

import json
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

FIGURES_FILE = "BENCHMARK_FIGURES"


def report(**figures: float) -> None:
    """Hand figures to the harness, from any rank. Run without the harness, print them."""
    if FIGURES_FILE not in os.environ:
        print(figures, flush=True)
        return
    with Path(os.environ[FIGURES_FILE]).open("a") as file:
        file.write(json.dumps(figures) + "\n")


def now() -> float:
    """The time, once the GPU, if one is in use, has finished its queue."""
    if _on_gpu():
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter()


def step_seconds(ends: list[float]) -> float:
    """The fastest step after the first, from the times at which they ended. Other load only ever adds time."""
    return min(later - earlier for earlier, later in pairwise(ends))


def peak_mb() -> float:
    """The most memory that this process has held so far: on its GPU if it uses one, else resident."""
    if _on_gpu():
        return sys.modules["torch"].cuda.max_memory_allocated() / 2**20
    if sys.platform == "linux":  # There ru_maxrss starts at the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


class Memory:
    """Peak memory above that of the imports. Make it right after them."""

    def __init__(self) -> None:
        self.imports = peak_mb()

    def peak_mb(self) -> float:
        return peak_mb() - (0 if _on_gpu() else self.imports)


def private_mb(process: int | str = "self") -> float:
    """The anonymous memory that a process holds now, on Linux. The kernel can drop mapped files at any time."""
    return int(Path(f"/proc/{process}/status").read_text().partition("RssAnon:")[2].split()[0]) / 2**10


class Peak:
    """The largest value so far of a figure that the kernel keeps no peak of."""

    def __init__(self, measure: Callable[[], float], interval: float = 0.01) -> None:
        self.value = measure()
        threading.Thread(target=self._follow, args=(measure, interval), daemon=True).start()

    def _follow(self, measure: Callable[[], float], interval: float) -> None:
        while True:
            time.sleep(interval)
            self.value = max(self.value, measure())


def _on_gpu() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()
