"""Pipeline parallelism: each rank keeps a run of layers, and microbatches pass from one rank to the next."""

from typing import Literal

from lightning_app.errors import UserError
from lightning_app.parallel.layout import Layout, Pipeline, Schedule, Sharding
from lightning_app.parallel.pipeline.executors import PipelineExecutor
from lightning_app.parallel.pipeline.schedules import Event
from lightning_app.strategies.base import GATHER_LIMIT, GlobalBatchStrategy


class PipelineStrategy(GlobalBatchStrategy):
    """Cuts an unchanged LightningModule into stages, which overlap on microbatches. It is whole again after the run.

    Args:
        stages: The number of ranks in one pipeline. With more processes, copies of the pipeline train in data parallel.
            By default ``split_at`` decides it, or else it is the number of processes divided by ``shard_size``.
        split_at: The modules that begin the second and later stages, such as ``[layers.1]``.
        balance: Without ``split_at``, even out the stages' measured time or their parameter memory.
        schedule: The order of the passes. Any but ``gpipe`` needs ``whole_batch`` false, where ``1f1b`` is the default.
        microbatches: The parts into which a replica divides its samples. By default up to four for each rank.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the model's repeated layers through ``torch.compile``.
        shard_size: The replicas of each stage shard it, in groups of this many. The next four options need it.
        min_params: Shard each submodule of this many parameters as a unit, which is gathered only while it runs.
        layer_classes: Form a unit from each layer of these classes instead, such as ``[TransformerEncoderLayer]``.
        reshard_after_forward: Gather a unit's weights for each pass of each microbatch, which is much slower. By
            default a stage is gathered once a step, and is whole with its gradients during the step.
        cpu_offload: Keep shards, gradients and optimizer state in host memory.
        activation_checkpointing: Recompute each unit's activations in the backward pass instead of keeping them.
        whole_batch: With false, the step sees only its rank's share of the batch, or a microbatch of that. That states
            that the loss is a mean, and serves code written for stock DDP.
        gather_limit: A model of more gigabytes than this gets folder checkpoints, and stays split after the run.
        tensor_parallel: Groups of this many ranks split the matrices of each repeated layer, and the vocabulary.
    """

    def __init__(
        self,
        stages: int | None = None,
        split_at: list[str] | None = None,
        balance: Literal["time", "memory"] = "time",
        schedule: Schedule | None = None,
        microbatches: int | None = None,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
        shard_size: int | None = None,
        min_params: int | None = None,
        layer_classes: list[str] | None = None,
        reshard_after_forward: bool = False,
        cpu_offload: bool = False,
        activation_checkpointing: bool = False,
        whole_batch: bool = True,
        gather_limit: float = GATHER_LIMIT,
        tensor_parallel: int = 1,
    ) -> None:
        self.stages, self.split_at, self.balance = stages, [str(name) for name in split_at or []], balance
        self.schedule, self.microbatches = schedule, microbatches
        self.min_params, self.shard_size = min_params, shard_size
        self.layer_classes = [getattr(kind, "__name__", kind) for kind in layer_classes or []]
        self.reshard_after_forward, self.cpu_offload = reshard_after_forward, cpu_offload
        self.activation_checkpointing, self.gather_limit = activation_checkpointing, gather_limit
        super().__init__(sharded_checkpoints, timeout, compile, whole_batch, tensor_parallel)

    def choose_layout(self) -> Layout:
        schedule = self.schedule or ("gpipe" if self.whole_batch else "1f1b")
        pipeline = Pipeline(self.stages, tuple(self.split_at), self.balance, schedule, self.microbatches)
        classes = tuple(self.layer_classes)
        sharding = Sharding(self.shard_size, self.min_params, classes, self.reshard_after_forward, self.cpu_offload)
        if self.shard_size is None and sharding != Sharding(reshard_after_forward=False):
            raise UserError(
                "The pipeline options min_params, layer_classes, reshard_after_forward and cpu_offload are for sharded "
                "stages. Set shard_size too: it may be 1."
            )
        shards = None if self.shard_size is None else sharding
        return Layout(
            shards,
            pipeline,
            recompute=self.activation_checkpointing,
            compile=self.compile,
            whole_batch=self.whole_batch,
            tensor=self.tensor_parallel,
        )

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if self.whole_batch and self.schedule not in (None, "gpipe"):
            self.say_once(
                f"Notice: {self.schedule} starts backward passes before the step has seen the whole batch, so this run "
                "keeps the activations of all microbatches, as gpipe does. If the loss is a mean over samples, set "
                "whole_batch to false to save that memory."
            )

    @property
    def timeline(self) -> list[Event]:
        """This rank's passes in the latest step."""
        executor = self.placing.executor if hasattr(self, "placing") else None
        return executor.timeline if isinstance(executor, PipelineExecutor) else []
