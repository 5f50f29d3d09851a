"""From the user's loaders to the step: each rank's share of a batch, and the ``Step`` that goes with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from lightning_app.console import SayOnce
from lightning_app.errors import UserError
from lightning_app.parallel.batches.fetching import WholeBatch
from lightning_app.parallel.batches.fingerprints import fingerprint
from lightning_app.parallel.batches.forms import Form, Indivisible, learn_form
from lightning_app.parallel.batches.loading import Delivery, Position, SharedLoader
from lightning_app.parallel.batches.seeds import Draw, reseed
from lightning_app.parallel.batches.shares import Share, count_rows
from lightning_app.parallel.batches.stateful import LoaderState, is_stateful
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.trees import leaves, map_instances
from lightning_app.parallel.trials import trial
from lightning_app.strategies import checks, guards, internals

LARGEST_STATE = 100_000  # Elements. A data set's larger arrays are its samples, which fetching does not change.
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
        """Loaders whose first pass has begun, by the ``id`` of the user's loader."""
        self.delivered: Any = None
        """The current batch as its loaders gave it."""
        self._is_arriving = self._is_whole = False
        self._loaders: WeakSet[SharedLoader] = WeakSet()
        self._has_transfer_hooks = checks.has_transfer_hooks(trainer)
        self._has_hook_before_transfer = checks.has_transfer_hooks(trainer, ("on_before_batch_transfer",))

    def share(self, loader: Any, siblings: Callable[[], list[Any]]) -> SharedLoader:
        replica, replicas = (0, 1) if self.layout.whole_batch else (self.mesh.replica, self.layout.replicas)
        # The user's own loop over trainer.train_dataloader gets whole batches.
        shared = SharedLoader(loader, replica, replicas, self._position, siblings, internals.is_called_by_loop)
        if self.trainer.training and is_stateful(loader):
            shared.state = LoaderState(loader, partial(internals.fetches_ahead, self.trainer))
        self._loaders.add(shared)
        return shared

    def prepare(self, loader: Any) -> SharedLoader:
        """Wrap a loader for Lightning's loop, and check that it is the same on all ranks."""
        loader = _unwrapped(loader)  # A CombinedLoader keeps the wrapped loaders of an earlier epoch.
        shared, mesh = self.share(loader, partial(internals.running_loaders, self.trainer)), self.mesh
        if (peeked := self.peeked.pop(id(loader), None)) is not None:
            shared.begun, shared.state, peeked.begun = peeked.begun, peeked.state, None
        sampler = shared.own_sampler
        if self.layout.whole_batch and self.layout.replicas > 1 and (sampler or checks.may_differ_by_rank(loader)):
            raise UserError(
                "whole_batch needs the same batch on all ranks, but a loader has its own DistributedSampler or sets "
                "differs_by_rank. Remove that, or leave whole_batch off."
            )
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
        self.delivered = None
        internals.replace_loaders(self.trainer, _unwrapped)

    def open(self, delivered: Any) -> Any:
        """The plain batch. Several loaders give one batch of several deliveries."""
        if not (deliveries := deliveries_in(delivered)):
            return delivered
        self.delivered, self._is_arriving = delivered, True
        for state in filter(None, (delivery.loader.state for delivery in deliveries)):
            state.stored = []
        self._is_whole = self.layout.whole_batch or not self._divide_alike(deliveries)
        if self._has_hook_before_transfer and self.layout.replicas > 1 and not self._is_whole:
            batch = 0 if self.trainer.training else self.batches_in_loop
            reseed(*self._position(), batch, self.mesh.replica, Draw.BEFORE_TRANSFER)
        if self._is_whole and not self.layout.whole_batch:
            return map_instances(Delivery, lambda one: one.source.parts([_all_of(one.share)])[0], delivered)
        return map_instances(Delivery, lambda delivery: delivery.batch, delivered)

    def to_device(self, move: Callable[[], Any], loader: int) -> Any:
        """Make the step of the batch that was opened last, around ``move``, which runs the user's transfer hooks."""
        if not self._is_arriving:  # The user's code moves a batch of its own.
            return move()
        self.batches_in_loop += 1
        self.step = step = self.make_step(loader)
        if self._has_transfer_hooks:  # They may augment on the device.
            reseed(*step.own_seed, Draw.TRANSFER)
        batch = move()
        if step.is_whole and 0 < (rows := count_rows(batch) or 0) < step.share.total:  # A collate_fn may drop samples.
            self.step = replace(step, share=Share(0, rows, rows))
        firsts = [delivery for delivery in deliveries_in(self.delivered) if delivery.fingerprint is not None]
        if firsts and self.mesh.world.size > 1:
            self.check_first_batch(batch, firsts)
        reseed(*step.seed, Draw.BEFORE_STEP)
        return batch

    def make_step(self, loader: int) -> Step:
        trainer, (seed, epoch, done), replica = self.trainer, self._position(), self.mesh.replica
        assert trainer.state.stage is not None
        self._is_arriving, deliveries, is_whole = False, deliveries_in(self.delivered), self._is_whole
        share = _all_of(deliveries[0].share) if is_whole else deliveries[0].share
        return Step(
            _METHODS[trainer.state.stage],
            share,
            loss_scale=1.0 if is_whole else share.rows * self.layout.replicas / share.total,
            seed=(seed, epoch, done + 1, 0) if trainer.training else (seed, epoch, done, self.batches_in_loop),
            replica=replica,
            loader=loader,
            is_whole=is_whole,
            counts=(self.layout.whole_batch or replica == 0) if is_whole else share.rows > 0,
            form=self._form_of(deliveries, loader) if self.layout.pipeline and not is_whole else Form(),
        )

    def on_device(self, batch: Any, loader: int) -> Any:
        """Take a batch of our own making through the user's hooks, as the loop takes its batches."""
        batch = self.trainer.precision_plugin.convert_input(batch)
        return internals.transfer(self.trainer.lightning_module, batch, self.mesh.device, loader)

    def _divide_alike(self, deliveries: list[Delivery]) -> bool:
        """Whether each replica has the same fraction of every loader's batch, so that one scale fits the loss."""
        if self.layout.replicas == 1 or any(delivery.loader.own_sampler for delivery in deliveries):
            return True
        if any(isinstance(one.source, WholeBatch) and not one.source.form.rows(one.source.batch) for one in deliveries):
            return False
        totals = {delivery.share.total for delivery in deliveries}
        return len(totals) == 1 or not any(total % self.layout.replicas for total in totals)

    def _form_of(self, deliveries: list[Delivery], number: int) -> Form:
        if len(deliveries) > 1:
            return Indivisible()
        loader, module = deliveries[0].loader, self.trainer.lightning_module
        if loader.form_on_device is None:
            loader.form_on_device = Form()
            # The data set may work only in a worker process.
            with suppress(Exception), unchanged(loader.loader), trial(module):
                if examples := deliveries[0].source.examples():
                    loader.form_on_device = learn_form(*(self.on_device(batch, number) for batch in examples))
        return loader.form_on_device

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
        if self.mesh.pipeline.size > 1 or self.layout.whole_batch:
            stage, epoch = trainer.state.stage, f"epoch {trainer.current_epoch + 1}"
            ranks = world.meet(
                "loading its first batch", (0 if self.layout.whole_batch else self.mesh.replica, fingerprint(batch))
            )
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
        # A sampler's own generator follows only the second number, and is to give each evaluation other samples.
        return Position(
            self.seed() + 1, trainer.global_step if trainer.state.fn == TrainerFn.FITTING else self.seed(), 0
        )


def deliveries_in(delivered: Any) -> list[Delivery]:
    return leaves(delivered, lambda item: isinstance(item, Delivery))


@contextmanager
def unchanged(loader: Any) -> Iterator[None]:
    """Takes back what fetching does to a loader's own state, such as its data set's generator."""
    state = state_of(loader)
    try:
        yield
    finally:
        for part in state:
            part.restore()


def state_of(loader: Any) -> tuple[Snapshot, Snapshot]:
    """A sampler may shuffle a long array of indices in place."""
    dataset, samplers = (
        getattr(loader, "dataset", None),
        (getattr(loader, name, None) for name in ("sampler", "batch_sampler")),
    )
    return Snapshot(loader, dataset, largest_array=LARGEST_STATE), Snapshot(*samplers, skipped=[dataset])


def _all_of(share: Share) -> Share:
    return Share(0, share.total, share.total)


def _unwrapped(loader: Any) -> Any:
    return loader.loader if isinstance(loader, SharedLoader) else loader
