"""Around each step: its random numbers, what its share counts for, and what the ranks tell each other at its end."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from lightning_app.errors import UserError
from lightning_app.parallel.backward import InterceptBackward
from lightning_app.parallel.batch.agreement import LateLossReader, StepChecksum, require_agreement, require_finite
from lightning_app.parallel.batch.seeds import RNGStream, get_random_state, reseed, set_random_state
from lightning_app.parallel.batch.shares import share_sizes
from lightning_app.parallel.batch.step import RunStep, Step, returned_loss
from lightning_app.parallel.executor import Executor
from lightning_app.parallel.gradients import Backward
from lightning_app.processes.machine import host_memory
from lightning_app.strategies import internals
from lightning_app.strategies.feeding import BatchFeeder
from lightning_app.strategies.hooks import has_users_hook
from lightning_app.strategies.logs import Logs
from lightning_app.strategies.placing import ModelPlacer
from lightning_app.strategies.stopping import StopSignals

SPARE_MEMORY = 1 / 8  # Of a device, for gradients that are not scattered yet.
# Hooks that may read gradients. Under FSDP there are none until the ranks have exchanged them.
_SEE_SHARDS = ("on_after_backward", "on_before_backward", "on_train_batch_start", "on_train_batch_end", "backward")


class StepRunner:
    def __init__(self, feed: BatchFeeder, placing: ModelPlacer, logs: Logs, signals: StopSignals) -> None:
        self.feed, self.placing, self.logs, self.signals = feed, placing, logs, signals
        self.trainer, self.placed, self.layout, self.say_once = feed.trainer, placing.placed, feed.layout, feed.say_once
        self.module = self.placed.module
        self._has_graph, self._watch = False, LateLossReader()
        self._users_rng: tuple[Any, tuple[Any, ...]] | None = None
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
            shares = " + ".join(map(str, share_sizes(total, replicas)))
            self.say_once(
                f"Global batch: {total} samples" + f", divided among the replicas as {shares}" * (replicas > 1)
            )
        is_split = self.layout.replicas > 1 and not step.is_whole
        if is_split and step.method != "predict_step" and hasattr(self.module, "batch_weight"):
            own = float(self.module.batch_weight(batch))  # type: ignore[operator]
            weights = self.placed.mesh.world.all_gather_checked("weighing a batch", own)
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
            self._exchanges_each_batch = any(
                self.placed.mesh.world.all_gather_checked("beginning to accumulate", is_needed)
            )
        return self._exchanges_each_batch

    def keep_users_seed(self) -> None:
        """A hook has seeded the generators, as for the same noise in each validation. This loop's steps follow that."""
        self._users_rng = self.trainer.state.stage, get_random_state()

    def run(self, step: Step, call: RunStep, batch: Any) -> Any:
        self.placed.has_begun = self._has_graph = True
        automatic, (stage, draws) = (
            step.trains and self.module.automatic_optimization,
            self._users_rng or (None, ()),
        )
        follows_user, self._users_rng = step.is_whole and stage is self.trainer.state.stage, None
        set_random_state(draws) if follows_user else reseed(*step.own_seed, RNGStream.STEP)
        with InterceptBackward(partial(self.backward, step)) if step.trains and not automatic else nullcontext():
            output = self.logs.collect(step.method, step, partial(self._run, step, call, batch))
        if follows_user and not step.trains:
            self.keep_users_seed()
        self._has_graph = automatic
        self.placed.adopt(self.trainer.optimizers)
        self.placing.describe_once(step)
        self._judge(self.logs.readings)
        if step.trains and not automatic:
            self.signals.exchange(self.placed.mesh.world)
        # Outside steps all ranks draw the same numbers, as they do in stock Lightning after seed_everything.
        reseed(*step.seed, RNGStream.AFTER_STEP)
        return output

    def backward(self, step: Step, roots: list[Tensor], backward: Backward) -> None:
        self.executor.backward(step, roots, backward)
        self._has_graph = not self.module.automatic_optimization

    def check_last_step(self) -> None:
        self._judge(
            list(filter(None, self.placed.mesh.world.all_gather_checked("ending a loop", self._watch.catch_up())))
        )

    def require_no_graph(self, what: str) -> None:
        if self._has_graph:
            raise UserError(
                f"{what} cannot be used inside a step, or between a step and its backward pass. Use it in a hook such "
                "as on_train_batch_end or on_validation_epoch_end."
            )

    def _run(self, step: Step, call: RunStep, batch: Any) -> Any:
        output = self.executor.run(step, call, batch)
        automatic = step.trains and self.module.automatic_optimization
        if automatic and output is None and self.layout.processes > 1:
            if not step.is_whole:
                raise UserError(
                    "training_step returned None for a part of a batch, which Lightning does not allow on several "
                    "processes. Leave whole_batch at its default, or call the network and return 0 * output.sum()."
                )
            # All ranks skip this batch. Lightning wants a loss, and this one gives no weight a gradient.
            output = torch.zeros((), device=self.placed.device, requires_grad=True).clone()
        loss = returned_loss(output) if step.trains and step.loss_scale else None
        number, checksum = max(self.trainer.global_step + automatic, 1), self.executor.divider.checksum.take()
        self.logs.reading = self._watch.add(number, loss if isinstance(loss, Tensor) else None, checksum)
        return output

    def _judge(self, ranks: list[StepChecksum]) -> None:
        require_finite(ranks)
        if self.layout.whole_batch:
            require_agreement(ranks)
