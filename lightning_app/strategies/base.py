"""What all strategies share, on one device too: global batches, exact metrics and derived random state."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.checkpoints import SafeCheckpointIO
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.strategies import internals
from lightning_app.strategies.allocator import tune_allocator
from lightning_app.strategies.checkpointing import PortableCheckpoints
from lightning_app.strategies.checks import check_module, trains_batch_norm
from lightning_app.strategies.exact_logging import Weight, diverted_log, log_exactly
from lightning_app.strategies.launcher import Launcher, join_group
from lightning_app.strategies.loading import Position, SharedLoader
from lightning_app.strategies.records import Records
from lightning_app.strategies.rows import Share, count_rows, join_rows, map_tensors
from lightning_app.strategies.seeds import Draw, remember_random_state, reseed
from lightning_app.strategies.watch import Watch


class GlobalBatchStrategy(PortableCheckpoints):
    """A loader's batch is the global batch, and each replica of the model takes its rows.

    A replica with n of the N rows scales its loss by n × replicas / N, so the mean of the replicas' gradients is the
    gradient of one process. A module whose loss does not weigh all rows alike defines ``batch_weight(batch)``, for
    instance as its number of real tokens, and that takes the place of n.

    Args:
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the module's networks through ``torch.compile``.
    """

    label = ""
    """The strategy's name on the command line."""
    splits_model = False

    def __init__(self, sharded_checkpoints: bool = False, timeout: float = 1800.0, compile: bool = False) -> None:
        if timeout <= 0:
            raise UserError(f"--trainer.strategy.timeout is in seconds and must be above 0, not {timeout}.")
        if compile and self.splits_model:
            raise UserError(f"torch.compile is not available under {self.label}. Leave compile off, or use ddp.")
        super().__init__(timeout=timedelta(seconds=timeout))
        self.sharded_checkpoints, self.timeout, self.compile = sharded_checkpoints, timeout, compile
        self.seed = 0
        self.watch = Watch()
        self.share = Share(0, 1, 1)
        """This replica's rows of the current batch."""
        self.weight = Weight(1.0, 1, True)
        self._said: set[str] = set()
        self._steps_begun = 0
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        self._restore_random_state: Callable[[], None] = lambda: None

    @property
    def replicas(self) -> int:
        """How many data-parallel copies of the model there are."""
        return self.world_size

    @property
    def replica(self) -> int:
        """Which of them this rank belongs to."""
        return self.global_rank

    def place_model(self) -> None:
        """Lay the module out over the devices."""
        raise NotImplementedError

    def describe_layout(self) -> str:
        kind = self.root_device.type.upper().replace("CUDA", "GPU")
        return f"{self.label} on {self.world_size} {kind} process{'es' * (self.world_size > 1)}"

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    # Setting up and tearing down

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = Launcher(self.cluster_environment, self.num_processes, self.num_nodes)  # type: ignore[assignment]
        self._checkpoint_io = self._checkpoint_io or SafeCheckpointIO()

    def setup_distributed(self) -> None:
        assert self.cluster_environment is not None
        reset_seed()
        self.set_world_ranks()
        if self.world_size > 1 or self.splits_model or dist.is_initialized():
            join_group(self.cluster_environment, self.root_device, timedelta(seconds=self.timeout))
        self.watch = Watch()
        internals.take_over(self.trainer, self._on_sigterm)
        # Evaluation draws a new seed, so that predicting twice with dropout gives two samples.
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        self.seed = self.broadcast(torch.initial_seed() if fitting else int(torch.randint(2**31, ())))
        self._steps_begun = 0

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        self.check_setup()
        self.say_once(f"Layout: {self.describe_layout()}")
        if self.root_device.type == "cpu":
            sizes = (p.numel() for p in self.module.parameters() if not nn.parameter.is_lazy(p))
            tune_allocator(sum(sizes), self.label == "fsdp")
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.module)
        self.precision_plugin.convert_module(self.module)
        self.place_model()
        if fitting:
            self.setup_optimizers(trainer)
            if self.world_size > 1 and any(isinstance(o, torch.optim.LBFGS) for o in self.optimizers):
                raise UserError("LBFGS needs the whole loss in one process. Use --trainer.devices 1, or Adam or SGD.")
            for optimizer in self.optimizers if self.root_device.type == "cpu" else []:
                internals.skip_graph_check(optimizer)
            self._notice_batch_norm()
        self.setup_precision_plugin()
        self._restore_random_state = remember_random_state()

    def check_setup(self) -> None:
        """Refuse what cannot work, before any time is spent."""
        check_module(self.module, self.label, self.splits_model)

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        """A model that is to be split is built on the CPU, since it may not fit on a GPU."""
        if self.splits_model:
            return self.precision_plugin.tensor_init_context()
        return super().tensor_init_context(empty_init)

    def teardown(self) -> None:
        self._restore_random_state()
        for loader in self._loaders:
            loader.end_workers()
        self.release_devices()

    def release_devices(self) -> None:
        """Move the module and the optimizers back to the CPU."""
        super().teardown()

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            raise SystemExit(128 + number)
        self.watch.on_signal(number)

    def _notice_batch_norm(self) -> None:
        if self.batch_norm_scope() and trains_batch_norm(self.module):
            self.say_once(
                f"Notice: BatchNorm takes its statistics per {self.batch_norm_scope()}, so results depend on the "
                "layout. GroupNorm and LayerNorm do not."
            )

    def batch_norm_scope(self) -> str | None:
        return "rank" if self.world_size > 1 else None

    # Batches

    def process_dataloader(self, dataloader: object) -> object:
        if isinstance(dataloader, SharedLoader):  # A CombinedLoader keeps its wrapped loaders from an earlier run.
            dataloader = dataloader.loader
        loader = SharedLoader(dataloader, self.replica, self.replicas, self._position)
        self._loaders.add(loader)
        if loader.own_sampler is not None and self.world_size > 1:
            self.say_once(
                "Notice: a loader has its own DistributedSampler and is left alone. Its batch size is per rank, and "
                "it may repeat samples. Remove the sampler to get the results of one process."
            )
        return loader

    def _position(self) -> Position:
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        if self.trainer.training:
            return Position(self.seed, self.trainer.current_epoch, internals.batches_begun(self.trainer))
        return Position(self.seed + 1, self.trainer.global_step if fitting else 0, 0)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        loaders = internals.active_loaders(self.trainer)
        if loaders and loaders[dataloader_idx].shares:
            self.share = loaders[dataloader_idx].shares.popleft()
        else:
            rows = count_rows(batch) or 1
            self.share = Share(0, rows, rows * self.replicas)
        self._steps_begun += 1
        # Hooks that augment on the device draw from here.
        reseed(*self.step_position(), Draw.TRANSFER)
        return super().batch_to_device(batch, device, dataloader_idx)

    def step_position(self) -> tuple[int, ...]:
        """The source of this step's random numbers. Replicas differ, so that their dropout masks do."""
        return (*self._position(), 0 if self.trainer.training else self._steps_begun, self.replica)

    def gather_rows(self, outputs: Any, squeezed: bool = False) -> Any:
        """Join the replicas' outputs for the current batch, in the data's order and on the CPU. All ranks call it."""
        outputs = map_tensors(lambda tensor: tensor.detach().cpu(), outputs)
        if self.replicas == 1:
            return outputs
        parts: list[Any] = [None] * self.world_size
        dist.all_gather_object(parts, (self.replica, outputs, self.share.rows))
        by_replica = {replica: (part, rows) for replica, part, rows in parts}
        pieces, counts = zip(*(by_replica[replica] for replica in range(self.replicas)), strict=True)
        return join_rows(pieces, counts, squeezed)

    # Steps

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = self._step("training_step", *args, **kwargs)
        loss = output.get("loss") if isinstance(output, dict) else output
        if isinstance(loss, Tensor) and self.weight.scale:
            self.watch.note_loss(self.trainer.global_step + 1, loss)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step("test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self.gather_rows(self._step("predict_step", *args, **kwargs), squeezed=True)

    def _step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if name not in self._said and (name == "training_step" or self.trainer.state.fn != TrainerFn.FITTING):
            self._said.add(name)
            shares = " + ".join(str(Share.of(self.share.total, r, self.replicas).rows) for r in range(self.replicas))
            self.say_once(f"Global batch: {self.share.total} rows; each replica's share: {shares}")
        self.weight = self._weigh(name, batch)
        return self.run_step(name, batch, *args, **kwargs)

    def run_step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the module's step on this replica's share, with exact logging."""
        reseed(*self.step_position(), Draw.STEP)
        records = None if self.share.rows else Records(self.module)
        with diverted_log(self.module, partial(log_exactly, self.module, self.weight)):
            output = self.call_step(name, batch, *args, **kwargs)
        if records:
            records.undo_filler()
        return output

    def call_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(), name)(*args, **kwargs)

    def _weigh(self, name: str, batch: Any) -> Weight:
        own, total = float(self.share.rows), float(self.share.total)
        if self.replicas > 1 and name != "predict_step" and hasattr(self.module, "batch_weight"):
            own = self.stated_weight(batch) if self.share.rows else 0.0
            summed = torch.tensor(own, dtype=torch.float64)
            dist.all_reduce(summed)
            total = summed.item() * self.replicas / self.world_size or 1.0
        return Weight(own * self.replicas / total, self.share.total, self.share.rows > 0)

    def stated_weight(self, batch: Any) -> float:
        return float(self.module.batch_weight(batch))  # type: ignore[operator]

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        scale = self.weight.scale
        return super().backward(closure_loss if scale == 1 else closure_loss * scale, optimizer, *args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        self.watch.send()
        return output

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        if reduce_op not in ("mean", "avg"):
            return super().reduce(tensor, group, reduce_op)
        # Lightning's mean truncates integers, such as its own count of samples, and begins with a barrier.
        total = tensor.clone() if tensor.is_floating_point() else tensor.float()
        dist.all_reduce(total, group=group)
        return total / dist.get_world_size(group)

    # Stopping

    def on_train_start(self) -> None:
        self.watch.handle_ctrl_c()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.watch.receive()
        if self.watch.signal and batch_idx % self.trainer.accumulate_grad_batches == 0:
            raise SIGTERMException(128 + self.watch.signal)

    def on_validation_start(self) -> None:
        self.watch.receive()
        self._steps_begun = 0

    def on_train_end(self) -> None:
        self.watch.receive()
