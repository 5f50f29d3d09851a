"""What all strategies share, on one device too: global batches, exact metrics and derived random state."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.checkpoints import SafeCheckpointIO
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.strategies import checks, guards, hooks, internals
from lightning_app.strategies.allocator import tune_allocator
from lightning_app.strategies.backward import OnBackward, without_nan_gradients
from lightning_app.strategies.checkpointing import PortableCheckpoints
from lightning_app.strategies.exact_logging import MERGED, Logs, Weight
from lightning_app.strategies.exchange import Exchange
from lightning_app.strategies.launcher import Launcher, group_of, join_group
from lightning_app.strategies.loading import Position, SharedLoader
from lightning_app.strategies.patches import HookOwner, Patches, defined_hooks, package_of_hook
from lightning_app.strategies.placement import hide_filler_from_batch_norm
from lightning_app.strategies.records import Records
from lightning_app.strategies.resuming import RunState
from lightning_app.strategies.rows import Share, count_rows, join_rows, map_tensors
from lightning_app.strategies.seeds import Draw, get_random_state, remember_random_state, reseed, set_random_state
from lightning_app.strategies.shared_memory import SharedMemory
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
    merges_logs_late = False
    """Whether a training step's logs are merged after its backward pass, by the subclass."""
    logs: Logs

    def __init__(self, sharded_checkpoints: bool = False, timeout: float = 1800.0, compile: bool = False) -> None:
        if timeout <= 0:
            raise UserError(f"--trainer.strategy.timeout is in seconds and must be above 0, not {timeout}.")
        if compile and self.splits_model:
            raise UserError(f"torch.compile is not available under {self.label}. Leave compile off, or use ddp.")
        super().__init__(timeout=timedelta(seconds=timeout))
        self.sharded_checkpoints, self.timeout, self.compile = sharded_checkpoints, timeout, compile
        self.seed = 0
        self.watch, self.exchange = Watch(), Exchange()
        self.patches = Patches()
        """What this run has changed in the Trainer, the module and the callbacks."""
        self.share = Share(0, 1, 1)
        """This replica's rows of the current batch."""
        self.weight = Weight(1.0, 1, 1)
        self.between_epochs: list[Callable[[], None]] = []
        """Called on all ranks once an epoch has ended, before anything of the next one runs."""
        self._said: set[str] = set()
        self._steps_begun = 0
        self._first_step: int | None = None
        self._loaders: WeakSet[SharedLoader] = WeakSet()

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

    def copy_buffers(self) -> None:
        """Give all replicas the first one's buffers, such as BatchNorm's running statistics."""

    def group_of(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        return group_of(ranks, timedelta(seconds=self.timeout))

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
        self.set_world_ranks()
        if self.world_size > 1 or self.splits_model or dist.is_initialized():
            join_group(self.cluster_environment, self.root_device, timedelta(seconds=self.timeout))
        trainer, self.watch = self.trainer, Watch()
        self.watch.shared = SharedMemory.connect(self.timeout) if self.world_size > 1 and self.num_nodes == 1 else None
        self.exchange, self.run_state = Exchange(self.world_size, self.watch.shared), RunState(trainer)
        internals.take_over(trainer, self.patches, self._on_sigterm)
        internals.wrap_epochs(trainer, self.patches, self._begin_epoch, self._end_epoch)
        internals.wrap_loading(trainer, self.patches, self._build_loaders)
        # Evaluation draws a new seed, so that predicting twice with dropout gives two samples.
        fitting = trainer.state.fn == TrainerFn.FITTING
        seed = os.environ.get("PL_GLOBAL_SEED", torch.initial_seed()) if fitting else torch.randint(2**31, ())
        # With the first rank's random state, a random split in setup() is the same on all ranks, seeded or not.
        self.seed, state = self.broadcast((int(seed), get_random_state()))
        set_random_state(state)
        self._steps_begun, self._first_step = 0, None

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == TrainerFn.FITTING
        self.finish_loading()
        self.check_setup()
        self.say_once(f"Layout: {self.describe_layout()}")
        if self.root_device.type == "cpu":
            sizes = (p.numel() for p in self.module.parameters() if not nn.parameter.is_lazy(p))
            tune_allocator(sum(sizes), self.label == "fsdp")
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.module)
        self.precision_plugin.convert_module(self.module)
        self.place_model()
        hide_filler_from_batch_norm(self.module, lambda: not self.share.rows, self.patches)
        self.wrap_hooks(hooks.owners_on_all_ranks(trainer, self.exchange))
        if fitting:
            self.setup_optimizers(trainer)
            if self.world_size > 1 and any(isinstance(o, torch.optim.LBFGS) for o in self.optimizers):
                raise UserError("LBFGS needs the whole loss in one process. Use --trainer.devices 1, or Adam or SGD.")
            for optimizer in self.optimizers if self.root_device.type == "cpu" else []:
                internals.skip_graph_check(optimizer)
            self._notice_batch_norm()
            self.run_state.epoch_hooks.watch(self.patches)
        self.note_infinite_weights()
        self.setup_precision_plugin()
        self.patches.on_undo(remember_random_state())

    def check_setup(self) -> None:
        """Refuse what cannot work, before any time is spent."""
        checks.check_module(self.module, self.label, self.splits_model)

    def wrap_hooks(self, owners: list[HookOwner]) -> None:
        """Send ``self.log`` to ``logs``, and merge what the user's hooks log as that of a step is merged."""
        self.logs = Logs(self.module, self.exchange, self.run_state.add_earlier_values)
        for owner in (self.module, *self.trainer.callbacks):  # type: ignore[attr-defined]
            self.patches.set(owner, "log", self.logs.log)
        internals.before_reading_metrics(self.trainer, self.patches, self.logs.flush)

        def merged(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            weight = self.weight if name in hooks.IN_BATCH else None
            return self.logs.collect(name, weight, partial(hook, *args, **kwargs))

        for owner, name in defined_hooks(owners, hooks.IN_BATCH + hooks.BETWEEN_BATCHES):
            if package_of_hook(owner, name) not in ("lightning", "lightning_app"):
                self.patches.wrap(owner, name, partial(merged, name))

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        """A model that is to be split is built on the CPU, since it may not fit on a GPU."""
        if self.splits_model:
            return self.precision_plugin.tensor_init_context()
        return super().tensor_init_context(empty_init)

    def teardown(self) -> None:
        self.patches.undo()
        self.between_epochs.clear()
        for loader in self._loaders:
            loader.end_workers()
        if self.watch.shared and not self.trainer.interrupted:  # After an error, this rank reports before others do.
            self.watch.shared.close()
        self.watch.shared = self.exchange.shared = None
        if not any(parameter.is_meta for parameter in self.module.parameters()):
            self.release_devices()

    def release_devices(self) -> None:
        """Move the module and the optimizers back to the CPU."""
        super().teardown()

    def _notice_batch_norm(self) -> None:
        if self.batch_norm_scope() and checks.trains_batch_norm(self.module):
            self.say_once(
                f"Notice: BatchNorm takes its statistics per {self.batch_norm_scope()}, so results depend on the "
                "layout. GroupNorm and LayerNorm do not."
            )

    def batch_norm_scope(self) -> str | None:
        return "rank" if self.world_size > 1 else None

    # Epochs

    def on_train_start(self) -> None:
        self.watch.handle_signals(self.patches)
        self.run_state.start_training(self._source)
        self.note_infinite_weights()
        self._first_step = self.trainer.global_step

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        for listener in self.between_epochs:
            listener()
        with self.run_state.epoch_hooks.epoch_start():
            reseed(self.seed, self.trainer.current_epoch, Draw.EPOCH)
            begin()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        if not internals.batches_begun(self.trainer):
            checks.report_empty_epoch(self.trainer)
        self.copy_buffers()
        end()
        self.run_state.end_epoch()
        self.watch.receive()
        self.check_weights()

    def _build_loaders(self, stage: str, build: Callable[[], None]) -> None:
        def seeded() -> None:
            # A resumed run must draw the same subset as the stopped one. The first epoch keeps the user's own state.
            if stage not in ("train", "val") or not self.trainer.current_epoch:
                return build()
            restore = remember_random_state()
            reseed(self.seed, self.trainer.current_epoch, Draw.LOADERS)
            build()
            restore()

        with checks.requiring_samples(self.trainer, stage):
            self.run_state.build_loaders(stage, seeded)

    # Batches

    def process_dataloader(self, dataloader: object) -> object:
        if isinstance(dataloader, SharedLoader):  # A CombinedLoader keeps its wrapped loaders from an earlier run.
            dataloader = dataloader.loader
        loader = SharedLoader(dataloader, self.replica, self.replicas, self._position)
        loader.in_trainer = True
        self._loaders.add(loader)
        if loader.own_sampler is not None and self.world_size > 1:
            self.say_once(
                "Notice: a loader has its own DistributedSampler and is left alone. Its batch size is per rank, and "
                "it may repeat samples. Remove the sampler to get the results of one process."
            )
        elif self.world_size > 1:
            self._compare_data_sets(dataloader)
        return loader

    def _compare_data_sets(self, loader: Any) -> None:
        own = (checks.lengths_of(loader), guards.columns(getattr(loader, "dataset", None)))
        lengths, columns = zip(*self.exchange.all_gather("building a loader", own), strict=True)
        if checks.may_differ_by_rank(loader):
            return guards.require_equal_loaders([batches for batches, _ in lengths])
        guards.require_equal_loaders(lengths)
        if name := guards.compare_data_sets(columns):
            self.say_once(f"Notice: the ranks' data sets differ in their {name}. {guards.LOADERS_DIFFER}")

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
        self.weight = Weight(self.share.rows * self.replicas / self.share.total, self.share.rows, self.share.total)
        self._steps_begun += 1
        if checks.has_transfer_hooks(self.trainer):  # They may augment on the device.
            reseed(*self.step_position(), Draw.TRANSFER)
        batch = super().batch_to_device(batch, device, dataloader_idx)
        current = loaders if self.trainer.training else loaders[dataloader_idx : dataloader_idx + 1]
        if self.world_size > 1 and any(loader.fingerprint is not None for loader in current):
            self.check_first_batch(batch, current)
        reseed(*self.step_position()[:-1], Draw.BEFORE_STEP)
        return batch

    def check_first_batch(self, batch: Any, loaders: list[SharedLoader]) -> None:
        """Compare the whole first batches of ``loaders``. ``batch`` is this rank's share of them."""
        for loader in loaders:
            own, loader.fingerprint = loader.fingerprint, None
            ranks = self.exchange.all_gather("loading its first batch", own)
            if own is None or checks.may_differ_by_rank(loader):
                continue
            if not loader.passes_checked:
                guards.require_equal_loaders(ranks)
            elif len(set(ranks)) > 1:  # Not a split by rank, then. The steps may be filling the data set.
                self.say_once(f"Notice: a data loader now gives each rank different samples. {guards.LOADERS_DIFFER}")
            loader.passes_checked += 1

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
        automatic = self.module.automatic_optimization
        with nullcontext() if automatic else OnBackward(self.run_backward):
            output = self._step("training_step", *args, **kwargs)
        loss = checks.returned_loss(output)
        if isinstance(loss, Tensor) and self.weight.scale:
            self.watch.note_loss(max(self.trainer.global_step + automatic, 1), loss)
        if not automatic:
            self.watch.send()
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
        if self.replicas > 1 and name != "predict_step" and hasattr(self.module, "batch_weight"):
            own = self.stated_weight(batch) if self.share.rows else 0.0
            total = sum(self.exchange.all_gather("weighing a batch", own)) / self.world_size
            self.weight = self.weight._replace(scale=own / (total or 1.0))

        def run() -> Any:
            output = self.run_step(name, batch, *args, **kwargs)
            if name == "training_step" and self.module.automatic_optimization:
                if output is None and self.world_size > 1:
                    raise UserError(
                        "training_step returned None, which Lightning does not allow on several processes. To skip "
                        "samples, call the network and return 0 * output.sum()."
                    )
                self.logs.remark = (checks.is_constant(output), self.weight.scale > 0)
            return output

        output = self.logs.collect(name, self.weight, run, defer=name == "training_step" and self.merges_logs_late)
        if not self.logs.is_deferred:
            self.check_losses()
        # Outside steps all ranks draw the same numbers, as they do in stock Lightning after seed_everything.
        reseed(*self.step_position()[:-1], Draw.AFTER_STEP)
        return output

    def run_step(self, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the module's step on this replica's share."""
        reseed(*self.step_position(), Draw.STEP)
        records = None if self.share.rows else Records(self.module)
        output = self.call_step(name, batch, *args, **kwargs)
        if records:
            records.undo_filler()
        return output

    def call_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(), name)(*args, **kwargs)

    def stated_weight(self, batch: Any) -> float:
        return float(self.module.batch_weight(batch))  # type: ignore[operator]

    def check_losses(self) -> None:
        """Look at whether each rank's loss was a constant, and whether its share has weight."""
        kinds = {constant for constant, _ in self.logs.remarks}
        if len(kinds) > 1:
            self.on_constant_loss(counts=(True, True) in self.logs.remarks)
        elif kinds == {True} and self.replicas > 1:
            self.say_once(
                "Notice: training_step returned a loss that depends on no weight, so that step trains nothing."
            )

    def on_constant_loss(self, counts: bool) -> None:
        """Only some ranks' steps have returned a constant. ``counts`` if one of their shares has weight."""
        if counts and not hasattr(self.module, "batch_weight"):
            self.say_once(
                "Notice: training_step returned a constant for one rank's samples, which count as samples without a "
                "gradient. If the loss is a mean over only some samples, such as the labelled ones, the result "
                "differs from one process's: give the module a batch_weight(batch) that returns their number."
            )

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with OnBackward(self.run_backward) if self.module.automatic_optimization else nullcontext():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    def run_backward(self, roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
        """Run a backward pass of this rank's share, with the loss scaled by that share's weight."""
        scale = self.weight.scale
        if self.replicas > 1 and not any(root.requires_grad for root in roots):
            return  # A constant, for a share with nothing to learn from.
        if scale != 1 and any(root.numel() > 1 for root in roots):
            self.say_once(
                "Notice: a backward pass starts from a tensor that is no scalar loss, so it is not weighed by the "
                "size of each rank's share. A batch that does not divide evenly gives another result than one process."
            )
        with torch.enable_grad():
            roots = [root * scale if scale != 1 and root.numel() == 1 else root for root in roots]
        with nullcontext() if scale else without_nan_gradients(roots):
            backward(roots)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().optimizer_step(*args, **kwargs)
        if self.module.automatic_optimization:
            self.watch.send()
        return output

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or group is MERGED or not isinstance(tensor, Tensor):
            return tensor
        if reduce_op not in ("mean", "avg"):
            return super().reduce(tensor, group, reduce_op)
        # Lightning's mean truncates integers, such as its own count of samples, and begins with a barrier.
        total = tensor.clone() if tensor.is_floating_point() else tensor.float()
        dist.all_reduce(total, group=group)
        return total / dist.get_world_size(group)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self.exchange.ranks > 1:
            self.exchange.all_gather("waiting at a barrier")
        else:
            super().barrier(*args, **kwargs)

    # Stopping

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            raise SystemExit(128 + number)
        self.watch.on_signal(number)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.watch.receive()
        if self.watch.signal and batch_idx % self.trainer.accumulate_grad_batches == 0:
            raise SIGTERMException(128 + self.watch.signal)
        if self._first_step is not None and self.trainer.global_step > self._first_step:
            self._first_step = None
            self.check_weights()  # Most faults show at once, and an epoch can take hours.

    def on_validation_start(self) -> None:
        self.watch.receive()
        self._steps_begun = 0
        self.copy_buffers()

    def on_train_end(self) -> None:
        self.watch.receive()
