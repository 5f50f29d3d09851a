"""A resumed run equals the unbroken one also where hooks, schedulers and loaders keep state of their own."""

import os
import random
import signal
from contextlib import redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    Timer,
)
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchmetrics import MaxMetric, MeanMetric

from lightning_app import UserError
from lightning_app.callbacks.last_checkpoint import Interrupted, LastCheckpoint
from lightning_app.checkpoints import read_weights
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, each_layout, on_ranks, stock_trainer, trainer_for


class Model(m.Base):
    """Four batches an epoch."""

    rows, batch, monitor = 16, 4, None
    options = property(lambda self: {})
    backbone = property(lambda self: self.net[0])

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return DataLoader(TensorDataset(m.draw(4, 6, seed=9), m.labels(4)), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)
        if not self.monitor:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.01, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": self.monitor}


class DecaysInHook(Model):
    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] *= 0.7


class Finetunes(Model):
    def configure_callbacks(self):
        return BackboneFinetuning(1, lambda epoch: 1.2, verbose=False)


class SetsAttributesInHook(Model):
    """A fresh module has none of what the hook has done so far."""

    class Scaled(TensorDataset):
        settings = None

        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x * self.settings["scale"], y

    def __init__(self):
        super().__init__()
        self.weight, self.data = 1.0, self.Scaled(*self.dataset().tensors)
        self.data.settings = {"scale": 1.0}

    def loader(self):
        return DataLoader(self.data, batch_size=self.batch)

    def on_train_epoch_start(self):
        self.weight *= 0.8
        self.losses = []
        self.data.settings["scale"] = 1 + random.random()
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses.append(loss.detach())
        return loss * self.weight


class SetsInPlaceInHook(Model):
    def __init__(self):
        super().__init__()
        self.weights = [1.0, 1.0]

    def on_train_epoch_start(self):
        self.weights[0] = 1 / (2 + self.current_epoch)

    def loss(self, batch):
        return super().loss(batch) * self.weights[0]


class FillsBufferInHook(SetsInPlaceInHook):
    def __init__(self):
        Model.__init__(self)
        self.register_buffer("weights", torch.ones(2), persistent=False)


class SchedulesAccumulation(Model):
    def configure_callbacks(self):
        return GradientAccumulationScheduler({1: 2})


class PlateauOnTrainingLoss(Model):
    monitor = "train_epoch"


class PlateauOnMetric(Model):
    monitor = "mean"

    def __init__(self):
        super().__init__()
        self.mean, self.worst = MeanMetric(), MaxMetric()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss)
        self.worst.update(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log("worst", self.worst.compute())


class PlateauOnEarlierValidation(Model):
    monitor = "val"
    options = property(lambda self: {"val_check_interval": 3})


class Reloads(Model):
    options = property(lambda self: {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4})

    def train_dataloader(self):
        data = TensorDataset(m.draw(32, 6, seed=self.current_epoch), m.labels(32))
        return DataLoader(Subset(data, random.sample(range(32), 16)), batch_size=4)

    def val_dataloader(self):
        return DataLoader(TensorDataset(m.draw(4, 6, seed=self.current_epoch), m.labels(4)), batch_size=4)


class StreamsWithPersistentWorkers(Model):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(random.sample(list(Model().dataset()), 16))

    def train_dataloader(self):
        return DataLoader(self.Stream(), batch_size=4, num_workers=1, persistent_workers=True)


class GathersLosses(Model):
    monitor = "mean"

    def __init__(self):
        super().__init__()
        self.losses, self.count = [], 0

    def training_step(self, batch, batch_idx):
        self.losses.append(self.kept(loss := self.loss(batch)))
        self.count += 1
        return loss

    def kept(self, loss):
        return loss.detach()

    def on_train_epoch_end(self):
        self.log("mean", torch.stack([torch.as_tensor(loss) for loss in self.losses]).sum() / self.count)
        self.losses.clear()
        self.count = 0


class GathersArrays(GathersLosses):
    def kept(self, loss):
        return loss.detach().numpy()


class SavesValidationLoss(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["val"] = float(self.trainer.callback_metrics["val"])


class AccumulatesByHand(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Stop(L.Callback):
    """Signals its own process during the steps ``steps``, and notes what it sees."""

    def __init__(self, *steps):
        self.steps, self.events, self.samples = steps, [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.samples += batch[0][:, 0].tolist()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_step + 1 in self.steps and not batch_idx % trainer.accumulate_grad_batches:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_epoch_start(self, trainer, module):
        self.events.append(f"start {trainer.current_epoch}")

    def on_train_epoch_end(self, trainer, module):
        self.events.append(f"end {trainer.current_epoch}")


def run(module, folder, *callbacks, layout="ddp", processes=1, **options):
    """Start or continue the run in ``folder``. Returns the trainer and what it printed."""
    L.seed_everything(0, verbose=False)
    last = Path(folder, "checkpoints/last.ckpt")
    options = {"max_epochs": 3, "default_root_dir": folder, "enable_checkpointing": True, **module.options, **options}
    strategy = {"balance": "memory"} if layout == "pipeline" else {}
    trainer = trainer_for(layout, processes, strategy, callbacks=[*callbacks, LastCheckpoint()], **options)
    with redirect_stdout(StringIO()) as printed, suppress(Interrupted):
        trainer.fit(module, ckpt_path=last if last.exists() else None)
    return trainer, printed.getvalue()


def assert_resumes_exactly(kind, stops, **layout):
    whole, broken = Stop(), Stop(*stops)
    expected, _ = run(kind(), "whole", whole, **layout)
    for stop in stops:
        assert run(kind(), "broken", broken, **layout)[0].global_step == stop
    trainer, _ = run(kind(), "broken", broken, **layout)
    assert (broken.events, broken.samples) == (whole.events, whole.samples)
    assert_same_weights(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict(), tolerance=0)
    assert trainer.callback_metrics == expected.callback_metrics
    rates = [[group["lr"] for group in one.optimizers[0].param_groups] for one in (trainer, expected)]
    assert rates[0] == rates[1]
    if kind not in (SetsAttributesInHook, Reloads, StreamsWithPersistentWorkers):  # Their draws are not a stock run's.
        assert_same_weights(trainer.lightning_module.state_dict(), stock_fit(kind).lightning_module.state_dict())


@on_ranks(1)
@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        (DecaysInHook, [2, 4, 7]),
        (GathersLosses, [4, 6, 7, 11]),
        (GathersArrays, [4, 8]),
        (SavesValidationLoss, [4, 6]),
        (AccumulatesByHand, [2, 3]),
        (Finetunes, [4, 6, 10]),
        (SetsAttributesInHook, [2, 6, 8, 9]),
        (SetsInPlaceInHook, [6]),
        (FillsBufferInHook, [6]),
        (SchedulesAccumulation, [2, 5, 7]),
        (PlateauOnTrainingLoss, [3, 9, 11]),
        (PlateauOnMetric, [3, 4, 10]),
        (PlateauOnEarlierValidation, [3, 11]),
        (Reloads, [4, 6, 9, 12, 13]),
        (StreamsWithPersistentWorkers, [2, 6, 8]),
    ],
)
def test_on_one_process(processes, kind, stops):
    assert_resumes_exactly(kind, stops)


@on_ranks(2)
@each_layout
@pytest.mark.parametrize(
    "kind",
    [
        Finetunes,
        PlateauOnMetric,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (SetsAttributesInHook, Reloads, PlateauOnTrainingLoss)
        ),
    ],
)
def test_on_several(processes, layout, kind):
    assert_resumes_exactly(kind, [6, 10], layout=layout, processes=processes)


@on_ranks(1)
def test_a_hook_that_makes_an_object_runs_again_with_a_notice_and_decays_once(processes):
    class MakesMeter(DecaysInHook):
        def on_train_epoch_start(self):
            super().on_train_epoch_start()
            self.meter = StringIO()

    expected, _ = run(MakesMeter(), "whole")
    run(MakesMeter(), "broken", Stop(10))
    trainer, printed = run(MakesMeter(), "broken")
    assert "Notice: MakesMeter.on_train_epoch_start runs again" in printed and "attribute meter" in printed
    assert isinstance(trainer.lightning_module.meter, StringIO)
    assert_same_weights(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict(), tolerance=0)


@on_ranks(1, 2)
def test_a_run_that_early_stopping_ended_stays_ended_until_the_rule_goes(processes):
    def stopper():
        return EarlyStopping("val", min_delta=9, patience=1)

    assert run(Model(), "run", stopper(), processes=processes, max_epochs=4)[0].global_step == 8
    trainer, printed = run(Model(), "run", stopper(), processes=processes, max_epochs=4)
    assert trainer.global_step == 8
    assert ("Notice: early stopping ended the run" in printed) == trainer.is_global_zero
    assert run(Model(), "run", processes=processes, max_epochs=4)[0].global_step == 16


@on_ranks(1)
@pytest.mark.parametrize(
    ("batch", "first", "notice"), [(2, 8, "after 8."), (8, 8, "after 8."), (6, 6, "2 samples are used twice")]
)
@pytest.mark.parametrize("epoch", [0, 1])
def test_another_batch_size_goes_on_from_the_same_sample_or_says_so(processes, batch, first, notice, epoch):
    class Shuffled(Model):
        def loader(self):
            return DataLoader(self.dataset(), batch_size=self.batch, shuffle=True)

    whole, resumed, module = Stop(), Stop(), Shuffled()
    run(Shuffled(), "whole", whole)
    run(Shuffled(), "broken", Stop(4 * epoch + 2))
    module.batch = batch
    _, printed = run(module, "broken", resumed)
    assert resumed.samples == whole.samples[: 16 * epoch + 8] + whole.samples[16 * epoch + first :]
    assert f"is {batch} now" in printed and notice in printed


class PlateauByHand(Model):
    """Steps its scheduler at each epoch's end, and changes a buffer and a number that it saves itself."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.weight = False, 1.0
        self.register_buffer("scale", torch.ones(()))

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch) * self.weight * self.scale)
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step(1.0)
        self.weight *= 0.9
        self.scale *= 0.8

    def on_save_checkpoint(self, checkpoint):
        checkpoint["weight"] = self.weight

    def on_load_checkpoint(self, checkpoint):
        self.weight = checkpoint["weight"]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)]


class ShrinksAtEpochEnd(Model):
    def on_train_epoch_end(self):
        self.net[0].weight.data.mul_(0.9)


class PlateauOnValidation(Model):
    monitor = "val"


def stock_fit(kind):
    """The unbroken run, with none of our code."""
    trainer = stock_trainer(max_epochs=3, **(module := kind()).options)
    trainer.fit(module)
    return trainer


def assert_ends_as(trainer, expected):
    assert_same_weights(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict())
    assert trainer.optimizers[0].param_groups[0]["lr"] == expected.optimizers[0].param_groups[0]["lr"]
    torch.testing.assert_close(trainer.callback_metrics, expected.callback_metrics, rtol=0, atol=1e-5)
    schedulers = [[one.scheduler.state_dict() for one in each.lr_scheduler_configs] for each in (trainer, expected)]
    for found, wanted in zip(*schedulers, strict=True):
        assert found.pop("best") == pytest.approx(wanted.pop("best"), abs=1e-5)
        assert found == wanted


@on_ranks(1)
@pytest.mark.parametrize("kind", [PlateauOnValidation, PlateauOnTrainingLoss, PlateauOnMetric, PlateauByHand])
@pytest.mark.parametrize(
    "when",
    [{}, {"every_n_train_steps": 4}, {"save_on_train_epoch_end": False}],
    ids=["epoch's end", "last batch", "validation"],
)
def test_lightnings_checkpoint_callback_resumes_exactly_from_any_moment(processes, kind, when):
    run(kind(), "first", ModelCheckpoint("kept", "{step}", save_top_k=-1, **when))
    trainer = trainer_for("ddp", processes, max_epochs=3)
    trainer.fit(kind(), ckpt_path="kept/step=8.ckpt")
    assert_ends_as(trainer, stock_fit(kind))


@on_ranks(1, 2)
@pytest.mark.parametrize("kind", [PlateauOnTrainingLoss, PlateauOnMetric, PlateauByHand])
def test_a_run_that_max_steps_ended_in_mid_epoch_resumes_from_each_of_its_checkpoints(processes, kind):
    layout = {1: "ddp", 2: "pipeline" if kind is PlateauByHand else "fsdp"}[processes]
    first, _ = run(kind(), "run", ModelCheckpoint("kept", "end"), layout=layout, processes=processes, max_steps=6)
    first.save_checkpoint("afterwards.ckpt")
    expected = stock_fit(kind)
    for path in ("run/checkpoints/last.ckpt", "kept/end.ckpt", "afterwards.ckpt"):
        trainer = trainer_for(layout, processes, max_epochs=3)
        trainer.fit(kind(), ckpt_path=path)
        assert_ends_as(trainer, expected)


@on_ranks(2)
@each_layout
def test_weights_that_an_early_end_of_the_epoch_changed_are_kept_apart_and_do_not_resume(processes, layout):
    first, _ = run(ShrinksAtEpochEnd(), "run", layout=layout, processes=processes, max_steps=6)
    assert_same_weights(read_weights("run/checkpoints/final.ckpt"), first.lightning_module.state_dict(), tolerance=0)
    with pytest.raises(UserError, match="on_train_epoch_end then changed its weights"):
        trainer_for(layout, processes, max_epochs=3).fit(ShrinksAtEpochEnd(), ckpt_path="run/checkpoints/final.ckpt")
    assert_ends_as(run(ShrinksAtEpochEnd(), "run", layout=layout, processes=processes)[0], stock_fit(ShrinksAtEpochEnd))
    assert not Path("run/checkpoints/final.ckpt").exists()


class FailsInValidation(L.Callback):
    def on_validation_start(self, trainer, module):
        if trainer.global_step == 8:
            raise ZeroDivisionError


@on_ranks(2)
@each_layout
def test_what_an_epoch_has_gathered_outlives_an_error_in_its_validation(processes, layout):
    where = {"layout": layout, "processes": processes}
    expected, _ = run(GathersLosses(), "whole", **where)
    with pytest.raises(ZeroDivisionError):
        run(GathersLosses(), "broken", FailsInValidation(), **where)
    trainer, _ = run(GathersLosses(), "broken", Stop(), **where)
    assert trainer.callback_metrics == expected.callback_metrics
    assert trainer.lr_scheduler_configs[0].scheduler.best == expected.lr_scheduler_configs[0].scheduler.best


@on_ranks(1)
def test_max_time_waits_for_the_optimizer_step(processes):
    expected, _ = run(Model(), "whole", accumulate_grad_batches=2)
    assert run(Model(), "broken", Timer({"microseconds": 1}), accumulate_grad_batches=2)[0].global_step == 1
    trainer, _ = run(Model(), "broken", accumulate_grad_batches=2)
    assert_same_weights(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict(), tolerance=0)


@on_ranks(1)
def test_a_signal_in_a_validation_waits_for_the_step_if_a_callback_saves_on_exceptions(processes):
    class Signals(L.Callback):
        def on_validation_start(self, trainer, module):
            if not trainer.sanity_checking:
                os.kill(os.getpid(), signal.SIGTERM)

    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 3}
    trainer_for("ddp", 1, **options).fit(expected := Model())
    callbacks = [Signals(), OnExceptionCheckpoint(".", "stopped")]
    with pytest.raises(SystemExit):
        trainer_for("ddp", 1, callbacks=callbacks, enable_checkpointing=True, **options).fit(Model())
    trainer_for("ddp", 1, **options).fit(resumed := Model(), ckpt_path="stopped.ckpt")
    assert_same_weights(resumed.state_dict(), expected.state_dict(), tolerance=0)


@on_ranks(1)
def test_averaged_weights_outlive_an_error_in_a_later_callback(processes):
    class Uploads(L.Callback):
        def on_train_end(self, trainer, module):
            raise ZeroDivisionError

    expected, _ = run(Model(), "whole", StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None))
    with pytest.raises(ZeroDivisionError):
        run(Model(), "broken", averages := StochasticWeightAveraging(0.05, swa_epoch_start=1, device=None), Uploads())
    assert_same_weights(read_weights("broken/checkpoints/final.ckpt"), expected.lightning_module.state_dict(), 0)
    assert "on_train_end" not in vars(averages)
