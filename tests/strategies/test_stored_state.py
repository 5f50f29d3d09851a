"""A checkpoint keeps all that stock Lightning's keeps: objects, optimizer state of any shape, and loaders' states."""

import argparse
import enum
import types
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_app import UserError
from lightning_app.checkpoints.folder import load_whole
from lightning_app.checkpoints.reading import read_checkpoint
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_kind,
    each_layout,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)
from tests.strategies.test_resumed_state import Model, Stop, run


class Given(m.Base):
    def __init__(self, net, scaler=None, mean=0.0, activation=nn.ReLU, folder=".", options=None, mode=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net


class Transforms(L.LightningDataModule):
    def __init__(self, scaler, transform):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def train_dataloader(self):
        return m.Base().loader()


@on_ranks(2)
@each_layout
def test_objects_among_the_hyperparameters_come_back_through_stock_lightning(processes, layout):
    scaler, options = types.SimpleNamespace(scale=100.0), argparse.Namespace(folder=Path("a"))
    module = Given(m.Base().net, scaler, np.full(6, 2.0), nn.Tanh, Path("data"), options, enum.FlagBoundary.KEEP)
    keeper = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = trainer_for(layout, processes, max_epochs=2, callbacks=[keeper], enable_checkpointing=True)
    trainer.fit(module, Transforms(scaler, lambda row: row))
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base, 2).state_dict())

    loaded = Given.load_from_checkpoint("step=2.ckpt", weights_only=False).hparams
    assert (loaded.scaler, loaded.activation, loaded.folder, loaded.options) == (scaler, nn.Tanh, Path("data"), options)
    assert (loaded.mean.tolist(), loaded.mode) == ([2.0] * 6, enum.FlagBoundary.KEEP)
    stored = torch.load("step=2.ckpt", weights_only=False)
    network = stored["hyper_parameters"]["net"]
    assert_same_weights(network.state_dict(prefix="net."), stored["state_dict"], tolerance=0)
    assert network(torch.ones(1, 6)).shape == (1, 3) and stored["datamodule_hyper_parameters"] == {"scaler": scaler}

    trainer = trainer_for(layout, processes, max_epochs=2)
    trainer.fit(Given(m.Base().net), m.Base().loader(), ckpt_path="step=2.ckpt")
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base, 2).state_dict())


class OddState(torch.optim.SGD):
    """State for each row and each column, in a list, in a dict, for all weights together, and beside the usual."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.05)
        self.slow = {}

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        self.state["steps"] = steps = (self.state["steps"] or 0) + 1
        for at, p in enumerate(self.param_groups[0]["params"]):
            if p.grad is None:
                continue
            state, square = self.state[p], p.grad.square()
            if "rows" not in state:
                state.update(rows=1.0, history=[], nested={"columns": 1.0})
            state["rows"] += square.sum(-1, keepdim=True)
            state["nested"]["columns"] += square.sum(0, keepdim=True)
            state["history"] = [*state["history"], p.grad.clone()][-2:]
            self.slow[at] = self.slow[at].mul_(0.5).add_(p.grad) if at in self.slow else p.grad.clone()
            direction = sum(state["history"]) + self.slow[at] / steps
            p.sub_(0.05 * direction / (state["rows"] * state["nested"]["columns"]).sqrt())

    def state_dict(self):
        return super().state_dict() | {"slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.slow = dict(state["slow"])


class WithOddState(m.Base):
    def configure_optimizers(self):
        return OddState(self.parameters())

    def on_train_epoch_end(self):
        self.with_state = sum("rows" in self.optimizers().state[p] for p in self.parameters())


@on_ranks(2)
@each_kind
def test_optimizer_state_of_any_shape_passes_through_every_layout(processes, sharded):
    for epoch, layout in enumerate(["fsdp", "fsdp", "pipeline", "pipeline", "ddp", "fsdp"], 1):
        module, trainer = (
            WithOddState(),
            trainer_for(layout, processes, {"sharded_checkpoints": sharded}, max_epochs=epoch),
        )
        trainer.fit(module, module.loader(), ckpt_path="odd.ckpt" if epoch > 1 else None)
        trainer.save_checkpoint("odd.ckpt")
        assert_same_weights(weights_of(trainer), plainly_trained(WithOddState, epoch).state_dict())
        [stored] = load_whole(read_checkpoint("odd.ckpt")["optimizer_states"])
        for at, parameter in enumerate(module.parameters()):
            assert stored["state"][at]["history"][1].shape == stored["slow"][at].shape == parameter.shape


class Cursor:
    """Each epoch takes the next four batches of a corpus, whose order a NumPy generator draws."""

    def __init__(self):
        self.at, self.random = 0, np.random.RandomState(0)

    def __iter__(self):
        for _ in range(4 - self.at % 4):
            self.at += 1
            yield m.draw(4, 6, seed=self.random.randint(1000)), m.labels(4)

    def state_dict(self):
        return {"at": self.at, "random": self.random.get_state()}

    def load_state_dict(self, state):
        self.at = state["at"]
        self.random.set_state(state["random"])


class SizedCursor(Cursor):
    def __len__(self):
        return 4


class Passes:
    """A stream that counts a pass once it has run out, and whose state is an object that it goes on changing."""

    def __init__(self):
        self.state = {"pass": 0, "at": 0}

    def __iter__(self):
        while self.state["at"] < 4:
            self.state["at"] += 1
            yield m.draw(4, 6, seed=10 * self.state["pass"] + self.state["at"]), m.labels(4)
        self.state.update({"pass": self.state["pass"] + 1, "at": 0})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def stateful_data_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(Model().dataset(), 4, shuffle=True)  # Model seeds the generator.


def with_loader(make):
    module = Model()
    module.loader = make
    return module


@on_ranks(1, 2)
@pytest.mark.parametrize("make", [Cursor, SizedCursor, Passes, stateful_data_loader])
def test_a_loader_with_its_own_state_gives_each_batch_once(processes, make):
    layouts = {Cursor: "pipeline", SizedCursor: "fsdp"} if processes > 1 else {}
    layout, stops = {"layout": layouts.get(make, "ddp"), "processes": processes}, [3, 4, 5, 11][::processes]
    stock_trainer(max_epochs=3).fit(expected := with_loader(make))
    for stop in stops:
        assert run(with_loader(make), "run", Stop(stop), **layout)[0].global_step == stop
    assert_same_weights(weights_of(run(with_loader(make), "run", **layout)[0]), expected.state_dict())
    for epochs in (1, 3):
        trainer, _ = run(with_loader(make), "by epoch", max_epochs=epochs, **layout)
    assert_same_weights(weights_of(trainer), expected.state_dict())


@on_ranks(1)
def test_a_loaders_state_passes_to_and_from_stock_lightning_and_needs_its_loader(processes):
    stock_trainer(max_epochs=3).fit(expected := with_loader(SizedCursor))
    for name, first, second in (
        ("ours", trainer_for("ddp", 1, max_steps=6), stock_trainer(max_epochs=3)),
        ("stock", stock_trainer(max_steps=6), trainer_for("ddp", 1, max_epochs=3)),
    ):
        first.callbacks.append(ModelCheckpoint(".", name, every_n_train_steps=6))
        first.fit(with_loader(SizedCursor))
        second.fit(module := with_loader(SizedCursor), ckpt_path=f"{name}.ckpt", weights_only=False)
        assert_same_weights(module.state_dict(), expected.state_dict())
    with pytest.raises(UserError, match="states of 1 training loaders, but 0"):
        trainer_for("ddp", 1, max_epochs=3).fit(m.Base(), DataLoader(Model().dataset(), 4), ckpt_path="ours.ckpt")
