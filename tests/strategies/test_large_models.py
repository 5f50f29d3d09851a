"""Runs of a model that no rank is to hold whole."""

import os
from contextlib import contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_app import UserError
from lightning_app.parallel.group import Group
from lightning_app.parallel.layout import Layout, Sharding
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.sharding import spilling
from lightning_app.parallel.sharding.units import plan_units
from lightning_app.strategies import checks, steps
from tests.strategies.harness import (
    assert_same_weights,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)
from tests.strategies.modules import Base

splitting = pytest.mark.parametrize("layout", ["fsdp", "pipeline"])


class Wide(Base):
    """A weight of 1.2 MB is larger than one exchange through shared memory, and its rows do not divide evenly."""

    def build(self):
        widths = [(160, 160), (160, 551), (551, 551), (551, 160), (160, 4)]
        return nn.Sequential(*(layer for sizes in widths for layer in (nn.Linear(*sizes), nn.Tanh())))

    def loader(self):
        x = torch.randn(12, 160, generator=torch.Generator().manual_seed(1))
        return DataLoader(TensorDataset(x), batch_size=8)

    def loss(self, batch):
        return (self(batch[0]) - batch[0][:, :4]).square().mean()


@contextmanager
def small_budget():
    Path("scratch").mkdir(exist_ok=True)
    with (
        mock.patch.object(spilling, "BUDGET", 200_000),
        mock.patch.dict(os.environ, TMPDIR=str(Path("scratch").resolve())),
    ):
        yield


@on_ranks(2)
@splitting
def test_a_spilled_model_trains_with_the_first_ranks_weights(processes, layout):
    with small_budget():
        trainer = trainer_for(layout, processes, max_epochs=2)
        with trainer.init_module():
            module = Wide()
            module.net[4].weight.data += int(os.environ["LOCAL_RANK"])
        assert spilling.is_spilled(module.net[2].weight)
        trainer.fit(module, module.loader())
    trainer.strategy.barrier()
    assert spilling.is_spilled(module.net[2].weight) and list(Path("scratch").iterdir()) == []
    assert_same_weights(module.state_dict(), plainly_trained(Wide, 2).state_dict())


@on_ranks(2)
@splitting
def test_a_model_too_large_to_gather_stays_split_and_resumes_on_the_meta_device(processes, layout):
    def run(module, epochs, **options):
        trainer = trainer_for(layout, processes, {"gather_limit": 1e-3}, max_epochs=epochs)
        trainer.fit(module, module.loader(), **options)
        return trainer

    with small_budget(), redirect_stdout(StringIO()) as output:
        trainer = run(module := Wide(), 1)
        assert ("checkpoints are folders" in output.getvalue()) == trainer.is_global_zero
        for use in (lambda: module(torch.zeros(1, 160)), module.state_dict):
            with pytest.raises(UserError, match="whole_model"):
                use()
        trainer.save_checkpoint("first.ckpt")
        assert Path("first.ckpt").is_dir()
        with trainer.strategy.whole_model():
            assert_same_weights(module.state_dict(), plainly_trained(Wide, 1).state_dict())
        with torch.device("meta"):
            module = Wide()
        trainer = run(module, 2, ckpt_path="first.ckpt")
        trainer.validate(module, module.loader(), verbose=False)
    assert_same_weights(weights_of(trainer), plainly_trained(Wide, 2).state_dict())


@on_ranks(1)
def test_what_cannot_fit_or_has_no_values_is_refused(processes):
    with mock.patch.object(checks, "host_memory", lambda: 1e6), pytest.raises(UserError, match=r"need 0\.004\d* GB"):
        trainer_for("fsdp", processes).fit(Wide(), Wide().loader())
    with pytest.raises(UserError, match=r"net\.0\.weight is on the meta device"):
        trainer_for("fsdp", processes).fit(Wide().to("meta"), Wide().loader())


@pytest.mark.parametrize("container", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_each_layer_of_a_deep_stack_is_a_unit(container):
    with torch.device("meta"):
        layers = [nn.TransformerEncoderLayer(256, 4) for _ in range(30)]
        module = nn.ModuleDict({"net": nn.Sequential(nn.Embedding(10, 256), container(layers))})
    assert plan_units(module, Layout(Sharding()), Plan()).units == tuple(f"net.1.{number}" for number in range(30))


def test_a_layer_whose_parts_are_units_is_recomputed_whole():
    with torch.device("meta"):
        module = nn.Sequential(*(nn.TransformerEncoderLayer(4096, 4, 32768) for _ in range(8)))
    plan = plan_units(module, Layout(Sharding(), recompute=True), Plan())
    assert "0.linear1" in plan.units and plan.recomputed == tuple("01234567")


@on_ranks(2)
@pytest.mark.parametrize(("memory", "exchanges"), [(1e12, 1), (1e6, 2)])
def test_accumulated_gradients_are_scattered_once_unless_memory_is_short(processes, memory, exchanges):
    module, scatter = Wide(), Group.reduce_scatter
    trainer = trainer_for("fsdp", processes, {"min_params": 10**9}, max_epochs=1, accumulate_grad_batches=2)
    with (
        mock.patch.object(steps, "host_memory", lambda: memory),
        mock.patch.object(Group, "reduce_scatter", autospec=True, side_effect=scatter) as calls,
    ):
        trainer.fit(module, module.loader())
    assert calls.call_count == exchanges
    assert_same_weights(module.state_dict(), plainly_trained(Wide, 1, accumulate=2).state_dict())


@on_ranks(2)
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(processes):
    class Overflows(Wide):
        def loss(self, batch):
            # Only the first rank's rows of this bias get an infinite gradient.
            spike = self.net[0].bias[0] - self.net[0].bias[0].detach()
            return super().loss(batch) + spike * (1e38 if self.global_step == 1 else 0)

    def run(make_trainer):
        module, scaler = Overflows(), torch.amp.GradScaler("cpu", init_scale=1024)
        make_trainer(max_epochs=2, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]).fit(module, module.loader())
        return module.state_dict(), scaler.get_scale()

    (weights, scale), (expected, expected_scale) = run(partial(trainer_for, "fsdp", processes)), run(stock_trainer)
    assert scale == expected_scale == 512
    assert_same_weights(weights, expected, tolerance=2e-4)
