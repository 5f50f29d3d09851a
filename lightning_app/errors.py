"""The error that a user can mend."""


class UserError(Exception):
    """Bad input. The message names the file or option, the cause and the remedy.

    The command line prints it without a traceback.
    """


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python, NumPy or torch has refused to allocate host memory."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error))
