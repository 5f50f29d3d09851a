"""Layers that are called directly or compiled, and what a step then costs the host."""

from collections import Counter
from functools import partial
from itertools import pairwise

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from lightning_app.checkpoints import read_weights
from lightning_app.parallel.group import FOR_UNIT, Group
from lightning_app.parallel.torch_internals import active_modes
from tests.strategies import modules as m
from tests.strategies.harness import (
    assert_same_weights,
    each_layout,
    init_process_group,
    on_ranks,
    plainly_trained,
    slow,
    stock_trainer,
    trainer_for,
    weights_of,
)


class Llama(m.Base):
    """Each batch has a new length."""

    def build(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 6}
        return LlamaForCausalLM(LlamaConfig(vocab_size=40, use_cache=False, **sizes))

    def loader(self):
        return DataLoader([m.labels(8 * n, 40).view(8, n) for n in (5, 6, 7, 9, 10)], batch_size=None)

    def loss(self, ids):
        return self.net(ids, labels=ids).loss


class Graphs:
    """A back end that counts the graphs that it gets, and their calls."""

    def __init__(self):
        torch.compiler.reset()
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        def run(*tensors):
            self.calls += 1
            return graph(*tensors)

        self.graphs += 1
        return run


def options_for(layout, **more):
    return {"fsdp": {"layer_classes": ["LlamaDecoderLayer"]}, "pipeline": {"microbatches": 2}}.get(layout, {}) | more


@on_ranks(2)
@each_layout
@pytest.mark.parametrize(
    "options",
    [
        {},
        *(
            pytest.param(o, marks=pytest.mark.slow)
            for o in ({"activation_checkpointing": True}, {"whole_batch": False})
        ),
    ],
    ids=["default", "recomputed", "shares"],
)
def test_equal_layers_compile_once_for_all_lengths(processes, layout, options):
    module, backend = Llama(), Graphs()
    trainer = trainer_for(layout, processes, options_for(layout, compile=True, **options), max_epochs=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        trainer.fit(module, module.loader())
    trainer.save_checkpoint("compiled.ckpt")
    assert_same_weights(read_weights("compiled.ckpt"), plainly_trained(Llama, 1).state_dict())
    assert backend.graphs == 2 and backend.calls >= 4 * 3  # For the first length, and for any.


@pytest.mark.slow
@on_ranks(2)
@each_layout
@pytest.mark.parametrize("form", ["network", *slow("in place", "layers"), "module"])
def test_what_the_user_has_compiled_stays_compiled(processes, layout, form):
    module, backend = Llama(), Graphs()
    if form == "network":
        module.net = torch.compile(module.net, backend=backend)
    for layer in {"in place": [module.net], "layers": module.net.model.layers}.get(form, ()):
        layer.compile(backend=backend)
    trainer = trainer_for(layout, processes, options_for(layout), max_epochs=1)
    trainer.fit(torch.compile(module, backend=backend) if form == "module" else module, module.loader())
    found = {name.replace("_orig_mod.", ""): value for name, value in weights_of(trainer).items()}
    assert_same_weights(found, plainly_trained(Llama, 1).state_dict())
    assert backend.graphs == 2 and backend.calls >= 4 * 3


@pytest.mark.slow
@on_ranks(2)
def test_inductor_under_fsdp_with_recomputation_and_bfloat16(processes):
    torch.compiler.reset()
    module, expected, settings = Llama(), Llama(), {"max_steps": 2, "precision": "bf16-mixed"}
    trainer = trainer_for(
        "fsdp", processes, options_for("fsdp", compile=True, activation_checkpointing=True), **settings
    )
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    trainer.fit(module, module.loader())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    stock_trainer(**settings).fit(expected, expected.loader())
    assert_same_weights(weights_of(trainer), expected.state_dict(), tolerance=2e-3)


@on_ranks(2)
@each_layout
def test_a_models_own_loss_in_bfloat16_is_that_of_the_whole_batch(processes, layout):
    module, expected, settings = Llama(), Llama(), {"max_steps": 1, "precision": "bf16-mixed"}
    (ours := trainer_for(layout, processes, options_for(layout), **settings)).fit(module, module.loader())
    (stock := stock_trainer(**settings)).fit(expected, expected.loader())
    assert float(ours.callback_metrics["train_step"]) == pytest.approx(
        float(stock.callback_metrics["train_step"]), 1e-4
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(m.Base):
    rows, block = 48, Block

    def build(self):
        return nn.Sequential(nn.Linear(6, 8), *(self.block() for _ in range(5)), nn.Linear(8, 3))


def fit_in_units(kind, processes, epochs=1, **options):
    module, trainer = kind(), trainer_for("fsdp", processes, {"layer_classes": ["Block"]}, max_epochs=epochs, **options)
    trainer.fit(module, module.loader())
    return trainer


@on_ranks(2)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_step_compares_one_unit_and_watches_no_layer(processes, precision):
    class Notes(L.Callback):
        def on_train_batch_start(self, *args):
            seen.append(Counter())

    def forward(self, x, forward=Block.forward):
        seen[-1]["modes"] += len(active_modes())
        return forward(self, x)

    def exchange(self, activity, payload=None, exchange=Group.all_gather_checked):
        seen[-1][activity] += self.size > 1
        return exchange(self, activity, payload)

    seen = [Counter()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Block, "forward", forward)
        patch.setattr(Group, "all_gather_checked", exchange)
        fit_in_units(Stack, processes, precision=precision, callbacks=[Notes()])
    assert (seen[-2]["modes"], seen[-2][FOR_UNIT]) == (0, 1) and seen[-2].total() <= 8, seen[-2]  # With the hook's own.


@on_ranks(2)
def test_a_write_that_begins_after_the_first_steps_reaches_the_shards(processes):
    class Decays(Block):
        def forward(self, x):
            if len(steps) > 3 and torch.is_grad_enabled():
                with torch.no_grad():
                    self.down.bias.mul_(0.5)
            return super().forward(x)

    class Counts(Stack):
        block = Decays

        def loss(self, batch):
            steps.append(None)
            return super().loss(batch)

    steps = []
    module, trainer = (
        Counts(),
        trainer_for("fsdp", processes, {"layer_classes": ["Block"], "whole_batch": False}, max_epochs=1),
    )
    trainer.fit(module, module.loader())
    steps.clear()
    assert_same_weights(weights_of(trainer), plainly_trained(Counts, 1).state_dict())


@on_ranks(2, 3)
@pytest.mark.parametrize("options", [{}, {"reshard_after_forward": False}, {"activation_checkpointing": True}])
@pytest.mark.parametrize("seed", range(3))
def test_ranks_may_leave_the_order_of_earlier_steps(processes, options, seed):
    class Routed(nn.ModuleList):
        """Each sample names the blocks that it passes. The second block is frozen."""

        def forward(self, x, routes):
            rows = []
            for row, route in zip(x, routes.tolist(), strict=True):
                for number in (number for number in route if number >= 0):
                    row = self[number](row)
                rows.append(row)
            return torch.stack(rows)

    class Routes(m.Base):
        def build(self):
            self.first, blocks = nn.Linear(6, 8), Routed(Block() for _ in range(4))
            blocks[1].requires_grad_(False)
            return blocks

        def loader(self):
            generator, batches = torch.Generator().manual_seed(seed), []
            for step in range(12):
                routes = torch.arange(4).repeat(processes, 1)
                if step % 3 == 2:
                    other = torch.randint(-2, 4, routes.shape, generator=generator)
                    routes = routes.where(torch.rand(routes.shape, generator=generator) < 0.6, other)
                batches.append((m.draw(processes, 6, seed=step), routes, m.labels(processes)))
            return DataLoader(batches, batch_size=None)

        def loss(self, batch):
            return F.cross_entropy(self.net(self.first(batch[0]), batch[1]), batch[2])

    module = Routes()
    trainer = trainer_for("fsdp", processes, {"layer_classes": ["Block"], "timeout": 20, **options}, max_epochs=1)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(Routes, 1).state_dict())


@on_ranks(2)
@pytest.mark.parametrize("device", ["pretend"])
def test_fsdp_waits_for_streams_no_more_than_a_hand_written_loop(processes, device):
    class Notes(L.Callback):
        def on_train_batch_start(self, *args):
            ours.append(len(waits))

    init_process_group(processes)
    waits, ours, theirs = [], [], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu.Stream, "wait_stream", lambda *args: waits.append(None))
        fit_in_units(Stack, processes, device=device, callbacks=[Notes()])
        plain = Stack().to(device)
        mesh = torch.distributed.init_device_mesh(device, (processes,))
        for unit in (*plain.net[1:-1], plain.net):
            fully_shard(unit, mesh=mesh)
        for batch in plain.loader():
            theirs.append(len(waits))
            plain.loss([tensor.to(device) for tensor in batch]).backward()
    (*_, own), (*_, by_hand) = ([b - a for a, b in pairwise(counts)] for counts in (ours, theirs))
    assert 0 < own <= by_hand
