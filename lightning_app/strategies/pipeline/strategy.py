"""Pipeline parallelism: each rank keeps a run of layers, and microbatches pass from one rank to the next."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from lightning_app.errors import UserError
from lightning_app.strategies import guards, internals
from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.collectives import copy_from_first_rank, result_of
from lightning_app.strategies.loading import own_sampler
from lightning_app.strategies.pipeline import results
from lightning_app.strategies.pipeline.engine import Engine, Microbatch
from lightning_app.strategies.pipeline.planning import make_plan, resolve_names
from lightning_app.strategies.pipeline.scheduling import LOOPED, SCHEDULES, Event, Schedule, idle_fraction
from lightning_app.strategies.pipeline.weights import StageWeights, gather_by_key
from lightning_app.strategies.placement import move_all_but_parameters
from lightning_app.strategies.rows import Share, map_tensors, take_rows


class PipelineStrategy(GlobalBatchStrategy):
    """Cuts an unchanged LightningModule into stages, and runs them with torch's pipeline schedules.

    The model is cut at the first step, when there is a batch to time it with, and is whole again when the run ends.

    Args:
        stages: The ranks in one pipeline. Fewer than there are processes gives replicas of the pipeline. By default
            all processes, or one more than ``split_at`` has names.
        split_at: The modules that begin the second and later stages, such as ``[layers.1]``.
        balance: Without ``split_at``, even out the stages' measured time or their parameter memory.
        schedule: The order of the passes. ``interleaved_1f1b`` gives each rank two stages.
        microbatches: The parts into which a replica divides its rows. By default up to four for each rank.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Not available under this strategy.
    """

    label = "pipeline"
    splits_model = True

    def __init__(
        self,
        stages: int | None = None,
        split_at: list[str] | None = None,
        balance: Literal["time", "memory"] = "time",
        schedule: Schedule = "1f1b",
        microbatches: int | None = None,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
    ) -> None:
        super().__init__(sharded_checkpoints, timeout, compile)
        for option, value, choices in (("schedule", schedule, SCHEDULES), ("balance", balance, ("time", "memory"))):
            if value not in choices:
                raise UserError(f"The pipeline has no {option} {value!r}. Choose from: {', '.join(choices)}.")
        for option, count in (("stages", stages), ("microbatches", microbatches)):
            if count is not None and count < 1:
                raise UserError(f"The pipeline option {option} must be at least 1, not {count}.")
        self.stages, self.split_at, self.balance = stages, [str(name) for name in split_at or []], balance
        self.schedule, self.microbatches = schedule, microbatches
        self.cuts: list[str] | None = None
        """The module that begins each stage after the first, once the model has been cut."""
        self._engine: Engine | None = None
        self._planned_on_sanity_check = False
        self._unloaded_states: list[dict[str, Any]] = []
        self._gradients: dict[Tensor, Tensor | None] = {}

    @property
    def ranks(self) -> int:
        """The ranks in one pipeline."""
        named = len(self.split_at) + 1 if self.split_at and self.schedule != "interleaved_1f1b" else None
        return self.stages or named or self.world_size

    @property
    def replicas(self) -> int:
        return self.world_size // self.ranks

    @property
    def replica(self) -> int:
        return self.global_rank // self.ranks

    @property
    def timeline(self) -> list[Event]:
        """This rank's passes in the latest training step."""
        return self._engine.timeline if self._engine else []

    @property
    def _stage_count(self) -> int:
        if self.split_at:
            return len(self.split_at) + 1
        return self.ranks * (2 if self.schedule == "interleaved_1f1b" else 1)

    def describe_layout(self) -> str:
        replicas = f" × {self.replicas} replicas" if self.replicas > 1 else ""
        return f"{super().describe_layout()}, {self._stage_count} stages{replicas}"

    def batch_norm_scope(self) -> str:
        return "microbatch"

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self.world_size % self.ranks:
            raise UserError(
                f"A pipeline of {self.ranks} stages cannot run on {self.world_size} processes. Set --trainer.devices "
                f"to a multiple of {self.ranks}, or change the strategy's stages or split_at."
            )

    def check_setup(self) -> None:
        super().check_setup()
        ranks, count, looped = self.ranks, self.microbatches, self.schedule in LOOPED
        if not self.module.automatic_optimization:
            raise UserError(
                "A pipeline runs the backward pass itself, so it cannot serve manual optimization. Return the loss "
                "from training_step with automatic_optimization on, or use ddp or fsdp."
            )
        if self._layer_sync:
            raise UserError("sync_batchnorm cannot work across microbatches. Use GroupNorm, or ddp or fsdp.")
        if self._stage_count % ranks or (self._stage_count != ranks and not looped):
            raise UserError(
                f"split_at makes {self._stage_count} stages, but {self.schedule} on {ranks} ranks needs "
                f"{'a multiple of ' * looped}{ranks}. Change split_at or stages."
            )
        if count and self.schedule != "gpipe" and (count < ranks or (looped and count % ranks)):
            raise UserError(
                f"{self.schedule} on {ranks} ranks needs {'a multiple of' if looped else 'at least'} {ranks} "
                f"microbatches, not {count}. Change microbatches, or use the gpipe schedule."
            )
        if self.split_at:
            self.cuts = resolve_names(self.module, self.split_at, self._stage_count)

    def process_dataloader(self, dataloader: object) -> object:
        sampler = own_sampler(dataloader)
        if sampler and (sampler.num_replicas, sampler.rank) != (self.replicas, self.replica) and self.ranks > 1:
            raise UserError(
                "A loader has its own DistributedSampler, which would give the stages of a pipeline different "
                "samples. Remove the sampler: the strategy divides each batch itself."
            )
        return super().process_dataloader(dataloader)

    def place_model(self) -> None:
        copy_from_first_rank([*self.module.parameters(), *self.module.buffers()])
        move_all_but_parameters(self.module, self.root_device)
        internals.set_device(self.module, self.root_device)
        self.patches.set(self.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)

    def release_devices(self) -> None:
        if self._engine and not self.trainer.interrupted:  # After an error, another rank may not be there to answer.
            self._engine.weights.join()
        self._engine = None
        super().release_devices()

    def _cut(self, step: Callable[[], Any], microbatches: int) -> Engine:
        if self._engine:
            self._engine.weights.join()
        module, device, stages = self.module, self.root_device, self._stage_count
        move_all_but_parameters(module, device)
        internals.set_device(module, device)
        plan = result_of(0, partial(make_plan, module, step, device, self.ranks, stages, self.cuts, self.balance))
        weights = StageWeights(module, plan, device, self.group_of)
        pipelines = [self.group_of(tuple(range(r * self.ranks, (r + 1) * self.ranks))) for r in range(self.replicas)]
        self._engine = Engine(weights, self.schedule, pipelines[self.replica], self.logs)
        # The sanity check comes first, but it is the training step that the cuts must suit.
        self._planned_on_sanity_check = self.trainer.sanity_checking
        if not self._planned_on_sanity_check:
            self.cuts = plan.cuts
            for optimizer in self.optimizers:
                weights.place_state(optimizer)
            self._load_put_off_states()
            if "table" not in self._said:
                self._said.add("table")
                idle = idle_fraction(self.schedule, self.ranks, stages, microbatches)
                self.say_once(
                    f"{plan.table}\n{self.schedule} with {microbatches} microbatches: idle {idle:.0%} of a step"
                )
        return self._engine

    # Steps

    def run_step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        def step(data: Any) -> Any:
            # Each stage runs the step's beginning again, so a step that changes its batch in place gets a copy.
            return self.call_step(name, map_tensors(Tensor.clone, data), *args, **kwargs)

        microbatches = self._divide(name, batch)
        engine = self._engine
        if engine is None or self._planned_on_sanity_check != self.trainer.sanity_checking:
            engine = self._cut(partial(step, microbatches[0].data), len(microbatches))
        training, accumulate = name == "training_step", self.trainer.accumulate_grad_batches
        if training and (internals.batches_begun(self.trainer) - 1) % accumulate == 0:
            self.module.zero_grad()
        scale = self.weight.scale / self.replicas / accumulate
        report = engine.run(name, step, microbatches, self.step_position(), scale, not self.share.rows, args[1:])
        output = results.replay(self.module, report, engine.is_last)
        if training:
            # Lightning zeroes the gradients between the step and its backward pass, which has happened already.
            for parameter in self.module.parameters():
                self._gradients[parameter], parameter.grad = parameter.grad, None
            results.loss_of(output).requires_grad_()
        return output

    def check_losses(self) -> None:
        """The loss that a step returns is always detached."""

    def run_backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        """The schedule has run the backward passes."""

    def check_first_batch(self, batch: Any, loaders: list[Any]) -> None:
        super().check_first_batch(batch, loaders)
        ranks = self.exchange.all_gather("loading its first batch", (self.replica, guards.fingerprint(batch)))
        stage = self.trainer.state.stage
        epoch = f"epoch {self.trainer.current_epoch + 1}"
        guards.require_equal_batches(ranks, epoch if self.trainer.training or not stage else f"the {stage.value} loop")

    def _step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        output = super()._step(name, batch, *args, **kwargs)
        assert self._engine is not None
        for missing in sorted(self._engine.traced_names - self.logs.names if self.share.rows else ()):
            self.say_once(
                f"Notice: {missing} is not logged. The step logs it on rank 0 after the network, and under a pipeline "
                "only the last stage gets that far. Log it on all ranks."
            )
        self._engine.traced_names.clear()
        return output

    def pre_backward(self, closure_loss: Tensor) -> None:
        while self._gradients:
            parameter, gradient = self._gradients.popitem()
            parameter.grad = gradient
        if self._engine and not internals.is_accumulating(self.trainer):
            self._engine.weights.sum_gradients()

    def _divide(self, name: str, batch: Any) -> list[Microbatch]:
        rows = max(self.share.rows, 1)
        count = self.microbatches or self.ranks * min(max(rows // self.ranks, 1), 4)
        shares = [Share.of(rows, index, count) for index in range(count)]
        parts = [take_rows(batch, share) if share.rows else None for share in shares]
        weights = [float(share.rows) for share in shares]
        if name != "predict_step" and hasattr(self.module, "batch_weight"):
            weights = [0.0 if part is None else self.stated_weight(part) for part in parts]
        total = sum(weights) or 1.0
        return [Microbatch(p, share.rows, w / total) for p, share, w in zip(parts, shares, weights, strict=True)]

    def _clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        assert self._engine is not None
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self._engine.weights.clip_by_norm(parameters, limit, self._engine.group)

    def copy_buffers(self) -> None:
        if self._engine:
            self._engine.weights.copy_buffers_from_first_replica()

    # Checkpoints

    def own_entries(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return self._engine.weights.own_entries(entries) if self._engine else dict(entries)

    def gather_named(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        return gather_by_key(self.own_entries(entries), list(entries))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        self._load_put_off_states()
        return super().optimizer_state(optimizer)

    def layout_state(self) -> dict[str, Any]:
        return {**super().layout_state(), "cuts": self.cuts}

    def load_layout_state(self, state: Mapping[str, Any]) -> None:
        super().load_layout_state(state)
        cuts = state.get("cuts")
        if cuts and len(cuts) + 1 == self._stage_count and set(cuts) <= dict(self.module.named_modules()).keys():
            self.cuts = list(cuts)

    def load_optimizer_states(self, states: list[dict[str, Any]]) -> None:
        self._unloaded_states = states  # They stay on disk until it is known which of them this rank needs.

    def _load_put_off_states(self) -> None:
        super().load_optimizer_states(self._unloaded_states)
        self._unloaded_states = []
