"""Callbacks that measure a Lightning run."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from benchmarks.contenders.figures import Memory, now, report


class Probe(Callback):
    """Reports the training time, the peak memory, the test metrics and a validation's perplexity."""

    def __init__(self) -> None:
        self.memory = Memory()
        self.start = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.strategy.barrier()
        self.start = now()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        report(train_seconds=now() - self.start, peak_mb=self.memory.peak_mb())

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (name := "Perplexity/val") in trainer.callback_metrics:
            report(**{name: float(trainer.callback_metrics[name])})

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        report(**{name: float(value) for name, value in trainer.callback_metrics.items()})


class StepEnds(Callback):
    """Notes when each training step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(now())


class GuardClock(Callback):
    """Reports the time that the strategy spends comparing the ranks' weights and batches."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        def timed(check: Any, *args: Any) -> None:
            start = now()
            check(*args)
            self.seconds += now() - start

        strategy: Any = trainer.strategy
        strategy.patches.wrap(strategy, "check_weights", timed)
        strategy.patches.wrap(strategy.feed, "_compare_batches", timed)
        strategy.patches.wrap(strategy.steps, "_judge", timed)

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        report(guard_seconds=self.seconds)
