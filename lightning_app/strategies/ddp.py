"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

from dataclasses import replace

from lightning_app.parallel.layout import Layout
from lightning_app.strategies.base import GlobalBatchStrategy


class DDPStrategy(GlobalBatchStrategy):
    """Data parallelism with global batches: the batches are the same on any number of processes.

    Args:
        find_unused_parameters: Has no effect, since parameters that a step does not use are always allowed.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the module's networks through ``torch.compile``.
        whole_batch: Give the step the whole global batch on every rank, and divide only its networks' forward passes.
            Losses that compare samples, and BatchNorm, then give the result of one process.
        check_division: Check whether a step's results depend on how the batch is divided, and print a notice if so.
        activation_checkpointing: Recompute each repeated layer's activations in the backward pass.
    """

    def __init__(
        self,
        find_unused_parameters: bool = False,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
        whole_batch: bool = False,
        check_division: bool = True,
        activation_checkpointing: bool = False,
    ) -> None:
        self.activation_checkpointing = activation_checkpointing
        super().__init__(sharded_checkpoints, timeout, compile, whole_batch, check_division)

    def choose_layout(self) -> Layout:
        return replace(super().choose_layout(), recompute=self.activation_checkpointing)
