"""A pretend accelerator, for finding the faults that only a GPU would show.

It lives in host memory and computes real numbers with the CPU's kernels, but raises where CUDA would: when tensors of
two devices meet, when a fused optimizer gets tensors of different strides, and under two of cuDNN's rules for RNNs. It
also raises when a rank uses another rank's device. Like a GPU, it has autocast and a thread for its backward passes.
It knows nothing of NCCL, streams or pinned memory, and code that asks for "cuda" by name does not see it.

    device.cpp    the allocator, the kernels and the collectives
    build.py      compiles that, once for each version of torch
    device.py     registers the device with torch and Lightning, in a process that has not run a backward pass
    kernels.py    the RNN and SyncBatchNorm operations, which have no CPU kernel to fall back on
"""
