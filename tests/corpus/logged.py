"""``self.log``, torchmetrics, and outputs that a module keeps."""

import lightning as L
import torch
import torch.nn.functional as F
from torchmetrics import MaxMetric, MeanMetric, Metric, MetricCollection
from torchmetrics import classification as metrics

from tests.corpus.case import Case, Evaluated, Validated, batches, expect, points


@expect(core=True)
class LogsOnFirstRank(Case):
    def training_step(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.log("lr", self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch, batch_idx)


@expect(shares="ddp fsdp")
class LogsOnFirstRankLast(Case):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if self.trainer.is_global_zero:
            self.log("lr", self.optimizers().param_groups[0]["lr"], on_epoch=True, sync_dist=True)
        return loss


@expect(core=True)
class LogsEachGroup(Evaluated):
    def val_dataloader(self):
        return batches(*points(), torch.arange(37) // 7)

    def validation_step(self, batch, batch_idx):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        for group in batch[2].unique().tolist():
            own = losses[batch[2] == group]
            self.log(f"id_{group}", float(group))
            self.log(f"loss_{group}", own.mean(), batch_size=len(own))


class LogsGroupsInCallback(LogsEachGroup):
    class PerGroup(L.Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            for group in batch[2].unique().tolist():
                self.log(f"count_{group}", (batch[2] == group).sum().float(), reduce_fx="sum", sync_dist=True)

    def configure_callbacks(self):
        return self.PerGroup()


@expect(shares="pipeline")
class LogsSeenGroupsAtEpochEnd(LogsEachGroup):
    def on_validation_start(self):
        self.groups = []

    def val_dataloader(self):
        return batches(*points(16), torch.arange(16) // 4)

    def validation_step(self, batch, batch_idx):
        self(batch[0])
        self.groups.extend(batch[2].tolist())

    def on_validation_epoch_end(self):
        for group in set(self.groups):
            self.log(f"group_{group}", float(group), sync_dist=True)


class LogsInOrderOfData(Case):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        values = {"loss": loss, "inputs": batch[0].mean(), "step": float(self.global_step)}
        self.log_dict(dict(sorted(values.items(), reverse=bool(batch[1][0] % 2))), on_epoch=True)
        return loss


class EveryReduction(Evaluated):
    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("largest", logits.max(), reduce_fx=torch.max)
        self.log("smallest", logits.min(), reduce_fx="min")
        self.log("correct", (logits.argmax(1) == batch[1]).sum().float(), reduce_fx="sum", on_step=True, on_epoch=True)
        self.log("double", logits.double().mean())


class ManyNames(Evaluated):
    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log_dict({f"validation/logit_{i % 4}/power_{i}": (logits[:, i % 4] ** i).mean() for i in range(200)})


class ReadsWhatItLogged(Validated):
    best = 9.0

    def on_validation_epoch_end(self):
        self.log("score", self.trainer.callback_metrics.get("val", 0) + 1, sync_dist=True)
        self.best = min(self.best, float(self.trainer.callback_metrics.get("score", 9)))
        self.log("best", self.best, sync_dist=True)


class ReadsMetricsOnFirstRank(Case):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.seen = self.trainer.callback_metrics["train_epoch"].item()


class TwoValidationSets(Evaluated):
    def val_dataloader(self):
        return [batches(*points(17, seed=2)), batches(*points(9, seed=3), size=4)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val", self.loss(batch))


@expect(core=True)
class HydraTemplate(Validated):
    """Its accuracies. ``HydraTemplateLoss`` has its way of logging a loss."""

    def __init__(self):
        super().__init__()
        self.train_acc, self.val_acc = (metrics.MulticlassAccuracy(4, average="micro") for _ in range(2))
        self.val_acc_best = MaxMetric()

    def on_train_start(self):
        self.val_acc.reset()
        self.val_acc_best.reset()

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.train_acc(logits.argmax(1), batch[1])
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True, prog_bar=True)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        self.val_acc(self(batch[0]).argmax(1), batch[1])
        self.log("val/acc", self.val_acc, on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)


@expect(shares="")
class HydraTemplateLoss(Evaluated):
    def __init__(self):
        super().__init__()
        self.val_loss = MeanMetric()

    def validation_step(self, batch, batch_idx):
        self.val_loss(self.loss(batch))
        self.log("val/loss", self.val_loss)


class Collection(Evaluated):
    def __init__(self):
        super().__init__()
        self.scores = MetricCollection([metrics.MulticlassF1Score(4), metrics.MulticlassAUROC(4)], prefix="val/")

    def validation_step(self, batch, batch_idx):
        self.scores.update(self(batch[0]).softmax(1), batch[1])

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute())
        self.scores.reset()


@expect(core=True)
class PerceptualMetric(Validated):
    """As LPIPS and FID, a metric with a frozen network."""

    class Distance(Metric):
        def __init__(self):
            super().__init__()
            self.features = torch.nn.Linear(4, 2).requires_grad_(False)
            self.add_state("total", torch.zeros(2), dist_reduce_fx="sum")

        def update(self, outputs):
            self.total += self.features(outputs).sum(0)

        def compute(self):
            return self.total.sum()

    def __init__(self):
        super().__init__()
        self.distance = self.Distance()

    def validation_step(self, batch, batch_idx):
        self.distance.update(self(batch[0]))
        self.log("distance", self.distance)


class MetricFedInHook(Evaluated):
    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.mean.update(batch[0][:, 0])
        self.log("mean", self.mean)


class MetricInPlainList(Evaluated):
    def __init__(self):
        super().__init__()
        self.means = [MeanMetric()]

    def validation_step(self, batch, batch_idx):
        self.means[0].update(self(batch[0]))

    def on_validation_epoch_end(self):
        self.log("mean", self.means[0].compute())


class _KeepsOutputs(Validated):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        self.outputs.append((self(batch[0]), batch[1]))


@expect(shares="pipeline")
class ScoresKeptOutputs(_KeepsOutputs):
    def on_validation_epoch_end(self):
        self.log("val", F.cross_entropy(*map(torch.cat, zip(*self.outputs, strict=True))))


@expect(shares="pipeline")
class GathersKeptOutputs(_KeepsOutputs):
    def on_validation_epoch_end(self):
        self.log("samples", float(self.all_gather(torch.cat([y for _, y in self.outputs])).numel()))


@expect(shares="pipeline")
class ForeignMetric(Evaluated):
    """As MONAI's DiceMetric, which is no torchmetric."""

    def on_validation_start(self):
        self.kept = {"logits": []}

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.kept["logits"].append(logits)

    def on_validation_epoch_end(self):
        self.log("mean", torch.cat(self.kept["logits"]).mean())


@expect(shares="")
class LogsRootMeanSquare(Evaluated):
    def validation_step(self, batch, batch_idx):
        self.log("rms", (self(batch[0]) * 10).exp().square().mean().sqrt())


class LogsWithWeightAndSize(Evaluated):
    def val_dataloader(self):
        x, y = points(16)
        return batches(x, y.masked_fill(torch.arange(16) < 7, -100))

    def batch_weight(self, batch):
        return (batch[1] != -100).sum()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch), batch_size=len(batch[0]))


class LogsOutputsInHook(Case):
    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        return {"loss": F.cross_entropy(logits, batch[1]), "logits": logits.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("accuracy", (outputs["logits"].argmax(1) == batch[1]).float().mean(), on_epoch=True)


class StopsEarly(Validated):
    trainer_options = {"max_epochs": 9}

    def configure_callbacks(self):
        return L.pytorch.callbacks.EarlyStopping("val", min_delta=9, patience=1)


class StopsOnOneSample(Case):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if (batch[0] == points()[0][20, 0]).any():
            self.trainer.should_stop = True
        return loss


class CountsUpdates(Case):
    def on_before_optimizer_step(self, optimizer):
        self.log("updates", 1.0, reduce_fx="sum", on_step=False, on_epoch=True)


class LogsEachSample(Evaluated):
    def validation_step(self, batch, batch_idx):
        for logits, label in zip(self(batch[0]), batch[1], strict=True):
            self.log(f"class_{int(label > 0)}", logits[label] + label, batch_size=1)


class LogsWithConfiguredSize(Evaluated):
    def val_dataloader(self):
        return batches(*points())

    def validation_step(self, batch, batch_idx):
        self.log("val", self(batch[0]).mean() + batch[0].mean(), batch_size=16)


class LogsAndPrintsOnFirstRank(Case):
    def on_train_epoch_end(self):
        self.log("epochs", float(self.current_epoch), sync_dist=True)
        if self.trainer.is_global_zero:
            self.seen = self.trainer.callback_metrics["epochs"].item()
        self.log("later", 1.0, sync_dist=True)
