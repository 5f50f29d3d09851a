"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_app.strategies import internals
from lightning_app.strategies.averaging import GradientAverager
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.collectives import copy_from_first_rank
from lightning_app.strategies.patches import HookOwner, defined_hooks


class DDPStrategy(GlobalBatchStrategy):
    """Data parallelism with global batches: the same weights and metrics on any number of processes.

    Args:
        find_unused_parameters: Has no effect, since parameters that a step does not use are always allowed.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the module's networks through ``torch.compile``.
    """

    label = "ddp"

    def __init__(
        self,
        find_unused_parameters: bool = False,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
    ) -> None:
        super().__init__(sharded_checkpoints, timeout, compile)
        self._averager: GradientAverager | None = None
        self._buffer_owners: list[Any] = []

    def place_model(self) -> None:
        self.model_to_device()
        if self.compile:
            for network in self.module.children():
                if next(network.parameters(), None) is not None:
                    network.compile()  # In place, so the parameter names stay.
        if self.world_size == 1:
            return
        copy_from_first_rank([*self.module.parameters(), *self.module.buffers()])
        self._buffer_owners = [layer for layer in self.module.modules() if any(True for _ in layer.buffers(False))]
        if self.trainer.state.fn == TrainerFn.FITTING:
            self._averager = GradientAverager(self.module, self.exchange.shared, not self.module.automatic_optimization)

    def wrap_hooks(self, owners: list[HookOwner]) -> None:
        super().wrap_hooks(owners)
        # The ranks have just met when their gradients are averaged. Meeting before that too costs a tenth of a small
        # model's step, and is needed only if the user's code runs in between and may read what was logged.
        between = defined_hooks(
            owners, ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward")
        )
        self.merges_logs_late = self.world_size > 1 and self.module.automatic_optimization and not any(between)

    def call_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "training_step":
            self.copy_buffers()
        return super().call_step(name, *args, **kwargs)

    def copy_buffers(self) -> None:
        if self._buffer_owners:
            copy_from_first_rank(buffer for layer in self._buffer_owners for buffer in layer.buffers(recurse=False))

    def run_backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        run = super().run_backward
        accumulating = self.module.automatic_optimization and internals.is_accumulating(self.trainer)
        if self._averager is None or accumulating:
            run(roots, backward)
        else:
            self._averager.run(lambda: run(roots, backward))
        if self.logs.is_deferred:
            self.logs.finish()
            self.check_losses()

    def release_devices(self) -> None:
        if self._averager:
            self._averager.close()
        self._averager, self._buffer_owners = None, []
        super().release_devices()
