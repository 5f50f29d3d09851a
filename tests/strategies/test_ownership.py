"""What a run changes it takes back, and its collectives all go through the mesh."""

import ast
import re
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import lightning_app
from lightning_app import UserError
from lightning_app.parallel.patches import Patches
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, on_ranks, plainly_trained, trainer_for, weights_of

LAYOUTS = [
    (2, "ddp", {}),
    (2, "fsdp", {"activation_checkpointing": True}),
    (2, "pipeline", {}),
    pytest.param(4, "pipeline", {"stages": 2, "shard_size": 2, "min_params": 1}, marks=pytest.mark.slow),
]
each_layout = pytest.mark.parametrize(("processes", "layout", "options"), LAYOUTS)


class Hooked(m.Base):
    fail_at = None

    def on_train_epoch_start(self):
        pass

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == self.fail_at:
            raise ZeroDivisionError


def traces(trainer):
    """Our classes and functions among the attributes of the module, the Trainer and their parts, and layers' hooks."""
    loops = (trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop, trainer.test_loop)
    parts = (trainer, trainer.precision_plugin, trainer._signal_connector, trainer._logger_connector, *loops)
    found = [type(trainer.train_dataloader).__module__]
    for owner in (*trainer.lightning_module.modules(), *parts, *trainer.callbacks, *trainer.optimizers):
        found += [f"{type(owner).__module__}.{type(owner).__name__}"]
        for name, value in vars(owner).items():
            found += [getattr(value, "__globals__", {}).get("__name__", type(value).__module__)]
            found += [f"hook {name}"] if name.endswith("_hooks") and value else []
    return [text for text in found if re.match(r"lightning_app|torch.distributed.fsdp|hook", text)]


@pytest.mark.ranks
@each_layout
@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
def test_no_patch_is_left_and_the_module_can_run_again(processes, layout, options, fails):
    module, trainer = Hooked(), trainer_for(layout, processes, options, max_epochs=1 + fails)
    module.fail_at = 3 if fails else None
    if fails:
        with pytest.raises(ZeroDivisionError):
            trainer.fit(module, module.loader(), module.loader())
    else:
        trainer.fit(module, module.loader(), module.loader())
    # A layer whose shards stay has two guards, which refuse to run it or to save it.
    sharded = sum(any(isinstance(p, DTensor) for p in layer.parameters(recurse=False)) for layer in module.modules())
    assert traces(trainer) == ["hook _forward_pre_hooks", "hook _state_dict_pre_hooks"] * sharded
    assert trainer._accelerator_connector.use_distributed_sampler and trainer.test_loop.inference_mode
    assert any(isinstance(p, DTensor) for p in module.parameters()) == (fails and (layout == "fsdp" or processes == 4))
    expected = plainly_trained(m.Base, 1).state_dict()
    assert_same_weights(weights_of(trainer), expected)
    trainer_for("ddp", processes).validate(module, module.loader(), verbose=False)
    assert_same_weights(module.state_dict(), expected)
    assert traces(trainer) == []


@on_ranks(2)
def test_a_weight_that_a_failed_pipeline_has_left_elsewhere_raises(processes):
    module = Hooked()
    module.fail_at = 1
    with pytest.raises(ZeroDivisionError):
        trainer_for("pipeline", processes, max_epochs=1).fit(module, module.loader())
    with pytest.raises(UserError, match=r"net.\d+.weight is on another stage.*whole_model\(\)"):
        module.state_dict()


class Halves(L.Callback):
    """Between the backward pass and the optimizer's step, so that gradients and momenta have to outlast the block."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        with trainer.strategy.whole_model(), torch.no_grad():
            assert all(type(parameter) is torch.nn.Parameter for parameter in module.parameters())
            for parameter in module.parameters() if trainer.is_global_zero or not trainer.strategy.splits_model else ():
                parameter.mul_(0.9)


@pytest.mark.ranks
@each_layout
def test_whole_model_gives_ordinary_weights_and_keeps_writes(processes, layout, options):
    module, expected = m.Base(), m.Base()
    trainer = trainer_for(layout, processes, options, max_epochs=1, callbacks=[Halves()])
    trainer.fit(module, module.loader())
    optimizer = expected.configure_optimizers()
    for batch in expected.loader():
        optimizer.zero_grad()
        expected.loss(batch).backward()
        for parameter in expected.parameters():
            parameter.data.mul_(0.9)
        optimizer.step()
    assert_same_weights(weights_of(trainer), expected.state_dict())


def test_patches_can_be_undone_in_any_order():
    class Owner:
        def name(self):
            return ""

    owner, first, second = Owner(), Patches(), Patches()
    first.wrap(owner, "name", lambda method: method() + "1")
    second.wrap(owner, "name", lambda method: method() + "2")
    assert owner.name() == "12"
    first.undo()
    assert owner.name() == "2"
    second.undo()
    assert vars(owner) == {}


def test_only_the_group_calls_collectives():
    package = Path(lightning_app.__file__).parent
    allowed = {"is_initialized", "get_world_size", "rendezvous", "init_process_group", "destroy_process_group"}
    allowed |= {"get_backend_config", "new_group"}  # The first asks no other rank, and the second always all.
    for path in package.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            found = re.fullmatch(r"(?:dist|torch\.distributed)\.([a-z_]+)", ast.unparse(call.func))
            if found and found[1] not in allowed:
                assert path.name == "group.py" and "self.process_group" in ast.unparse(call), f"{path}: {found[0]}"


class Functional(m.Base):
    """Code between its layers, and a hook that reads every stage's weights."""

    def build(self):
        return nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)])

    def forward(self, x):
        return self.net[2](self.net[1](self.net[0](x).tanh()).tanh())

    def on_train_batch_end(self, *args):
        self.size = float(
            sum(parameter.detach().square().sum() + parameter.grad.sum() * 0 for parameter in self.parameters())
        )


@pytest.mark.slow
@on_ranks(4)
def test_sharded_stages_serve_code_between_layers_and_in_hooks(processes):
    module, options = Functional(), {"stages": 2, "shard_size": 2, "min_params": 1, "split_at": ["net.2"]}
    trainer_for("pipeline", processes, options, max_epochs=3).fit(module, module.loader())
    expected = plainly_trained(Functional)
    assert_same_weights(module.state_dict(), expected.state_dict())
    assert module.size == pytest.approx(sum(float(p.detach().square().sum()) for p in expected.parameters()), rel=1e-4)
