"""Refusing the model settings of a checkpoint that ask for more than can be built."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_app.errors import UserError, is_out_of_memory
from lightning_app.locations import Location

MAX_PARAMETER_TENSORS = 200_000
_IMPOSSIBLE_SIZE = re.compile(r"negative dimension|size calculation overflow|Overflow when unpacking|numel: integer")


@contextmanager
def size_limits(source: Location) -> Iterator[None]:
    """Around the constructor of the model of the checkpoint ``source``."""
    names: set[tuple[int, str]] = set()
    remedy = "Check their sizes, which --print_config shows. See Limits in docs/commands.md."

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        names.add((id(module), name))
        if len(names) > MAX_PARAMETER_TENSORS:
            raise UserError(
                f"The model settings for {source} ask for over {MAX_PARAMETER_TENSORS:,} parameter tensors. {remedy}"
            )

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except Exception as error:
        if not (is_out_of_memory(error) or _IMPOSSIBLE_SIZE.search(str(error))):
            raise
        cause = str(error).partition("\n")[0] or "memory ran out"
        raise UserError(
            f"The model settings for {source} ask for sizes that cannot be allocated: {cause}. {remedy}"
        ) from None
