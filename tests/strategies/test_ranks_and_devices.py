"""Smaller promises about devices, process groups and what a run leaves behind."""

import copy
import pickle
import sys
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.accelerators import MPSAccelerator
from torch.distributed.fsdp import fully_shard

from lightning_app import UserError, launch
from lightning_app.processes import rendezvous
from lightning_app.strategies import DDPStrategy
from lightning_app.verification import verify
from tests.ranks import pickled
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
    on_ranks,
    plainly_trained,
    stock_trainer,
    trainer_for,
    weights_of,
)


class Fused(m.Base):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5, fused=True)


@on_ranks(2)
@pytest.mark.parametrize("device", ["cpu", "pretend"])
@pytest.mark.parametrize("microbatches", [2, 4])
def test_zero_bubble_serves_a_fused_optimizer(processes, device, microbatches):
    module, options = Fused(), {"schedule": "zero_bubble", "whole_batch": False, "microbatches": microbatches}
    trainer = trainer_for("pipeline", processes, options, device=device, max_epochs=3)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(m.Base).state_dict())


@on_ranks(2)
@pytest.mark.parametrize("shard_size", [1, 2])
def test_the_timeout_reaches_the_groups_of_fsdp(processes, shard_size):
    class Check(L.Callback):
        def on_train_start(self, trainer, module):
            groups = fully_shard.state(module.net[0])._fsdp_param_group.mesh_info.mesh.get_all_groups()
            self.timeouts = {group._get_backend(torch.device("cpu")).options._timeout for group in groups}

    module, check = m.Base(), Check()
    options = {"shard_size": shard_size, "timeout": 77}
    trainer_for("fsdp", processes, options, max_steps=1, callbacks=[check]).fit(module, module.loader())
    assert check.timeouts == {timedelta(seconds=77)}


@on_ranks(2)
@each_layout
def test_a_finished_run_leaves_the_module_as_it_found_it(processes, layout):
    def shape(module):
        layers = list(module.modules())
        hooks = [[len(value) for name, value in vars(layer).items() if name.endswith("_hooks")] for layer in layers]
        return [type(layer) for layer in layers], [sorted(vars(layer)) for layer in layers], hooks

    module, stock = m.TwoHeads(), m.TwoHeads()
    parameters, options = list(module.parameters()), {"activation_checkpointing": True} if layout == "fsdp" else {}
    trainer_for(layout, processes, options, max_steps=2).fit(module, module.loader())
    stock_trainer(max_steps=2).fit(stock, stock.loader())
    assert shape(module) == shape(stock)
    assert all(one is other for one, other in zip(module.parameters(), parameters, strict=True))


class Hooked(m.Base):
    def on_train_epoch_end(self):
        self.epochs = getattr(self, "epochs", 0) + 1
        copies.append(copy.deepcopy(self))


copies = []


@on_ranks(2)
def test_a_copy_made_during_a_run_has_its_own_hooks(processes):
    module = Hooked()
    trainer_for("ddp", processes, max_epochs=1).fit(module, module.loader())
    copies[0].on_train_epoch_end()
    assert (module.epochs, copies[0].epochs, "log" in vars(copies[0])) == (1, 2, False)


@on_ranks(1)
def test_verify_turns_tf32_off_and_back_on(processes):
    class Quick(m.Base):
        def __init__(self):
            super().__init__()
            torch.set_float32_matmul_precision("high")

        def loss(self, batch):
            seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
            return super().loss(batch)

    seen = set()
    assert verify(lambda: (Quick(), m.Base().loader()), DDPStrategy(), accelerator="cpu", devices=1).passed
    assert seen == {("highest", False)} and torch.backends.cudnn.allow_tf32


def test_a_function_that_mentions_cudnn_can_be_launched():
    def function():
        return torch.backends.cudnn.is_acceptable(torch.ones(1))

    assert pickle.loads(pickled(function))() is False


def test_windows_is_told_of_wsl():
    with mock.patch.object(sys, "platform", "win32"), pytest.raises(UserError, match="Run under WSL"):
        launch(print, 2)


def test_apple_silicon_is_told_to_choose_the_cpu():
    with mock.patch.object(MPSAccelerator, "is_available", return_value=True):
        with pytest.raises(ValueError, match="accelerator='cpu'"):
            L.Trainer(strategy=DDPStrategy(), logger=False)
        assert L.Trainer(strategy=DDPStrategy(), accelerator="cpu", logger=False).strategy.root_device.type == "cpu"


def test_an_error_of_the_launch_is_not_hidden_by_the_teardown(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="2 processes were started"):
        trainer_for("ddp", 1, max_steps=1).fit(m.Base(), m.Base().loader())


@on_ranks(1)
def test_a_process_group_that_cannot_carry_cpu_tensors_is_refused(processes):
    rendezvous.leave()
    torch.distributed.init_process_group("cuda:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(UserError, match="cannot carry cpu tensors"):
            trainer_for("ddp", processes, max_steps=1).fit(m.Base(), m.Base().loader())
    finally:
        rendezvous.leave()
