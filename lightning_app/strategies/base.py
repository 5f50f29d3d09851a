"""The adapter between Lightning's Trainer and ``lightning_app.parallel``. Its presets only choose a layout."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial, partialmethod
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_app.checkpoints.io import SafeCheckpointIO
from lightning_app.console import SayOnce, say
from lightning_app.errors import UserError
from lightning_app.parallel.backward import InterceptBackward, keep_backward_in_calling_thread
from lightning_app.parallel.batch.seeds import (
    RNGStream,
    derive,
    get_random_state,
    remember_random_state,
    reseed,
    set_random_state,
)
from lightning_app.parallel.batch.shares import Share, join_rows
from lightning_app.parallel.batch.step import RunStep, Step
from lightning_app.parallel.gradients import clip_by_norm
from lightning_app.parallel.layout import Layout, require_degree
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.one_process import OneProcess
from lightning_app.parallel.optimizers.gathered import GatheredOptimizer
from lightning_app.parallel.optimizers.needs import StepScope, needs_of
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placed_model import PlacedModel
from lightning_app.parallel.sharding.fsdp import synchronise_scaler
from lightning_app.parallel.sharding.joining import is_split, join_what_was_left
from lightning_app.parallel.sharding.spilling import spilling
from lightning_app.parallel.torch_internals import group_tensors_by_mesh, silence_advice_on_gathers
from lightning_app.parallel.trees import map_tensors
from lightning_app.processes import rendezvous, tuning
from lightning_app.strategies import checks, hooks, internals, machines, requeuing
from lightning_app.strategies.checkpointing import PortableCheckpoints
from lightning_app.strategies.feeding import BatchFeeder, loaded_batches_in
from lightning_app.strategies.launcher import Launcher
from lightning_app.strategies.logs import Logs
from lightning_app.strategies.merged_logs import MergedLogs
from lightning_app.strategies.placing import ModelPlacer
from lightning_app.strategies.resuming import RunState
from lightning_app.strategies.saving import SavePoints
from lightning_app.strategies.steps import StepRunner
from lightning_app.strategies.stopping import StopSignals
from lightning_app.strategies.wrapping import wrap_hooks
from lightning_app.strategies.writing import CheckpointWriter

GATHER_LIMIT = 2.0  # GB


class GlobalBatchStrategy(PortableCheckpoints):
    """A loader's batch is the global batch. Every rank runs the step on all of it, and the networks' calls are divided.

    With ``whole_batch`` false, a replica runs the step on its n of the N samples, and scales its loss by
    n × replicas / N. A module whose loss does not weigh all samples alike then defines ``batch_weight(batch)``, for
    instance as its number of real tokens, and that takes the place of n.

    Args:
        sharded_checkpoints: Write each checkpoint as a folder, with a shard from every rank, instead of one file.
        timeout: Seconds that a rank waits for the others before the run ends with an error.
        compile: Run the model's repeated layers, or a network without any, through ``torch.compile``.
        whole_batch: With false, the step sees only its rank's share of the batch, or a microbatch of that. That states
            that the loss is a mean, and serves code written for stock DDP.
        tensor_parallel: Groups of this many ranks split the matrices of each repeated layer, and the vocabulary.
    """

    gather_limit = GATHER_LIMIT
    feed: BatchFeeder
    steps: StepRunner
    placing: ModelPlacer
    save_points: SavePoints

    def __init__(
        self,
        sharded_checkpoints: bool = False,
        timeout: float = 1800.0,
        compile: bool = False,
        whole_batch: bool = True,
        tensor_parallel: int = 1,
    ) -> None:
        if timeout <= 0:
            raise UserError(f"--trainer.strategy.timeout is in seconds and must be above 0, not {timeout}.")
        super().__init__(timeout=timedelta(seconds=timeout))
        self.sharded_checkpoints, self.timeout, self.compile = sharded_checkpoints, timeout, compile
        self.whole_batch, self.tensor_parallel = whole_batch, tensor_parallel
        self.choose_layout()  # Bad options are refused at once.
        self.seed = 0
        self._training_seed: int | None = None
        self.signals, self.say_once = StopSignals(), SayOnce()
        self.patches = Patches()
        """What this run has changed in the Trainer and the callbacks. ``placed`` owns the changes to the module."""
        self._first_step: int | None = None
        self._layer_sync, self._syncs_batch_norm = None, False

    def choose_layout(self) -> Layout:
        """The layout that the options ask for, whatever the number of processes."""
        return Layout(compile=self.compile, whole_batch=self.whole_batch, tensor=self.tensor_parallel)

    @property
    def layout(self) -> Layout:
        return self.choose_layout().on(self.world_size)

    @property
    def splits_model(self) -> bool:
        return self.choose_layout().splits_model

    @property
    def share(self) -> Share:
        """This replica's samples of the current batch: those that it loads, and runs the networks on."""
        step, mesh = self.feed.step, self.placed.mesh
        return Share.of(step.share.total, mesh.replica, mesh.layout.replicas) if step.is_whole else step.share

    @contextmanager
    def whole_model(self, device: torch.device | str | None = None) -> Iterator[None]:
        """Inside the block, the module is an ordinary one with its whole weights. All ranks must enter it.

        It serves in hooks and between runs. What rank 0 writes to the weights is kept.

        Args:
            device: Where the weights go, by default to this rank's device. A large model may fit only on the ``"cpu"``.
        """
        if not self._is_connected and self.mesh:
            join_what_was_left(self.module, self.world, self.root_device)
        if not (self._is_connected and self.placed.is_split):
            yield
            if self._is_connected and not self.placed.layout.splits_model and self.placed.is_placed:
                self.world.all_gather_checked("leaving whole_model()")
                self.world.broadcast([*self.module.parameters(), *self.module.buffers()])
            return
        self.steps.require_no_graph("whole_model()")
        self.world.all_gather_checked("entering whole_model()")
        self.placing.forget_executor()  # In case the block raises, and the user's code goes on.
        with self.placed.whole(self.optimizers, torch.device(device or self.root_device)):
            yield
        self.placing.renew_executor()

    # Setting up and tearing down

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        self._launcher = Launcher(self.cluster_environment, self.num_processes, self.num_nodes)  # type: ignore[assignment]
        self._checkpoint_io = self._checkpoint_io or SafeCheckpointIO()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        trainer, cluster, layout = self.trainer, self.cluster_environment, self.choose_layout().on(self.world_size)
        assert cluster is not None
        require_degree(layout.tensor, self.num_processes, "processes of a machine")
        # Lightning would replace the layers, with ones that refuse CPUs.
        self._syncs_batch_norm, self._layer_sync = self._syncs_batch_norm or self._layer_sync is not None, None
        bf16_mixed = self.precision_plugin.precision == "bf16-mixed"
        layout = replace(layout, sync_batch_norm=self._syncs_batch_norm, bf16_mixed=bf16_mixed)
        if layout.processes > 1 or layout.splits_model or dist.is_initialized():
            address, timeout = lambda: (cluster.main_address, cluster.main_port), timedelta(seconds=self.timeout)
            rendezvous.join(self.global_rank, self.world_size, address, self.root_device, timeout, self.num_nodes)
        self.mesh = Mesh(layout, self.root_device, self.timeout, one_machine=self.num_nodes == 1)
        self.placed = PlacedModel(self.module, self.mesh)
        self.feed = BatchFeeder(trainer, self.mesh, lambda: self.seed, self.say_once)
        self.signals, self._first_step, self._is_connected = StopSignals(), None, True
        # A checkpoint that is saved after a test still describes the training before it.
        if (
            trainer.state.fn == TrainerFn.FITTING
            or getattr(vars(self).get("run_state"), "trainer", None) is not trainer
        ):
            self.run_state = RunState(trainer, self.mesh, self.patches)
        self.writes = self.signals.writes = CheckpointWriter(trainer, self.mesh, lambda: bool(self.signals.signal))
        self.save_points = SavePoints(trainer, self.world, self.signals, self.run_state.records, self.writes)
        machines.require_checkpoint_on_all(
            self.world.all_gather_checked("setting up", getattr(self.launcher, "has_checkpoint", False))
        )
        join_what_was_left(self.module, self.world, self.root_device)
        handlers = (partial(self._on_signal, one) for one in (self.signals.on_signal, self.signals.on_requeue_signal))
        internals.patch_trainer(trainer, self.patches, *handlers)
        for follower in (self.run_state, self.save_points):  # The second saves around what the first keeps track of.
            internals.wrap_batch_end(trainer, self.patches, follower.end_batch, follower.validate)
        internals.wrap_epochs(trainer, self.patches, self._begin_epoch, self._end_epoch)
        internals.wrap_loading(trainer, self.patches, self._build_loaders)
        # With the first rank's random state, a random split in setup() is the same on all ranks, seeded or not.
        self.seed, state = self.broadcast((self._choose_seed(), get_random_state()))
        set_random_state(state)

    def _choose_seed(self) -> int:
        if self.trainer.state.fn != TrainerFn.FITTING:  # Predicting twice with dropout gives two samples.
            return int(torch.randint(2**31, ()))
        if self.trainer.global_step and self._training_seed is not None:  # The same Trainer goes on.
            return self._training_seed
        # torch's differs after torch.manual_seed, and after an earlier fit.
        own = torch.initial_seed()
        overall = int(os.environ.get("PL_GLOBAL_SEED", own))
        return own if own == overall else derive(overall, own)

    def _end_training(self) -> None:
        """Leave the generators so that the next fit has another order and other noise, unless the user seeds them."""
        self._training_seed = self.seed
        reseed(self.seed, self.trainer.global_step, RNGStream.AFTER_FIT)
        if not self.trainer.interrupted:
            requeuing.finish(self.trainer.default_root_dir, self.is_global_zero)

    def setup(self, trainer: Trainer) -> None:
        """Plan, place the model, and only then build the optimizers."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, placed, layout = self.module, self.placed, self.placed.layout
        fitting = trainer.state.fn == TrainerFn.FITTING
        keep_backward_in_calling_thread(self.patches)
        if layout.tensor > 1:
            group_tensors_by_mesh(self.patches)
            silence_advice_on_gathers()
        if layout.has_dtensors and (scaler := getattr(self.precision_plugin, "scaler", None)):
            synchronise_scaler(scaler, placed.mesh, self.patches)
        self.finish_loading()
        checks.check_module(module, layout)
        self.say_once(f"Layout: {layout.describe(self.root_device.type)}")
        if self.root_device.type == "cpu":
            sizes = (p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
            tuning.tune_allocator(sum(sizes), sharded=layout.has_dtensors)
            checks.check_host_memory(module, layout, self.num_processes, fitting)
            self.patches.on_undo(tuning.stop_looking_for_gpus())
        with self.building():
            self.precision_plugin.convert_module(module)
        self.is_too_large = checks.check_size(module, layout, self.gather_limit, self.say_once)
        logs = (Logs if layout.whole_batch else MergedLogs)(module, placed.mesh, self.run_state.add_earlier_values)
        if isinstance(logs, MergedLogs):
            internals.before_reading_metrics(trainer, self.patches, logs.flush)
        self.placing = ModelPlacer(trainer, placed, self.feed.scope, logs, self.cuts or (), self.split)
        self.placing.place_first()
        self.count_metrics_once(module, *trainer.callbacks)  # type: ignore[attr-defined]
        owners = hooks.owners_on_all_ranks(trainer, self.world)
        self.steps = StepRunner(self.feed, self.placing, logs, self.signals)
        wrap_hooks(self.steps, owners, self.patches)
        if layout.whole_batch and layout.processes > 1:
            self._show_one_process()
        self.patches.wrap(self.precision_plugin, "convert_input", lambda convert, batch: convert(self.feed.open(batch)))
        if layout.splits_model:
            self.patches.wrap(trainer, "save_checkpoint", self._as_placed)
            self.patches.set(self.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)
        for logger in filter(internals.draws_graph, trainer.loggers) if layout.splits_model else ():
            self.patches.wrap(logger, "log_graph", self._on_whole_model)
        if fitting:
            self.setup_optimizers(trainer)
            self.run_state.epoch_hooks.watch(placed.patches, self.patches)
            self.note_infinite_weights(refuses_nan=False)  # A hook may still fill them.
            self._require_shared_folders()
        self.setup_precision_plugin()
        self.patches.on_undo(self._end_training if fitting else remember_random_state())

    def _show_one_process(self) -> None:
        """Every rank has all values, so none is summed over the ranks, and each prediction is written once."""

        def is_alone() -> bool:
            return self._is_alone or bool(self.placing.executor and self.placing.executor.is_in_call)

        self.one_process = OneProcess(self.placed.mesh.own_group(), is_alone)
        self.one_process.install(self.patches)
        self.patches.on_undo(partial(setattr, self, "one_process", None))
        for writer in (one for one in self.trainer.callbacks if isinstance(one, BasePredictionWriter)):  # type: ignore[attr-defined]
            for name in ("write_on_batch_end", "write_on_epoch_end"):
                self.patches.wrap(writer, name, self.on_first_rank)

    def _require_shared_folders(self) -> None:
        if self.writes_folders and self.world_size > 1:
            folders = (getattr(callback, "dirpath", None) for callback in self.trainer.checkpoint_callbacks)
            for folder in self.broadcast(sorted({str(folder) for folder in folders if folder})):
                machines.require_shared(folder, self.world)

    def setup_optimizers(self, trainer: Trainer) -> None:
        placed, build = self.placed, partial(super().setup_optimizers, trainer)
        placed.run_hook(build) if placed.stages else build()
        checks.check_optimizers(self.optimizers, placed.layout)
        placed.adopt(self.optimizers)
        for optimizer in self.optimizers if placed.layout.splits_model else ():
            with placed.as_placed():
                needs = needs_of(optimizer, placed.mesh)
            if needs.sees is not StepScope.OWN_PART:
                self.say_once((gathered := GatheredOptimizer(optimizer, needs, placed)).notice())
                self.patches.wrap(optimizer, "step", gathered.step)
                for name in filter(partial(hasattr, optimizer), ("train", "eval")):  # Those of a schedule-free one.
                    self.patches.wrap(optimizer, name, partial(self._step_optimizer, gathered.run))
            self.patches.wrap(optimizer, "step", self._step_optimizer)
            # A scheduler that is built later, as the Tuner's is, expects a bound method.
            vars(optimizer.step)["__func__"] = partialmethod(lambda _, step, *a, **k: step(*a, **k), optimizer.step)
            self.patches.wrap(optimizer, "zero_grad", self._as_placed)

    def building(self) -> AbstractContextManager[None]:
        return spilling(self.lightning_module) if self.splits_model else nullcontext()

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """A model that is to be split is built on the CPU, since it may not fit on a GPU."""
        plugin = self.precision_plugin
        with (
            plugin.tensor_init_context() if self.splits_model else super().tensor_init_context(empty_init),
            self.building(),
        ):
            yield

    def teardown(self) -> None:
        self.patches.undo()
        if self.lightning_module is None:  # The launch has failed.
            return
        if self._is_connected and self.mesh:
            self._is_connected, failed = False, self.trainer.interrupted
            if error := self.writes.writer.wait():  # The run has failed in another way, or it would have said so.
                say(str(error))
            self.feed.close(failed)
            self.placed.release(self.optimizers, stays_split=failed or self.is_too_large)
            self.mesh.close(failed)
        if not (is_split(self.module) or any(t.is_meta for t in (*self.module.parameters(), *self.module.buffers()))):
            super().teardown()

    # Epochs

    def on_train_start(self) -> None:
        self.signals.handle_signals(self.patches)
        self.save_points.follow_callbacks(self.patches)
        self.writes.follow_callbacks(self.patches)
        self.run_state.start_training(self._source)
        self.note_infinite_weights()
        self._first_step = self.trainer.global_step

    def on_train_end(self) -> None:
        self.writes.finish()

    def on_validation_start(self) -> None:
        self.feed.batches_in_loop = 0
        self.placed.copy_buffers()
        if self.trainer.state.fn == TrainerFn.VALIDATING:
            self.note_infinite_weights()

    def on_test_start(self) -> None:
        self.note_infinite_weights()

    on_predict_start = on_test_start

    def on_validation_end(self) -> None:
        self.steps.check_last_step()

    on_test_end = on_predict_end = on_validation_end

    def _begin_epoch(self, begin: Callable[[], None]) -> None:
        with self.run_state.epoch_hooks.epoch_start():
            reseed(self.seed, self.trainer.current_epoch, RNGStream.EPOCH)
            begin()
        self.run_state.records.begin_epoch()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        if not internals.batches_begun(self.trainer):
            checks.report_empty_epoch(self.trainer)
        self.steps.check_last_step()
        self.placed.copy_buffers()
        self.save_points.end_epoch(partial(self._run_epoch_end, end))

    def _run_epoch_end(self, end: Callable[[], None]) -> None:
        self.run_state.end_epoch(end)
        self.check_weights()

    def _build_loaders(self, stage: str, build: Callable[[], None]) -> None:
        def seeded() -> None:
            # A resumed run must draw the same subset as the stopped one. The first epoch keeps the user's own state.
            if stage not in ("train", "val") or not self.trainer.current_epoch:
                return build()
            restore = remember_random_state()
            reseed(self.seed + (stage == "val"), self.trainer.current_epoch, RNGStream.LOADERS)
            build()
            restore()

        # A loader that is built for a rank, as with a DistributedSampler, needs the number of ranks to go with it.
        real_world = self.one_process.suspended() if self.one_process else nullcontext()
        with checks.requiring_samples(self.trainer, stage), real_world:
            self.run_state.build_loaders(stage, seeded)
        self.feed.show_own_loaders(stage)

    # Batches and steps

    def process_dataloader(self, dataloader: object) -> object:
        return self.feed.prepare(dataloader)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        move = partial(super().batch_to_device, batch, device, dataloader_idx)
        return self.feed.to_device(move, dataloader_idx) if self._is_connected else move()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.save_points.begin_batch()
        if self._first_step is not None and self.trainer.global_step > self._first_step:
            self._first_step = None
            self.check_weights()  # Most faults show at once, and an epoch can take hours.

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.feed.step.trains and self.trainer.state.fn == TrainerFn.FITTING:
            self.save_points.before_validation_batch()
        self.feed.step = step = self.steps.complete(self.feed.step, batch)
        call = self._call_of(step, *args, **kwargs)
        if any(loaded.fingerprint is not None for loaded in loaded_batches_in(self.feed.from_loaders)):
            self.count_metrics_once(self.module, *self.trainer.callbacks)  # type: ignore[attr-defined]
        self.placing.follow_examinations(step)
        if self.placing.is_due(step):
            self._finish_placing(step, call, batch)
        with self._explaining_ranks(step):
            output = self.steps.run(step, call, batch)
        if self.placed.stages:
            self.cuts = self.placing.cuts
        self.split = self.placing.split
        return output

    validation_step = test_step = training_step

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.training_step(*args, **kwargs)
        return outputs if self.feed.step.is_whole else self.gather_rows(outputs, squeezed=True)

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        automatic = self.module.automatic_optimization
        with InterceptBackward(partial(self.steps.backward, self.feed.step)) if automatic else nullcontext():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        if self.module.automatic_optimization:
            output = super().optimizer_step(optimizer, closure, *args, **kwargs)
            self.signals.exchange(self.world)
            return output
        closure = partial(self.placed.run_hook, closure) if self.placed.is_split else closure
        return super().optimizer_step(optimizer, closure, *args, **kwargs)

    def gather_rows(self, outputs: Any, squeezed: bool = False) -> Any:
        """Join the replicas' outputs for the current batch, in the data's order and on the CPU. All ranks call it."""
        outputs = map_tensors(lambda tensor: tensor.detach().cpu(), outputs)
        if self.feed.step.is_whole:
            return outputs
        pieces, counts = zip(*self.placed.mesh.replicas.all_gather_object((outputs, self.share.rows)), strict=True)
        return join_rows(pieces, counts, squeezed)

    def sum_over_shares(self, count: Tensor) -> Tensor:
        """Add up a count of the current batch over all its samples. All ranks call it, in a hook."""
        step = self.feed.step
        return count if step.is_whole else self.placed.mesh.replicas.all_reduce(count.clone())

    def running_step(self) -> Step | None:
        return self.steps.logs.step if hasattr(self, "steps") else None

    def _call_of(self, step: Step, *args: Any, **kwargs: Any) -> RunStep:
        kind = {"training_step": "train_step", "validation_step": "val_step"}.get(step.method, step.method)

        def call(batch: Any) -> Any:
            with getattr(self.precision_plugin, f"{kind}_context")():
                return getattr(self.module, step.method)(batch, *args, **kwargs)

        return call

    @contextmanager
    def _explaining_ranks(self, step: Step) -> Iterator[None]:
        """A step that gathers, and then finds its own rows by its rank, fails on every rank but the first."""
        if self.one_process:
            self.one_process.was_used = False
        try:
            yield
        except (RuntimeError, IndexError, ValueError) as error:
            if (
                isinstance(error, UserError)
                or self.is_global_zero
                or not (self.one_process and self.one_process.was_used)
            ):
                raise
            raise UserError(
                f"{step.method} communicates with other ranks, and raised {error!r} on rank {self.global_rank}. It "
                "sees the whole batch and a world of one process, so it must not compute with global_rank. For a step "
                "that is written for stock DDP, set --trainer.strategy.whole_batch false."
            ) from None

    def _finish_placing(self, step: Step, call: RunStep, batch: Any) -> None:
        self.placing.place_for(step, call, batch)
        if self.placing.is_final and step.trains:
            for optimizer in self.optimizers:
                self.placed.place_state(optimizer)
            self.load_optimizer_states()

    def _step_optimizer(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.placed.adopt(self.optimizers)  # The user's code may have given it a parameter group.
        output = self._as_placed(step, *args, **kwargs)
        self.placed.free()  # What is still gathered is out of date.
        return output

    def _clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        clip_by_norm(self.placed, [p for group in optimizer.param_groups for p in group["params"]], limit)

    def _on_whole_model(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.whole_model():
            return function(*args, **kwargs)

    def _as_placed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.placed.as_placed():
            return function(*args, **kwargs)

    def _on_signal(self, note: Callable[[int], None], number: int, frame: Any) -> None:
        if self.trainer.state.fn != TrainerFn.FITTING:
            raise SystemExit(128 + number)
        note(number)
