"""How much of its machine this process may use."""

import os
from contextlib import suppress
from pathlib import Path


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_resident_memory() -> int | None:
    """In bytes, on Linux."""
    with suppress(OSError, LookupError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return None


def host_memory() -> float:
    """The bytes of memory and swap, or a container's limit. Infinite where the system does not tell."""
    memory, swap = float("inf"), 0
    with suppress(OSError, LookupError, ValueError):
        sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        memory, swap = int(sizes["MemTotal:"]) * 1024, int(sizes["SwapTotal:"]) * 1024
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory + swap
