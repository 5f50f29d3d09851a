"""Losses that are, or are not, a mean over samples."""

import torch
import torch.nn.functional as F

from tests.corpus.case import Case, batches, draw, expect, mlp, points


class IgnoredLabels(Case):
    def train_dataloader(self):
        x, y = points()
        return batches(x, y.masked_fill(torch.arange(37) % 16 % 5 == 1, -100))


class ClassWeights(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.tensor([1.0, 2, 3, 9]))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], weight=self.weights)


@expect(core=True)
class StatedClassWeights(ClassWeights):
    def batch_weight(self, batch):
        return self.weights[batch[1]].sum()


@expect(core=True)
class ShareWithoutWeight(Case):
    """The second half of the first batch has no label, so its loss is 0 / 0."""

    def train_dataloader(self):
        return batches(*points(), (torch.arange(37) // 8 != 1).float())

    def batch_weight(self, batch):
        return batch[2].sum()

    def loss(self, batch):
        return (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * batch[2]).sum() / batch[2].sum()


class AccumulatedShareWithoutWeight(ShareWithoutWeight):
    trainer_options = {"accumulate_grad_batches": 2}


class _ConstantForShare(Case):
    constant = staticmethod(lambda: torch.zeros((), requires_grad=True))

    def train_dataloader(self):
        return batches(*points(), torch.arange(37) // 8 != 3)

    def training_step(self, batch, batch_idx):
        x, y, labelled = batch
        logits = self(x)
        return F.cross_entropy(logits[labelled], y[labelled]) if labelled.any() else self.constant()


@expect(shares="pipeline")
class ConstantForShare(_ConstantForShare):
    pass


class StatedConstantForShare(_ConstantForShare):
    constant = staticmethod(lambda: torch.tensor(0.0))

    def batch_weight(self, batch):
        return batch[2].sum()


@expect(shares="pipeline")
class NoneForShare(StatedConstantForShare):
    constant = staticmethod(lambda: None)


@expect(shares="")
class SummedLoss(Case):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], reduction="sum") / 16


@expect(shares="")
class BatchDice(Case):
    """As MONAI's DiceLoss with batch=True."""

    def loss(self, batch):
        found, true = self(batch[0]).softmax(1), F.one_hot(batch[1], 4)
        return (1 - 2 * (found * true).sum(0) / (found + true).sum(0)).mean()


class SampleDiceAndFocal(Case):
    def loss(self, batch):
        found, true = self(batch[0]).softmax(1), F.one_hot(batch[1], 4)
        right = (found * true).sum(1)
        return (1 - 2 * right / (found + true).sum(1)).mean() - ((1 - right) ** 2 * right.log()).mean()


@expect(shares="")
class Mixup(Case):
    """As timm's, which mixes a batch with its reverse."""

    def loss(self, batch):
        x, y = batch[0], F.one_hot(batch[1], 4).float()
        return F.cross_entropy(self(0.7 * x + 0.3 * x.flip(0)), 0.7 * y + 0.3 * y.flip(0))


class GatheredContrastive(Case):
    def train_dataloader(self):
        return batches(*points(32))

    def loss(self, batch):
        z = self.all_gather(self(batch[0]), sync_grads=True).reshape(-1, 4)
        return F.cross_entropy(z @ z.T, torch.arange(len(z)))


class Triplets(Case):
    def train_dataloader(self):
        return batches(*(draw(37, 16, seed=seed) for seed in range(3)))

    def loss(self, batch):
        return F.triplet_margin_loss(*map(self, batch))


@expect(core=True)
class VariationalAutoencoder(Case):
    def __init__(self):
        super().__init__()
        self.decoder = mlp(2, 16)

    def train_dataloader(self):
        return batches(points()[0], draw(37, 2, seed=3))

    def loss(self, batch):
        mean, log_variance = self(batch[0]).chunk(2, dim=1)
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        self.log("divergence", divergence)
        return F.mse_loss(self.decoder(mean + batch[1] * (log_variance / 2).exp()), batch[0]) + self.beta * divergence

    def on_train_epoch_start(self):
        self.beta = 0.1 * (self.current_epoch + 1)


class GradientPenalty(Case):
    def loss(self, batch):
        x = batch[0].requires_grad_()
        logits = self(x)
        [gradient] = torch.autograd.grad(logits.sum(), x, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + gradient.square().sum(1).mean()


class LateTerm(Case):
    def loss(self, batch):
        hidden = self.net[0](batch[0])
        loss = F.cross_entropy(self.net[4](self.net[2](hidden).tanh()), batch[1])
        return loss + hidden.square().mean() if self.current_epoch else loss

    strategy_options = {"pipeline": {"split_at": ["net.4"]}}


class CountsSteps(Case):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def loss(self, batch):
        self.steps += 1
        return super().loss(batch) * min(1, self.steps / 10)


@expect(shares="")
class RootMeanSquareLoss(Case):
    def loss(self, batch):
        return F.mse_loss(self(batch[0]), 3 * batch[0][:, :4] ** 3).sqrt()


@expect(shares="")
class Contrastive(Case):
    def loss(self, batch):
        z = F.normalize(self(batch[0]), dim=1)
        return F.cross_entropy(z @ z.T, torch.arange(len(z)))


class LogsLossWithItsTargets(IgnoredLabels):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train", loss, on_epoch=True, batch_size=int((batch[1] != -100).sum()))
        return loss


class IgnoresLabelsOfALaterBatch(Case):
    def train_dataloader(self):
        x, y = points()
        return batches(x, y.masked_fill((torch.arange(37) > 16) & (torch.arange(37) < 27), -100))


@expect(shares="pipeline")
class CrossEntropyOfEachSample(Case):
    """Each sample counts alike, however many targets it has."""

    def train_dataloader(self):
        x, y = points(32)
        return batches(x, torch.stack([y, y.masked_fill(torch.arange(32) % 16 < 7, -100)], 1))

    def loss(self, batch):
        losses = [F.cross_entropy(torch.stack([z, 2 * z]), y) for z, y in zip(self(batch[0]), batch[1], strict=True)]
        return torch.stack(losses).mean()


class GathersUnevenShares(GatheredContrastive):
    def train_dataloader(self):
        return batches(*points(21))
