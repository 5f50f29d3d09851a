"""Steps that the first batch on one rank does not show whole: the plan counts them, or says that it cannot."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from lightning_app import UserError
from lightning_app.strategies import DDPStrategy
from tests.planner.jobs import BLOCK, DEPTH, POINTS, ROWS, WIDTH, Blocks, planned, row_of

SIZE = 4 * DEPTH * BLOCK


class Scheduled(Blocks):
    def configure_callbacks(self):
        return L.pytorch.callbacks.GradientAccumulationScheduler({0: 2})


class EveryThird(Blocks):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("kind", [Scheduled, EveryThird])
def test_an_optimizer_that_skips_the_first_batch_has_its_state_counted(kind):
    comparison = planned(kind, 1)
    assert not comparison.is_lower_bound
    assert row_of(comparison, "ddp").memory.optimizer == pytest.approx(2 * SIZE, rel=0.1)


def test_gathered_samples_are_counted_and_rule_out_a_pipeline():
    class Gathers(Blocks):
        def training_step(self, batch):
            everyone = self.all_gather(self.blocks(batch[0]), sync_grads=True).flatten(0, 1)
            return (everyone[:, None] * everyone[None]).square().mean()

    comparison = planned(Gathers, 4, strategy=DDPStrategy(whole_batch=False))
    assert row_of(comparison, "ddp").memory.activations > 2 * 4 * ROWS * ROWS * WIDTH
    assert not any(row.name.startswith("pipeline") for row in comparison.rows)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda y: y if not dist.is_initialized() else None, "torch.distributed"),
        (lambda y: dist.all_reduce(y), "torch.distributed"),
        (lambda y: y.repeat(9, 1) if y.mean().item() > 2 else y, "branches on values"),
        (lambda y: y[np.where(y.detach().numpy() > y.detach().numpy().mean())[0]], "branches on values"),
        (lambda y: y.repeat(random.choice([1, 2, 9]), 1), "random numbers"),
    ],
    ids=["guarded collective", "collective", "threshold", "numpy", "random size"],
)
def test_what_cannot_be_counted_gives_a_lower_bound(extra, reason):
    class Unusual(Blocks):
        def training_step(self, batch):
            return extra(self.blocks(batch[0])).square().sum()

    assert [reason in one for one in planned(Unusual, strategy=DDPStrategy(whole_batch=False)).uncounted] == [True]


def test_a_tensor_in_an_attribute_counts_if_the_step_uses_it():
    class Bank(Blocks):
        def on_fit_start(self):
            self.bank, self.unused = torch.randn(2, 40_000, WIDTH).unbind()
            self.bank = self.bank.clone()

        def training_step(self, batch):
            return F.mse_loss(self.blocks(batch[0]), self.bank[: len(batch[0])])

    comparison = planned(Bank)
    assert row_of(comparison, "ddp").memory.buffers == 4 * 40_000 * WIDTH
    assert row_of(comparison, "pipeline, 2 stages").fits


@pytest.mark.parametrize(
    ("hook", "save", "message"), [("prepare_data", np.save, "prepare_data runs a"), ("setup", None, "torch.save")]
)
def test_no_file_is_written_from_weights_without_values(tmp_path, hook, save, message):
    def cache(self, stage=None):
        features = self.blocks(POINTS[0]).detach()
        save(tmp_path / "features", features) if save else torch.save(features, tmp_path / "features")

    with pytest.raises(UserError, match=message):
        planned(type("Caches", (Blocks,), {hook: cache}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("option", [{"accumulate_grad_batches": 0}, {"strategy": "nonsense"}, {"accelerator": "tpuu"}])
def test_a_bad_trainer_option_is_named(option):
    with pytest.raises(UserError, match=f"--trainer.{next(iter(option))} "):
        planned(Blocks, **option)
