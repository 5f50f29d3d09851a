"""What a run asks for: how many replicas, shards and stages, with which options."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

from lightning_app.errors import UserError

Schedule = Literal["gpipe", "1f1b", "interleaved_1f1b", "zero_bubble"]
SCHEDULES: tuple[str, ...] = get_args(Schedule)
LOOPED = ("interleaved_1f1b", "zero_bubble")
"""The schedules that can give a rank several stages."""


@dataclass(frozen=True)
class Sharding:
    """The options of ``FSDP2Strategy``. Without a ``size``, all replicas share one copy of the weights."""

    size: int | None = None
    min_params: int | None = None
    layer_classes: tuple[str, ...] = ()
    reshard_after_forward: bool = True
    cpu_offload: bool = False

    def __post_init__(self) -> None:
        if self.min_params is not None and self.layer_classes:
            raise UserError("fsdp forms its units by min_params or by layer_classes. Give only one of the two.")


@dataclass(frozen=True)
class Pipeline:
    """The options of ``PipelineStrategy``. ``ranks`` is what that calls ``stages``: the ranks in one pipeline."""

    ranks: int | None = None
    split_at: tuple[str, ...] = ()
    balance: str = "time"
    schedule: str = "gpipe"
    microbatches: int | None = None

    def __post_init__(self) -> None:
        for option, choices in (("schedule", SCHEDULES), ("balance", ("time", "memory"))):
            if (value := getattr(self, option)) not in choices:
                raise UserError(f"The pipeline has no {option} {value!r}. Choose from: {', '.join(choices)}.")
        for option, count in (("stages", self.ranks), ("microbatches", self.microbatches)):
            if count is not None and count < 1:
                raise UserError(f"The pipeline option {option} must be at least 1, not {count}.")


@dataclass(frozen=True)
class Layout:
    """Processes = replicas × ranks in a pipeline × ``tensor``.

    Each replica takes its share of a batch, also where it is sharded. ``tensor`` ranks split each of its layers.
    """

    sharding: Sharding | None = None
    pipeline: Pipeline | None = None
    recompute: bool = False
    compile: bool = False
    whole_batch: bool = True
    sync_batch_norm: bool = False
    bf16_mixed: bool = False
    processes: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        if type(self.tensor) is not int or self.tensor < 1:
            raise UserError(f"tensor_parallel must be a whole number of at least 1, not {self.tensor}.")

    @property
    def name(self) -> str:
        """For messages: the name of the strategy on the command line."""
        return "pipeline" if self.pipeline else "fsdp" if self.sharding else "ddp"

    @property
    def splits_model(self) -> bool:
        return bool(self.has_dtensors or self.pipeline)

    @property
    def has_dtensors(self) -> bool:
        """Whether single weights are divided among ranks."""
        return bool(self.sharding) or self.tensor > 1

    @property
    def pipeline_ranks(self) -> int:
        if not self.pipeline:
            return 1
        names, looped = self.pipeline.split_at, self.pipeline.schedule == "interleaved_1f1b"
        shards = max(self.sharding.size or 1, 1) if self.sharding else 1
        return self.pipeline.ranks or (
            len(names) + 1 if names and not looped else max(self.processes // (shards * self.tensor), 1)
        )

    @property
    def stages(self) -> int:
        if self.pipeline and self.pipeline.split_at:
            return len(self.pipeline.split_at) + 1
        return self.pipeline_ranks * (2 if self.pipeline and self.pipeline.schedule == "interleaved_1f1b" else 1)

    @property
    def replicas(self) -> int:
        return self.processes // (self.pipeline_ranks * self.tensor)

    @property
    def shards(self) -> int:
        """How many replicas share one copy of the weights."""
        return (self.sharding.size or self.replicas) if self.sharding else 1

    @property
    def reshards(self) -> bool:
        """Whether a unit's weights are freed between its passes. Zero bubble needs them until the step's end."""
        delays_gradients = self.pipeline is not None and self.pipeline.schedule == "zero_bubble"
        return self.sharding is not None and self.sharding.reshard_after_forward and not delays_gradients

    def on(self, processes: int) -> Self:
        """This layout for a number of processes. Raises ``UserError`` if it does not fit them."""
        layout = replace(self, processes=processes)
        fixed = layout.pipeline_ranks if self.pipeline and (self.pipeline.ranks or self.pipeline.split_at) else 1
        if self.tensor > 1 and processes % fixed == 0:
            require_degree(
                self.tensor, processes // fixed, "processes" + f" of each of the {fixed} stages" * (fixed > 1)
            )
        if self.pipeline:
            _check_pipeline(self.pipeline, processes, layout.pipeline_ranks, layout.stages)
        if self.pipeline and self.whole_batch:  # A call's stages overlap in GPipe's order, with one on each rank.
            ranks, each = layout.pipeline_ranks, layout.stages // layout.pipeline_ranks
            kept = self.pipeline.split_at[each - 1 :: each]
            layout = replace(layout, pipeline=replace(self.pipeline, ranks=ranks, split_at=kept, schedule="gpipe"))
        size, replicas = self.sharding.size if self.sharding else None, layout.replicas
        if size is not None and (size < 1 or replicas % size):
            sizes = ", ".join(str(size) for size in range(1, replicas + 1) if replicas % size == 0)
            whole = f"{replicas} processes"
            if self.pipeline or self.tensor > 1:
                whole = f"{replicas} replica{'s' * (replicas > 1)} that {processes} processes make"
                whole += " of each stage" * bool(self.pipeline)
            raise UserError(f"shard_size={size} does not divide the {whole}. Choose from: {sizes}.")
        return layout

    def describe(self, device_type: str) -> str:
        kind = device_type.upper().replace("CUDA", "GPU")
        text = f"{self.name} on {self.processes} {kind} process{'es' * (self.processes > 1)}"
        if self.pipeline:
            text += f", {self.stages} stages" + f" × {self.replicas} replicas" * (self.replicas > 1)
        text += f", each layer split over {self.tensor}" * (self.tensor > 1)
        if self.sharding and (groups := self.replicas // self.shards) > 1:
            return f"{text}, {groups} groups of {self.shards} shards"
        return text + f", each stage in {self.shards} shards" * bool(self.sharding and self.pipeline)


def require_degree(degree: int, count: int, what: str) -> None:
    if count % degree:
        choices = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
        raise UserError(f"tensor_parallel={degree} does not divide the {count} {what}. Choose from: {choices}.")


def _check_pipeline(pipeline: Pipeline, processes: int, ranks: int, stages: int) -> None:
    schedule, count, looped = pipeline.schedule, pipeline.microbatches, pipeline.schedule in LOOPED
    if processes % ranks:
        raise UserError(
            f"A pipeline of {ranks} stages cannot run on {processes} processes. Set --trainer.devices to a multiple "
            f"of {ranks}, or change the strategy's stages or split_at."
        )
    if stages % ranks or (stages != ranks and not looped):
        raise UserError(
            f"split_at makes {stages} stages, but {schedule} on {ranks} ranks needs {'a multiple of ' * looped}"
            f"{ranks}. Change split_at or stages."
        )
    if count and schedule != "gpipe" and (count < ranks or (looped and count % ranks)):
        raise UserError(
            f"{schedule} on {ranks} ranks needs {'a multiple of' if looped else 'at least'} {ranks} microbatches, "
            f"not {count}. Change microbatches, or use the gpipe schedule."
        )
