"""A strategy by its name, in several Trainers, in a copy, and under Lightning's older name."""

import copy
import pickle
import subprocess
import sys

import lightning as L
import pytest

from lightning_app.strategies import DDPStrategy, FSDP2Strategy, PipelineStrategy
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)
from tests.strategies.modules import Base


@pytest.mark.parametrize(
    ("name", "kind"), {"ddp": DDPStrategy, "fsdp": FSDP2Strategy, "pipeline": PipelineStrategy}.items()
)
def test_a_config_of_text_can_name_a_strategy(name, kind):
    assert type(stock_trainer(strategy=f"lightning_app.{name}", devices=2).strategy) is kind


@on_ranks(2)
@each_layout
def test_one_object_serves_several_trainers_and_their_copies(processes, layout):
    module, first = Base(), trainer_for(layout, processes, max_epochs=2)
    first.fit(module, module.loader())
    strategy = first.strategy
    for one in (copy.deepcopy(strategy), pickle.loads(pickle.dumps(strategy)), strategy):
        other = Base()
        second = stock_trainer(strategy=one, devices=processes, max_epochs=1, precision="bf16-mixed")
        assert second.strategy is one and one.timeout == 90 and second.precision == "bf16-mixed"
        second = stock_trainer(strategy=one, devices=processes, max_epochs=1)
        second.fit(other, other.loader())
        assert_same_weights(weights_of(second), plainly_trained(Base, 1).state_dict())
    assert first.lightning_module is module and strategy.lightning_module is other
    assert_same_weights(weights_of(first), plainly_trained(Base, 2).state_dict())
    first.fit_loop.max_epochs = 3
    first.fit(module, module.loader())
    assert first.current_epoch == 3


def test_the_next_trainer_chooses_its_own_devices():
    strategy = DDPStrategy()
    trainers = [L.Trainer(accelerator="cpu", devices=count, strategy=strategy) for count in (2, 1, 3)]
    assert [trainer.num_devices for trainer in trainers] == [2, 1, 3]
    strategy.sharded_checkpoints = True
    assert copy.deepcopy(strategy).sharded_checkpoints and L.Trainer(strategy=strategy).strategy.sharded_checkpoints


OLDER_NAME = """
import lightning_app, torch
lightning_app.alias_pytorch_lightning()
import pytorch_lightning as pl
from pytorch_lightning.callbacks.early_stopping import EarlyStopping

class Old(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def train():
    import lightning_app.strategies, pytorch_lightning
    options = dict(accelerator="cpu", devices=2, max_steps=2, logger=False, enable_checkpointing=False)
    trainer = pytorch_lightning.Trainer(strategy="lightning_app.fsdp", **options)
    trainer.fit(Old(), torch.utils.data.DataLoader(torch.ones(8, 2), 4))
    return trainer.global_step

print("Steps:", lightning_app.launch(train, 2), EarlyStopping.__module__)
"""
TOO_LATE = """
import lightning_app, pytorch_lightning
from lightning_app.strategies import DDPStrategy
for attempt in (lightning_app.alias_pytorch_lightning, lambda: pytorch_lightning.Trainer(strategy=DDPStrategy())):
    try:
        attempt()
    except Exception as error:
        print(error)
"""


def output_of(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200, check=True
    ).stdout


@pytest.mark.slow
def test_a_module_of_pytorch_lightning_trains_after_the_alias():
    assert "Steps: 2 lightning.pytorch.callbacks.early_stopping" in output_of(OLDER_NAME)


@pytest.mark.slow
def test_without_the_alias_both_errors_say_what_to_do():
    late, invalid = output_of(TOO_LATE).splitlines()
    assert "too late" in late and "alias_pytorch_lightning() before importing it" in invalid
