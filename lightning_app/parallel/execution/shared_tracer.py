"""Tracing a model that is cut already."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_app.parallel.batches.seeds import remember_random_state
from lightning_app.parallel.packing import Packed
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.blocks import ancestors, count_parameters
from lightning_app.parallel.planning.plan import Obstacle, stage_after
from lightning_app.parallel.planning.tracing import Call, Tracer


class SharedTracer(Tracer):
    """The ranks of a pipeline go in step, and each block's rank answers for it."""

    def __init__(self, placed: PlacedModel) -> None:
        super().__init__(placed.module, ancestors(placed.plan.cuts), placed.device)
        self.placed, self.plan = placed, placed.plan
        self.stages: list[int] = []

    def name_of(self, tensor: Tensor) -> str | None:
        return self.placed.name_of(tensor) or super().name_of(tensor)

    def is_users_code(self) -> bool:
        return super().is_users_code() and not self.placed.is_gathering

    def compute(self, call: Call, run: Callable[[], Packed], arguments: tuple[Any, Any]) -> Packed:
        current = self.stages[-1] if self.stages else 0
        # A plan without a trace has only guessed where a layer such as a rotary embedding runs. All ranks have buffers.
        is_free = self.plan.obstacle and not count_parameters(self.modules[call.name])
        self.stages.append(
            stage_after(self.plan.cuts, call.name, current) if is_free else self.plan.stage_of(call.name, current)
        )

        def answer() -> Any:
            restore = remember_random_state()  # Draws between blocks must stay the same on all ranks.
            try:
                output = run()
            except Exception as error:
                raise (
                    error if isinstance(error, Obstacle) else Obstacle(f"{call.name} cannot be traced ({error})")
                ) from None
            restore()
            if output.local:
                raise Obstacle(f"the output of {call.name} cannot be sent to another rank")
            return (
                output.form,
                [(tensor.cpu(), tensor.is_cpu) for tensor in output.tensors],
                call.needs,
                self.trace.losses,
            )

        form, tensors, call.needs, self.trace.losses = self.placed.mesh.pipeline.result_of(
            self.plan.rank_of(self.stages[-1]), answer
        )
        return Packed(form, [tensor if is_cpu else tensor.to(self.device) for tensor, is_cpu in tensors], [])
