"""Steps whose samples depend on each other only in some batches, and state that a second run of a step would spoil."""

import functools
import itertools
import queue
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Accuracy

from tests.corpus.case import WIDTH, Case, Evaluated, Validated, batches, draw, expect, mlp, points

whole_only = expect(shares="")


def contrast(out):
    return (out @ out.T).logsumexp(1).mean() - (out * out).sum(1).mean() / 2


@whole_only
class LateLossTerm(Case):
    def loss(self, batch):
        out = self(batch[0])
        return F.cross_entropy(out, batch[1]) + (contrast(out) if self.global_step >= 4 else 0)


class _Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()


class Scaling(_Around):
    """A sample of zeros gets the batch's mean scale."""

    def forward(self, x):
        scale = x.abs().mean(1, keepdim=True)
        scale = torch.where(scale > 0, scale, scale.sum() / (scale > 0).sum().clamp(min=1))
        return self.inner(x / scale) * scale


@whole_only
class StatisticInALaterBatch(Case):
    build = Scaling

    def train_dataloader(self):
        x, y = points(64)
        x[32:40] = 0
        return batches(x, y)


class Counting(_Around):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x - x.roll(1, 0) if self.calls > 3 else x)


@whole_only
class NetworkCountsToASwitch(Case):
    build = Counting


class Staged(_Around):
    def forward(self, x, step):
        return self.inner(x + x.flip(0) if step > 3 else x)


@whole_only
class ArgumentSwitchesMixing(Case):
    build = Staged

    def forward(self, x):
        return self.net(x, self.global_step)


class Contextual(_Around):
    context = None

    def forward(self, x):
        return self.inner(x if self.context is None else x + self.context)


@whole_only
class TensorHandedOverInAnAttribute(Case):
    build = Contextual

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 16)

    def loss(self, batch):
        self.net.context = self.encoder(batch[0]).mean(0) if self.global_step > 2 else None
        return super().loss(batch)


@whole_only
class StepValueOfAMetric(Case):
    def __init__(self):
        super().__init__()
        self.accuracy = Accuracy("multiclass", num_classes=4, ignore_index=0)

    def loss(self, batch):
        self.accuracy(out := self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)
        return F.cross_entropy(out, batch[1])


@whole_only
class GathersItsNegatives(Case):
    def offset(self):
        return dist.get_rank() if dist.is_initialized() else 0

    def loss(self, batch):
        a, b = self(batch[0]), self(batch[0].flip(1))
        everyone = torch.cat(all_gather(a)) if dist.is_initialized() else a
        own = F.one_hot(torch.arange(len(a)) + self.offset() * len(a), len(everyone)).bool()
        return ((a @ everyone.T).masked_fill(own, -1e9).logsumexp(1) - (a * b).sum(1)).mean()


@expect(refused={"ddp fsdp pipeline": "written for stock DDP"})
class FindsItsRowsByGlobalRank(GathersItsNegatives):
    def offset(self):
        return self.global_rank


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        mean = x.detach().mean(0)
        if dist.is_initialized():
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        self.centre = 0.9 * self.centre + 0.1 * mean
        return x - self.centre


@whole_only
class LayerAveragesOverRanks(Case):
    def build(self):
        return mlp().append(Centred())


@whole_only
class DividesByTheWorldSize(Validated):
    def validation_step(self, batch, batch_idx):
        right = (self(batch[0]).argmax(1) == batch[1]).sum().float()
        if self.trainer.world_size > 1:
            dist.all_reduce(right)
        self.log("right", right / self.trainer.world_size + self.all_gather(batch[1]).sum(0))


@expect(refused={"ddp fsdp pipeline": "same step on the same batch"})
class MixesByRank(Case):
    def loss(self, batch):
        order = torch.randperm(len(batch[1]), generator=torch.Generator().manual_seed(self.global_rank))
        return super().loss((batch[0][order], batch[1][order]))


class Graphs:
    """Each sample is a chain of nodes."""

    def __init__(self, samples):
        sizes = torch.tensor([len(nodes) for nodes, _ in samples])
        self.x, self.y = torch.cat([nodes for nodes, _ in samples]), torch.stack([label for _, label in samples])
        self.owner = torch.arange(len(sizes)).repeat_interleave(sizes)
        sources = (self.owner[1:] == self.owner[:-1]).nonzero()[:, 0]
        self.edges = torch.stack([sources, sources + 1])


class Convolution(nn.Linear):
    def forward(self, x, edges):
        return super().forward(x.index_add(0, edges[1], x[edges[0]])).tanh()


class GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Convolution(16, WIDTH), Convolution(WIDTH, WIDTH), nn.Linear(WIDTH, 4)

    def forward(self, graphs):
        nodes = self.second(self.first(graphs.x, graphs.edges), graphs.edges)
        return self.head(nodes.new_zeros(len(graphs.y), WIDTH).index_add(0, graphs.owner, nodes) / 4)


def chains():
    return [(draw(2 + number % 5, 16, seed=number), label) for number, label in enumerate(points()[1])]


@whole_only
class BatchOfGraphs(Case):
    build = GraphNetwork

    def train_dataloader(self):
        return DataLoader(chains(), 16, collate_fn=Graphs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits(batch), batch.y)

    def logits(self, graphs):
        return self.net(graphs)


@whole_only
class GraphLayersCalledByTheStep(BatchOfGraphs):
    def logits(self, graphs):
        return GraphNetwork.forward(self.net, graphs)


@whole_only
class GraphsChangedByTheStep(BatchOfGraphs):
    def logits(self, graphs):
        graphs.x = graphs.x * (1 + self.global_step // 3)
        return self.net(graphs)


@whole_only
class PaddedToTheLongest(Case):
    def train_dataloader(self):
        def collate(samples):
            return pad_sequence([nodes for nodes, _ in samples], True), torch.stack([label for _, label in samples])

        return DataLoader(sorted(chains(), key=lambda sample: len(sample[0])), 16, collate_fn=collate)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).mean(1), batch[1])


@whole_only
class MaskThatIsFullAtFirst(Case):
    def train_dataloader(self):
        x, y = points()
        return batches(x, y.float().masked_fill((torch.arange(37) > 16) & (torch.arange(37) < 23), torch.nan))

    def loss(self, batch):
        known = ~batch[1].isnan()
        return (self(batch[0])[known, 0] - batch[1][known]).square().mean()


@whole_only
class MixupInSomeBatches(Case):
    def loss(self, batch):
        x, y = batch
        if self.global_step % 3 < 2:
            return super().loss(batch)
        return super().loss((0.7 * x + 0.3 * x.flip(0), y)) + super().loss((x, y.flip(0)))


@whole_only
class ScoreInABatchHook(Evaluated):
    def validation_step(self, batch, batch_idx):
        return self(batch[0])

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.log("spread", outputs.var(correction=0) + batch[0].max())


@whole_only
class BatchesOfOneFillAList(Evaluated):
    def val_dataloader(self):
        return batches(*points(3), size=1)

    def validation_step(self, batch, batch_idx):
        self.scores.extend(self(batch[0]).softmax(1))

    def run(self, trainer):
        self.scores = []
        super().run(trainer)
        return torch.stack(self.scores)


class Tagged(torch.Tensor):
    def new_empty(self, size, **options):
        return self.as_subclass(torch.Tensor).new_empty(size=size, **options).as_subclass(Tagged)


@whole_only
class TensorSubclass(Case):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].as_subclass(Tagged), batch[1]

    def loss(self, batch):
        out = self(batch[0])
        assert type(out) is Tagged
        return F.cross_entropy(out, batch[1]).as_subclass(torch.Tensor)


class Distilled(_Around):
    """Its teacher is built at the first call, and kept where no snapshot reaches."""

    def __init__(self):
        super().__init__()
        stored = mlp().state_dict()

        @functools.cache
        def teacher():
            network = mlp()
            network.load_state_dict(stored)
            return network.requires_grad_(False)

        self.teacher = teacher

    def forward(self, x):
        return self.inner(x) - self.teacher()(x)


@whole_only
class CachedTeacher(Case):
    build = Distilled


class Projected(_Around):
    def __init__(self):
        super().__init__()
        self.projection = functools.cache(lambda: torch.randn(16, 16) / 4)

    def forward(self, x):
        return self.inner(x @ self.projection())


@whole_only
class CachedRandomMatrix(Evaluated):
    build = Projected

    def validation_step(self, batch, batch_idx):
        self.log("error", (self(batch[0]) - self.net.inner(batch[0] @ self.net.projection())).abs().max())
        self.log("rank", torch.linalg.matrix_rank(self.net.projection()).float())


class Noisy(_Around):
    def forward(self, x):
        return self.inner(x + torch.randn_like(x))


@whole_only
class SameNoiseInEachValidation(Validated):
    build = Noisy

    def loss(self, batch):
        return F.cross_entropy((self.net.inner if self.training else self.net)(batch[0]), batch[1])

    def on_validation_batch_start(self, batch, batch_idx):
        torch.manual_seed(batch_idx)


@whole_only
class StateOutsideTheModule(Case):
    def run(self, trainer):
        counter, self.items = itertools.count(1), queue.Queue()
        self.warm_up = lambda: min(1, next(counter) / 10)
        trainer.fit(self)
        return self.items.qsize(), self.warm_up()

    def loss(self, batch):
        self.items.put(len(batch[0]))
        return super().loss(batch) * self.warm_up()


@whole_only
class SamplerOfALibrary(Case):
    def train_dataloader(self):
        rows, trainer = TensorDataset(*points()), self.trainer
        return DataLoader(rows, 16, sampler=DistributedSampler(rows, trainer.world_size, trainer.global_rank, seed=3))


class Writer(L.pytorch.callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, *numbers):
        with Path("written").open("a") as file:
            np.savetxt(file, torch.cat([torch.tensor(batch_indices)[:, None], prediction, batch[0]], 1))
        trainer.strategy.barrier()


@whole_only
class PredictionWriter(Case):
    trains = False

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def run(self, trainer):
        trainer.callbacks.append(Writer())
        trainer.predict(self, self.train_dataloader())
        trainer.strategy.barrier()
        return torch.tensor(np.loadtxt("written"))


@whole_only
class FirstRankReadsTheBatch(Case):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.shown = batch[0][:2].sum().item()

    def training_step(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            self.log("first", batch[1][-1].float())
        return super().training_step(batch, batch_idx)


@whole_only
class TextInTheBatch(Case):
    def train_dataloader(self):
        return DataLoader(
            [{"x": x, "y": y, "name": "a" * n} for n, (x, y) in enumerate(zip(*points(), strict=True))], 16
        )

    def loss(self, batch):
        weights = torch.tensor([float(len(name)) for name in batch["name"]]) / 30
        return (F.cross_entropy(self(batch["x"]), batch["y"], reduction="none") * weights).mean()


class TwoViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.BatchNorm1d(16), mlp()

    def forward(self, x):
        return self.inner(torch.cat([self.norm(half) for half in x.chunk(2)]))


@whole_only
class BatchNormOnEachHalf(Case):
    build = TwoViews


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(16, 16), mlp()
        self.rate, self.options, self.drop_ratio = np.float64(0), {"capacity": None}, 0.3

    def forward(self, x):
        return self.rest(self.mix(self.first(x)))


class _Switching(Case):
    """Its step turns the network's rate and options on at the fourth batch."""

    def loss(self, batch):
        if self.global_step == 3:
            self.net.rate, self.net.options["capacity"] = np.float64(0.5), 6
        return super().loss(batch)


@whole_only
class NumpyRate(_Switching):
    class Network(Switched):
        def mix(self, hidden):
            return hidden + self.rate * hidden.flip(0)

    build = Network


@whole_only
class CapacityInADictionary(_Switching):
    class Network(Switched):
        def mix(self, hidden):
            return (
                hidden * (torch.arange(len(hidden), device=hidden.device) < (self.options["capacity"] or 99))[:, None]
            )

    build = Network


@whole_only
class MixesOnlyWithGradients(_Switching):
    class Network(Switched):
        def mix(self, hidden):
            return hidden + hidden.flip(0) if torch.is_grad_enabled() else hidden

    build = Network


@whole_only
class DetachesHalfTheBatch(_Switching):
    class Network(Switched):
        def mix(self, hidden):
            return torch.cat([hidden[: len(hidden) // 2], hidden[len(hidden) // 2 :].detach()])

    build = Network


@whole_only
class DropsByTheBatchsQuantile(_Switching):
    class Network(Switched):
        def mix(self, hidden):
            return hidden * (hidden > hidden.quantile(self.drop_ratio)) if self.drop_ratio else hidden

    build = Network


class ByLength(_Around):
    def forward(self, x):
        return self.inner((x + x.flip(0) if x.shape[1] > 4 else x).mean(1))


@whole_only
class MixesLongSequences(Case):
    build = ByLength

    def loss(self, batch):
        return super().loss((batch[0][:, None].repeat(1, 2 + self.global_step, 1), batch[1]))


@whole_only
class KeepsAGradient(Case):
    earlier = 0

    def on_before_optimizer_step(self, optimizer):
        gradient = self.net[4].weight.grad.detach()
        self.log("change", (gradient - self.earlier).norm())
        self.earlier = gradient


class _Imputes(nn.Module):
    """A missing value gets the mean of the batch. The first batches have none."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(torch.where(x.isnan(), x.nanmean(0), x))


@expect(shares="")
class ImputesInFirstLayer(Case):
    def build(self):
        return nn.Sequential(_Imputes(), *mlp())

    def train_dataloader(self):
        x, y = points(80)
        x[50::3, ::2] = torch.nan
        return batches(x, y)


@expect(shares="")
class ImputesBetweenLayers(ImputesInFirstLayer):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, x):
            x = torch.where(x.isnan(), x.nanmean(0), x)
            for layer in self.layers:
                x = layer(x)
            return x

    def build(self):
        return self.Net()
