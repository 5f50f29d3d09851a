"""Around each step: what its share counts for, and what the ranks tell each other when it has run."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_app.console import in_prose
from lightning_app.errors import UserError
from lightning_app.parallel.batches.seeds import Draw, remember_random_state, reseed
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution.backward import OnBackward
from lightning_app.parallel.execution.executor import Call, Executor, returned_loss
from lightning_app.parallel.execution.pipelined import PipelineExecutor
from lightning_app.parallel.placement.placed_model import Backward
from lightning_app.processes.machine import host_memory
from lightning_app.strategies import checks, internals
from lightning_app.strategies.division_check import DivisionCheck, Findings
from lightning_app.strategies.division_results import LOSS
from lightning_app.strategies.division_schedule import Checks
from lightning_app.strategies.exact_logging import Logs
from lightning_app.strategies.feeding import Feed, deliveries_in
from lightning_app.strategies.hooks import has_users_hook
from lightning_app.strategies.loss_watch import LossWatch, require_finite
from lightning_app.strategies.placing import Placing
from lightning_app.strategies.stopping import StopSignals

SPARE_MEMORY = 1 / 8  # Of a device, for gradients that are not scattered yet.
# Hooks that may read gradients. Under FSDP there are none until the ranks have exchanged them.
_SEE_SHARDS = ("on_after_backward", "on_before_backward", "on_train_batch_start", "on_train_batch_end", "backward")


class Steps:
    def __init__(self, feed: Feed, placing: Placing, logs: Logs, signals: StopSignals, checks_division: bool) -> None:
        self.feed, self.placing, self.logs, self.signals = feed, placing, logs, signals
        self.trainer, self.placed, self.layout, self.say_once = feed.trainer, placing.placed, feed.layout, feed.say_once
        self.module, self.checks_division = self.placed.module, checks_division
        self._has_graph, self._losses = False, LossWatch()
        self._after_backward: Callable[[], None] | None = None
        self._checks: defaultdict[tuple[str, int], Checks] = defaultdict(Checks)
        self._exchanges_each_batch: bool | None = None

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
            self.say_once(
                f"Global batch: {total} samples" + f", divided among the replicas as {shares}" * (replicas > 1)
            )
        is_split = self.layout.replicas > 1 and not step.is_whole
        if is_split and step.method != "predict_step" and hasattr(self.module, "batch_weight"):
            own = float(self.module.batch_weight(batch)) if step.counts else 0.0  # type: ignore[operator]
            weights = self.placed.mesh.world.meet("weighing a batch", own)
            changes["loss_scale"] = own / (sum(weights) / len(weights) or 1.0)
        if step.trains and (batches := trainer.accumulate_grad_batches) > 1:
            is_first = (internals.batches_begun(trainer) - 1) % batches == 0
            changes |= {"accumulated_batches": batches, "is_first": is_first}
            changes["is_last"] = self._must_exchange(is_first) or not internals.is_accumulating(trainer)
        return replace(step, **changes) if changes else step

    def _must_exchange(self, is_first: bool) -> bool:
        """Whether the gradients are averaged after each batch, although the optimizer waits for more batches.

        A hook may read them. And a sharded model would hold them whole until then, which may need too much memory.
        """
        if is_first or self._exchanges_each_batch is None:
            sharding, device = self.layout.sharding, self.placed.device
            is_needed = has_users_hook(self.trainer, _SEE_SHARDS if sharding else ["on_after_backward"])
            if sharding and not self.layout.pipeline:
                size = sum(p.numel() * p.element_size() for p in self.module.parameters() if p.requires_grad)
                memory = host_memory() / self.trainer.num_devices
                memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else memory
                is_needed |= sharding.cpu_offload or size > SPARE_MEMORY * memory
            self._exchanges_each_batch = any(self.placed.mesh.world.meet("beginning to accumulate", is_needed))
        return self._exchanges_each_batch

    def run(self, step: Step, call: Call, batch: Any, plain_call: Call) -> Any:
        """``plain_call`` is ``call`` without mixed precision, whose rounding would hide what a check looks for."""
        self.placed.has_begun = self._has_graph = True
        automatic, findings = step.trains and self.module.automatic_optimization, self._check(step, plain_call, batch)
        if findings:
            step = replace(
                step, counts_targets=findings.counts_targets, is_checked=findings.is_checked, counters=findings.counters
            )
        with OnBackward(partial(self.backward, step)) if step.trains and not automatic else nullcontext():
            output = self.logs.collect(step.method, step, partial(self._run, step, call, batch))
        self._has_graph = automatic
        self.placed.adopt(self.trainer.optimizers)
        if findings and self.executor.divides(step):
            self._announce(step, findings)
            if self._checks[step.method, step.loader].has_new(self.logs.latest_names):
                self._after_backward = partial(self._check_again, step, plain_call, batch)
        if not automatic:
            self._catch_up()
        if step.trains:
            require_finite(bad_step for bad_step, _ in self.logs.remarks)
            kinds = [kind for _, kind in self.logs.remarks]
            checks.notice_constant_losses(kinds, self.module, self.layout, self.say_once)
        if step.trains and not automatic:
            self.signals.exchange(self.placed.mesh.world)
        if isinstance(self.executor, PipelineExecutor) and step.counts:
            self._notice_unlogged(self.executor.traced_names)
        # Outside steps all ranks draw the same numbers, as they do in stock Lightning after seed_everything.
        reseed(*step.seed, Draw.AFTER_STEP)
        return output

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        self.executor.backward(step, roots, backward)
        self._has_graph = not self.module.automatic_optimization
        if not self._has_graph:
            self._catch_up()

    def check_last_loss(self) -> None:
        require_finite(self.placed.mesh.world.meet("ending an epoch", self._losses.catch_up()))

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
                if self.executor.divides(step):
                    raise UserError(
                        "training_step returned None for a part of a batch, which Lightning does not allow on several "
                        "processes. Set whole_batch, or call the network and return 0 * output.sum()."
                    )
                # All ranks skip this batch. Lightning wants a loss, and this one gives no weight a gradient.
                output = loss = torch.zeros((), device=self.placed.device, requires_grad=True).clone()
            number = max(self.trainer.global_step + automatic, 1)
            bad_step = self._losses.add(number, loss if step.loss_scale and isinstance(loss, Tensor) else None)
            is_constant = automatic and isinstance(loss, Tensor) and loss.grad_fn is None
            self.logs.remark = bad_step, (is_constant, step.loss_scale > 0)
        return output

    def _check(self, step: Step, call: Call, batch: Any) -> Findings | None:
        """What is known about a step that may see only parts of its batch."""
        executor, kind = self.executor, (step.method, step.loader)
        may_overlap = isinstance(executor, PipelineExecutor) and executor.may_overlap(step)
        if step.is_whole or step.method == "predict_step" or not (self.layout.replicas > 1 or may_overlap):
            return None
        due, deliveries = self._checks[kind], deliveries_in(self.feed.delivered)
        if due.is_due(deliveries[0].fingerprint is not None, self.trainer.sanity_checking):
            self._try(step, call, batch)
        return due.findings or Findings(not (hasattr(self.module, "batch_weight") or deliveries[0].loader.own_sampler))

    def _try(self, step: Step, call: Call, batch: Any) -> None:
        deliveries = deliveries_in(self.feed.delivered)
        if self.checks_division and not any(d.share.total < 2 or d.loader.own_sampler for d in deliveries):
            restore_random_state = remember_random_state()
            findings = DivisionCheck(self.feed, self.executor, step, call, self.placing.others()).run(batch)
            self._checks[step.method, step.loader].record(findings)
            restore_random_state()

    def _check_again(self, step: Step, call: Call, batch: Any) -> None:
        self._try(step, call, batch)
        if findings := self._checks[step.method, step.loader].findings:
            self._announce(step, findings)

    def _catch_up(self) -> None:
        """A trial would free the weights that a backward pass still needs."""
        check, self._after_backward = self._after_backward, None
        if check:
            check()

    def _announce(self, step: Step, findings: Findings) -> None:
        is_scheduled = isinstance(self.executor, PipelineExecutor) and self.executor.was_scheduled
        names = findings.by_microbatches if is_scheduled else findings.by_replicas
        remedy = "Set whole_batch (--trainer.strategy.whole_batch true) to get the result of one process"
        if names:
            listed = in_prose(names, 4)
            masked = " For a masked mean, a batch_weight(batch) method is enough." * (LOSS in names)
            self.say_once(
                f"Notice: in {step.method}, {listed} depend{'s' * (len(names) == 1)} on how the batch is divided, and "
                f"the step sees only a part of it. {remedy}.{masked}"
            )
        elif findings.failure:
            self.say_once(
                f"Notice: it is not known whether {step.method} depends on how the batch is divided, because "
                f"{findings.failure}. {remedy} in any case, or set check_division to false."
            )

    def _notice_unlogged(self, traced: set[str]) -> None:
        for name in sorted(traced - self.logs.names):
            self.say_once(
                f"Notice: {name} is not logged. The step logs it on rank 0 after the network, and under a pipeline "
                "only the last stage gets that far. Log it on all ranks."
            )
        traced.clear()
