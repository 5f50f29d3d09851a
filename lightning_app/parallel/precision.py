"""Computing float32 products in full precision, for comparisons."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """A GPU may round float32 products to ten bits, differently for each batch size.

    torch has an older and a newer set of switches for that. Reading an older one raises while the two disagree, and
    writing it overwrites the newer ones. So both are set, and both are restored.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    before = [switch.fp32_precision for switch in switches]

    def set_all(convolutions: bool, products: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = "none"  # It then follows its back end's switch, as it may have done before.
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision

    for switch in switches:
        switch.fp32_precision = "ieee"
    products = torch.get_float32_matmul_precision()
    try:
        convolutions = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        convolutions = True
    set_all(False, "highest", ["ieee"] * len(switches))
    try:
        yield
    finally:
        set_all(convolutions, products, before)
