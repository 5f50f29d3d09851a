"""Steps whose first batch, or whose values alone, do not show all that they do."""

import itertools
from typing import ClassVar

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from tests.corpus.case import Case, Manual, Validated, batches, expect, mlp, points

LOSS = "the loss.* depends? on how the batch is divided"


def padded(rows=37, seed=1):
    x, y = points(rows, seed)
    place = torch.arange(rows) % 16
    return x, y.masked_fill((place >= 1) & (place < 7), -100)


def squared_error(module, batch):
    return F.mse_loss(module(batch[0]), batch[0][:, :4])


@expect(shares="pipeline")
class FeatureMatchingComesSecond(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        for loss in (self.loss, lambda batch: self(batch[0]).mean(0).square().sum()):
            optimizer.zero_grad()
            self.manual_backward(loss(batch))
            optimizer.step()


class PaddedLossComesSecond(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        for loss in (lambda batch: squared_error(self, batch), self.loss):
            optimizer.zero_grad()
            self.manual_backward(loss(batch))
            optimizer.step()

    def train_dataloader(self):
        return batches(*padded())


class PaddedLossFromSecondEpoch(Case):
    def loss(self, batch):
        return super().loss(batch) if self.current_epoch else squared_error(self, batch)

    def train_dataloader(self):
        return batches(*padded())


class SkipsSanityCheck(Validated):
    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking:
            self.log("val", self.loss(batch))

    def val_dataloader(self):
        return batches(*padded(32, 2))


@expect(shares="")
class TermThatWarmsUp(Case):
    def training_step(self, batch, batch_idx):
        error = squared_error(self, batch)
        return error + min(1, self.global_step / 3) * error.sqrt()


@expect(shares="")
class LogsRootAtEverySecondStep(Case):
    def loss(self, batch):
        error = squared_error(self, batch)
        if self.global_step % 2:
            self.log("root", error.sqrt())
        return error


@expect(shares="pipeline")
class ScheduleFromIterator(Case):
    def __init__(self):
        super().__init__()
        self.beta = itertools.chain([0.0] * 4, itertools.repeat(1.0))

    def loss(self, batch):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + next(self.beta) * logits.square().mean()


@expect(shares="")
class WritesToLogger(Case):
    def training_step(self, batch, batch_idx):
        loss = squared_error(self, batch)
        self.logger.log_metrics({"own": loss.item()}, self.global_step)
        return loss


@expect(shares="pipeline")
class SummedLossBesideGathering(Case):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("accuracy", self.all_gather((logits.argmax(1) == batch[1]).float()).mean())
        return F.mse_loss(logits, batch[0][:, :4], reduction="sum") / 100


@expect(shares="pipeline")
class ConcatenatesOntoNone(Validated):
    predictions = None

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.predictions = logits if self.predictions is None else torch.cat([self.predictions, logits])

    def on_validation_epoch_end(self):
        self.log("spread", self.predictions.std())
        self.predictions = None


@expect(shares="pipeline")
class CentreBeginsAsNone(Case):
    centre = None

    def loss(self, batch):
        logits = self(batch[0])
        mean, before = logits.detach().mean(0), self.centre
        self.centre = mean if before is None else (before + mean) / 2
        return F.cross_entropy(logits if before is None else logits - before, batch[1])


@expect(shares="")
class WorstBatch(Validated):
    def __init__(self):
        super().__init__()
        self.worst = torchmetrics.MaxMetric()

    def validation_step(self, batch, batch_idx):
        self.worst.update(squared_error(self, batch))
        self.log("worst", self.worst)


@expect(shares="")
class LossOverItself(Case):
    def training_step(self, batch, batch_idx):
        error = squared_error(self, batch)
        return error / error.detach()


class NormAfterEachBackward(Case):
    trainer_options: ClassVar = {"accumulate_grad_batches": 2}

    def on_after_backward(self):
        norm = torch.stack([parameter.grad.norm() for parameter in self.parameters()]).norm()
        self.log("norm", norm, on_step=False, on_epoch=True)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@expect(shares="")
class CouplingBehindZeroHead(Case):
    def build(self):
        net = mlp().insert(1, Centred())
        nn.init.zeros_(net[-1].weight)
        return net


class GroupAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, groups):
        values = self.body(x)
        return values + (groups[:, None] == groups).float() @ values


@expect(shares="")
class FirstSamplesShareNoGroup(Case):
    def build(self):
        return GroupAttention()

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0], batch[2]), batch[1])

    def train_dataloader(self):
        return batches(*points(), torch.arange(37) % 6)


class Penalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, penalties):
        penalties.append(self.body[0].weight.square().sum() / 20)
        return self.body(x)


class NetworkFillsItsArgument(Case):
    def build(self):
        return Penalising()

    def loss(self, batch):
        penalties = []
        return F.cross_entropy(self.net(batch[0], penalties), batch[1]) + sum(penalties)


class SecondCallForFlaggedSamples(Validated):
    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))
        if batch[2].any():
            self.log("flagged", self(batch[0][batch[2]].flip(1)).mean())

    def val_dataloader(self):
        return batches(*points(32, 2), torch.arange(32) % 16 == 2)


class RecalibratesInBatchHook(Case):
    trainer_options: ClassVar = {"sync_batchnorm": True}

    def build(self):
        return mlp().insert(1, nn.BatchNorm1d(320))

    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.no_grad():
            self(2 * batch[0])


@expect(refused={"fsdp pipeline": "torch.func"})
class JacobianPenalty(Case):
    def loss(self, batch):
        return super().loss(batch) + torch.func.vmap(torch.func.jacrev(self.net))(batch[0]).square().mean()


@expect(refused={"pipeline": "different values of net.0.weight_orig"})
class Pruned(Case):
    def configure_callbacks(self):
        return [L.pytorch.callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)]


class AveragedByLightning(Case):
    trainer_options: ClassVar = {"max_epochs": 3}

    def configure_callbacks(self):
        return [L.pytorch.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)]
