from itertools import count

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch.nn import functional as F

from lightning_app.data import DigitsDataModule, SyntheticDataModule
from lightning_app.data.digits import read_digits
from lightning_app.data.tensors import Images
from lightning_app.errors import UserError
from lightning_app.models import LeNet5

PIXELS = torch.randint(256, (30, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def ready(data):
    data.setup()
    return data


@settings(derandomize=True, deadline=None, max_examples=25)
@given(rows=st.lists(st.integers(0, 29), min_size=1, max_size=9), ranks=st.integers(1, 3), epoch=st.integers(0, 99))
def test_shifts_do_not_depend_on_how_a_batch_is_divided(rows, ranks, epoch):
    images = Images(PIXELS, torch.arange(30), shift=2, epoch=lambda: epoch)

    def fetch(share):
        return images.__getitems__(share)[0]

    shares = [share.tolist() for share in torch.tensor(rows).chunk(ranks)]
    assert torch.equal(torch.cat([fetch(share) for share in shares]), fetch(rows))


def test_a_shift_is_a_translation_over_black_and_every_one_occurs():
    plain, shifted = (Images(PIXELS, torch.arange(30), shift, count().__next__) for shift in (0, 1))
    padded = F.pad(plain[-1][0], [1] * 4, value=-1)
    moves = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    served = torch.stack([shifted[-1][0] for _ in range(100)])
    assert torch.equal(served.unique(dim=0), torch.stack(moves).unique(dim=0))


@pytest.mark.parametrize(("distribution", "mean", "deviation"), [("uniform", 0.5, 12**-0.5), ("normal", 0, 1)])
def test_synthetic_rows_depend_on_their_own_seed_only(distribution, mean, deviation):
    def batch(loader, seed=0):
        data = ready(SyntheticDataModule(200, 50, distribution, seed, batch_size=200, shuffle=False))
        return next(iter(getattr(data, f"{loader}_dataloader")()))

    inputs, labels = batch("train")
    assert inputs.shape == (200, 50)
    assert [inputs.mean().item(), inputs.std().item()] == pytest.approx([mean, deviation], abs=0.03)
    assert labels.unique().tolist() == [0, 1]
    for loader in ("val", "test", "predict"):
        torch.testing.assert_close(batch(loader), (inputs, labels), rtol=0, atol=0)
    assert not torch.equal(batch("train", seed=1)[0], inputs)


@pytest.mark.parametrize("option", [{"rows": 0}, {"features": 0}, {"distribution": "flat"}])
def test_bad_synthetic_options_are_named(option):
    with pytest.raises(UserError, match=f"{next(iter(option))} is"):
        SyntheticDataModule(**option)


def test_the_digits_are_those_of_scikit_learn():
    pixels, labels = read_digits()
    expected = load_digits()
    assert labels.tolist() == expected.target.tolist()
    assert (pixels / 255 * 16).round().tolist() == expected.images.tolist()


def test_each_digit_is_in_one_split():
    splits = ready(DigitsDataModule()).splits
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 1294, "val": 144, "test": 359}
    assert torch.cat([rows.inputs for rows in splits.values()]).unique(dim=0).shape == (1797, 1, 32, 32)


class CountsRows(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = LeNet5()
        self.rows = {"train": 0, "val": 0}

    def training_step(self, batch):
        self.rows["train"] += len(batch[0])
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.rows["val"] += len(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.filterwarnings("error:Total length")
def test_a_stock_trainer_runs_without_a_validation_split(tmp_path):
    module, data = CountsRows(), DigitsDataModule(val_split=0, test_split=0.9)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, barebones=True)
    trainer.fit(module, data)
    assert module.rows == {"train": 180, "val": 0}
    assert trainer.limit_val_batches == 1.0
    with pytest.raises(UserError, match="val_split holds out no sample"):
        trainer.validate(module, data)
