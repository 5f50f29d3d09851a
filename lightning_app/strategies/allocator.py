"""glibc's malloc, tuned for training on CPUs. Speed and memory pull its settings in opposite directions."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MEGABYTE = 1 << 20
_LARGE_MODEL = 10_000_000  # parameters


def tune_allocator(parameters: int, sharded: bool) -> None:
    """Choose the setting for a model's size. Does nothing without glibc, or if the user has set one."""
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or chosen or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if parameters < _LARGE_MODEL or not sharded:
        # Keep freed memory. Otherwise each step's activations are mapped anew and page-fault, a third of its time.
        mallopt(_M_MMAP_THRESHOLD, 32 * _MEGABYTE)
        mallopt(_M_TRIM_THRESHOLD, 1024 * _MEGABYTE)
    else:
        # Give freed memory back. Otherwise gathered weights fragment the heap, and sharding saves nothing.
        mallopt(_M_MMAP_THRESHOLD, _MEGABYTE)
        mallopt(_M_TRIM_THRESHOLD, _MEGABYTE)
