"""Tuning for jobs on CPUs. None of it changes a result, and a run works without any of it."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_app.processes.machine import available_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_MEGABYTE = 1 << 20
_LARGE_MODEL = 10_000_000  # parameters


@contextmanager
def quick_imports() -> Iterator[None]:
    """Imports make millions of objects that live to the end. Keep the garbage collector from ever visiting them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def divide_cores(processes: int) -> None:
    """Give each of a machine's ranks its part of the cores, unless the user has chosen a number of threads."""
    import torch

    if processes > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, available_cores() // processes))


def stop_looking_for_gpus() -> Callable[[], None]:
    """Returns what undoes it. Lightning has torch look for NVIDIA's library anew, and Adam asks in every step."""
    import torch

    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    before = {name: os.environ.pop(name)} if name in os.environ and not torch.cuda.is_available() else {}
    return lambda: os.environ.update(before)


def return_freed_memory() -> None:
    """glibc keeps a freed block that lies between others, and often cannot fit the next aligned one into it."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def tune_allocator(parameters: int, sharded: bool) -> None:
    """Set glibc's malloc for a model's size, unless the user has. Speed and memory pull in opposite directions."""
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if not _IS_GLIBC or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Freed memory is kept, or each step's activations are mapped anew and page-fault, a third of its time. But a large
    # sharded model gives its large blocks back, or gathered weights fragment the heap, and sharding saves nothing.
    mallopt(_M_MMAP_THRESHOLD, (4 if sharded and parameters >= _LARGE_MODEL else 32) * _MEGABYTE)
    mallopt(_M_TRIM_THRESHOLD, 1024 * _MEGABYTE)
