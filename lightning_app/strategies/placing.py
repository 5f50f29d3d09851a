"""When a run's model is planned and placed, and which executor runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.seeds import remember_random_state, reseed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution.direct import DirectExecutor
from lightning_app.parallel.execution.executor import Call, Executor
from lightning_app.parallel.execution.pipelined import AddLogs, PipelineExecutor, announce_lock_step, microbatches_of
from lightning_app.parallel.group import local
from lightning_app.parallel.layout import Layout
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.planning.cuts import plan_by_memory, plan_stages, resolve_names
from lightning_app.parallel.planning.plan import Obstacle, Plan
from lightning_app.parallel.planning.report import describe_stages
from lightning_app.parallel.planning.tracing import Tracer
from lightning_app.parallel.planning.units import plan_units
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.strategies import internals
from lightning_app.strategies.hooks import defined_hooks

FirstStep = tuple[Step, Call, Any]


def standing_obstacle(module: LightningModule, layout: Layout, trains: bool) -> str | None:
    """Why a pipeline's stages cannot overlap in any step of this module, whatever its batches."""
    if layout.whole_batch:
        return "whole_batch is set"
    if trains and not module.automatic_optimization:
        return "the module optimizes manually"
    # A schedule zeroes the gradients and runs the backward passes by itself.
    hooks = [name for _, name in defined_hooks([module], ("backward", "optimizer_zero_grad"))] if trains else []
    return f"the module has its own method {hooks[0]}" if hooks else None


class Groups(NamedTuple):
    """The settings of an optimizer, without its state."""

    param_groups: list[dict[str, Any]]


class Placing:
    """The plan is made in set-up, before the optimizer.

    A pipeline's plan comes from running a step. A step that cannot run so early, since it reads the optimizer or what
    a later hook sets, is planned when the run reaches it.
    """

    def __init__(
        self, trainer: Trainer, placed: PlacedModel, cuts: Sequence[str] | None, add_logs: AddLogs, say_once: SayOnce
    ) -> None:
        self.trainer, self.placed, self.layout = trainer, placed, placed.layout
        self.add_logs, self.say_once = add_logs, say_once
        self.cuts = cuts
        """The cuts, once they are fixed: by the user, by a checkpoint or by a plan."""
        self.executor: Executor | None = None
        self.is_final = not self.layout.pipeline
        self._suits_training = self.is_final

    def place_early(self, first_step: Callable[[], FirstStep]) -> None:
        placed, pipeline = self.placed, self.layout.pipeline
        if self.layout.splits_model:
            placed.move_all_but_parameters()
        self._set_device()
        placed.patches.on_undo(partial(internals.set_device, placed.module, torch.device("cpu")))
        if pipeline is None:
            return self._place(Plan())
        if pipeline.split_at:
            self.cuts = resolve_names(placed.module, pipeline.split_at, self.layout.stages)
        if obstacle := self._standing_obstacle():
            return self._adopt(plan_by_memory(placed.module, self.layout, self.cuts, obstacle), 0, "every step")
        restore_random_state = remember_random_state()
        try:
            first = first_step()
        except Exception:  # If the fault is real, the run will meet it again.
            first = None
        if all(placed.mesh.world.meet("taking a first batch", first is not None)) and first:
            self._plan_stages(*first, early=True)
        restore_random_state()

    def is_due(self, step: Step) -> bool:
        """Whether ``place_for`` has to run before this step."""
        return not self.is_final or (self.placed.is_split and step.is_first and self.placed.is_out_of_date())

    def place_for(self, step: Step, call: Call, batch: Any) -> None:
        """A validation may come first, but the cuts must suit training. New layers need a new plan too."""
        placed, precedes_training = self.placed, self._precedes_training()
        with placed.as_placed():
            if not self.executor or placed.is_out_of_date() or not (self._suits_training or precedes_training):
                placed.join(self.trainer.optimizers)
                placed.move_all_but_parameters()
                self._plan_stages(step, call, batch, early=False) if self.layout.pipeline else self._place(Plan())
                placed.adopt(self.trainer.optimizers)
        self.is_final = not precedes_training

    def forget_executor(self) -> None:
        """The model is whole, and the next step is to place it again."""
        self.executor, self.is_final = None, False

    def renew_executor(self) -> None:
        """After the model has been placed, or placed again."""
        placed, say_once = self.placed, self.say_once
        self._set_device()
        if placed.stages:
            self.executor = PipelineExecutor(placed, self.add_logs, self.others, say_once)
        else:
            self.executor = DirectExecutor(placed, say_once)

    def others(self) -> list[Any]:
        """What a step may change besides its module."""
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return [*(Groups(optimizer.param_groups) for optimizer in self.trainer.optimizers), *schedulers]

    def _precedes_training(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.training

    def _standing_obstacle(self) -> str | None:
        return standing_obstacle(self.placed.module, self.layout, self.trainer.state.fn == TrainerFn.FITTING)

    def _plan_stages(self, step: Step, call: Call, batch: Any, early: bool) -> None:
        placed, module = self.placed, self.placed.module

        def by_tracing() -> tuple[Plan, int]:
            if obstacle := self._standing_obstacle():
                raise Obstacle(obstacle)
            if early and not step.trains:
                module.eval()
            if not (microbatches := microbatches_of(placed, step, batch)):
                raise Obstacle("its batch cannot be cut into microbatches")
            reseed(*step.own_seed)
            trace = partial(Tracer.run, call=call, batch=microbatches[0].data, others=self.others())
            return plan_stages(module, trace, placed.device, self.layout, self.cuts), len(microbatches)

        def plan() -> tuple[Plan, int] | None:
            state = Snapshot(module)
            try:
                with placed.alone():
                    return by_tracing()
            except Exception as error:
                if isinstance(error, UserError) and not isinstance(error, Obstacle):
                    raise
                if early and not isinstance(error, Obstacle):
                    return None
                reason = str(error) if isinstance(error, Obstacle) else f"it cannot be traced ({error})"
                return plan_by_memory(module, self.layout, self.cuts, reason), 0
            finally:
                state.restore()

        if (result := placed.mesh.world.result_of(0, plan)) is not None:
            self._adopt(*result, step.method)

    def _adopt(self, plan: Plan, microbatches: int, method: str) -> None:
        assert self.layout.pipeline is not None
        self._suits_training = not self._precedes_training()
        if self._suits_training:
            self.cuts = plan.cuts
            self.say_once(describe_stages(plan, self.layout.pipeline.schedule, microbatches), topic="stages")
            if plan.obstacle and not self.layout.whole_batch:
                announce_lock_step(method, plan.obstacle, self.say_once)
        self._place(plan)

    def _place(self, plan: Plan) -> None:
        placed = self.placed
        total = sum(parameter.numel() for parameter in placed.module.parameters()) if self.layout.sharding else 0
        placed.place(plan_units(placed.module, self.layout, plan))
        self.renew_executor()
        if self.layout.sharding:
            with placed.as_placed():
                own = sum(local(parameter).numel() for parameter in placed.module.parameters())
            held = " + ".join(f"{count:,}" for count in placed.mesh.world.meet("setting up", own))
            self.say_once(f"Parameters: {total:,} in all; each rank holds {held}")

    def _set_device(self) -> None:
        internals.set_device(self.placed.module, self.placed.device)
