"""``verify`` on whole jobs: their data, hooks, callbacks and logs, and the corpus."""

import random
import threading
import time
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from lightning_app.verification import causes, verify
from tests.corpus import late, loaders
from tests.corpus.case import CASES, Validated, points
from tests.corpus.test_corpus import in_layout, one_process
from tests.strategies.harness import on_ranks


def check(module, strategy=DDPStrategy, **options):
    return verify(lambda: (module(), None), strategy(timeout=90), accelerator="cpu", devices=2, **options)


class _Small(Validated):
    def build(self):
        return nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4))


class _Augmented(_Small):
    """Nothing is seeded: the subset, the order, each sample's noise and the hooks' draws."""

    class Noisy(list):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(16) + random.random(), y

    def train_dataloader(self):
        return DataLoader(self.Noisy(random.sample(loaders.samples(), 30)), 7, shuffle=True)

    val_dataloader = train_dataloader

    def on_fit_start(self):
        nn.init.normal_(self.net[0].bias)

    def on_train_epoch_start(self):
        self.scale = random.uniform(1, 2)

    def loss(self, batch):
        return self.scale * super().loss(batch)


class _LosesSamples(_Small):
    def train_dataloader(self):
        stream = loaders.Stream(loaders.rank_and_size)
        stream.differs_by_rank = True  # Or the strategy would refuse it.
        return DataLoader(stream, 6)


class _MixesInCollate(_Small):
    def train_dataloader(self):
        def collate(rows):
            x, y = default_collate(rows)
            return x + x.flip(0), y

        return DataLoader(loaders.samples(), 16, collate_fn=collate)


class _ClampsInHook(_Small):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[0].weight.data.clamp_(max=0.3 / self.trainer.world_size)


class _AveragesInputs(_Small):
    """No loss reads the buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(16))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.centre.lerp_(batch[0].mean(0), 0.1)


class _LogsSpread(_Small):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()

    def validation_step(self, batch, batch_idx):
        self.log("spread", self(batch[0]).square().mean(0).sqrt().max(), logger=False)


class _ChangesAfterFirstEpoch(_Small):
    def train_dataloader(self):
        return DataLoader(loaders.samples(), 4)

    def loss(self, batch):
        return super().loss(batch) * (len(batch[0]) if self.current_epoch else 1)


class _ScalesAtTheEnd(L.Callback):
    def on_train_end(self, trainer, module):
        module.net[0].bias.data.mul_(trainer.world_size)


UNSOUND = {
    "stream": (_LosesSamples, {}, causes.OTHER_SAMPLES),
    "collate": (_MixesInCollate, {}, causes.COLLATED),
    "clamp": (_ClampsInHook, {}, causes.STATE),
    "buffer": (_AveragesInputs, {}, causes.STATE),
    "logged": (_LogsSpread, {}, causes.LOGGED.format("spread")),
    "second epoch": (_ChangesAfterFirstEpoch, {}, causes.SUMMED),
    "callback": (_Small, {"callbacks": _ScalesAtTheEnd()}, causes.STATE),
}


@on_ranks(2)
@pytest.mark.parametrize("case", UNSOUND)
def test_a_difference_outside_the_first_steps_fails_and_is_named(processes, case):
    module, options, cause = UNSOUND[case]
    verdict = check(module, partial(DDPStrategy, whole_batch=False), **options)
    assert (verdict.passed, verdict.causes) == (False, [cause]), str(verdict)


@on_ranks(2)
@pytest.mark.parametrize("strategy", [DDPStrategy, FSDP2Strategy, PipelineStrategy])
def test_the_plain_process_draws_the_same_samples_by_itself(processes, strategy):
    verdict = check(_Augmented, strategy, reload_dataloaders_every_n_epochs=1)
    assert verdict.passed, str(verdict)
    assert {"train_step", "train_epoch", "val"} <= {d.name for d in verdict.differences if d.quantity == "logged"}


@on_ranks(2)
def test_the_plain_process_sees_no_other_rank(processes):
    class _Counts(_Small):
        def on_train_end(self):
            total = torch.ones(())
            dist.all_reduce(total)
            seen.append((dist.get_world_size(), self.all_gather(torch.ones(1)).numel(), total.item()))

    seen = []
    assert check(_Counts, partial(DDPStrategy, whole_batch=False)).passed
    assert seen == [(2, 2, 2), (1, 1, 1)][: 2 - dist.get_rank()]
    assert dist.get_world_size() == 2


@on_ranks(2)
def test_nothing_is_written_and_what_cannot_be_compared_is_named(processes):
    class _Reports(_Small):
        def configure_callbacks(self):
            return L.pytorch.callbacks.ModelCheckpoint("kept")

        def on_train_epoch_end(self):
            self.log("clock", time.perf_counter_ns() % 9973 + 1.0)
            self.logger.experiment.add_histogram("inputs", points()[0])
            self.trainer.save_checkpoint("own.ckpt")

    class Locked(L.Callback):
        def __init__(self):
            self.lock = threading.Lock()

    stopping = L.pytorch.callbacks.EarlyStopping("val")
    verdict = check(_Reports, callbacks=[Locked(), stopping, L.pytorch.callbacks.LearningRateMonitor()])
    assert verdict.passed, str(verdict)
    assert "differ too: clock." in verdict.notes[1] and "Locked was left out" in verdict.notes[2]
    assert "lr-SGD" in {found.name for found in verdict.differences}
    assert stopping.best_score.isinf() and not list(Path().iterdir())


def verdict_of(case, whole_batch=True):
    def build():
        L.seed_everything(0, verbose=False)
        return case(), None

    strategy = DDPStrategy(timeout=90, whole_batch=whole_batch, **case.strategy_options.get("ddp", {}))
    return verify(build, strategy, accelerator="cpu", devices=2, **{"max_epochs": 2, **case.trainer_options})


def differs_from_one_process(run_on_ranks, case):
    """By the corpus's own comparison, at the default tolerance of ``verify``."""
    result, expected = run_on_ranks(partial(in_layout, case, "ddp", 2, "cpu", "shares"), 2)[0][0], one_process(case)
    keys = ("weights and buffers", "metrics", "logged")
    try:
        torch.testing.assert_close([result[key] for key in keys], [expected[key] for key in keys], rtol=2e-3, atol=1e-4)
    except AssertionError:
        return True
    return False


STOPPED = (
    "StepsInTheBackwardPass",
    "SurvivalFromBagsOfTiles",
    "NoneForShare",
    "SkipsBatch",
    "CrossEntropyOfEachSample",
    "AssignsOwnGradients",
    "MaxNormEmbedding",
)
"""The cases that are refused on shares."""


def corpus(keep):
    return pytest.mark.parametrize("case", [case for case in CASES if keep(case)], ids=lambda case: case.__name__)


@pytest.mark.slow
@corpus(
    lambda case: (
        "ddp" not in {*case.shares, *case.refused} and case.__module__ != late.__name__ and case.__name__ not in STOPPED
    )
)
def test_a_case_that_differs_on_shares_fails_and_a_cause_is_named(run_on_ranks, case):
    verdict = run_on_ranks(partial(verdict_of, case, whole_batch=False), 2)[0]
    if verdict.passed:
        assert not differs_from_one_process(run_on_ranks, case)
    else:
        assert verdict.causes and causes.UNKNOWN not in verdict.causes, str(verdict)


@pytest.mark.slow
@corpus(lambda case: case.core and "ddp" not in case.refused)
def test_a_core_case_that_matches_passes(run_on_ranks, case):
    verdict = run_on_ranks(partial(verdict_of, case), 2)[0]
    assert verdict.passed, str(verdict)
