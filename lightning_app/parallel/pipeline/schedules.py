"""Handing the stages to the schedules of ``torch.distributed.pipelining``."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from lightning_app.parallel.group import Group
from lightning_app.parallel.layout import LOOPED

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}

Work = Callable[[int, int, Tensor], Tensor]
"""From a stage, a microbatch's number and what the stage received, to what it sends or, on the last, the loss."""


class Buffer(NamedTuple):
    size: int
    dtype: torch.dtype


class Event(NamedTuple):
    """One pass of one microbatch through one stage. Times are ``time.time()``; on a GPU, of the kernel launches."""

    stage: int
    microbatch: int
    kind: Literal["forward", "backward", "weight gradients"]
    start: float
    end: float


class Runner:
    """A schedule for one number of microbatches and one size of buffer at each cut.

    The shapes are stated, so torch does not probe for them with a run of its own, which would reach the metrics.
    """

    def __init__(
        self,
        schedule: str,
        stages: dict[int, list[nn.Parameter]],
        cuts: Sequence[Buffer],
        microbatches: int,
        training: bool,
        device: torch.device,
        group: Group,
    ) -> None:
        self.microbatches, self.training, self.device, self.first = microbatches, training, device, 0 in stages
        self.events: list[Event] = []
        self.modules = [_StageModule(stage, parameters) for stage, parameters in stages.items()]
        buffers = [Buffer(1, torch.float32), *cuts, Buffer(1, torch.float64)]  # A token comes in, the loss goes out.

        def example(index: int) -> tuple[Tensor]:
            size, dtype = buffers[index]
            return (torch.empty(size, dtype=dtype, device="meta", requires_grad=training and index > 0),)

        built = [
            _TimedStage(
                m, m.stage, len(cuts) + 1, device, example(m.stage), example(m.stage + 1), group=group.process_group
            )
            for m in self.modules
        ]
        for module, stage in zip(self.modules, built, strict=True):
            module.buffer, stage.events = buffers[module.stage + 1], self.events
        if not training:  # Without a backward pass every order is as good as the plainest.
            schedule = "gpipe" if len(built) == 1 else "interleaved_1f1b"
        self.schedule = _SCHEDULES[schedule](
            built if schedule in LOOPED else built[0],
            microbatches,
            loss_fn=(lambda loss, target: loss.sum()) if training else None,
            scale_grads=False,  # Each microbatch's loss is weighted by its own number of samples.
        )

    def run(self, work: Work) -> None:
        self.events.clear()
        for module in self.modules:
            module.work, module.next = work, 0
        tokens = torch.zeros(self.microbatches, device=self.device)
        try:
            step = self.schedule.step if self.training else self.schedule.eval
            step(*([tokens] if self.first else []), target=tokens if self.training else None)
        except RuntimeError as error:
            if "failed to run forward" in str(error) and error.__cause__:
                raise error.__cause__ from None  # The user's own error, without torch's wrapping.
            raise
        finally:
            for module in self.modules:
                del module.work  # It holds the batch.


class _StageModule(nn.Module):
    work: Work
    buffer: Buffer

    def __init__(self, stage: int, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.stage, self.next = stage, 0
        self.weights = nn.ParameterList(parameters)  # Zero bubble asks for them, to put their gradients off.

    def forward(self, received: Tensor) -> Tensor:
        self.next += 1  # Every schedule takes a stage's microbatches forward in order.
        values = self.work(self.stage, self.next - 1, received).to(self.buffer.dtype)
        padding = values.new_zeros(self.buffer.size - len(values)).requires_grad_(torch.is_grad_enabled())
        # The empty pieces tie the output to the input and to autograd, even if all layers are frozen or idle.
        return torch.cat([values, padding, received[:0].to(values.dtype)])


class _TimedStage(pipelining.PipelineStage):
    events: list[Event]

    @contextmanager
    def _timed(self, microbatch: int, kind: Any) -> Iterator[None]:
        start = time.time()
        yield
        self.events.append(Event(self.stage_index, microbatch, kind, start, time.time()))

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._timed(fwd_chunk_id, "forward"):
            return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._timed(bwd_chunk_id, "backward"):
            return super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        with self._timed(bwd_chunk_id, "weight gradients"):
            return super().backward_weight_one_chunk(bwd_chunk_id, *args, **kwargs)
