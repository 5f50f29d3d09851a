"""What libraries do with weights, optimizers and the Trainer."""

import copy
from abc import ABC
from typing import ClassVar, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.corpus.case import WIDTH, Case, Manual, Validated, expect, mlp
from tests.corpus.optimizers import (
    ClipsLate,
    LooksAhead,
    LowRank,
    Perturbs,
    ScalesMatrices,
    SumsGradients,
    TrustRatio,
    WithHelpers,
)


class AbstractFirst(ABC, nn.Linear):
    pass


class GenericFirst(Generic[TypeVar("T")], nn.Linear):
    pass


class UnitsWithAnotherFirstBase(Case):
    def build(self):
        return nn.Sequential(nn.Linear(16, WIDTH), AbstractFirst(WIDTH, WIDTH), GenericFirst(WIDTH, WIDTH), mlp(WIDTH))


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.weight.multiplier


class TagsOnWeights(Case):
    def build(self):
        net = mlp()
        net[2] = Scaled(WIDTH, WIDTH)
        net[2].weight.rate, net[2].weight.multiplier = 0.001, 0.5
        return net

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [p], "lr": getattr(p, "rate", 0.1)} for p in self.parameters()])


class WeightInARecomputedFunction(Case):
    is_reentrant = False

    def forward(self, x):
        def middle(hidden):
            return F.linear(hidden, self.net[2].weight).tanh()

        return self.net[4](checkpoint(middle, self.net[0](x), use_reentrant=self.is_reentrant))


class WeightInAReentrantFunction(WeightInARecomputedFunction):
    is_reentrant = True


class Plus(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, weight):
        return weight + self.change


class Adapted(nn.Module):
    """It parametrizes a frozen layer for the time of each call, as adapters for a mixture's experts do."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 4, bias=False), nn.Linear(4, WIDTH, bias=False)

    def forward(self, x):
        parametrize.register_parametrization(self.base, "weight", Plus(self.up.weight @ self.down.weight))
        self.base.parametrizations.weight.original.requires_grad_(False)
        try:
            with parametrize.cached():
                return self.base(x)
        finally:
            parametrize.remove_parametrizations(self.base, "weight", leave_parametrized=False)


class ParametrizedDuringEachCall(Validated):
    strategy_options: ClassVar = {"pipeline": {"balance": "time"}}

    def build(self):
        return nn.Sequential(nn.Linear(16, WIDTH), Adapted(), nn.Tanh(), Adapted(), nn.Linear(WIDTH, 4))


@expect(refused={"pipeline": "different paths"})
class CachedParametrizations(Case):
    def build(self):
        net = mlp()
        nn.utils.parametrizations.weight_norm(net[2])
        return net

    def loss(self, batch):
        with parametrize.cached():
            return super().loss(batch) + self(-batch[0]).square().mean()


class Clamped(nn.Linear):
    def train(self, mode=True):
        self.weight.data.clamp_(-0.05, 0.05)
        return super().train(mode)


class EvalWritesWeights(Validated):
    def build(self):
        return nn.Sequential(Clamped(16, WIDTH), nn.Tanh(), Clamped(WIDTH, WIDTH), nn.Tanh(), Clamped(WIDTH, 4))


class AverageMadeInAHook(Validated):
    trainer_options: ClassVar = {"num_sanity_val_steps": 1}

    def on_fit_start(self):
        self.shadow = copy.deepcopy(self.net).requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, *args):
        for average, weight in zip(self.shadow.parameters(), self.net.parameters(), strict=True):
            average.lerp_(weight, 0.5)

    def validation_step(self, batch, batch_idx):
        self.log("val", F.cross_entropy(self.shadow(batch[0]), batch[1]))


@expect(refused={"fsdp": "post-accumulate-grad hook"}, shares="")
class StepsInTheBackwardPass(Case):
    def __init__(self):
        super().__init__()
        optimizers = {p: torch.optim.SGD([p], 0.1, momentum=0.9) for p in self.parameters()}
        for parameter in self.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())


class LooksAtTheTrainersLoaders(Validated):
    def on_validation_start(self):
        assert type(self.trainer.val_dataloaders) is DataLoader

    def on_train_epoch_end(self):
        assert type(self.trainer.train_dataloader) is DataLoader
        self.log("samples", float(sum(len(x) for x, _ in self.trainer.train_dataloader)))


@expect(core=True)
class OptimizerSumsAllGradients(Case):
    def configure_optimizers(self):
        return SumsGradients(self.parameters())


class OptimizerClipsLargeGradientsOnly(Case):
    def configure_optimizers(self):
        optimizer = ClipsLate(self.parameters())
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 1))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


@expect(core=True)
class OptimizerNeedsWholeWeights(Case):
    def configure_optimizers(self):
        return LowRank(self.parameters())


class OptimizerKeepsTablesOfWeights(Manual):
    def configure_optimizers(self):
        return TrustRatio(self.parameters())

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()  # It clears the gradients itself.


class OptimizerWrapsAnother(Case):
    def configure_optimizers(self):
        return LooksAhead(SumsGradients(self.parameters()))


@expect(shares="")
class OptimizerCallsTheClosureTwice(Case):
    def configure_optimizers(self):
        return Perturbs(self.parameters())


class CopiesAfterListingTheWeights(Case):
    def configure_optimizers(self):
        self.weights, optimizer = list(self.net.parameters()), super().configure_optimizers()
        self.start = [copy.deepcopy(self.net)]
        return optimizer

    def on_train_batch_end(self, *args):
        self.log("moved", (self.weights[2] - self.start[0][2].weight).norm())


class OptimizerHasHooksAndHelpers(Case):
    def configure_optimizers(self):
        optimizer = WithHelpers(self.parameters())
        optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.1, 0.1) for p in self.parameters()] and None)
        return optimizer


class OptimizerCouplesOnlyMatrices(Case):
    def configure_optimizers(self):
        return ScalesMatrices(self.parameters())


class ReadsTheModel(torch.optim.SGD):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.model = model

    def step(self, closure):
        closure()
        total = sum(p.grad.norm() for p in self.model.parameters())
        for parameter in self.model.parameters():
            parameter.data.sub_(parameter.grad / total)


@expect(refused={"fsdp pipeline": "ReadsTheModel reaches into the model"})
class OptimizerReadsTheModel(Case):
    def configure_optimizers(self):
        return ReadsTheModel(self)


@expect(shares="")
class DropsLayers(Case):
    """The calls of the blocks must not move the generator that chooses them."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = nn.ModuleList(mlp(16, 16) for _ in range(3)), nn.Linear(16, 4)

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x) if torch.rand(()) > 0.3 else x
            return self.head(x)

    def build(self):
        return self.Net()

    def loss(self, batch):
        torch.manual_seed(self.global_step)
        return super().loss(batch) * (1 + torch.rand(()))


@expect(shares="")
class LayerDropOfTransformers(Case):
    """transformers runs every layer of a model that it takes to be sharded. Few draws show a rate this low."""

    def build(self):
        from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2Config, Wav2Vec2Encoder

        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
        rates = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout"], 0.0)
        return Wav2Vec2Encoder(Wav2Vec2Config(**sizes, **rates, layerdrop=0.04, num_conv_pos_embeddings=3))

    def loss(self, batch):
        torch.manual_seed(self.global_step + 34)  # Two of the later steps drop a layer.
        return F.cross_entropy(self.net(batch[0][:, None].repeat(1, 2, 1))[0].mean(1), batch[1])
