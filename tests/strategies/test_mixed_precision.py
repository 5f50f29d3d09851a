"""Lower precisions. Under bf16-mixed, shards are gathered in bfloat16 wherever autocast would round them anyway."""

import multiprocessing
from operator import attrgetter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_app import UserError
from lightning_app.parallel.precision import full_precision
from lightning_app.parallel.torch_internals import without_modes
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, on_ranks, stock_trainer, trainer_for, weights_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate = nn.LayerNorm(8), nn.Linear(8, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):  # As the router of a mixture of experts does.
            gate = self.gate(x.float()).sigmoid()
        tokens = self.norm(x.float())[:, None]
        return x + gate * self.mlp(self.attention(tokens, tokens, tokens)[0][:, 0])


class Blocks(m.Base):
    rows = 16

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), Block(), Block(), nn.Linear(8, 3))


class Recomputed(Blocks):
    def forward(self, x):
        x = checkpoint(self.net[1], self.net[0](x), use_reentrant=False)
        return self.net[3](checkpoint(self.net[2], x, use_reentrant=True))


class Decays(nn.Sequential):
    """Its change to a weight is far below the resolution of bfloat16."""

    def forward(self, x):
        self[0].weight.data.mul_(1 - 1e-4)
        assert self[0].weight.dtype == torch.float32
        return super().forward(x)


class Transposes(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Experts(m.Base):
    """The ranks use different experts, and none uses the spare one."""

    expert = nn.Linear

    def build(self):
        return nn.ModuleList([self.expert(6, 3) for _ in range(7)])

    def apply_expert(self, expert, x):
        return expert(x)

    def forward(self, x):
        output = x.new_zeros(len(x), 3)
        for number in x.argmax(1).unique():
            chosen = x.argmax(1) == number
            output[chosen] = self.apply_expert(self.net[number], x[chosen]).float()
        return output


class OwnExperts(Experts):
    expert = Transposes


def true_type(layer):
    """The user's code is told the type that one process would have."""
    with without_modes():
        return next(layer.parameters()).dtype


@on_ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("module_class", [Experts, OwnExperts, Recomputed])
def test_uneven_use_and_recomputation_train_as_in_one_process(processes, module_class, accumulate):
    module, expected = module_class(), module_class()
    settings = {"max_epochs": 2, "precision": "bf16-mixed", "accumulate_grad_batches": accumulate}
    trainer = trainer_for("fsdp", processes, **settings)
    trainer.fit(module, module.loader(), module.loader())
    stock_trainer(**settings).fit(expected, expected.loader(), expected.loader())
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-3)


@on_ranks(2)
def test_ranks_that_gather_different_weights_stop(processes):
    class Outside(Experts):
        def apply_expert(self, expert, x):
            return x @ expert.weight.T

        def loader(self):
            return DataLoader(TensorDataset(torch.eye(6)[:2], torch.tensor([0, 1])), batch_size=2)

    module = Outside()
    with pytest.raises(UserError, match=r"rank 0 is using net.0.weight, .* rank 1 is using net.1.weight"):
        trainer_for("fsdp", processes, {"whole_batch": False}, max_epochs=1).fit(module, module.loader())


@on_ranks(2)
@pytest.mark.parametrize("options", [{}, {"activation_checkpointing": True}, {"reshard_after_forward": False}])
def test_products_get_bfloat16_weights_and_all_else_stays_exact(processes, options):
    module, expected, seen = Blocks(), Blocks(), {}
    for name in ("norm", "mlp.0", "attention"):
        module.net[1].get_submodule(name).register_forward_hook(
            lambda layer, *_, name=name: seen.update({name: true_type(layer)})
        )
    settings = {"max_epochs": 2, "precision": "bf16-mixed", "limit_val_batches": 0}
    trainer = trainer_for("fsdp", processes, {"layer_classes": ["Block"], **options}, **settings)
    trainer.fit(module, module.loader())
    assert seen == {"norm": torch.float32, "mlp.0": torch.bfloat16, "attention": torch.bfloat16}
    stock_trainer(**settings).fit(expected, expected.loader())
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-3)


@on_ranks(2)
def test_validation_gives_the_very_value_of_one_process(processes):
    module, expected, options = Blocks(), Blocks(), {"precision": "bf16-mixed"}
    trainer = trainer_for("fsdp", processes, {"layer_classes": ["Block"]}, **options)
    (ours,) = trainer.validate(module, module.loader(), verbose=False)
    (stock,) = stock_trainer(**options).validate(expected, expected.loader(), verbose=False)
    assert ours["val"] == pytest.approx(stock["val"], rel=1e-6)


@on_ranks(2)
def test_a_write_to_a_rounded_weight_keeps_its_full_precision(processes):
    class Decaying(m.Base):
        lr = 0.0

        def build(self):
            return nn.Sequential(Decays(nn.Linear(6, 8)), nn.Linear(8, 3))

    module, expected = Decaying(), Decaying()
    options = {"max_epochs": 1, "precision": "bf16-mixed", "limit_val_batches": 0}
    trainer = trainer_for("fsdp", processes, {"layer_classes": ["Decays"]}, **options)
    trainer.fit(module, module.loader())
    expected.net[0][0].weight.data *= (1 - 1e-4) ** 3
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-6)


@on_ranks(4)
@pytest.mark.slow
def test_sharded_stages_gather_in_bfloat16_too(processes):
    module, expected, seen = Blocks(), Blocks(), set()
    for block in module.net[1:3]:
        block.mlp[0].register_forward_hook(lambda layer, *_: seen.add(true_type(layer)))
    settings = {"max_epochs": 2, "precision": "bf16-mixed", "limit_val_batches": 0}
    options = {"shard_size": 2, "split_at": ["net.2"], "layer_classes": ["Block"]}
    trainer = trainer_for("pipeline", processes, options, **settings)
    trainer.fit(module, module.loader())
    assert torch.bfloat16 in seen
    stock_trainer(**settings).fit(expected, expected.loader())
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=1e-3)


SWITCHES = "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn"


def tf32_switches():
    """The newer ones, and then the older ones, of which some cannot be read in some states."""
    found = [attrgetter(f"{name}.fp32_precision")(torch.backends) for name in SWITCHES.split()]
    for read in (lambda: torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("unreadable")
    return found


@pytest.mark.parametrize(
    "setting",
    [
        "backends.fp32_precision = 'tf32'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.allow_tf32 = False",
        "set_float32_matmul_precision('medium')",
    ],
)
def test_a_trial_turns_tf32_off_and_on_again_however_it_was_set(setting):
    def check():
        exec(f"torch.{setting}")
        before = tf32_switches()
        with full_precision():
            assert tf32_switches() == [*["ieee"] * 6, False, "highest"]
        assert tf32_switches() == before

    child = multiprocessing.get_context("fork").Process(target=check)  # The switches cannot all be put back.
    child.start()
    child.join()
    assert child.exitcode == 0


class OwnAutocast(Blocks):
    def training_step(self, batch, batch_idx):
        with torch.autocast("cpu", torch.bfloat16):
            return super().training_step(batch, batch_idx)


@on_ranks(2)
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "pipeline"])
def test_a_trial_inside_the_steps_own_autocast_costs_no_weight_its_gradient(processes, layout):
    module, expected, start = OwnAutocast(), OwnAutocast(), OwnAutocast().state_dict()
    trainer = trainer_for(layout, processes, max_steps=1, limit_val_batches=0)
    trainer.fit(module, module.loader())
    stock_trainer(max_steps=1, limit_val_batches=0).fit(expected, expected.loader())
    found, right = weights_of(trainer), expected.state_dict()
    whole = torch.stack([(right[name] - start[name]).float().norm() for name in right]).norm()
    assert max((found[name] - right[name]).float().norm() for name in right) < 0.02 * whole
