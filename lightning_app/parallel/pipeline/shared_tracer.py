"""Tracing a model that is cut already."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.blocks import ancestors, count_parameters
from lightning_app.parallel.packing import Packed
from lightning_app.parallel.pipeline.timing import time_block
from lightning_app.parallel.pipeline.tracing import Call, Trace, Tracer
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap, Plan, stage_after


class SharedTracer(Tracer):
    """The ranks of a pipeline go in step, and each block's rank answers for it.

    Args:
        placed: The cut model.
        plan: The cuts that the calls must follow. With None, each block runs wherever its weights are.
        opened: The modules that are no blocks, besides those with a cut inside.
        timed: Whether the calls need their times.
    """

    def __init__(
        self, placed: PlacedModel, plan: Plan | None, opened: Collection[str] = (), timed: bool = False
    ) -> None:
        super().__init__(placed.module, {*opened, *ancestors(plan.cuts if plan else ())}, placed.device)
        self.placed, self.plan, self.timed = placed, plan, timed
        self.stages: list[int] = []
        self._have_parted = False

    def run(self, call: Callable[[Any], Any], batch: Any, root: nn.Module | None = None) -> Trace:
        """The code between blocks may fail on one rank only, since it sees zeros for the other ranks' weights."""
        try:
            trace = super().run(call, batch, root)
        except Exception as error:
            if not self._have_parted:
                self._require_same(
                    None, error if isinstance(error, CannotOverlap) else CannotOverlap(f"it cannot be traced ({error})")
                )
            raise
        self._require_same(None)
        return trace

    def name_of(self, tensor: Tensor) -> str | None:
        return self.placed.name_of(tensor) or super().name_of(tensor)

    def is_users_code(self) -> bool:
        return super().is_users_code() and not self.placed.is_gathering

    def compute(self, call: Call, run: Callable[[], Packed], arguments: tuple[Any, Any]) -> Packed:
        self.stages.append(self._stage_of(call.name))
        self._require_same(call.name)

        def answer() -> Any:
            restore = remember_random_state()  # Draws between blocks must stay the same on all ranks.
            try:
                if self.timed:
                    call.seconds += time_block(self.modules[call.name], arguments, len(self.stages) == 1, self.device)
                output = run()
            except Exception as error:
                raise (
                    error
                    if isinstance(error, CannotOverlap)
                    else CannotOverlap(f"{call.name} cannot be traced ({error})")
                ) from None
            restore()
            if output.local:
                raise CannotOverlap(f"the output of {call.name} cannot be sent to another rank")
            tensors = [(tensor.cpu(), tensor.is_cpu) for tensor in output.tensors]
            return output.form, tensors, call.needs, call.seconds, self.trace.losses

        owner = self.placed.plan.rank_of(self.stages[-1])
        form, tensors, call.needs, call.seconds, self.trace.losses = self.placed.mesh.pipeline.result_of(owner, answer)
        return Packed(form, [tensor if is_cpu else tensor.to(self.device) for tensor, is_cpu in tensors], [])

    def _require_same(self, block: str | None, refusal: CannotOverlap | None = None) -> None:
        blocks, refusals = zip(*self.placed.mesh.pipeline.all_gather_checked("tracing", (block, refusal)), strict=True)
        if any(refusals) or len(set(blocks)) > 1:
            self._have_parted = True
            raise next(
                filter(None, refusals), CannotOverlap("it chooses its layers by weights that only one stage has")
            )

    def _stage_of(self, block: str) -> int:
        current = self.stages[-1] if self.stages else 0
        if self.plan is None:
            return min(self.placed.plan.ranks_with_all(block) or [current])
        # A plan without a trace has only guessed where a layer such as a rotary embedding runs. All ranks have buffers.
        is_free = self.plan.is_guessed and not count_parameters(self.modules[block])
        return stage_after(self.plan.cuts, block, current) if is_free else self.plan.stage_of(block, current)
