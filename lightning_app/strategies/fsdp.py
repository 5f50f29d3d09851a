"""Sharded data parallelism: each rank keeps a slice of every weight, gradient and optimizer state."""

from lightning_app.parallel.layout import Layout, Sharding
from lightning_app.strategies.base import GATHER_LIMIT, GlobalBatchStrategy


class FSDP2Strategy(GlobalBatchStrategy):
    """Shards any LightningModule with torch's ``fully_shard``, on CPUs and GPUs alike.

    Args:
        min_params: Shard each submodule of this many parameters as a unit, which is gathered only while it runs.
            By default a sixteenth of the model, and between 100,000 and 100 million.
        layer_classes: Form a unit from each layer of these classes instead, such as ``[TransformerEncoderLayer]``.
        reshard_after_forward: Free a unit's weights between its forward and backward pass. Turning it off saves one
            gather a step, and holds the whole model during the step.
        cpu_offload: Keep shards, gradients and optimizer state in host memory.
        activation_checkpointing: Recompute each unit's activations in the backward pass instead of keeping them.
        shard_size: Shard within groups of this many ranks, such as one machine's, and replicate across the groups.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the model's repeated layers through ``torch.compile``.
        whole_batch: With false, the step sees only its rank's share of the batch, or a microbatch of that. That states
            that the loss is a mean, and serves code written for stock DDP.
        gather_limit: A model of more gigabytes than this gets folder checkpoints, and stays split after the run.
        tensor_parallel: Groups of this many ranks split the matrices of each repeated layer, and the vocabulary.
    """

    def __init__(
        self,
        min_params: int | None = None,
        layer_classes: list[str] | None = None,
        reshard_after_forward: bool = True,
        cpu_offload: bool = False,
        activation_checkpointing: bool = False,
        shard_size: int | None = None,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
        whole_batch: bool = True,
        gather_limit: float = GATHER_LIMIT,
        tensor_parallel: int = 1,
    ) -> None:
        self.min_params, self.shard_size = min_params, shard_size
        self.layer_classes = [getattr(kind, "__name__", kind) for kind in layer_classes or []]
        self.reshard_after_forward, self.cpu_offload = reshard_after_forward, cpu_offload
        self.activation_checkpointing, self.gather_limit = activation_checkpointing, gather_limit
        super().__init__(sharded_checkpoints, timeout, compile, whole_batch, tensor_parallel)

    def choose_layout(self) -> Layout:
        classes = tuple(self.layer_classes)
        sharding = Sharding(self.shard_size, self.min_params, classes, self.reshard_after_forward, self.cpu_offload)
        return Layout(
            sharding=sharding,
            recompute=self.activation_checkpointing,
            compile=self.compile,
            whole_batch=self.whole_batch,
            tensor=self.tensor_parallel,
        )
