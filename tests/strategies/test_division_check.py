"""A run says by its first steps whether they depend on how a batch is divided, and saying so changes nothing."""

from contextlib import redirect_stdout
from io import StringIO

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
    on_ranks,
    plainly_trained,
    trainer_for,
    weights_of,
)


def fit(layout, processes, module, strategy=None, **options):
    L.seed_everything(3, verbose=False)
    strategy = {"balance": "memory", **(strategy or {})} if layout == "pipeline" else strategy
    trainer = trainer_for(layout, processes, strategy, **{"max_epochs": 1, **options})
    with redirect_stdout(StringIO()) as text:
        trainer.fit(module, module.loader(), module.loader())
    notices = [line for line in text.getvalue().splitlines() if line.startswith("Notice:")]
    return trainer, trainer.strategy.broadcast(notices)


class Noisy(m.Base):
    def build(self):
        encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.3, batch_first=True)
        return nn.Sequential(
            nn.Linear(6, 8), nn.Dropout(0.5), nn.Unflatten(1, (1, 8)), encoder, nn.Flatten(), nn.Linear(8, 3)
        )

    def loss(self, batch):
        x = F.dropout(batch[0], 0.2) + torch.randn_like(batch[0]) * torch.rand(len(batch[0]), 1)
        return F.mse_loss(self(x), batch[0][:, :3])


@on_ranks(2)
@each_layout
def test_a_plain_mean_with_dropout_and_noise_gets_no_notice_and_the_same_result(processes, layout):
    checked, notices = fit(layout, processes, Noisy())
    unchecked, _ = fit(layout, processes, Noisy(), {"check_division": False})
    assert notices == []
    assert_same_weights(weights_of(checked), weights_of(unchecked), tolerance=0)


class Summed(m.Base):
    calls = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.kept = {"sizes": []}

    def loss(self, batch):
        self.calls += 1
        self.seen += 1
        self.kept["sizes"].append(1)
        self.net[0].weight.data.mul_(0.9)
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum")


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_the_first_steps_bring_the_notice_and_leave_no_trace(processes, layout):
    options, checked, unchecked = {"max_steps": 1, "num_sanity_val_steps": 1}, Summed(), Summed()
    _, notices = fit(layout, processes, checked, **options)
    assert [notice.split(",")[0] for notice in notices] == ["Notice: in validation_step", "Notice: in training_step"]
    assert "the loss" in notices[1] and all("whole_batch" in notice for notice in notices)
    assert fit(layout, processes, unchecked, {"check_division": False}, **options)[1] == []
    assert (checked.calls, checked.kept) == (unchecked.calls, unchecked.kept) == (2, {"sizes": [1, 1]})
    assert_same_weights(checked.state_dict(), unchecked.state_dict(), tolerance=0)


class Contrastive(m.Base):
    """Its classes are the other samples of the batch."""

    def loss(self, batch):
        features = self(batch[0])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    def test_step(self, batch, batch_idx):
        self.losses.append(self.loss(batch).item())


@on_ranks(2)
@each_layout
def test_a_cross_entropy_that_compares_samples_is_announced_wherever_it_goes(processes, layout):
    module = Contrastive()
    module.losses = []
    trainer, notices = fit(layout, processes, module, num_sanity_val_steps=1)
    assert any("in validation_step, the logged value val depends" in notice for notice in notices), notices
    assert any("in training_step, the loss" in notice and "value train" in notice for notice in notices), notices
    if layout != "pipeline":  # Its stages turn to lock step, where the one replica sees the whole batch.
        with redirect_stdout(StringIO()) as text:
            trainer.test(module, module.loader(), verbose=False)
        assert "in test_step, self.losses depends" in trainer.strategy.broadcast(text.getvalue())


class Normalised(m.Base):
    """Its last batch has two samples for three ranks."""

    rows = 18

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))


@on_ranks(3)
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize("whole_batch", [False, True])
def test_batch_norm_over_uneven_and_empty_shares(processes, layout, whole_batch):
    module = Normalised()
    fit(layout, processes, module, {"whole_batch": whole_batch}, max_epochs=3, sync_batchnorm=not whole_batch)
    assert_same_weights(module.state_dict(), plainly_trained(Normalised).state_dict())
    assert type(module.net[1]) is nn.BatchNorm1d


@on_ranks(2)
def test_whole_batch_divides_a_network_and_gives_each_call_its_own_dropout(processes):
    class Views(m.Base):
        def build(self):
            return nn.Sequential(Sized(6, 8), nn.Dropout(0.5), nn.Linear(8, 3))

        def loss(self, batch):
            first, second = self(torch.ones_like(batch[0])), self(torch.ones_like(batch[0]))
            self.differ = not first.equal(second) and not first[:4].equal(first[4:])
            self.rows, self.draw = len(first), float(torch.rand(()))
            return (first - second).square().sum()

    class Sized(nn.Linear):
        def forward(self, x):
            if torch.is_grad_enabled():
                print(f"rows {len(x)}")
            return super().forward(x)

    module, trainer = Views(), trainer_for("ddp", processes, {"whole_batch": True}, max_steps=1)
    with redirect_stdout(StringIO()) as text:
        trainer.fit(module, module.loader())
    assert [line for line in text.getvalue().splitlines() if line.startswith("rows")] == ["rows 4"] * 2
    assert (module.rows, module.differ, module.draw) == (8, True, trainer.strategy.broadcast(module.draw))
