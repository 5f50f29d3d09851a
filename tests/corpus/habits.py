"""Twenty-five small LightningModules written after the habits of public Lightning projects."""

import copy
import itertools
import math
from collections import defaultdict, namedtuple
from dataclasses import dataclass
from functools import partial

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision.ops import sigmoid_focal_loss

from tests.corpus.case import Case, expect


def rng(seed):
    return torch.Generator().manual_seed(seed)


def mlp(*sizes, act=nn.Tanh):
    layers = []
    for n_in, n_out in itertools.pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), act()]
    return nn.Sequential(*layers[:-1])


def blobs(n, dim, classes, seed):
    centres = torch.randn(classes, dim, generator=rng(1000))
    g = rng(seed)
    y = torch.randperm(n, generator=g) % classes
    return centres[y] + 0.7 * torch.randn(n, dim, generator=g), y


def pictures(n, channels, seed, size=8):
    coarse = torch.randn(n, channels, size // 2, size // 2, generator=rng(seed))
    return F.interpolate(coarse, size=size, mode="bilinear")


@expect(shares="")
class TemplateStyleBestAccuracy(Case):
    """Hydra-template classifier: model_step, metric objects, best-so-far accuracy, partial optimizer factories."""

    trainer_options = {"max_epochs": 3, "num_sanity_val_steps": 2}

    def __init__(self):
        super().__init__()
        self.make_optimizer = partial(SGD, lr=0.1, momentum=0.8)
        self.make_scheduler = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.6)
        self.criterion = nn.CrossEntropyLoss()
        self.train_loss, self.val_loss = tm.MeanMetric(), tm.MeanMetric()
        self.train_acc = tm.Accuracy(task="multiclass", num_classes=3)
        self.val_acc = self.train_acc.clone()
        self.val_acc_best = tm.MaxMetric()

    def build(self):
        return nn.Sequential(nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.GELU(), mlp(12, 8, 3))

    def on_train_start(self):
        for metric in (self.val_loss, self.val_acc, self.val_acc_best):
            metric.reset()

    def model_step(self, batch):
        x, y = batch
        logits = self.forward(x)
        return self.criterion(logits, y), logits.argmax(1), y

    def training_step(self, batch, batch_idx):
        loss, preds, y = self.model_step(batch)
        self.train_loss(loss)
        self.train_acc(preds, y)
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss, preds, y = self.model_step(batch)
        self.val_loss(loss)
        self.val_acc(preds, y)
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self):
        self.val_acc_best(self.val_acc.compute())
        self.log("val/acc_best", self.val_acc_best.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(params=self.trainer.model.parameters())
        schedule = {"scheduler": self.make_scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train_dataloader(self):
        return DataLoader(TensorDataset(*blobs(43, 6, 3, 1)), batch_size=12)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*blobs(21, 6, 3, 2)), batch_size=8)


@expect(shares="pipeline")
class SelfDistilledViewsWithCentre(Case):
    """DINO-like training on a list of views, with a momentum teacher, a running centre and a frozen last layer."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(1, 6))

    def build(self):
        return mlp(8, 16, 12, 6, act=nn.GELU)

    def training_step(self, batch, batch_idx):
        views, _, _names = batch
        progress = self.global_step / self.trainer.estimated_stepping_batches
        keep = 1 - 0.05 * (1 + math.cos(math.pi * progress))
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.data = keep * slow.data + (1 - keep) * fast.data
        taught = [self.teacher(view) for view in views[:2]]
        learnt = [self(view) for view in views]
        terms = [
            F.cross_entropy(s / 0.3, ((t - self.centre) / 0.1).softmax(-1))
            for i, t in enumerate(taught)
            for j, s in enumerate(learnt)
            if i != j
        ]
        self.centre = 0.9 * self.centre + 0.1 * torch.cat(taught).mean(0, keepdim=True)
        loss = sum(terms) / len(terms)
        self.log_dict({"loss": loss, "momentum": keep}, batch_size=len(views[0]))
        return loss

    def on_after_backward(self):
        if self.current_epoch == 0:
            for p in self.net[-1].parameters():
                p.grad = None

    def configure_optimizers(self):
        return SGD(self.net.parameters(), lr=0.1, momentum=0.5)

    def train_dataloader(self):
        g = rng(3)
        x, y = blobs(34, 8, 4, 4)
        rows = [([x[i] + 0.2 * torch.randn(8, generator=g) for _ in range(3)], y[i], f"{i}.png") for i in range(34)]
        return DataLoader(rows, batch_size=10)


@expect(shares="pipeline")
class RedundancyReductionTwins(Case):
    """Barlow-Twins loss over batch statistics, with a per-step warm-up and no weight decay on biases."""

    def build(self):
        return nn.Sequential(mlp(7, 14, 10), nn.SiLU(), nn.Linear(10, 5, bias=False))

    def training_step(self, batch, batch_idx):
        (left, right), _ = batch
        a, b = ((z - z.mean(0)) / (z.var(0) + 1e-2).sqrt() for z in (self(left), self(right)))
        corr = a.T @ b / a.size(0)
        invariance = torch.diagonal(corr).add(-1).pow(2).sum()
        redundancy = corr.flatten()[:-1].view(4, 6)[:, 1:].pow(2).sum()
        self.log("invariance", invariance, on_epoch=True)
        self.log("redundancy", redundancy, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        return invariance + 0.05 * redundancy

    def configure_optimizers(self):
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": 1e-2},
            {"params": [p for p in self.parameters() if p.ndim == 1]},
        ]
        optimizer = SGD(groups, lr=0.03)
        warmup = lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 4))
        return [optimizer], [{"scheduler": warmup, "interval": "step"}]

    def train_dataloader(self):
        x, y = blobs(41, 7, 5, 5)
        other = x + 0.3 * torch.randn(x.shape, generator=rng(6))
        return DataLoader([((x[i], other[i]), y[i]) for i in range(41)], batch_size=16)


class PatchFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleDict(
            {"stem": nn.Conv2d(2, 4, 3, padding=1), "mid": nn.Conv2d(4, 6, 3, 2, 1), "top": nn.Conv2d(6, 6, 1)}
        )

    def forward(self, x):
        features = {}
        for name, stage in self.stages.items():
            x = features[name] = torch.tanh(stage(x))
        return features


@expect(shares="pipeline")
class FeaturePyramidAnomalyScores(Case):
    """Student-teacher anomaly detection whose validation step writes into its batch and tracks the score range."""

    def __init__(self):
        super().__init__()
        self.reference = PatchFeatures().eval().requires_grad_(False)
        self.register_buffer("score_range", torch.tensor([10.0, 0.0]))
        self.auroc = tm.AUROC(task="binary")

    def build(self):
        return PatchFeatures()

    def anomaly_map(self, image):
        with torch.no_grad():
            wanted = self.reference(image)
        got = self.net(image)
        maps = [(got[name] - wanted[name]).square().mean(1, keepdim=True) for name in ("mid", "top")]
        return F.interpolate(sum(maps), size=image.shape[-2:], mode="bilinear")

    def training_step(self, batch, *args, **kwargs):
        loss = self.anomaly_map(batch["image"]).mean()
        self.log("train_loss", loss.item(), on_epoch=True, batch_size=len(batch["path"]))
        return {"loss": loss}

    def validation_step(self, batch, *args, **kwargs):
        batch["score"] = self.anomaly_map(batch["image"]).amax(dim=(1, 2, 3))
        return batch

    def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.score_range[0] = torch.minimum(self.score_range[0], outputs["score"].min())
        self.score_range[1] = torch.maximum(self.score_range[1], outputs["score"].max())
        self.auroc.update(outputs["score"].sigmoid(), outputs["label"])

    def on_validation_epoch_end(self):
        self.log("image_AUROC", self.auroc)

    def configure_optimizers(self):
        return SGD(self.net.parameters(), lr=0.3, momentum=0.9, weight_decay=1e-3)

    def loader(self, n, seed, defects):
        rows = []
        for i, image in enumerate(pictures(n, 2, seed)):
            label = int(defects and i % 3 == 0)
            image[:, 2:5, 2:5] += 3 * label
            rows.append({"image": image, "label": label, "path": f"part/{i:03}.png"})
        return DataLoader(rows, batch_size=8)

    def train_dataloader(self):
        return self.loader(27, 7, False)

    def val_dataloader(self):
        return self.loader(21, 8, True)


Forecast = namedtuple("Forecast", "prediction state")


class DemandNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.shop = nn.Embedding(4, 3)
        self.rnn = nn.GRU(4, 8, batch_first=True)
        self.head = nn.Linear(8, 9)

    def forward(self, x):
        past = x["history"].unsqueeze(-1)
        static = self.shop(x["shop"]).unsqueeze(1).expand(-1, past.size(1), -1)
        _, state = self.rnn(torch.cat([past, static], -1))
        raw = self.head(state[-1]).view(-1, 3, 3)
        return Forecast(raw * x["scale"][:, 1, None, None] + x["scale"][:, 0, None, None], state)


class QuantileDemandForecaster(Case):
    """Forecaster with (dict, (target, None)) batches, named-tuple outputs, pinball loss and gradient clipping."""

    trainer_options = {"max_epochs": 2, "gradient_clip_val": 0.2}
    quantiles = (0.1, 0.5, 0.9)

    def build(self):
        return DemandNet()

    def step(self, batch):
        x, (target, weight) = batch
        out = self(x)
        losses = []
        for i, q in enumerate(self.quantiles):
            error = target - out.prediction[..., i]
            losses.append(torch.max(q * error, (q - 1) * error))
        loss = torch.stack(losses, -1)
        if weight is not None:
            loss = loss * weight
        stage = "train" if self.training else "val"
        mae = (out.prediction[..., 1] - target).abs().mean()
        self.log(f"{stage}_loss", loss.mean(), on_step=self.training, on_epoch=True, batch_size=len(target))
        self.log(f"{stage}_MAE", mae, on_step=False, on_epoch=True, batch_size=len(target))
        return {"loss": loss.mean(), "n_samples": len(target)}

    def training_step(self, batch, batch_idx):
        return self.step(batch)

    def validation_step(self, batch, batch_idx):
        return self.step(batch)

    def configure_callbacks(self):
        return [EarlyStopping("val_loss", patience=3)]

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.2)

    @staticmethod
    def collate(rows):
        series = torch.stack([row[0] for row in rows])
        history = series[:, :7]
        scale = torch.stack([history.mean(1), history.std(1)], 1)
        x = {"history": (history - scale[:, :1]) / scale[:, 1:], "scale": scale}
        x["shop"] = torch.tensor([row[1] for row in rows])
        return x, (series[:, 7:], None)

    def loader(self, n, seed):
        walks = (0.4 * torch.randn(n, 10, generator=rng(seed)) + 0.1).cumsum(1)
        return DataLoader([(w, i % 4) for i, w in enumerate(walks)], batch_size=9, collate_fn=self.collate)

    def train_dataloader(self):
        return self.loader(38, 9)

    def val_dataloader(self):
        return self.loader(20, 10)


@expect(shares="")
class LandCoverWithIgnoredPixels(Case):
    """Satellite segmentation with class weights, ignored pixels, batch normalising hook and metric collections."""

    def __init__(self):
        super().__init__()
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([0.5, 1.0, 2.0]), ignore_index=255)
        shared = {"task": "multiclass", "num_classes": 3, "ignore_index": 255}
        self.train_metrics = tm.MetricCollection(
            {"oa": tm.Accuracy(**shared), "iou": tm.JaccardIndex(**shared)}, prefix="train_"
        )
        self.register_buffer("band_mean", torch.full((1, 4, 1, 1), 1000.0), persistent=False)

    def build(self):
        return nn.Sequential(
            nn.Conv2d(4, 6, 3, padding=1, bias=False),
            nn.BatchNorm2d(6),
            nn.SiLU(),
            nn.Conv2d(6, 6, 3, padding=2, dilation=2),
            nn.SiLU(),
            nn.Conv2d(6, 3, 1),
        )

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["image"] = (batch["image"].float() - self.band_mean) / 200
        if self.trainer.training and self.global_step % 2:
            batch["image"], batch["mask"] = batch["image"].flip(-1), batch["mask"].flip(-1)
        return batch

    def training_step(self, batch, batch_idx, dataloader_idx=0):
        y_hat = self(batch["image"])
        loss = self.criterion(y_hat, batch["mask"])
        self.train_metrics(y_hat, batch["mask"])
        self.log("train_loss", loss, batch_size=y_hat.shape[0])
        self.log_dict(self.train_metrics, batch_size=y_hat.shape[0])
        return loss

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.2, momentum=0.9)
        return [optimizer], [lr_scheduler.PolynomialLR(optimizer, total_iters=4, power=0.9)]

    def train_dataloader(self):
        images = pictures(23, 4, 11, size=6)
        masks = images[:, :3].argmax(1)
        masks[images[:, 3] > 0.5] = 255
        masks[4] = 255
        images = (images * 200 + 1000).to(torch.int16)
        rows = [{"image": x, "mask": m, "crs": "EPSG:32633"} for x, m in zip(images, masks, strict=True)]
        return DataLoader(rows, batch_size=6)


class VolumeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Conv3d(1, 3, 3, padding=1), nn.InstanceNorm3d(3, affine=True), nn.GELU())
        self.down = nn.Conv3d(3, 4, 2, 2)
        self.up = nn.ConvTranspose3d(4, 3, 2, 2)
        self.fine, self.coarse = nn.Conv3d(6, 1, 1), nn.Conv3d(4, 1, 1)

    def forward(self, x):
        skip = self.enc(x)
        low = F.gelu(self.down(skip))
        fine = self.fine(torch.cat([skip, self.up(low)], 1))
        return [fine, self.coarse(low)] if self.training else fine


@expect(shares="")
class DeeplySupervisedOrganDice(Case):
    """3D U-Net with batch Dice, deep supervision, one-volume validation batches and a hand-kept best score."""

    def __init__(self):
        super().__init__()
        self.best_dice, self.best_epoch = 0.0, -1
        self.validation_step_outputs = []

    def build(self):
        return VolumeNet()

    def setup(self, stage):
        volumes = torch.randn(26, 1, 4, 4, 4, generator=rng(12))
        rows = [{"image": v, "label": (v > 0.4).float()} for v in volumes]
        self.train_ds, self.val_ds = rows[:21], rows[21:]

    @staticmethod
    def dice(logits, label):
        p = logits.sigmoid()
        return (2 * (p * label).sum() + 1) / (p.sum() + label.sum() + 1)

    def training_step(self, batch, batch_idx):
        loss = 0
        for level, logits in enumerate(self(batch["image"])):
            label = F.adaptive_avg_pool3d(batch["label"], logits.shape[2:])
            loss += 0.5**level * (1 - self.dice(logits, label) + F.binary_cross_entropy_with_logits(logits, label))
        return {"loss": loss, "log": {"train_loss": loss.item()}}

    def validation_step(self, batch, batch_idx):
        logits = self(batch["image"])
        for one, label in zip(logits.unbind(), batch["label"].unbind(), strict=True):
            self.validation_step_outputs.append(self.dice(one, label).item())

    def on_validation_epoch_end(self):
        mean = float(np.mean(self.validation_step_outputs))
        self.validation_step_outputs.clear()
        if mean > self.best_dice:
            self.best_dice, self.best_epoch = mean, self.current_epoch
        self.log_dict({"val_dice": mean, "best_dice": self.best_dice, "best_epoch": float(self.best_epoch)})

    def configure_optimizers(self):
        return SGD(self.net.parameters(), lr=0.1, momentum=0.9, nesterov=True)

    def train_dataloader(self):
        return DataLoader(self.train_ds, batch_size=6)

    def val_dataloader(self):
        return DataLoader(self.val_ds, batch_size=1)


class AcousticModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv1d(5, 8, 3, stride=2, padding=1)
        self.rnn = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.decoder = nn.Linear(12, 5)

    def forward(self, *, signal, length):
        hidden = F.silu(self.subsample(signal.transpose(1, 2))).transpose(1, 2)
        length = (length + 1) // 2
        packed, _ = self.rnn(pack_padded_sequence(hidden, length.cpu(), batch_first=True, enforce_sorted=False))
        hidden, _ = pad_packed_sequence(packed, batch_first=True)
        return self.decoder(hidden).log_softmax(-1), length


class PackedSpeechRecogniser(Case):
    """CTC recogniser with padded audio, concatenated transcripts, keyword-only forward and a Noam schedule."""

    def build(self):
        return AcousticModel()

    def training_step(self, batch, batch_nb):
        signal, signal_len, tokens, token_len = batch
        log_probs, frames = self.net(signal=signal, length=signal_len)
        loss = F.ctc_loss(log_probs.transpose(0, 1), tokens, frames, token_len, zero_infinity=True)
        self.log_dict({"train_loss": loss, "global_step": torch.tensor(float(self.trainer.global_step))})
        self.log("frames", frames.sum().float(), reduce_fx="sum", on_step=False, on_epoch=True)
        return {"loss": loss}

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.15)
        noam = lr_scheduler.LambdaLR(optimizer, lambda s: min((s + 1) ** -0.5, (s + 1) * 3**-1.5))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": noam, "interval": "step"}}

    def train_dataloader(self):
        def collate(rows):
            audio, text = zip(*rows, strict=True)
            audio_len, text_len = (torch.tensor([len(item) for item in part]) for part in (audio, text))
            return pad_sequence(audio, batch_first=True), audio_len, torch.cat(text), text_len

        g = rng(13)
        rows = [
            (torch.randn(10 + i * 5 % 9, 5, generator=g), torch.randint(1, 5, (1 + i % 3,), generator=g))
            for i in range(26)
        ]
        return DataLoader(rows, batch_size=7, collate_fn=collate)


@dataclass
class Molecules:
    x: torch.Tensor
    edge_index: torch.Tensor
    batch: torch.Tensor
    y: torch.Tensor

    @property
    def num_graphs(self):
        return self.y.numel()


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.updates = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.eps = nn.Parameter(torch.zeros(2))
        self.readout = nn.Linear(8, 1)

    def forward(self, x, edge_index, batch):
        source, dest = edge_index
        h = self.embed(x)
        for eps, update in zip(self.eps, self.updates, strict=True):
            h = torch.tanh(update((1 + eps) * h + torch.zeros_like(h).index_add_(0, dest, h[source])))
        pooled = h.new_zeros(int(batch.max()) + 1, 8).index_add_(0, batch, h)
        return self.readout(pooled / torch.bincount(batch).unsqueeze(1)).squeeze(-1)


class MoleculePropertyFromJoinedGraphs(Case):
    """Graph regression on one disjoint-union dataclass per batch, with the loss computed in forward."""

    def build(self):
        return MessagePassing()

    def forward(self, data, mode="train"):
        loss = F.smooth_l1_loss(self.net(data.x, data.edge_index, data.batch), data.y)
        self.log(f"{mode}_loss", loss, batch_size=data.num_graphs, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.forward(batch)

    def validation_step(self, batch, batch_idx):
        self.forward(batch, mode="val")

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1, momentum=0.6)

    @staticmethod
    def join(graphs):
        edges, owner, offset = [], [], 0
        for i, atoms in enumerate(graphs):
            ring = torch.arange(len(atoms)) + offset
            edges += [torch.stack([ring, ring.roll(1)]), torch.stack([ring.roll(1), ring])]
            owner += [i] * len(atoms)
            offset += len(atoms)
        y = torch.stack([atoms[:, 0].mean() + 0.1 * len(atoms) for atoms in graphs])
        return Molecules(torch.cat(graphs), torch.cat(edges, 1), torch.tensor(owner), y)

    def loader(self, n, seed):
        g = rng(seed)
        return DataLoader([torch.randn(3 + i % 5, 4, generator=g) for i in range(n)], 8, collate_fn=self.join)

    def train_dataloader(self):
        return self.loader(29, 14)

    def val_dataloader(self):
        return self.loader(20, 15)


class ReplayStream(IterableDataset):
    def __init__(self, n, seed):
        g = rng(seed)
        self.states = torch.randn(n + 1, 4, generator=g).numpy()
        self.actions = torch.randint(3, (n,), generator=g).tolist()

    def __iter__(self):
        for t, action in enumerate(self.actions):
            yield t, self.states[t], action, np.float32(self.states[t, action]), t % 7 == 6, self.states[t + 1]


@expect(shares="pipeline")
class PrioritisedSoftQLearning(Case):
    """Q-learning from an iterable replay buffer, with NumPy priorities and a periodically copied target network."""

    def __init__(self):
        super().__init__()
        self.target_net = self.build()
        self.priorities = np.ones(37, dtype=np.float32)

    def build(self):
        return mlp(4, 12, 12, 3)

    def training_step(self, batch, _):
        slots, states, actions, rewards, dones, next_states = batch
        if self.global_step % 3 == 0:
            self.target_net.load_state_dict(self.net.state_dict())
        slots = slots.cpu().numpy()
        weights = torch.from_numpy(self.priorities[slots] ** -0.4).type_as(rewards)
        q = self(states).gather(1, actions.unsqueeze(-1)).squeeze(-1)
        with torch.no_grad():
            future = 0.2 * torch.logsumexp(self.target_net(next_states) / 0.2, 1)
            future[dones] = 0.0
        td = rewards + 0.9 * future - q
        self.priorities[slots] = td.detach().abs().cpu().numpy() + 0.5
        loss = (weights / weights.max() * td**2).mean()
        self.log_dict({"loss": loss, "mean_q": q.mean(), "mean_priority": float(self.priorities.mean())})
        return loss

    def configure_optimizers(self):
        return [SGD(self.net.parameters(), lr=0.1)]

    def train_dataloader(self):
        return DataLoader(ReplayStream(37, 16), batch_size=10)


class GaussianPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = mlp(5, 10, 10, 2)
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, obs):
        return torch.distributions.Independent(torch.distributions.Normal(self.mean(obs), self.log_std.exp()), 1)


@expect(shares="pipeline")
class ClippedActorCritic(Case):
    """PPO with manual optimisation, two optimizers, two actor updates a batch and a policy returning a distribution."""

    def __init__(self):
        super().__init__()
        self.critic = mlp(5, 10, 10, 1)
        self.automatic_optimization = False

    def build(self):
        return GaussianPolicy()

    def training_step(self, batch, batch_idx):
        obs, action, old_logp, returns = batch
        actor_opt, critic_opt = self.optimizers()
        value = self.critic(obs).squeeze(-1)
        advantage = (returns - value).detach()
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(2):
            policy = self(obs)
            ratio = (policy.log_prob(action) - old_logp).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage).mean()
            actor_opt.zero_grad()
            self.manual_backward(-gain - 0.01 * policy.entropy().mean())
            self.clip_gradients(actor_opt, gradient_clip_val=0.5, gradient_clip_algorithm="norm")
            actor_opt.step()
        value_loss = F.mse_loss(value, returns)
        critic_opt.zero_grad()
        self.manual_backward(value_loss)
        critic_opt.step()
        self.log_dict({"gain": gain, "value_loss": value_loss, "kl": (ratio - 1 - ratio.log()).mean()}, on_epoch=True)

    def configure_optimizers(self):
        return SGD(self.net.parameters(), lr=0.05), SGD(self.critic.parameters(), lr=0.1)

    def train_dataloader(self):
        g = rng(17)
        obs, action = torch.randn(42, 5, generator=g), torch.randn(42, 2, generator=g)
        logp = -0.5 * action.square().sum(1) - math.log(2 * math.pi)
        return DataLoader(TensorDataset(obs, action, logp, torch.tanh(obs[:, 0] + action[:, 0])), batch_size=12)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -2, 4))
        self.time = mlp(8, 8, 8, act=nn.SiLU)
        self.first, self.last = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 1, 3, padding=1)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, t):
        angles = t[:, None] * self.frequencies
        scale, shift = self.time(torch.cat([angles.sin(), angles.cos()], 1))[..., None, None].chunk(2, 1)
        return self.last(F.silu(self.norm(self.first(x)) * (1 + scale) + shift))


class ShadowWeights(L.Callback):
    def on_fit_start(self, trainer, pl_module):
        self.shadow = {name: p.detach().clone() for name, p in pl_module.named_parameters()}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        for name, p in pl_module.named_parameters():
            self.shadow[name].lerp_(p.detach(), 0.3)

    def swap(self, trainer, pl_module):
        for name, p in pl_module.named_parameters():
            live = p.detach().clone()
            p.data.copy_(self.shadow[name])
            self.shadow[name] = live

    on_validation_start = on_validation_end = swap


@expect(shares="")
class DiffusionSampledWithShadowWeights(Case):
    """Min-SNR diffusion whose callback swaps averaged weights in for a validation that runs a sampling loop."""

    def __init__(self):
        super().__init__()
        self.register_buffer("alpha_bar", torch.cumprod(1 - torch.linspace(0.02, 0.2, 10), 0))

    def build(self):
        return Denoiser()

    def training_step(self, images, batch_idx):
        g = rng(100 + self.global_step)
        t = torch.randint(10, (len(images),), generator=g).to(images.device)
        noise = torch.randn(images.shape, generator=g).type_as(images)
        a = self.alpha_bar[t].view(-1, 1, 1, 1)
        snr = a / (1 - a)
        error = F.mse_loss(self.net(a.sqrt() * images + (1 - a).sqrt() * noise, t), noise, reduction="none")
        loss = (error * snr.clamp(max=5) / snr).mean()
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, images, batch_idx):
        x = images
        for step in (4, 2, 0):
            t = torch.full((len(x),), step, device=self.device)
            x = x - 0.5 * (1 - self.alpha_bar[step]).sqrt() * self.net(x, t)
        self.log_dict({"val/drift": F.mse_loss(x, images), "val/sample_std": x.std()})

    def configure_callbacks(self):
        return ShadowWeights()

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return DataLoader(pictures(30, 1, 18, size=6), batch_size=8)

    def val_dataloader(self):
        return DataLoader(pictures(20, 1, 19, size=6), batch_size=12)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(9, 6)
        self.items = nn.Embedding(15, 6, padding_idx=0)
        self.score = mlp(18, 10, 1)

    def forward(self, user, history, item):
        taste = self.items(history).sum(1) / history.ne(0).sum(1, keepdim=True).clamp(min=1)
        return self.score(torch.cat([self.users(user) * self.items(item), taste, self.items(item)], -1)).view(-1)


class PairwiseRankingRecommender(Case):
    """BPR recommender that regularises looked-up embeddings and validates with a retrieval metric grouped by user."""

    def __init__(self):
        super().__init__()
        self.ndcg = tm.retrieval.RetrievalNormalizedDCG(top_k=3)

    def build(self):
        return Ranker()

    def training_step(self, batch, batch_idx):
        user, history, liked, skipped = batch
        bpr = -F.logsigmoid(self.net(user, history, liked) - self.net(user, history, skipped)).mean()
        penalty = (self.net.users(user).norm(2) ** 2 + self.net.items.weight[liked].norm(2) ** 2) / len(user)
        self.log("bpr", bpr, on_step=False, on_epoch=True)
        return bpr + 0.01 * penalty

    def validation_step(self, batch, batch_idx):
        user, history, liked, skipped = batch
        scores = self.net(user.repeat(2), history.repeat(2, 1), torch.cat([liked, skipped]))
        relevant = torch.cat([torch.ones_like(liked), torch.zeros_like(skipped)])
        self.ndcg.update(scores.sigmoid(), relevant, indexes=user.repeat(2))
        self.log("ndcg@3", self.ndcg)

    def configure_optimizers(self):
        tables = [self.net.users.weight, self.net.items.weight]
        return SGD([{"params": tables, "lr": 0.8}, {"params": self.net.score.parameters()}], lr=0.2)

    def loader(self, n, seed):
        g = rng(seed)
        history = torch.randint(15, (n, 4), generator=g)
        liked, skipped = torch.randint(1, 8, (n,), generator=g), torch.randint(8, 15, (n,), generator=g)
        return DataLoader(TensorDataset(torch.arange(n) % 9, history, liked, skipped), batch_size=11)

    def train_dataloader(self):
        return self.loader(45, 20)

    def val_dataloader(self):
        return self.loader(25, 21)


class ProxyLoss(nn.Module):
    def __init__(self, classes, dim):
        super().__init__()
        self.proxies = nn.Parameter(torch.randn(classes, dim))

    def forward(self, embeddings, labels):
        cosine = F.linear(embeddings, F.normalize(self.proxies))
        margin = torch.zeros_like(cosine).scatter_(1, labels.view(-1, 1), 0.2)
        return F.cross_entropy(4 * (cosine - margin), labels)


@expect(shares="")
class ProxyEmbeddingWithGallery(Case):
    """Metric learning with a loss that owns weights, in-batch pairs, and gallery and query validation loaders."""

    def __init__(self):
        super().__init__()
        self.loss_fn = ProxyLoss(4, 5)

    def build(self):
        return mlp(8, 12, 12, 5, act=nn.SiLU)

    def forward(self, x):
        return F.normalize(self.net(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        z = self(x)
        loss = self.loss_fn(z, y)
        i, j = torch.where(torch.triu(y[:, None] == y[None], diagonal=1))
        if len(i) > 0:
            loss = loss + 0.2 * (z[i] - z[j]).square().sum(1).mean()
        self.log_dict({"loss": loss, "pairs": float(len(i))})
        return loss

    def on_validation_epoch_start(self):
        self.seen = defaultdict(list)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        z = self(batch[0])
        self.seen[dataloader_idx].append((z.cpu(), batch[1].cpu()))
        self.log("val_loss", self.loss_fn(z, batch[1]))

    def on_validation_epoch_end(self):
        gallery, gallery_y = map(torch.cat, zip(*self.seen[0], strict=True))
        query, query_y = map(torch.cat, zip(*self.seen[1], strict=True))
        attention = (5 * query @ gallery.T).softmax(1)
        self.log("soft_recall", (attention * (query_y[:, None] == gallery_y)).sum(1).mean())

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.03, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*blobs(39, 8, 4, 22)), batch_size=12)

    def val_dataloader(self):
        return [DataLoader(TensorDataset(*blobs(n, 8, 4, n)), batch_size=9) for n in (24, 20)]


class HintDistillationThroughHooks(Case):
    """Distillation that captures hidden features with forward hooks and leaves the teacher out of checkpoints."""

    trainer_options = {"max_epochs": 2, "accumulate_grad_batches": 2}

    def __init__(self):
        super().__init__()
        self.teacher = mlp(6, 20, 16, 4).requires_grad_(False)
        self.adapter = nn.Linear(8, 16)
        self.features = {}
        self.net[3].register_forward_hook(partial(self.remember, "student"))
        self.teacher[3].register_forward_hook(partial(self.remember, "teacher"))

    def build(self):
        return mlp(6, 8, 8, 4)

    def remember(self, name, module, inputs, output):
        self.features[name] = output

    def on_train_epoch_start(self):
        self.teacher.eval()
        self.temperature = 4.0 / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits, temp = self(x), self.temperature
        with torch.no_grad():
            soft = F.softmax(self.teacher(x) / temp, 1)
        losses = {
            "hard": F.cross_entropy(logits, y),
            "soft": F.kl_div(F.log_softmax(logits / temp, 1), soft, reduction="batchmean") * temp**2,
            "hint": F.mse_loss(self.adapter(self.features["student"]), self.features["teacher"]),
        }
        self.log_dict({f"loss/{name}": value for name, value in losses.items()}, on_epoch=True)
        return sum(losses.values())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("teacher.")}

    def configure_optimizers(self):
        return SGD(filter(lambda p: p.requires_grad, self.parameters()), lr=0.2)

    def train_dataloader(self):
        return DataLoader(TensorDataset(*blobs(33, 6, 4, 23)), batch_size=7)


@expect(shares="")
class PartlyLabelledUncertainTasks(Case):
    """Multi-task model with learnt loss weights, NaN for missing labels and a head that some batches never use."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({task: nn.Linear(8, 1) for task in ("price", "sold", "rating")})
        self.log_vars = nn.ParameterDict({task: nn.Parameter(torch.zeros(())) for task in self.heads})

    def build(self):
        return mlp(6, 12, 10, 8, act=nn.GELU)

    def training_step(self, batch, batch_idx):
        shared = self(batch["features"])
        total = 0.0
        for task, head in self.heads.items():
            known = ~batch[task].isnan()
            if not known.any():
                continue
            criterion = F.binary_cross_entropy_with_logits if task == "sold" else F.mse_loss
            loss = criterion(head(shared[known]).squeeze(1), batch[task][known])
            total += torch.exp(-self.log_vars[task]) * loss + self.log_vars[task]
            self.log(task, loss, on_step=False, on_epoch=True, batch_size=int(known.sum()))
        return total

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self.net, norm_type=2))

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.04, momentum=0.8, weight_decay=0.01)

    def train_dataloader(self):
        x = torch.randn(36, 6, generator=rng(24))
        price, sold, rating = x[:, 0] - 0.5 * x[:, 1], (x[:, 2] > 0).float(), x[:, 3].tanh()
        price[::3] = math.nan
        rating[2:22] = math.nan
        rows = [{"features": x[i], "price": price[i], "sold": sold[i], "rating": rating[i]} for i in range(36)]
        return DataLoader(rows, batch_size=10)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.position = nn.Parameter(0.1 * torch.randn(8, 1, 8))
        sizes = {"d_model": 8, "nhead": 2, "dim_feedforward": 12, "dropout": 0.0, "activation": "gelu"}
        self.encoder = nn.TransformerEncoderLayer(**sizes)
        self.decoder = nn.TransformerDecoderLayer(**sizes)
        self.generator = nn.Linear(8, 11, bias=False)
        self.generator.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, src, tgt, causal):
        padding = src.eq(0).T
        memory = self.encoder(self.embed(src) + self.position[: len(src)], src_key_padding_mask=padding)
        hidden = self.embed(tgt) + self.position[: len(tgt)]
        return self.generator(self.decoder(hidden, memory, tgt_mask=causal, memory_key_padding_mask=padding))


@expect(shares="pipeline")
class TimeMajorReversalTranslator(Case):
    """Sequence-first transformer with tied embeddings, label smoothing and token counts kept in Python numbers."""

    def build(self):
        return Translator()

    def on_train_epoch_start(self):
        self.loss_sum, self.token_count = 0.0, 0

    def training_step(self, batch, batch_idx):
        src, tgt = batch
        causal = nn.Transformer.generate_square_subsequent_mask(len(tgt) - 1, device=self.device)
        logits, gold = self.net(src, tgt[:-1], causal), tgt[1:].reshape(-1)
        loss = F.cross_entropy(logits.view(-1, 11), gold, ignore_index=0, label_smoothing=0.1, reduction="sum")
        tokens = gold.ne(0).sum().item()
        self.loss_sum += loss.item()
        self.token_count += tokens
        return loss / tokens

    def on_train_epoch_end(self):
        self.log("bits_per_token", self.loss_sum / self.token_count / math.log(2))

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        for group in optimizer.param_groups:
            group["lr"] = 0.1 * min(1.0, (self.trainer.global_step + 1) / 3)
        optimizer.step(closure=optimizer_closure)

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1)

    def train_dataloader(self):
        def collate(sentences):
            targets = [torch.tensor([1, *reversed(s.tolist()), 2]) for s in sentences]
            return pad_sequence(sentences), pad_sequence(targets)

        g = rng(25)
        sentences = [torch.randint(3, 11, (2 + i * 3 % 5,), generator=g) for i in range(22)]
        return DataLoader(sentences, batch_size=6, collate_fn=collate)


class EntityTaggerOnTinyBert(Case):
    """Hugging Face token classifier called with **batch, using the model's own loss and a linear warm-up."""

    def build(self):
        from transformers import BertConfig, BertForTokenClassification

        config = BertConfig(
            vocab_size=20,
            hidden_size=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=12,
            max_position_embeddings=8,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            initializer_range=0.2,
            num_labels=3,
        )
        return BertForTokenClassification(config)

    def forward(self, **inputs):
        return self.net(**inputs)

    def training_step(self, batch, batch_idx):
        outputs = self(**batch)
        self.log("train_loss", outputs.loss)
        return outputs[0]

    def validation_step(self, batch, batch_idx):
        labels = batch.pop("labels")
        active = labels != -100
        self.log("val_loss", F.cross_entropy(self(**batch).logits[active], labels[active]), prog_bar=True)

    def configure_optimizers(self):
        from transformers import get_linear_schedule_with_warmup

        plain, decayed = [], []
        for name, p in self.named_parameters():
            (plain if "bias" in name or "LayerNorm" in name else decayed).append(p)
        optimizer = SGD([{"params": decayed, "weight_decay": 0.01}, {"params": plain}], lr=0.15)
        schedule = get_linear_schedule_with_warmup(optimizer, 2, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step", "frequency": 1}]

    def loader(self, n, seed):
        def collate(rows):
            from transformers import BatchEncoding

            ids = pad_sequence(rows, batch_first=True)
            labels = (ids % 3).masked_fill(ids == 0, -100)
            return BatchEncoding({"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": labels})

        g = rng(seed)
        return DataLoader([torch.randint(1, 20, (3 + i % 5,), generator=g) for i in range(n)], 8, collate_fn=collate)

    def train_dataloader(self):
        return self.loader(28, 26)

    def val_dataloader(self):
        return self.loader(20, 27)


class GradientPenaltyCritic(Case):
    """WGAN-GP with toggled optimizers, a double backward through the critic and a generator step every other batch."""

    def __init__(self):
        super().__init__()
        self.critic = mlp(3, 10, 10, 1)
        self.automatic_optimization = False
        self.register_buffer("fixed_z", torch.randn(6, 4, generator=rng(28)))

    def build(self):
        return mlp(4, 10, 10, 3, act=nn.SiLU)

    def training_step(self, batch, batch_idx):
        real, z, mix = batch
        opt_g, opt_d = self.optimizers()
        self.toggle_optimizer(opt_d)
        fake = self(z).detach()
        between = (mix * real + (1 - mix) * fake).requires_grad_(True)
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        d_loss = self.critic(fake).mean() - self.critic(real).mean() + penalty
        self.manual_backward(d_loss)
        opt_d.step()
        opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)
        self.log_dict({"d_loss": d_loss, "gp": penalty})
        if batch_idx % 2:
            self.toggle_optimizer(opt_g)
            g_loss = -self.critic(self(z)).mean()
            self.manual_backward(g_loss)
            opt_g.step()
            opt_g.zero_grad()
            self.untoggle_optimizer(opt_g)
            self.log("g_loss", g_loss)

    def on_train_epoch_end(self):
        for scheduler in self.lr_schedulers():
            scheduler.step()
        self.log("sample_mean", self(self.fixed_z).mean())

    def configure_optimizers(self):
        optimizers = [SGD(part.parameters(), lr=0.05, momentum=0.5) for part in (self.net, self.critic)]
        return optimizers, [lr_scheduler.ExponentialLR(o, 0.8) for o in optimizers]

    def train_dataloader(self):
        g = rng(29)
        data = torch.randn(35, 3, generator=g) + 1, torch.randn(35, 4, generator=g), torch.rand(35, 1, generator=g)
        return DataLoader(TensorDataset(*data), batch_size=10)


class MovingCodebook(nn.Module):
    def __init__(self):
        super().__init__()
        codes = 0.3 * torch.randn(5, 3)
        self.register_buffer("codes", codes)
        self.register_buffer("sums", codes.clone())
        self.register_buffer("counts", torch.ones(5))

    def forward(self, z):
        chosen = F.one_hot(torch.cdist(z.detach(), self.codes).argmin(1), 5).type_as(z)
        quantised = chosen @ self.codes
        if self.training:
            self.counts.mul_(0.8).add_(chosen.sum(0), alpha=0.2)
            self.sums.mul_(0.8).add_(chosen.T @ z.detach(), alpha=0.2)
            self.codes.copy_(self.sums / self.counts[:, None])
        usage = chosen.mean(0)
        perplexity = torch.exp(-(usage * (usage + 1e-10).log()).sum())
        return z + (quantised - z).detach(), F.mse_loss(z, quantised), perplexity


class QuantisedAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.codebook, self.decoder = mlp(6, 10, 3), MovingCodebook(), mlp(3, 10, 6)

    def forward(self, x):
        z, commitment, perplexity = self.codebook(self.encoder(x))
        return self.decoder(z), commitment, perplexity


@expect(shares="pipeline")
class MovingAverageCodebookAutoencoder(Case):
    """VQ-VAE whose network updates codebook buffers in forward and returns scalar side losses."""

    def build(self):
        return QuantisedAutoencoder()

    def training_step(self, batch, batch_idx):
        (x,) = batch
        reconstruction, commitment, perplexity = self(x)
        loss = F.mse_loss(reconstruction, x) + 0.25 * commitment
        self.log_dict({"loss": loss, "commitment": commitment, "perplexity": perplexity})
        return loss

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.1, momentum=0.9)
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(TensorDataset(blobs(31, 6, 5, 30)[0]), batch_size=9)


class CentreDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.SiLU(), nn.Conv2d(6, 6, 3, padding=1), nn.SiLU())
        self.heat, self.extent = nn.Conv2d(6, 1, 1), nn.Conv2d(6, 2, 1)

    def forward(self, images, targets):
        padded = [F.pad(image, (0, 8 - image.shape[2], 0, 8 - image.shape[1])) for image in images]
        features = self.backbone(torch.stack(padded))
        heat, extent = self.heat(features)[:, 0], self.extent(features)
        wanted, errors = torch.zeros_like(heat), []
        for i, target in enumerate(targets):
            boxes = target["boxes"]
            col, row = ((boxes[:, :2] + boxes[:, 2:]) / 4).long().unbind(1)
            wanted[i, row, col] = 1
            errors.append(extent[i, :, row, col].T - (boxes[:, 2:] - boxes[:, :2]) / 2)
        errors = torch.cat(errors)
        count = max(len(errors), 1)
        return {
            "loss_centre": sigmoid_focal_loss(heat, wanted, reduction="sum") / count,
            "loss_size": errors.square().sum() / count,
        }


@expect(shares="")
class RaggedBoxDetector(Case):
    """Torchvision-style detector fed tuples of differently sized images and targets, returning a dict of losses."""

    def build(self):
        return CentreDetector()

    def training_step(self, batch, batch_idx):
        images, targets = batch
        losses = self.net(list(images), [dict(target) for target in targets])
        self.log_dict(losses, batch_size=len(images), on_epoch=True)
        return sum(losses.values())

    def configure_optimizers(self):
        optimizer = SGD(self.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
        return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [1], 0.3)]

    def train_dataloader(self):
        g, rows = rng(31), []
        for i in range(23):
            corner = 3 * torch.rand(i % 3, 2, generator=g)
            boxes = torch.cat([corner, corner + 1 + 2 * torch.rand(i % 3, 2, generator=g)], 1)
            rows.append((torch.randn(3, 6 + i % 3, 7 + i % 2, generator=g), {"boxes": boxes, "image_id": i}))
        return DataLoader(rows, batch_size=5, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class AdversarialDomainAdaptation(Case):
    """DANN on a dict of two loaders of different lengths, with gradient reversal and mid-epoch validation."""

    trainer_options = {"max_epochs": 2, "val_check_interval": 2}

    def __init__(self):
        super().__init__()
        self.classifier, self.domain_head = nn.Linear(6, 3), mlp(6, 6, 1)

    def build(self):
        return mlp(5, 12, 10, 6)

    def training_step(self, batch, batch_idx):
        (xs, ys), xt = batch["source"], batch["target"]
        done = (self.current_epoch + batch_idx / self.trainer.num_training_batches) / self.trainer.max_epochs
        strength = 2 / (1 + np.exp(-5 * done)) - 1
        features = self(torch.cat([xs, xt]))
        label_loss = F.cross_entropy(self.classifier(features[: len(xs)]), ys)
        domain = torch.cat([xs.new_zeros(len(xs), 1), xt.new_ones(len(xt), 1)])
        guessed = self.domain_head(ReverseGradient.apply(features, strength))
        domain_loss = F.binary_cross_entropy_with_logits(guessed, domain)
        self.log_dict({"label_loss": label_loss, "domain_loss": domain_loss, "lambda": float(strength)})
        return label_loss + domain_loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("target_loss", F.cross_entropy(self.classifier(self(x)), y), sync_dist=True)

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        source = DataLoader(TensorDataset(*blobs(38, 5, 3, 32)), batch_size=10)
        return {"source": source, "target": DataLoader(blobs(20, 5, 3, 33)[0] + 0.8, batch_size=7)}

    def val_dataloader(self):
        x, y = blobs(22, 5, 3, 34)
        return DataLoader(TensorDataset(x + 0.8, y), batch_size=16)


class ThawBackbone(L.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.net, train_bn=False)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.net, optimizer, initial_denom_lr=2)


@expect(shares="")
class MixupFinetuningInStages(Case):
    """Transfer learning with mixup, a channels-last BatchNorm backbone and a callback that thaws it after an epoch."""

    trainer_options = {"max_epochs": 3}

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)

    def build(self):
        return nn.Sequential(
            nn.Conv2d(3, 5, 3, bias=False),
            nn.BatchNorm2d(5),
            nn.SiLU(inplace=True),
            nn.Conv2d(5, 8, 3),
            nn.Tanh(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )

    def forward(self, x):
        return self.head(self.net(x.contiguous(memory_format=torch.channels_last)))

    def training_step(self, batch, batch_idx):
        x, y = batch
        g = rng(200 + self.global_step)
        lam, order = torch.rand((), generator=g).item(), torch.randperm(len(x), generator=g)
        logits = self(lam * x + (1 - lam) * x[order])
        loss = lam * F.cross_entropy(logits, y) + (1 - lam) * F.cross_entropy(logits, y[order])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def configure_callbacks(self):
        return [ThawBackbone()]

    def configure_optimizers(self):
        return SGD([p for p in self.parameters() if p.requires_grad], lr=0.2, momentum=0.7)

    def train_dataloader(self):
        x = pictures(29, 3, 35)
        return DataLoader(TensorDataset(x, x.mean((2, 3)).argmax(1)), batch_size=8)


@expect(shares="pipeline")
class HeatEquationResidual(Case):
    """Physics-informed network in double precision, taking second input derivatives in training and validation."""

    trainer_options = {"max_epochs": 2, "inference_mode": False}

    def __init__(self):
        super().__init__()
        self.log_diffusivity = nn.Parameter(torch.tensor(-1.0))
        self.double()

    def build(self):
        return mlp(2, 12, 12, 1)

    def forward(self, x, t):
        return self.net(torch.stack([x, t], -1)).squeeze(-1)

    def residual(self, x, t):
        x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
        u = self(x, t)
        u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t - self.log_diffusivity.exp() * u_xx).square().mean()

    def training_step(self, batch, batch_idx):
        x, t = batch
        physics = self.residual(x, t)
        initial = F.mse_loss(self(x, torch.zeros_like(t)), torch.sin(math.pi * x))
        walls = self(x.new_tensor([0.0, 1.0]), t.mean().expand(2)).square().mean()
        self.log_dict({"physics": physics, "initial": initial, "diffusivity": self.log_diffusivity.exp()})
        return physics + initial + walls

    def validation_step(self, batch, batch_idx):
        with torch.enable_grad():
            self.log("val_physics", self.residual(*batch))

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.05, momentum=0.5)

    def loader(self, n, seed):
        return DataLoader(TensorDataset(*torch.rand(2, n, generator=rng(seed), dtype=torch.float64)), batch_size=12)

    def train_dataloader(self):
        return self.loader(40, 36)

    def val_dataloader(self):
        return self.loader(20, 37)


class Slides(Dataset):
    def __init__(self, n, seed):
        g = rng(seed)
        self.bags = [torch.randn(3 + i % 4, 5, generator=g) for i in range(n)]

    def __len__(self):
        return len(self.bags)

    def __getitem__(self, i):
        bag = self.bags[i]
        return bag, math.exp(-bag[:, 0].mean().item()), i % 4 != 1


class AttentionPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.tile, self.gate, self.risk = mlp(5, 10, 6), nn.Linear(6, 1, bias=False), nn.Linear(6, 1, bias=False)

    def forward(self, bag):
        tiles = self.tile(bag)
        self.attention = self.gate(tiles).softmax(0)
        return self.risk((self.attention * tiles).sum(0))


@expect(shares="")
class SurvivalFromBagsOfTiles(Case):
    """Multiple-instance Cox model called once per bag, reading attention off the network and skipping tiny batches."""

    def __init__(self):
        super().__init__()
        self.history = []

    def build(self):
        return AttentionPooling()

    def training_step(self, batch, batch_idx):
        if len(batch) < 3:
            return None
        risks, entropy = [], 0
        for bag, _, _ in batch:
            risks.append(self(bag))
            entropy += torch.special.entr(self.net.attention).sum() / len(batch)
        order = np.argsort([-time for _, time, _ in batch]).tolist()
        risk = torch.cat(risks)[order]
        event = torch.tensor([batch[i][2] for i in order], device=self.device)
        loss = -(risk - risk.logcumsumexp(0))[event].mean() + 0.05 * entropy
        self.history.append({"loss": loss.detach(), "risk": risk.detach()})
        return loss

    def on_train_epoch_end(self):
        self.log("cox_loss", torch.stack([step["loss"] for step in self.history]).mean())
        self.log("risk_spread", torch.cat([step["risk"] for step in self.history]).std())
        self.history.clear()

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.2, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(Slides(26, 38), batch_size=8, collate_fn=list)
