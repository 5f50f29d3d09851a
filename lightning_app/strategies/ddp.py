"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

from dataclasses import replace

from lightning_app.parallel.layout import Layout
from lightning_app.strategies.base import GlobalBatchStrategy


class DDPStrategy(GlobalBatchStrategy):
    """Data parallelism with global batches: the batches are the same on any number of processes.

    Args:
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the model's repeated layers, or a network without any, through ``torch.compile``.
        whole_batch: With false, the step sees only its rank's share of the batch, or a microbatch of that. That states
            that the loss is a mean, and serves code written for stock DDP.
        activation_checkpointing: Recompute each repeated layer's activations in the backward pass.
        tensor_parallel: Groups of this many ranks split the matrices of each repeated layer, and the vocabulary.
    """

    def __init__(
        self,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
        whole_batch: bool = True,
        activation_checkpointing: bool = False,
        tensor_parallel: int = 1,
    ) -> None:
        self.activation_checkpointing = activation_checkpointing
        super().__init__(sharded_checkpoints, timeout, compile, whole_batch, tensor_parallel)

    def choose_layout(self) -> Layout:
        return replace(super().choose_layout(), recompute=self.activation_checkpointing)
