"""Optimizers, schedules, clipping and manual optimization."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import grad_norm
from torch import nn

from tests.corpus.case import WIDTH, Case, Manual, Validated, batches, draw, expect, mlp, points


@expect(core=True)
class Plain(Validated):
    pass


@expect(core=True)
class ManualBackward(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


class PlainBackward(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad(set_to_none=False)
        super().training_step(batch, batch_idx).backward()
        self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 1.0))
        optimizer.step()


class ManualAccumulation(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 2)
        if batch_idx % 2:
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()


class ManualClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            loss = self.loss(batch)
            self.manual_backward(loss)
            self.log("train", loss)
            return loss

        self.optimizers().step(closure=closure)


@expect(core=True)
class TutorialGAN(Manual):
    """Lightning's GAN tutorial, with its noise in the data so that every layout has the same."""

    def __init__(self):
        super().__init__()
        self.critic = mlp(16, 1)

    def build(self):
        return mlp(8, 16)

    def train_dataloader(self):
        return batches(draw(37, 16), draw(37, 8, seed=2))

    def judge(self, samples, real):
        scores = self.critic(samples)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, real))

    def training_step(self, batch, batch_idx):
        (real, noise), (generator, critic) = batch, self.optimizers()
        self.toggle_optimizer(generator)
        self.update(generator, "g_loss", self.judge(self(noise), 1))
        self.untoggle_optimizer(generator)
        self.toggle_optimizer(critic)
        self.update(critic, "d_loss", (self.judge(real, 1) + self.judge(self(noise).detach(), 0)) / 2)
        self.untoggle_optimizer(critic)

    def update(self, optimizer, name, loss):
        self.log(name, loss, prog_bar=True)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.5) for part in (self.net, self.critic)]


class WassersteinGAN(TutorialGAN):
    """One generator pass serves both updates, and the critic's weights are clamped in between."""

    def training_step(self, batch, batch_idx):
        (real, noise), (generator, critic) = batch, self.optimizers()
        fake = self(noise)
        self.update(critic, "d_loss", self.critic(fake.detach()).mean() - self.critic(real).mean())
        for parameter in self.critic.parameters():
            parameter.data.clamp_(-0.05, 0.05)
        self.critic.requires_grad_(False)
        self.update(generator, "g_loss", -self.critic(fake).mean())
        self.critic.requires_grad_(True)


class SharpnessAware(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            norm = torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            steps = [p.grad * (0.05 / norm) for p in self.parameters()]
            for parameter, step in zip(self.parameters(), steps, strict=True):
                parameter.add_(step)
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        with torch.no_grad():
            for parameter, step in zip(self.parameters(), steps, strict=True):
                parameter.sub_(step)
        optimizer.step()
        optimizer.zero_grad()


class TwoLossesOneGraph(Manual):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.manual_backward(F.cross_entropy(logits, batch[1]), retain_graph=True)
        self.manual_backward(logits.square().mean())
        self.optimizers().step()
        self.optimizers().zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


class ClipsInHook(Case):
    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.clip_grad_norm_(self.parameters(), 0.5))


@expect(core=True)
class LogsGradientNorms(Case):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self.net, norm_type=2))


class Adafactor(Case):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


@expect(core=True)
class Adagrad(Case):
    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0.01, initial_accumulator_value=0.1)


class DecayGroups(Case):
    """timm's groups: no decay for biases, and a lower learning rate for earlier layers."""

    def configure_optimizers(self):
        groups = [
            {"params": [p], "weight_decay": 0.1 * (p.ndim > 1), "lr": 0.1 * 0.8 ** (4 - int(name.split(".")[1]))}
            for name, p in self.named_parameters()
        ]
        return torch.optim.SGD(groups, momentum=0.9, nesterov=True)


class OneCycle(Case):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_callbacks(self):
        return L.pytorch.callbacks.LearningRateMonitor()


class WarmUpInOptimizerStep(Case):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * min(1.0, (self.trainer.global_step + 1) / 4)


class Plateau(Validated):
    trainer_options = {"max_epochs": 3}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}


class ParametersListedEarly(Case):
    def __init__(self):
        super().__init__()
        self.trained = list(self.net[2:].parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.trained, 0.1)


@expect(core=True)
class Accumulates(Case):
    trainer_options = {"accumulate_grad_batches": 2}


class AccumulationSchedule(Case):
    def configure_callbacks(self):
        return L.pytorch.callbacks.GradientAccumulationScheduler({0: 2, 1: 1})


@expect(core=True)
class Unfreezes(Case):
    class Thaw(L.pytorch.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[:3])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[:3], optimizer, initial_denom_lr=1)

    def configure_callbacks(self):
        return self.Thaw()


class FreezesInStep(Case):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.net[:3].requires_grad_(self.global_step not in (1, 2))
        return loss


class UnusedHead(Case):
    """A layer without a gradient must not decay."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, weight_decay=0.1)


class AlternatingHeads(UnusedHead):
    def loss(self, batch):
        if self.global_step % 2:
            return self.spare(self.net[:4](batch[0])).square().mean()
        return super().loss(batch)


class SparseEmbedding(Case):
    def build(self):
        return nn.Sequential(nn.Embedding(50, 16, sparse=True), *mlp())

    def train_dataloader(self):
        return batches(torch.arange(37) * 7 % 20, points()[1])


@expect(refused={"fsdp": "which SparseAdam needs"})
class SparseAdam(SparseEmbedding):
    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.net[0].parameters(), 0.01, eps=1e-3)


@expect(shares="")
class SkipsBatch(Case):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 1 else loss


class FindsLearningRate(Case):
    lr = 0.1

    def run(self, trainer):
        L.pytorch.tuner.Tuner(trainer).lr_find(self, num_training=2, update_attr=False)
        trainer.fit(self)


class ZeroesThroughModule(Manual):
    """As the DCGAN tutorial, and with the parameters listed before the backward pass."""

    def training_step(self, batch, batch_idx):
        parameters = list(self.net.parameters())
        self.net.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(parameters, 1.0)
        self.log("size", sum(p.detach().norm() for p in parameters))
        self.optimizers().step()


class OverridesZeroGrad(Case):
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        self.zero_grad()


class BackwardToInputs(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch), inputs=list(self.net[2:].parameters()))
        self.optimizers().step()


class CombinesGradients(Manual):
    def training_step(self, batch, batch_idx):
        kept = []
        for loss in (self.loss, lambda batch: self(batch[0]).square().mean()):
            self.optimizers().zero_grad()
            self.manual_backward(loss(batch))
            kept.append([p.grad for p in self.parameters()])
        for parameter, first, second in zip(self.parameters(), *kept, strict=True):
            parameter.grad = first + 0.5 * second
        self.optimizers().step()


@expect(refused={"fsdp pipeline": "Call backward instead"}, shares="")
class AssignsOwnGradients(Manual):
    def training_step(self, batch, batch_idx):
        parameters = list(self.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self.loss(batch), parameters), strict=True):
            parameter.grad = gradient
        self.optimizers().step()


class AddsGroupInStep(Case):
    def training_step(self, batch, batch_idx):
        if self.global_step == 2:
            self.optimizers().add_param_group({"params": list(self.net[:3].parameters())})
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[4].parameters(), 0.1)


class SparseLookup(SparseEmbedding):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(draw(50, 16))

        def forward(self, indices):
            return F.embedding(indices, self.table, sparse=True)

    def build(self):
        return nn.Sequential(self.Lookup(), *mlp())


class ReplacesHead(Case):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[4] = nn.Linear(WIDTH, 4)
            self.net[4].load_state_dict({"weight": draw(4, WIDTH) / 20, "bias": torch.zeros(4)})
            self.optimizers().add_param_group({"params": list(self.net[4].parameters())})
