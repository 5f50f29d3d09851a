"""When a run's model is planned and placed, and which executor runs it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from lightning_app.errors import UserError
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.batch.seeds import reseed
from lightning_app.parallel.batch.step import RunStep, Step
from lightning_app.parallel.executor import Executor
from lightning_app.parallel.group import local
from lightning_app.parallel.pipeline.cuts import plan_by_memory, plan_stages, resolve_names
from lightning_app.parallel.pipeline.executors import (
    PipelineExecutor,
    ScheduleExecutor,
    lock_step_notice,
    microbatches_of,
)
from lightning_app.parallel.pipeline.report import describe_stages
from lightning_app.parallel.pipeline.tracing import Tracer
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.sharding.remote import View
from lightning_app.parallel.sharding.units import plan_units
from lightning_app.parallel.tensor.report import describe_split, require_split
from lightning_app.strategies import internals
from lightning_app.strategies.hooks import defined_hooks
from lightning_app.strategies.logs import Logs
from lightning_app.strategies.merged_logs import MergedLogs


def why_no_schedule(module: LightningModule) -> str | None:
    """A schedule zeroes the gradients and runs the backward passes by itself."""
    if not module.automatic_optimization:
        return "the module optimizes manually"
    hooks = [name for _, name in defined_hooks([module], ("backward", "optimizer_zero_grad"))]
    return f"the module has its own method {hooks[0]}" if hooks else None


class ModelPlacer:
    """The model is placed in set-up, before the optimizer is built. A pipeline's first cuts go by memory.

    By default each network is cut again at its first call. Under ``whole_batch: false`` the whole model is, from a
    trace of the first step that the run is about: a validation may come before it, but the cuts must suit training.
    """

    def __init__(
        self,
        trainer: Trainer,
        placed: PlacedModel,
        scope: ShardScope,
        logs: Logs,
        cuts: Sequence[str],
        split: Mapping[str, int] | None,
    ) -> None:
        self.trainer, self.placed, self.layout, self.scope, self.logs = trainer, placed, placed.layout, scope, logs
        self.executor: Executor | None = None
        self.split = split
        """Each weight's split dimension under tensor parallelism, if an earlier step or run has shown it."""
        self._examined: set[str] = set()
        self.is_final = not self.layout.pipeline
        self._is_traced = self._is_described = False
        placed.earlier_cuts, placed.direct.notice = cuts, scope.notice

    @property
    def cuts(self) -> list[str]:
        plan = self.placed.plan
        return [cut for cuts in plan.networks.values() for cut in cuts] or list(plan.cuts)

    def place_first(self) -> None:
        placed, pipeline = self.placed, self.layout.pipeline
        if self.layout.splits_model:
            placed.move_all_but_parameters()
        placed.patches.on_undo(partial(internals.set_device, placed.module, torch.device("cpu")))
        if pipeline and pipeline.split_at:
            placed.earlier_cuts = resolve_names(placed.module, pipeline.split_at, self.layout.stages)
        self._place(self._untraced_plan())

    def follow_examinations(self, step: Step) -> None:
        """Before a step that no gradients await: let the weights rest as the first steps have used them."""
        placed = self.placed
        is_between_steps = step.is_first and (step.trains or self.trainer.state.fn != TrainerFn.FITTING)
        if self._examined and self.split is not None and self.split != placed.plan.split and is_between_steps:
            placed.split_again(self.split)
            self.renew_executor()

    def is_due(self, step: Step) -> bool:
        """Whether ``place_for`` has to run before this step."""
        return not self.is_final or (self.placed.is_split and step.is_first and self.placed.is_out_of_date())

    def place_for(self, step: Step, call: RunStep, batch: Any) -> None:
        placed, precedes_training = self.placed, self._precedes_training()
        may_trace = bool(self.layout.pipeline) and not (self.layout.whole_batch or precedes_training)
        with placed.as_placed(), placed.direct.eager():
            if not self.executor or placed.is_out_of_date() or (may_trace and not self._is_traced):
                placed.join(self.trainer.optimizers)
                placed.move_all_but_parameters()
                self._place(self._traced_plan(step, call, batch) if may_trace else self._untraced_plan())
                placed.adopt(self.trainer.optimizers)
                self._is_traced = may_trace
        self.is_final = not precedes_training

    def describe_once(self, step: Step) -> None:
        """After a step. A network that has been cut again has printed its own table."""
        plan = self.placed.plan
        if (tensor := self.placed.tensor) and step.method not in self._examined:
            self._examined.add(step.method)
            ranks = self.placed.mesh.world.all_gather_object(tensor.findings)
            tensor.adopt({first: finding for findings in reversed(ranks) for first, finding in findings.items()})
            with self.placed.as_placed(View.GUARDED):
                require_split(tensor, self.placed.module)
                self.split = tensor.dimensions()
                if not self._precedes_training():
                    self.scope.notice(describe_split(tensor, self.placed.module), "split")
        if self.layout.pipeline and not (self._is_described or self._precedes_training()):
            self._is_described = True
            if plan.is_guessed and not plan.networks:
                self.scope.notice(describe_stages(plan, "gpipe", 0), "stages")

    def forget_executor(self) -> None:
        """The model is whole, and the next step is to place it again."""
        self.executor, self.is_final = None, False

    def renew_executor(self) -> None:
        """After the model has been placed, or placed again."""
        placed = self.placed
        internals.set_device(placed.module, placed.device)
        for layer in placed.module.modules() if placed.weights else ():
            if next(layer.parameters(), None) is not None:
                placed.until_joined.set(layer, "__deepcopy__", partial(self._copy_whole, layer))
        if placed.stages and isinstance(self.logs, MergedLogs):
            self.executor = ScheduleExecutor(placed, self.scope, self.logs.add)
        else:
            self.executor = (PipelineExecutor if placed.stages else Executor)(placed, self.scope)

    def _copy_whole(self, layer: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """A copy is an ordinary layer, without FSDP's class and hooks."""
        with self.trainer.strategy.whole_model():  # type: ignore[attr-defined]
            return copy.deepcopy(layer, memo)

    def _precedes_training(self) -> bool:
        return self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.training

    def _untraced_plan(self) -> Plan:
        pipeline, placed = self.layout.pipeline, self.placed
        cuts = placed.earlier_cuts if pipeline and pipeline.split_at else None
        return plan_by_memory(placed.module, self.layout, cuts) if pipeline else Plan()

    def _traced_plan(self, step: Step, call: RunStep, batch: Any) -> Plan:
        placed, module, pipeline = self.placed, self.placed.module, self.layout.pipeline
        assert pipeline is not None
        cuts = placed.earlier_cuts if len(placed.earlier_cuts) + 1 == self.layout.stages else None

        def on_first_rank() -> tuple[Plan, str]:
            try:
                if step.trains and (refusal := why_no_schedule(module)):
                    raise CannotOverlap(refusal)
                if step.is_whole or not (microbatches := microbatches_of(placed, step, batch)):
                    raise CannotOverlap("its batch cannot be cut into microbatches")
                reseed(*step.own_seed)
                trace = partial(Tracer.run, call=call, batch=microbatches[0].data)
                with placed.alone():
                    plan = plan_stages(module, trace, placed.device, self.layout, cuts)
                return plan, describe_stages(plan, pipeline.schedule, len(microbatches))
            except Exception as error:
                if isinstance(error, UserError) and not isinstance(error, CannotOverlap):
                    raise
                reason = str(error) if isinstance(error, CannotOverlap) else f"it cannot be traced ({error})"
                return self._untraced_plan(), lock_step_notice(step.method, reason)

        plan, text = placed.mesh.world.result_of(0, on_first_rank)
        self.scope.notice(text, "traced stages")
        return plan

    def _place(self, plan: Plan) -> None:
        placed = self.placed
        total = sum(parameter.numel() for parameter in placed.module.parameters()) if self.layout.has_dtensors else 0
        if tensor := placed.tensor:
            tensor.survey(placed.module)
            require_split(tensor, placed.module)
            plan = replace(plan, split=tensor.dimensions(earlier=self.split))
        placed.place(plan_units(placed.module, self.layout, plan))
        self.renew_executor()
        if self.layout.has_dtensors:
            with placed.as_placed():
                own = sum(local(parameter).numel() for parameter in placed.module.parameters())
            held = " + ".join(f"{count:,}" for count in placed.mesh.world.all_gather_checked("setting up", own))
            self.scope.notice(f"Parameters: {total:,} in all; each rank holds {held}", "parameters")
