"""A pipeline adds the gradients of large weights in place, with the result of autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from lightning_app.parallel.pipeline.accumulation import AddingInPlace, large_weights
from tests.strategies import modules as m
from tests.strategies.harness import assert_same_weights, on_ranks, plainly_trained, trainer_for, weights_of

WIDTH = 512


class Wide(m.Base):
    """A tied table with a padding row, and an activation that works in place."""

    lr = 0.05

    def build(self):
        table, head = nn.Embedding(WIDTH, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH, bias=False)
        table.weight = head.weight
        return nn.Sequential(table, nn.Linear(WIDTH, WIDTH), nn.SiLU(inplace=True), nn.Linear(WIDTH, WIDTH), head)

    def dataset(self):
        tokens = m.labels(self.rows * 5, classes=7).view(self.rows, 5)
        return TensorDataset(tokens, tokens.flip(1))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())


class Hooked(Wide):
    def build(self):
        net = super().build()
        net[3].weight.register_hook(lambda gradient: 3 * gradient)
        return net


class Recomputed(Wide):
    class Layer(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def build(self):
        net = super().build()
        net[3] = self.Layer(WIDTH, WIDTH)
        return net


class LooksAtAGradientLater(Wide):
    def loss(self, batch):
        hidden = self.net[3](self.net[2](self.net[1](self.net[0](batch[0]))))
        loss = F.cross_entropy(self.net[4](hidden).flatten(0, 1), batch[1].flatten())
        if self.global_step == 1 and loss.requires_grad:
            torch.autograd.grad(loss, hidden, retain_graph=True)
        return loss


def test_no_second_gradient_is_made():
    layer = nn.Linear(WIDTH, WIDTH)
    with AddingInPlace(large_weights(layer.parameters())):
        output = layer(torch.ones(2, WIDTH))
    arrived = []
    node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    node.register_prehook(arrived.extend)
    torch.autograd.grad(output.sum(), layer.bias, retain_graph=True)
    assert layer.weight.grad is None
    output.sum().backward()
    assert arrived == [None]
    assert layer.weight.grad.equal(torch.full((WIDTH, WIDTH), 2.0))


@on_ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("module_class", [Wide, Hooked, Recomputed])
def test_large_weights_train_as_in_one_process(processes, module_class, accumulate):
    module, options = module_class(), {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    trainer = trainer_for("pipeline", processes, {"split_at": ["net.3"]}, **options)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(module_class, 2, accumulate=accumulate).state_dict())


@on_ranks(2)
def test_a_later_steps_own_backward_pass_adds_nothing(processes):
    module, trainer = LooksAtAGradientLater(), trainer_for("pipeline", processes, {"split_at": ["net.3"]}, max_epochs=2)
    trainer.fit(module, module.loader())
    assert_same_weights(weights_of(trainer), plainly_trained(Wide, 2).state_dict())
