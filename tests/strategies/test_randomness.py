"""The strategies seed the generators by position. Draws that stock Lightning keeps independent must stay so."""

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler

from lightning_app.callbacks import PredictionWriter
from tests.strategies.harness import on_ranks, stock_trainer, trainer_for


class Keeps(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch, batch_idx):
        self.trained.append(batch)
        return self.layer(torch.ones(1, 1)).sum()

    def validation_step(self, batch, batch_idx):
        self.validated.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def ours(**options):
    return trainer_for("ddp", 1, num_sanity_val_steps=0, **options)


def test_each_fit_has_another_order_until_the_user_seeds_again():
    def rounds(seed):
        module = Keeps()
        for number in range(3):
            seed(number)
            ours(max_steps=1).fit(module, DataLoader(range(1000), 4, shuffle=True))
        return [tuple(batch.tolist()) for batch in module.trained]

    def once(number):
        return number or L.seed_everything(5, verbose=False)

    assert len(set(rounds(once))) == len(set(rounds(torch.manual_seed))) == 3
    assert rounds(once) == rounds(once)
    assert len(set(rounds(lambda _: L.seed_everything(5, verbose=False)))) == 1


def test_numpy_and_torch_draw_independently():
    class Flips(Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return 2 * np.random.randint(2) + torch.randint(2, ())

    module = Keeps()
    ours(max_epochs=1).fit(module, DataLoader(Flips(), 200))
    assert module.trained[0].bincount(minlength=4).min() > 20


def test_reloaded_training_and_validation_data_are_drawn_independently():
    class Draws(Keeps):
        def train_dataloader(self):
            return DataLoader(torch.rand(8), 8)

        val_dataloader = train_dataloader

    module = Draws()
    ours(max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(module)
    assert len(torch.cat(module.trained + module.validated).unique()) == 48


class Chunks(Sampler):
    def __init__(self):
        self.generator, self.start = torch.Generator().manual_seed(0), 0

    def __len__(self):
        return 4

    def __iter__(self):
        yield from (self.start + torch.randperm(4, generator=self.generator)).tolist()
        self.start += 4


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(12))


class Shards(IterableDataset):
    number = 0

    def __len__(self):
        return 2

    def __iter__(self):
        self.number += 1
        yield from (10 * self.number, 10 * self.number + 1)


@pytest.mark.parametrize(
    "loaders",
    [
        lambda: [DataLoader(range(99), 4, sampler=Chunks())],
        lambda: [DataLoader(Stream()), DataLoader(range(3))],
        lambda: [DataLoader(range(10)), DataLoader(Shards())],
    ],
    ids=["a sampler with state", "cycled beside a stream", "cycled with state"],
)
def test_a_loader_that_needs_no_global_seed_gives_the_batches_of_stock_lightning(loaders):
    found, expected = Keeps(), Keeps()
    ours(max_epochs=2).fit(found, loaders())
    stock_trainer(max_epochs=2).fit(expected, loaders())
    assert [batch[-1].tolist() for batch in found.trained] == [batch[-1].tolist() for batch in expected.trained]


def test_each_validation_draws_other_samples_from_a_samplers_generator():
    module, trainer = Keeps(), ours()
    loader = DataLoader(range(1000), 4, sampler=RandomSampler(range(1000), True, 4, torch.Generator().manual_seed(1)))
    for _ in range(2):
        trainer.validate(module, loader, verbose=False)
    assert not torch.equal(*module.validated)


@on_ranks(2)
def test_a_transfer_hook_draws_other_numbers_on_each_replica(processes):
    class Noisy(Keeps):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.rand(len(batch))

    module, ranks = Noisy(), [None] * processes
    trainer_for("ddp", processes, {"whole_batch": False}, max_epochs=1).fit(module, DataLoader(Stream(), 4))
    torch.distributed.all_gather_object(ranks, torch.cat(module.trained).tolist())
    assert len({*ranks[0], *ranks[1]}) == 12


def test_written_predictions_name_their_samples_after_a_shuffle_or_a_skipped_batch(tmp_path):
    class Predicts(Keeps):
        def predict_step(self, batch, batch_idx):
            return [None, {"x": batch}, {"x": batch, "late": -batch}][batch_idx]

    (tmp_path / "predictions.pt").touch()
    trainer = ours(callbacks=[PredictionWriter()], default_root_dir=tmp_path)
    trainer.predict(Predicts(), DataLoader(range(6), batch_size=2, sampler=[0, 1, 5, 4, 2, 3]))
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert lines == ["index,x,late", "5,5,", "4,4,", "2,2,-2", "3,3,-3"]
    assert not (tmp_path / "predictions.pt").exists()


def test_a_seed_that_a_hook_sets_reaches_the_steps_of_that_loop():
    class Seeds(Keeps):
        def on_validation_epoch_start(self):
            torch.manual_seed(123)

        def validation_step(self, batch, batch_idx):
            drawn.append(torch.rand(3))

    drawn = []
    ours().validate(Seeds(), DataLoader(range(2)), verbose=False)
    assert torch.cat(drawn).equal(torch.rand(6, generator=torch.Generator().manual_seed(123)))
