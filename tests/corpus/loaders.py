"""Loaders, streams and batches of every shape."""

import dataclasses

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)

from tests.corpus.case import Case, Evaluated, batches, draw, expect, points


def samples(rows=37):
    return list(zip(*points(rows), strict=True))


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Stream(IterableDataset):
    def __init__(self, part=lambda: (0, 1)):
        self.part = part

    def __iter__(self):
        first, step = self.part()
        return iter(samples()[first::step])


@expect(core=True)
class Streams(Case):
    def train_dataloader(self):
        return DataLoader(Stream(), 16)


class StreamSplitByWorker(Case):
    def train_dataloader(self):
        return DataLoader(Stream(lambda: (get_worker_info().id, 2)), 16, num_workers=2, persistent_workers=True)


@expect(refused={"ddp fsdp pipeline": "remove the split by rank"})
class StreamSplitByRank(Case):
    def train_dataloader(self):
        return DataLoader(Stream(rank_and_size), 16)


@expect(refused={"ddp fsdp pipeline": "remove the split by rank"})
class SamplerSplitByRank(Case):
    def train_dataloader(self):
        rank, size = rank_and_size()
        return DataLoader(samples(32), 8, sampler=range(rank, 32, size))


class ReloadsEachEpoch(Case):
    trainer_options = {"reload_dataloaders_every_n_epochs": 1}

    def train_dataloader(self):
        return batches(*points(21 + 16 * self.current_epoch, seed=self.current_epoch))


class RandomSplitInSetup(Case):
    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.train, self.val = random_split(TensorDataset(*points(50)), [37, 13])

        def train_dataloader(self):
            return DataLoader(self.train, 16)

    def run(self, trainer):
        trainer.fit(self, self.Data())


class BucketedBatches(Case):
    def train_dataloader(self):
        return DataLoader(samples(), batch_sampler=[list(range(9)), [20], list(range(21, 37))])


class _TwoLoaders(Case):
    def loss(self, batch):
        return sum(F.cross_entropy(self(x), y) for x, y in batch.values())


class TwoLoaders(_TwoLoaders):
    def train_dataloader(self):
        return {"labelled": batches(*points(32)), "other": batches(*points(16, seed=3), size=8)}


class TwoUnevenLoaders(_TwoLoaders):
    def train_dataloader(self):
        return CombinedLoader({"a": batches(*points(32)), "b": batches(*points(6, seed=3), size=5)})


@expect(shares="")
class CollateDropsSamples(Case):
    def train_dataloader(self):
        return DataLoader(samples(32), 16, collate_fn=lambda rows: default_collate([r for r in rows if r[0][0] < 0.5]))


class DetectionBatch(Case):
    def train_dataloader(self):
        rows = [(x, {"labels": y[None]}) for x, y in samples(4)]
        return DataLoader(rows, 2, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))

    def loss(self, batch):
        images, targets = batch
        return super().loss((torch.stack(images), torch.cat([target["labels"] for target in targets])))


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


@expect(core=True)
class DataclassBatch(Case):
    def train_dataloader(self):
        return DataLoader(samples(), 16, collate_fn=lambda rows: Record(*default_collate(rows)))

    def loss(self, batch):
        return super().loss((batch.x, batch.y))


class PaddedInCollate(Case):
    def train_dataloader(self):
        def collate(rows):
            sequences, labels = zip(*rows, strict=True)
            return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.stack(labels)

        return DataLoader([(draw(1 + i % 5, 16, seed=i), y) for i, y in enumerate(points()[1])], 16, collate_fn=collate)

    def forward(self, x):
        return self.net(x.sum(1))


@expect(core=True)
class Predicts(Evaluated):
    def predict_step(self, batch, batch_idx):
        return {"logits": self(batch[0]), "label": batch[1]}

    def run(self, trainer):
        return trainer.predict(self, self.val_dataloader())


class PredictsOnGraphBatch(Evaluated):
    """A batch that is an object of its own class, as in PyTorch Geometric."""

    class Batch:
        def __init__(self, rows):
            self.x, self.y = default_collate(rows)

    def predict_step(self, batch, batch_idx):
        return self(batch.x)

    def run(self, trainer):
        return trainer.predict(self, DataLoader(samples(24), batch_size=8, collate_fn=self.Batch))


class FitsThenTestsTheBest(Case):
    trainer_options = {"enable_checkpointing": True, "val_check_interval": 2, "limit_train_batches": 2}

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    test_step = validation_step

    def configure_callbacks(self):
        return L.pytorch.callbacks.ModelCheckpoint("kept", monitor="val", mode="max")

    def run(self, trainer):
        trainer.fit(self, self.train_dataloader(), batches(*points(9)))
        return trainer.test(self, batches(*points(9, seed=5)), ckpt_path="best", verbose=False)


@expect(refused={"ddp fsdp pipeline": "remove the split by rank"})
class FilesSplitByRank(Case):
    class Files:
        def __init__(self):
            rank, size = rank_and_size()
            self.names = [f"/data/{number}.png" for number in range(32)][rank::size]

        def __len__(self):
            return len(self.names)

        def __getitem__(self, index):
            return samples()[int(self.names[index][6:-4])]

    def train_dataloader(self):
        return DataLoader(self.Files(), 8)


@expect(refused={"ddp fsdp pipeline": "remove the split by rank"})
class SubsetByRank(Case):
    def train_dataloader(self):
        rank, size = rank_and_size()
        return DataLoader(Subset(TensorDataset(*points(32)), range(rank, 32, size)), 8)


class PeeksAtLoader(Case):
    def on_train_start(self):
        self.log("peeked", next(iter(self.trainer.train_dataloader))[0].mean())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.trainer.is_global_zero:
            next(iter(self.trainer.train_dataloader))


class TimeFirstStream(Case):
    """As many time steps as samples, so that no size tells them apart."""

    class Sequences(IterableDataset):
        def __iter__(self):
            return iter(draw(16, 8, 16))

    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(16, 16)

    def train_dataloader(self):
        return DataLoader(self.Sequences(), 8, collate_fn=torch.nn.utils.rnn.pad_sequence)

    def loss(self, batch):
        return F.mse_loss(self(self.rnn(batch)[0]), batch[..., :4])


class TwoUnevenRegressions(TwoUnevenLoaders):
    def loss(self, batch):
        return sum(F.mse_loss(self(x), x[:, :4]) for x, _ in batch.values())
