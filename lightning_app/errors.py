"""The error that a user can mend."""

_ON_DEVICE = ("CUDA error: out of memory", "CUDA out of memory", "_STATUS_ALLOC_FAILED")


AS_WEIGHTS = (
    "To start from its weights alone, give it to one of this package's tasks as --model.pretrained, or call "
    "lightning_app.checkpoints.load_pretrained in your own module."
)


class UserError(Exception):
    """Bad input. The message names the file or option, the cause and the remedy.

    The command line prints it without a traceback.
    """


def is_out_of_device_memory(error: BaseException) -> bool:
    """Whether a GPU's allocator, or a library on it, has found no more memory."""
    is_cuda = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _ON_DEVICE)
    return is_cuda or any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, NumPy or torch has refused to allocate host memory."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
