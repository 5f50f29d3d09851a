"""Checking that all ranks run the same step. Were one to draw other numbers, its outputs would get wrong targets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.torch_internals import without_modes

_CALLS, _PROBES = 8, 1024  # How many calls of a step are compared, and by how many elements of each input.
_INPUTS_APART, _LOSSES_APART, _LOSSES_APART_IN_16_BITS = 1e-2, 1e-3, 5e-2


class StepChecksum(NamedTuple):
    """What a rank tells the others about a step."""

    step: int
    loss: float
    is_half: bool
    weighted_sum: float
    squares: float


class InputChecksum:
    """Sums that stay on the device. Two ranks' weighted sums differ by about the norm of their inputs' difference."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._terms = device, list[Tensor]()
        self._weights = torch.randn(_PROBES, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(device)
        self._calls = 0

    def add(self, tensors: Sequence[Tensor]) -> None:
        self._calls += 1
        with without_modes():
            for tensor in tensors if self._calls <= _CALLS else ():
                is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
                if is_dense and tensor.device == self.device and not tensor.is_complex():
                    # An odd stride, which does not fall on the same column of every row.
                    values = tensor.detach().flatten()[:: tensor.numel() // _PROBES + 1 | 1].float().nan_to_num(0, 0, 0)
                    self._terms.append(torch.stack([values * self._weights[: len(values)], values * values]).sum(1))

    def take(self) -> Tensor:
        """The weighted sum and the sum of squares, of all that was added since the last time."""
        terms, self._terms, self._calls = self._terms, [], 0
        return sum(terms[1:], terms[0]) if terms else self._weights.new_zeros(2)


class LateLossReader:
    """Reads a step's loss and checksum without waiting: at once on a CPU, and otherwise in the next step."""

    def __init__(self) -> None:
        self._waiting: tuple[int, bool, Tensor, torch.cuda.Event | None] | None = None

    def add(self, step: int, loss: Tensor | None, checksum: Tensor) -> StepChecksum | None:
        earlier = self.catch_up()
        is_half = loss is not None and loss.dtype in (torch.float16, torch.bfloat16)
        loss = checksum.new_zeros(1) if loss is None else loss.detach().as_subclass(Tensor)
        total = loss.sum()[None].to(checksum, non_blocking=True)
        values = torch.cat([total, checksum]).to("cpu", non_blocking=True)
        self._waiting = step, is_half, values, torch.cuda.Event() if checksum.is_cuda else None
        if event := self._waiting[-1]:
            event.record()
        return self.catch_up() if checksum.is_cpu else earlier

    def catch_up(self) -> StepChecksum | None:
        if self._waiting is None:
            return None
        (step, is_half, values, event), self._waiting = self._waiting, None
        if event:
            event.synchronize()
        loss, weighted_sum, squares = values.tolist()
        return StepChecksum(step, loss, is_half, weighted_sum, squares)


def require_finite(ranks: Sequence[StepChecksum]) -> None:
    if step := min((one.step for one in ranks if not math.isfinite(one.loss)), default=None):
        raise UserError(
            f"The loss is not finite at step {step}, so the run stops. Earlier checkpoints are unaffected. "
            "Check the data for NaN, lower the learning rate, or set --trainer.gradient_clip_val."
        )


def require_agreement(ranks: Sequence[StepChecksum]) -> None:
    """The limits allow for processors that round differently, and for a GPU's sums in no fixed order."""
    for rank, own in enumerate(ranks):
        first = ranks[0]
        limit = (_LOSSES_APART_IN_16_BITS if own.is_half else _LOSSES_APART) * max(abs(first.loss), 1e-2)
        other_inputs = abs(own.weighted_sum - first.weighted_sum) > _INPUTS_APART * math.sqrt(first.squares)
        if other_inputs or abs(own.loss - first.loss) > limit:
            what = (
                "gave a network other inputs"
                if other_inputs
                else f"computed the loss {own.loss:.6g}, not {first.loss:.6g},"
            )
            raise UserError(
                f"At step {own.step}, rank {rank} {what} although it runs the same step on the same batch as rank 0. "
                "The run stops, since one rank's outputs would get another's targets. Most often the step, a hook or "
                "collate_fn draws from a generator of its own that is unseeded or seeded by rank: give it one fixed "
                "seed, or use the global generators. Code that computes with global_rank is written for stock DDP, and "
                "needs whole_batch false."
            )
