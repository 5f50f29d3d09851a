"""From the user's loaders to the step: each rank's share of a batch, and the ``Step`` that goes with it."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.fingerprints import fingerprint
from lightning_app.parallel.batches.loading import Delivery, Position, SharedLoader
from lightning_app.parallel.batches.seeds import Draw, reseed
from lightning_app.parallel.batches.shares import Share
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.trees import leaves, map_instances
from lightning_app.strategies import checks, guards, internals

_METHODS = {
    RunningStage.TRAINING: "training_step",
    RunningStage.SANITY_CHECKING: "validation_step",
    RunningStage.VALIDATING: "validation_step",
    RunningStage.TESTING: "test_step",
    RunningStage.PREDICTING: "predict_step",
}


class Feed:
    """A loader yields each share inside a ``Delivery``, so Lightning may fetch ahead or combine loaders as it likes.

    The user's hooks must get the plain batch. So a delivery is opened just before the first of them, and its ``Step``
    waits in ``step`` until the next one is opened.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, seed: Callable[[], int], say_once: SayOnce) -> None:
        self.trainer, self.mesh, self.layout, self.seed, self.say_once = trainer, mesh, mesh.layout, seed, say_once
        self.step = Step("", Share(0, 1, 1), 1.0)
        self.batches_in_loop = 0
        self.peeked: dict[int, SharedLoader] = {}
        """Loaders whose first pass has begun, by the ``id`` of their data set."""
        self._arriving: list[Delivery] = []
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        self._has_transfer_hooks = checks.has_transfer_hooks(trainer)

    def share(self, loader: Any) -> SharedLoader:
        # The user's own loop over trainer.train_dataloader gets whole batches.
        shared = SharedLoader(
            loader, self.mesh.replica, self.layout.replicas, self._position, internals.is_called_by_loop
        )
        self._loaders.add(shared)
        return shared

    def prepare(self, loader: Any) -> SharedLoader:
        """Wrap a loader for Lightning's loop, and check that it is the same on all ranks."""
        loader = _unwrapped(loader)  # A CombinedLoader keeps the wrapped loaders of an earlier epoch.
        shared, mesh = self.share(loader), self.mesh
        if (peeked := self.peeked.pop(id(getattr(loader, "dataset", loader)), None)) is not None:
            shared.begun, peeked.begun = peeked.begun, None
        sampler = shared.own_sampler
        if sampler is None and mesh.world.size > 1:
            self._compare_data_sets(loader)
        elif sampler is not None and mesh.world.size > 1:
            if mesh.pipeline.size > 1 and (sampler.num_replicas, sampler.rank) != (self.layout.replicas, mesh.replica):
                raise UserError(
                    "A loader has its own DistributedSampler, which would give the stages of a pipeline different "
                    "samples. Remove the sampler: the strategy divides each batch itself."
                )
            self.say_once(
                "Notice: a loader has its own DistributedSampler and is left alone. Its batch size is per rank, and "
                "it may repeat samples. Remove the sampler to get the results of one process."
            )
        return shared

    def close(self) -> None:
        for loader in self._loaders:
            loader.end_workers()
        internals.replace_loaders(self.trainer, _unwrapped)

    def open(self, delivered: Any) -> Any:
        """The plain batch. Several loaders give one batch of several deliveries."""
        if isinstance(delivered, Delivery):
            self._arriving = [delivered]
            return delivered.batch
        self._arriving = leaves(delivered, lambda item: isinstance(item, Delivery))
        return map_instances(Delivery, lambda delivery: delivery.batch, delivered) if self._arriving else delivered

    def to_device(self, move: Callable[[], Any], loader: int) -> Any:
        """Make the step of the batch that was opened last, around ``move``, which runs the user's transfer hooks."""
        deliveries, self._arriving = self._arriving, []
        if not deliveries:  # The user's code moves a batch of its own.
            return move()
        self.batches_in_loop += 1
        self.step = step = self.step_for(deliveries[0].share, loader)
        if self._has_transfer_hooks:  # They may augment on the device.
            reseed(*step.own_seed, Draw.TRANSFER)
        batch = move()
        firsts = [delivery for delivery in deliveries if delivery.fingerprint is not None]
        if firsts and self.mesh.world.size > 1:
            self.check_first_batch(batch, firsts)
        reseed(*step.seed, Draw.BEFORE_STEP)
        return batch

    def step_for(self, share: Share, loader: int) -> Step:
        trainer, (seed, epoch, done) = self.trainer, self._position()
        assert trainer.state.stage is not None
        method, scale = _METHODS[trainer.state.stage], share.rows * self.layout.replicas / share.total
        position = (seed, epoch, done + 1, 0) if trainer.training else (seed, epoch, done, self.batches_in_loop)
        return Step(method, share, scale, position, self.mesh.replica, loader)

    def check_first_batch(self, batch: Any, deliveries: list[Delivery]) -> None:
        """Compare the whole first batches of a pass. ``batch`` is this rank's share of them."""
        world, trainer = self.mesh.world, self.trainer
        for delivery in deliveries:
            ranks, loader = world.meet("loading its first batch", delivery.fingerprint), delivery.loader
            if checks.may_differ_by_rank(loader):
                continue
            if not loader.passes_checked:
                guards.require_equal_loaders(ranks)
            elif len(set(ranks)) > 1:  # Not a split by rank, then. The steps may be filling the data set.
                self.say_once(f"Notice: a data loader now gives each rank different samples. {guards.LOADERS_DIFFER}")
            loader.passes_checked += 1
        if self.mesh.pipeline.size > 1:
            stage, epoch = trainer.state.stage, f"epoch {trainer.current_epoch + 1}"
            ranks = world.meet("loading its first batch", (self.mesh.replica, fingerprint(batch)))
            guards.require_equal_batches(ranks, epoch if trainer.training or not stage else f"the {stage.value} loop")

    def _compare_data_sets(self, loader: Any) -> None:
        own = (checks.lengths_of(loader), guards.columns(getattr(loader, "dataset", None)))
        lengths, columns = zip(*self.mesh.world.meet("building a loader", own), strict=True)
        if checks.may_differ_by_rank(loader):
            return guards.require_equal_loaders([batches for batches, _ in lengths])
        guards.require_equal_loaders(lengths)
        if name := guards.compare_data_sets(columns):
            self.say_once(f"Notice: the ranks' data sets differ in their {name}. {guards.LOADERS_DIFFER}")

    def _position(self) -> Position:
        trainer = self.trainer
        if trainer.training:
            return Position(self.seed(), trainer.current_epoch, internals.batches_begun(trainer))
        return Position(self.seed() + 1, trainer.global_step if trainer.state.fn == TrainerFn.FITTING else 0, 0)


def _unwrapped(loader: Any) -> Any:
    return loader.loader if isinstance(loader, SharedLoader) else loader
