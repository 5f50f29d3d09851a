"""What every hand-written script under torchrun needs."""

import ctypes
import os
import platform

import torch
import torch.distributed as dist


def join(accelerator: str) -> torch.device:
    """Create the process group, and return this rank's device."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if accelerator == "gpu" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    return device


def set_malloc_thresholds(mmap_mb: int, trim_mb: int) -> None:
    """glibc maps blocks above the first size on their own, and gives the heap's free top back above the second."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, mmap_mb << 20)  # M_MMAP_THRESHOLD
        mallopt(-1, trim_mb << 20)  # M_TRIM_THRESHOLD
