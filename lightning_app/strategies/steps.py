"""Around each step: what its share counts for, and what the ranks tell each other when it has run."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.seeds import Draw, reseed
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution.backward import OnBackward
from lightning_app.parallel.execution.executor import Call, Executor, returned_loss
from lightning_app.parallel.execution.scheduled import ScheduledExecutor
from lightning_app.parallel.placement.placed_model import Backward
from lightning_app.strategies import checks, internals
from lightning_app.strategies.exact_logging import Logs
from lightning_app.strategies.hooks import HookOwner, defined_hooks
from lightning_app.strategies.placing import Placing
from lightning_app.strategies.stopping import StopSignals

_BEFORE_BACKWARD = ("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward")


class Steps:
    def __init__(
        self, placing: Placing, logs: Logs, signals: StopSignals, owners: list[HookOwner], say_once: SayOnce
    ) -> None:
        self.placing, self.logs, self.signals, self.say_once = placing, logs, signals, say_once
        self.trainer, self.placed, self.layout = placing.trainer, placing.placed, placing.layout
        self.module = self.placed.module
        self._has_graph = False
        # Replicas have just met when their gradients are averaged. Meeting before that too costs a tenth of a small
        # model's step, and is needed only if the user's code runs in between and may read what was logged.
        only_replicas = self.layout.replicas > 1 and not self.layout.splits_model
        self._may_merge_late = only_replicas and not any(defined_hooks(owners, _BEFORE_BACKWARD))

    @property
    def executor(self) -> Executor:
        assert self.placing.executor is not None
        return self.placing.executor

    def complete(self, step: Step, batch: Any) -> Step:
        """Add what is known only once the hooks have seen the batch."""
        trainer, changes = self.trainer, dict[str, Any]()
        if (step.trains or trainer.state.fn != TrainerFn.FITTING) and self.say_once.is_new(step.method):
            total, replicas = step.share.total, self.layout.replicas
            shares = " + ".join(str(Share.of(total, replica, replicas).rows) for replica in range(replicas))
            self.say_once(f"Global batch: {total} rows; each replica's share: {shares}")
        if self.layout.replicas > 1 and step.method != "predict_step" and hasattr(self.module, "batch_weight"):
            own = float(self.module.batch_weight(batch)) if step.share.rows else 0.0  # type: ignore[operator]
            weights = self.placed.mesh.world.meet("weighing a batch", own)
            changes["loss_scale"] = own / (sum(weights) / len(weights) or 1.0)
        if step.trains and (batches := trainer.accumulate_grad_batches) > 1:
            is_first = (internals.batches_begun(trainer) - 1) % batches == 0
            changes |= {"accumulated_batches": batches, "is_first": is_first}
            changes["is_last"] = not internals.is_accumulating(trainer)
        return replace(step, **changes) if changes else step

    def run(self, step: Step, call: Call, batch: Any) -> Any:
        automatic = step.trains and self.module.automatic_optimization
        self._has_graph = True
        with OnBackward(partial(self.backward, step)) if step.trains and not automatic else nullcontext():
            run = partial(self._run, step, call, batch)
            output = self.logs.collect(step.method, step, run, defer=automatic and self._may_merge_late)
        self._has_graph = automatic
        self.placed.adopt(self.trainer.optimizers)
        if step.trains and not self.logs.is_deferred:
            self._read_remarks()
        if step.trains and not automatic:
            self.signals.exchange(self.placed.mesh.world)
        if isinstance(self.executor, ScheduledExecutor) and step.share.rows:
            self._notice_unlogged(self.executor.traced_names)
        # Outside steps all ranks draw the same numbers, as they do in stock Lightning after seed_everything.
        reseed(*step.seed, Draw.AFTER_STEP)
        return output

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        self.executor.backward(step, roots, backward)
        self._has_graph = not self.module.automatic_optimization
        if self.logs.is_deferred:  # So late in the step, the stop signals can travel along.
            self.logs.remark = self.signals.report(), self.logs.remark[1]
            self.logs.finish()
            self._read_remarks()

    def after_optimizer_step(self) -> None:
        if self.module.automatic_optimization and not self._may_merge_late:
            self.signals.exchange(self.placed.mesh.world)

    def require_no_graph(self, what: str) -> None:
        if self._has_graph:
            raise UserError(
                f"{what} cannot be used inside a step, or between a step and its backward pass. Use it in a hook such "
                "as on_train_batch_end or on_validation_epoch_end."
            )

    def _run(self, step: Step, call: Call, batch: Any) -> Any:
        output = self.executor.run(step, call, batch)
        if step.trains:
            automatic, loss = self.module.automatic_optimization, returned_loss(output)
            if automatic and output is None and self.layout.processes > 1:
                raise UserError(
                    "training_step returned None, which Lightning does not allow on several processes. To skip "
                    "samples, call the network and return 0 * output.sum()."
                )
            is_finite = not (step.loss_scale and isinstance(loss, Tensor)) or math.isfinite(loss.detach().sum())
            is_constant = automatic and isinstance(loss, Tensor) and loss.grad_fn is None
            self.logs.remark = None, (is_constant, step.loss_scale > 0, is_finite)
        return output

    def _read_remarks(self) -> None:
        reports, losses = zip(*self.logs.remarks, strict=True)
        number = max(self.trainer.global_step + self.module.automatic_optimization, 1)
        checks.check_losses(losses, number, self.module, self.layout, self.say_once)
        if None not in reports:
            self.signals.merge(reports)

    def _notice_unlogged(self, traced: set[str]) -> None:
        for name in sorted(traced - self.logs.names):
            self.say_once(
                f"Notice: {name} is not logged. The step logs it on rank 0 after the network, and under a pipeline "
                "only the last stage gets that far. Log it on all ranks."
            )
        traced.clear()
