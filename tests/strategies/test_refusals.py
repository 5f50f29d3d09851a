"""What a strategy cannot do is refused on all ranks, with the cause. A hang would fail on the timeout."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_app import UserError
from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.strategies import modules as m
from tests.strategies.harness import on_ranks, trainer_for


class OneLayer(m.Base):
    def build(self):
        return nn.Linear(6, 3)


class Lazy(m.Base):
    def build(self):
        return nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 3))


class WholeLoss(m.Base):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class OwnSampler(m.Base):
    def loader(self):
        return DataLoader(self.dataset(), batch_size=4, sampler=DistributedSampler(self.dataset(), 2, 0))


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "options", "module_class", "message"),
    [
        ("pipeline", {}, OneLayer, "cannot be cut into 2 stages, only into 1"),
        ("pipeline", {"whole_batch": False}, OwnSampler, "its own DistributedSampler"),
        ("pipeline", {"split_at": ["nowhere"]}, m.Base, "no such module. Choose from: net.0, net.2, "),
        ("pipeline", {"split_at": ["0"]}, m.Base, "would leave a stage empty"),
        ("pipeline", {"stages": 3}, m.Base, "3 stages cannot run on 2 processes"),
        ("pipeline", {"microbatches": 1, "whole_batch": False}, m.Base, "at least 2 microbatches"),
        ("pipeline", {"stages": 2, "shard_size": 2}, m.Base, "does not divide the 1 replica that 2 processes make"),
        ("fsdp", {"layer_classes": ["Conv2d"]}, m.Base, "no such layer. Choose from: Linear, Sequential"),
        ("fsdp", {"shard_size": 3}, m.Base, "does not divide the 2 processes. Choose from: 1, 2"),
        ("fsdp", {}, Lazy, "needs initialised weights, and some are lazy"),
        ("ddp", {}, WholeLoss, "LBFGS needs the whole loss"),
    ],
)
def test_refused_before_any_weight_changes(processes, layout, options, module_class, message):
    module, trainer = module_class(), trainer_for(layout, processes, options, max_epochs=1)
    with pytest.raises(UserError, match=message):
        trainer.fit(module, module.loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        (FSDP2Strategy, {"min_params": 1, "layer_classes": ["Linear"]}, "only one of the two"),
        (PipelineStrategy, {"schedule": "fastest"}, "Choose from: gpipe, 1f1b"),
        (PipelineStrategy, {"stages": 0}, "at least 1"),
        (PipelineStrategy, {"cpu_offload": True}, "Set shard_size too"),
        (DDPStrategy, {"timeout": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused_at_once(strategy, options, message):
    with pytest.raises(UserError, match=message):
        strategy(**options)


@on_ranks(2)
def test_a_loss_that_compares_samples_is_refused_on_shares(processes):
    module = type("Experts", (m.Base,), {"needs_whole_batch": True})()
    with pytest.raises(UserError, match="Leave whole_batch at its default"):
        trainer_for("ddp", processes, {"whole_batch": False}, max_epochs=1).fit(module, module.loader())
