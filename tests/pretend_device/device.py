"""Registering the pretend device with torch, and Lightning's accelerator for it."""

import contextlib
import os
import types

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import Accelerator

NAME = "pretend"


class PretendAccelerator(Accelerator):
    """Give it to a Trainer as ``accelerator``. Each rank has the device of its own number."""

    def setup_device(self, device):
        pass

    def teardown(self):
        pass

    @staticmethod
    def parse_devices(devices):
        return devices

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, index) for index in range(devices)]

    @staticmethod
    def auto_device_count():
        return 1

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def name():
        return NAME


def install(library):
    from tests.pretend_device import kernels

    with _silenced_stderr():  # torch warns that some generic kernels are replaced.
        torch.ops.load_library(library)
        torch.utils.rename_privateuse1_backend(NAME)
        torch._register_device_module(NAME, _device_module())
        kernels.install(NAME)
    dist.Backend.backend_capability["gloo"].append(NAME)


def _device_module():
    """What ``torch.cuda`` is for CUDA."""

    class Stream(torch.cpu.Stream):
        def synchronize(self):
            pass

    module, stream = types.ModuleType(NAME), Stream()
    index = int(os.environ.get("LOCAL_RANK", 0))
    answers = {"is_available": True, "is_initialized": True, "device_count": index + 1, "current_device": index}
    answers |= {"_is_in_bad_fork": False, "is_current_stream_capturing": False, "current_stream": stream}
    answers |= {"get_amp_supported_dtype": [torch.bfloat16, torch.float16], "get_rng_state": torch.zeros(16).byte()}
    answers |= dict.fromkeys(["set_device", "synchronize", "manual_seed_all", "set_rng_state", "empty_cache"])
    answers |= dict.fromkeys(["device", "stream"], contextlib.nullcontext())
    for name, answer in answers.items():
        setattr(module, name, lambda *args, answer=answer, **kwargs: answer)
    module.Stream, module.Event = Stream, torch.cpu.Event
    return module


@contextlib.contextmanager
def _silenced_stderr():
    original = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
