"""When every rank runs the step on the whole batch, the user's code must see a ``torch.distributed`` world of one.

FSDP, DTensor, Lightning and this package need the real world meanwhile, and run in between the user's lines. So torch's
default process group depends on which module asks for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch.distributed.nn  # noqa: F401  Its functions take the default group at import, when there must be none yet.

from lightning_app.parallel import torch_internals
from lightning_app.parallel.patches import Patches

_KNOWS_THE_RANKS = ("torch.distributed.", "torch.nn.parallel.", "lightning.", "lightning_app.")
_PASSES_CALLS_ON = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "typing_extensions")
# Rank 0 may write a file for the others, or tell them a path. Both are harmless where all ranks have the same values.
_AMONG_REAL_RANKS = frozenset({"barrier", "monitored_barrier", "broadcast", "broadcast_object_list"})


class OneProcess:
    """Chooses the default process group for each caller.

    Args:
        own_group: A process group of this rank alone.
        is_alone: Whether the running code is on only some of the ranks, so that it must not wait for the others.

    Attributes:
        was_used: Whether the user's code has called a function of ``torch.distributed`` since this was cleared.
    """

    def __init__(self, own_group: Any, is_alone: Callable[[], bool]) -> None:
        self.own_group, self.is_alone = own_group, is_alone
        self.is_active = self.was_used = False

    def install(self, patches: Patches) -> None:
        self.is_active = True
        patches.on_undo(lambda: setattr(self, "is_active", False))
        torch_internals.choose_default_group(self._choose, patches)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.is_active = self.is_active, False
        try:
            yield
        finally:
            self.is_active = before

    def applies_to(self, frame: FrameType | None) -> bool:
        module = _module_of(frame)
        return self.is_active and (module.startswith("torch.distributed.nn") or not module.startswith(_KNOWS_THE_RANKS))

    def _choose(self, real: Any, frame: FrameType | None) -> Any:
        functions, outer = set(), frame
        while outer and (_module_of(outer) in _PASSES_CALLS_ON or _is_mode(outer)):
            if not _is_mode(outer):
                functions.add(outer.f_code.co_name)
                frame = outer.f_back
            outer = outer.f_back
        if not self.applies_to(frame) or (functions & _AMONG_REAL_RANKS and not self.is_alone()):
            return real
        if _module_of(frame).startswith("torchmetrics."):  # It would copy its states, only to gather them from itself.
            return None
        self.was_used |= not functions <= {"is_initialized", "WORLD"}
        return self.own_group


def _is_mode(frame: FrameType) -> bool:
    """A function of ``torch.distributed`` hands itself to each ``TorchFunctionMode``, which calls it again."""
    is_wrapper = _module_of(frame) in ("torch._compile", "torch._dynamo.eval_frame")  # That of ``never_compiled``.
    code = frame.f_code
    return is_wrapper or "torch_function" in code.co_name or code.co_qualname.startswith("GatherOnAccess.")


def _module_of(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "") if frame else ""
