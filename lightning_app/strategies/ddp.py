"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_app.strategies.base import GlobalBatchStrategy
from lightning_app.strategies.collectives import copy_from_first_rank
from lightning_app.strategies.shared_memory import CAPACITY, SharedMemory


class DDPStrategy(GlobalBatchStrategy):
    """Lightning's DDP with global batches: the same weights and metrics on any number of processes.

    Args:
        find_unused_parameters: Allow parameters that a step's loss does not depend on, at a small cost on each step.
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the module's networks through ``torch.compile``.
    """

    label = "ddp"

    def __init__(
        self,
        find_unused_parameters: bool = False,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
    ) -> None:
        super().__init__(sharded_checkpoints, timeout, compile)
        self._ddp_kwargs = {"find_unused_parameters": find_unused_parameters, "gradient_as_bucket_view": True}

    def place_model(self) -> None:
        self.model_to_device()
        if self.compile:
            for network in self.module.children():
                if next(network.parameters(), None) is not None:
                    network.compile()  # In place, so the parameter names stay.
        if self.world_size == 1:
            return
        if self.trainer.state.fn != TrainerFn.FITTING:
            copy_from_first_rank([*self.module.parameters(), *self.module.buffers()])
            return
        self.configure_ddp()
        if self.root_device.type == "cpu":
            assert isinstance(self.model, DistributedDataParallel)
            self.watch.shared = SharedMemory.connect(self.timeout) if self.num_nodes == 1 else None
            self.model.register_comm_hook(self.watch.shared, _average)

    def release_devices(self) -> None:
        if self.watch.shared and not self.trainer.interrupted:  # After an error, this rank reports before others do.
            self.watch.shared.close()
        self.watch.shared = None
        super().release_devices()


def _average(shared: SharedMemory | None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """An average on CPUs that does not depend on the order of its terms.

    DDP lays its buckets out anew after its first step, which changes that order for three ranks or more. In float32,
    a resumed run's first step would then round differently from the same step of an unbroken run.
    """
    gradients, ranks = bucket.buffer(), dist.get_world_size()
    terms = gradients.double() if ranks > 2 else gradients
    if shared and gradients.nbytes <= CAPACITY:
        first, *others = shared.gather(gradients)
        terms.copy_(first)
        for other in others:
            terms += other
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(gradients.copy_(terms.div_(ranks)))
        return future
    future = dist.all_reduce(terms, async_op=True).get_future()
    return future.then(lambda done: gradients.copy_(done.value()[0].div_(ranks)))
