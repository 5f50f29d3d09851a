"""From the user's loaders to the step: the batch that it sees, and the ``Step`` that goes with it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch.utils.data import default_collate

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batch.batch_shard import BatchShard
from lightning_app.parallel.batch.collation import Collation
from lightning_app.parallel.batch.exchange import gather_samples, join_shares
from lightning_app.parallel.batch.fetching import Piece, Samples
from lightning_app.parallel.batch.fingerprints import fingerprint
from lightning_app.parallel.batch.forms import Form, Indivisible, learn_form
from lightning_app.parallel.batch.loading import LoadedBatch, Position, SharedLoader, own_sampler
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.batch.seeds import (
    RNGStream,
    get_random_state,
    has_drawn_since,
    remember_random_state,
    reseed,
)
from lightning_app.parallel.batch.shares import Share, share_sizes
from lightning_app.parallel.batch.stateful import LoaderState, is_stateful
from lightning_app.parallel.batch.step import Step
from lightning_app.parallel.batch.workers import copied
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.trees import leaves, map_instances, tensors_in
from lightning_app.strategies import checks, guards, internals

_METHODS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.SANITY_CHECKING: "validation_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}


class BatchFeeder:
    """A loader yields each share inside a ``LoadedBatch``, so Lightning may fetch ahead or combine loaders as it likes.

    The user's hooks must get the plain batch. So it is unwrapped just before the first of them, which joins the
    replicas' shares, and its ``Step`` waits in ``step`` until the next one is opened.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, seed: Callable[[], int], say_once: SayOnce) -> None:
        self.trainer, self.mesh, self.layout, self.seed, self.say_once = trainer, mesh, mesh.layout, seed, say_once
        self.scope = ShardScope(mesh.world, mesh.replicas if mesh.replicas.size > 1 else mesh.pipeline, say_once)
        self.step = Step("", Share(0, 1, 1))
        self.batches_in_loop = 0
        self.from_loaders: Any = None
        """The current batch as its loaders gave it."""
        self._is_arriving = self._is_whole = False
        self._collate: Callable[[int, int], Any] | None = None
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        self._patches = Patches()
        self._has_transfer_hooks = checks.has_transfer_hooks(trainer)
        self._has_hook_before_transfer = checks.has_transfer_hooks(trainer, ("on_before_batch_transfer",))

    def prepare(self, loader: Any) -> SharedLoader:
        """Wrap a loader for Lightning's loop, and check that it is the same on all ranks."""
        loader, mesh = _unwrapped(loader), self.mesh  # A CombinedLoader keeps the wrapped loaders of an earlier epoch.
        is_whole, sampler = self.layout.whole_batch, own_sampler(loader)
        if is_whole and sampler is not None:  # It is to give what it would in one process.
            samples = len(sampler.dataset)  # type: ignore[arg-type]
            for name, value in {"num_replicas": 1, "rank": 0, "num_samples": samples, "total_size": samples}.items():
                self._patches.set(sampler, name, value)
        place = (0, 1) if is_whole and checks.may_differ_by_rank(loader) else (mesh.replica, self.layout.replicas)
        siblings = partial(internals.running_loaders, self.trainer)
        for_stages = is_whole and mesh.replicas.size == 1 < mesh.pipeline.size and not checks.may_differ_by_rank(loader)
        shared = SharedLoader(loader, *place, self._position, siblings, is_whole, keeps_samples=for_stages)
        if self.trainer.training and is_stateful(loader):
            shared.state = LoaderState(loader, partial(internals.fetches_ahead, self.trainer))
        self._loaders.add(shared)
        if (sampler := shared.own_sampler) is None:
            self._compare_data_sets(loader)
        elif mesh.pipeline.size * mesh.tensor.size > 1 and (sampler.num_replicas, sampler.rank) != place[::-1]:
            raise UserError(
                "A loader has its own DistributedSampler, which would give the stages of a pipeline, or the ranks that "
                "split a layer, different samples. Remove the sampler, or leave whole_batch at its default."
            )
        return shared

    def show_own_loaders(self, stage: str) -> None:
        internals.show_loaders(self.trainer, stage, _unwrapped)

    def close(self, failed: bool) -> None:
        for loader in self._loaders:
            loader.end_workers()
        self.from_loaders, self._collate, self.step = None, None, replace(self.step, collation=None)
        self._patches.undo()
        internals.replace_loaders(self.trainer, _unwrapped)
        if not failed:
            self.scope.release_batch()

    def open(self, from_loaders: Any) -> Any:
        """The plain batch. Several loaders give one batch of several ``LoadedBatch``."""
        if not (loaded_batches := loaded_batches_in(from_loaders)):
            return from_loaders
        self.from_loaders, self._is_arriving, self._collate = from_loaders, True, None
        self.scope.open()
        for loaded in loaded_batches:
            if loaded.loader.state:
                loaded.loader.state.stored = []
            if loaded.fingerprint is not None and not checks.may_differ_by_rank(loaded.loader):
                guards.require_equal_loaders(
                    self.mesh.world.all_gather_checked("loading its first batch", loaded.fingerprint)
                )
        self._is_whole = self.layout.whole_batch or not self._divide_alike(loaded_batches)
        batch = map_instances(LoadedBatch, self._whole if self._is_whole else lambda loaded: loaded.batch, from_loaders)
        if self._has_hook_before_transfer:
            number, replica = (
                0 if self.trainer.training else self.batches_in_loop,
                0 if self._is_whole else self.mesh.replica,
            )
            reseed(*self._position(), number, replica, RNGStream.BEFORE_TRANSFER)
        return batch

    def to_device(self, move: Callable[[], Any], loader: int) -> Any:
        """Make the step of the batch that was opened last, around ``move``, which runs the user's transfer hooks."""
        if not self._is_arriving:  # The user's code moves a batch of its own.
            return move()
        self.batches_in_loop += 1
        self.step = step = self._make_step(loader)
        if self._has_transfer_hooks:  # They may augment on the device.
            reseed(*step.own_seed, RNGStream.TRANSFER)
        batch = move()
        if self._collate and not (self._has_transfer_hooks or self._has_hook_before_transfer):
            on_device = partial(self._collated_on_device, self._collate, loader)
            self.step = replace(step, collation=Collation(batch, step.share.total, on_device))
        if any(loaded.fingerprint is not None for loaded in loaded_batches_in(self.from_loaders)):
            self._compare_batches(batch)
        reseed(*step.seed, RNGStream.BEFORE_STEP)
        return batch

    def _whole(self, loaded: LoadedBatch) -> Any:
        """The whole batch. If the replicas' pieces cannot be joined, each fetches the rest itself."""
        piece, source, total = loaded.batch, loaded.source, loaded.share.total
        if self.layout.whole_batch and checks.may_differ_by_rank(loaded.loader):
            return self.mesh.world.broadcast_object(piece)
        if loaded.share.rows == total and not isinstance(piece, Piece):
            return piece
        if isinstance(piece, Piece) and isinstance(source, Samples):
            counts = share_sizes(total, self.layout.replicas)
            if len(counts) > 1 and (joined := join_shares(piece.collated, counts, self.scope)):
                return joined[0]
            if samples := gather_samples(piece.samples, self.mesh.replicas) if len(counts) > 1 else piece.samples:
                return self._collated(source, samples, is_alone=loaded is self.from_loaders)
        return source.part(Share(0, total, total))

    def _collated(self, source: Samples, samples: list[Any], is_alone: bool) -> Any:
        """Parts of the batch can be collated again, unless ``collate_fn`` draws random numbers."""
        share = Share(0, len(samples), len(samples))
        reseed(RNGStream.COLLATE, *source.request.position, 0)
        before, batch = get_random_state(), source.collate(samples, share)
        if is_alone and source.loader.collate_fn is not default_collate and not has_drawn_since(before):
            self._collate = lambda start, stop: source.loader.collate_fn(copied(samples[start:stop]))
        return batch

    def _collated_on_device(self, collate: Callable[[int, int], Any], loader: int, start: int, stop: int) -> Any:
        return self._on_device(collate(start, stop), loader)

    def _on_device(self, batch: Any, loader: int) -> Any:
        """Take a batch of our own making through the user's hooks, as the loop takes its batches."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        return internals.transfer(self.trainer.lightning_module, batch, self.mesh.device, loader)

    def _make_step(self, loader: int) -> Step:
        trainer, (seed, epoch, done), replica = self.trainer, self._position(), self.mesh.replica
        assert trainer.state.stage is not None
        self._is_arriving, loaded_batches = False, loaded_batches_in(self.from_loaders)
        method, share = _METHODS[trainer.state.stage], loaded_batches[0].share
        position = (seed, epoch, done + 1, 0) if trainer.training else (seed, epoch, done, self.batches_in_loop)
        if self._is_whole:
            counts = self.layout.whole_batch or replica == 0
            return Step(method, Share(0, share.total, share.total), position, loader, counts=counts)
        is_weighed = hasattr(trainer.lightning_module, "batch_weight") or loaded_batches[0].loader.own_sampler
        return Step(
            method,
            share,
            position,
            loader,
            is_whole=False,
            replica=replica,
            loss_scale=share.rows * self.layout.replicas / share.total,
            form=self._form_of(loaded_batches, loader) if self.layout.pipeline else Form(),
            counts_targets=not is_weighed and method != "predict_step",
        )

    def _divide_alike(self, loaded_batches: list[LoadedBatch]) -> bool:
        """Whether each replica has the same fraction of every loader's batch, so that one scale fits the loss."""
        if self.layout.replicas == 1 or any(loaded.loader.own_sampler for loaded in loaded_batches):
            return True
        if any(loaded.share.rows == loaded.share.total for loaded in loaded_batches):
            return False
        totals = {loaded.share.total for loaded in loaded_batches}
        return len(totals) == 1 or not any(total % self.layout.replicas for total in totals)

    def _form_of(self, loaded_batches: list[LoadedBatch], number: int) -> Form:
        if len(loaded_batches) > 1:
            return Indivisible()
        if (loader := loaded_batches[0].loader).form_on_device is None:
            loader.form_on_device, restore = Form(), remember_random_state()
            data_set = Snapshot(getattr(loader.loader, "dataset", None))  # It may have a generator of its own.
            with suppress(Exception):  # The data set may work only in a worker process.
                if examples := loaded_batches[0].source.examples():
                    loader.form_on_device = learn_form(*(self._on_device(batch, number) for batch in examples))
            restore()
            data_set.restore()
        return loader.form_on_device

    def _compare_batches(self, batch: Any) -> None:
        """For the first batch of a pass, among the ranks that need the same samples."""
        trainer, is_divided = self.trainer, any(isinstance(tensor, BatchShard) for tensor in tensors_in(batch))
        if self.mesh.has_copies and not is_divided:
            stage, replica = trainer.state.stage, 0 if self.layout.whole_batch else self.mesh.replica
            place = f"epoch {trainer.current_epoch + 1}" if trainer.training or not stage else f"the {stage.value} loop"
            ranks = self.mesh.world.all_gather_checked("loading its first batch", (replica, fingerprint(batch)))
            guards.require_equal_batches(ranks, place)

    def _compare_data_sets(self, loader: Any) -> None:
        if self.mesh.world.size > 1:
            own = (checks.lengths_of(loader), guards.columns(getattr(loader, "dataset", None)))
            lengths, columns = zip(*self.mesh.world.all_gather_checked("building a loader", own), strict=True)
            if checks.may_differ_by_rank(loader):
                return guards.require_equal_loaders([batches for batches, _ in lengths])
            guards.require_equal_loaders(lengths)
            guards.require_equal_data_sets(columns)

    def _position(self) -> Position:
        trainer = self.trainer
        if trainer.training:
            return Position(self.seed(), trainer.current_epoch, internals.batches_begun(trainer))
        # A sampler's own generator follows only the second number, and is to give each evaluation other samples.
        return Position(
            self.seed() + 1, trainer.global_step if trainer.state.fn == TrainerFn.FITTING else self.seed(), 0
        )


def loaded_batches_in(from_loaders: Any) -> list[LoadedBatch]:
    return leaves(from_loaders, lambda item: isinstance(item, LoadedBatch))


def _unwrapped(loader: Any) -> Any:
    return loader.loader if isinstance(loader, SharedLoader) else loader
