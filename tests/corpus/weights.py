"""Code that reads or writes weights outside their layers, in steps, in hooks and after the run."""

import contextlib
import copy
import io
import pickle

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.case import WIDTH, Case, Validated, batches, expect, mlp, points


class _Student(Case):
    def __init__(self):
        super().__init__()
        self.teacher = mlp().requires_grad_(False)

    def pairs(self):
        return zip(self.teacher.parameters(), self.net.parameters(), strict=True)

    def loss(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0])
        logits = self.net(batch[0])
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, target)


@expect(core=True)
class MomentumTeacher(_Student):
    def training_step(self, batch, batch_idx):
        for teacher, student in self.pairs():
            teacher.data = teacher.data * 0.5 + student.data * 0.5
        return super().training_step(batch, batch_idx)


class TeacherInZeroGradHook(_Student):
    def on_before_zero_grad(self, optimizer):
        for teacher, student in self.pairs():
            teacher.data.mul_(0.9).add_(student.data, alpha=0.1)


class TeacherByForeach(_Student):
    """As timm's ModelEmaV3."""

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        torch._foreach_lerp_(list(self.teacher.parameters()), list(self.net.parameters()), 0.25)


class TargetNetwork(_Student):
    """As Lightning's DQN tutorial."""

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step % 2:
            self.teacher.load_state_dict(self.net.state_dict())


@expect(core=True)
class ClampsInStep(Case):
    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.1, 0.1)
            self.net[2].weight[:5] = 0
        return super().training_step(batch, batch_idx)


class NormalisesPrototypes(Case):
    """As SwAV."""

    def on_train_batch_start(self, batch, batch_idx):
        self.net[2].weight.data = F.normalize(self.net[2].weight.data.clone(), dim=1)


class GradientNoise(Case):
    def on_after_backward(self):
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad += 0.01 * torch.sign(parameter.detach() + 1)


@expect(core=True)
class LearnedTemperature(Case):
    """As CLIP."""

    def __init__(self):
        super().__init__()
        self.logit_scale = nn.Parameter(torch.tensor(0.5))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]) * self.logit_scale.exp(), batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.logit_scale.data.clamp_(0, 0.52)


@expect(core=True)
class RecomputedScalar(Case):
    strategy_options = {"fsdp": {"activation_checkpointing": True, "cpu_offload": True}}

    class Gated(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, WIDTH)
            self.gate = nn.Parameter(torch.tensor(0.3))

        def forward(self, x):
            return x + self.gate * super().forward(x).tanh()

    def build(self):
        return nn.Sequential(nn.Linear(16, WIDTH), self.Gated(), nn.Linear(WIDTH, 4))


@expect(core=True)
class OffloadedPenalty(Case):
    strategy_options = {"fsdp": {"cpu_offload": True}}

    def loss(self, batch):
        return super().loss(batch) + 1e-3 * sum(p.square().sum() for p in self.parameters())


@expect(shares="pipeline")
class MaxNormEmbedding(Case):
    def build(self):
        return nn.Sequential(nn.Embedding(37, 16, max_norm=1.0), *mlp())

    def train_dataloader(self):
        return batches(torch.arange(37), points()[1])


class SpectralNorm(Case):
    def build(self):
        net = mlp()
        nn.utils.parametrizations.spectral_norm(net[2])
        return net


class WeightNorm(Case):
    def build(self):
        net = mlp()
        nn.utils.parametrizations.weight_norm(net[2])
        return net


class WeightNormWithFrozenGain(Case):
    def build(self):
        net = mlp()
        nn.utils.weight_norm(net[4]).weight_g.requires_grad = False
        return net


class WeightAveraging(Validated):
    def configure_callbacks(self):
        return L.pytorch.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))


@expect(core=True)
class SamplesInHook(Case):
    def on_train_epoch_end(self):
        self.log("sample", self(torch.ones(2, 16, device=self.device)).mean())
        self.log("hidden", self.net[:3](torch.ones(2, 16, device=self.device)).mean())


@expect(refused={"fsdp pipeline": "whole_model"})
class SamplesOnFirstRank(Case):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self(torch.ones(2, 16))
        self.trainer.strategy.barrier()


@expect(shares="")
class KeepsBestWeights(Case):
    def build(self):
        return mlp().insert(1, nn.BatchNorm1d(320, eps=0.1))

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.best = copy.deepcopy(self.net.state_dict())

    def run(self, trainer):
        trainer.fit(self)
        return dict(self.best)


@expect(core=True)
class UsedAfterFit(Case):
    def run(self, trainer):
        held = self.net[2].weight
        trainer.fit(self)
        file = io.BytesIO()
        torch.save(self.state_dict(), file)
        fresh = UsedAfterFit()
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        copies = (fresh, copy.deepcopy(self), pickle.loads(pickle.dumps(self)), self, self.net)
        return held.detach(), [module(torch.ones(1, 16)).detach() for module in copies]


class CalledOnFirstRankAfterFit(Case):
    def run(self, trainer):
        trainer.fit(self)
        return trainer.strategy.broadcast(self(torch.ones(1, 16)).detach() if trainer.is_global_zero else None)


class InitialisesAtFitStart(Case):
    def on_fit_start(self):
        nn.init.constant_(self.net[2].bias, 0.1)
        nn.init.eye_(self.net[2].weight)


@expect(refused={"ddp fsdp pipeline": "on the meta device"})
class OnMetaDevice(Case):
    def run(self, trainer):
        if trainer.world_size > 1:
            self.to("meta")
        trainer.fit(self)


class SwapsInAverageToValidate(Validated):
    def on_validation_start(self):
        self.backup = [p.data for p in self.parameters()]
        for parameter in self.parameters():
            parameter.data = parameter.data * 0.5

    def on_validation_end(self):
        for parameter, old in zip(self.parameters(), self.backup, strict=True):
            parameter.data = old


class MasksGradients(Case):
    def __init__(self):
        super().__init__()
        self.net[0].weight.register_hook(lambda gradient: gradient * (torch.arange(16) % 2))

    def on_train_start(self):
        self.handle = self.net[2].weight.register_hook(lambda gradient: gradient * (torch.arange(WIDTH) % 2))

    def on_train_epoch_end(self):
        self.handle.remove()


class CopiesWholeModelOnFirstRank(Case):
    def on_train_epoch_end(self):
        with getattr(self.trainer.strategy, "whole_model", contextlib.nullcontext)():
            if self.trainer.is_global_zero:
                self.copied = {name: value.clone() for name, value in self.state_dict().items()}
                self.net[0].weight.data.mul_(0.5)
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)

    def run(self, trainer):
        trainer.fit(self)
        return trainer.strategy.broadcast(getattr(self, "copied", None))


class SavesInitialWeightsOnFirstRank(Case):
    def on_fit_start(self):
        if self.trainer.is_global_zero and not hasattr(self.net[0].weight, "to_local"):
            torch.save(self.state_dict(), io.BytesIO())
