"""What a run says of its own speed."""

import re
import time
from contextlib import redirect_stdout
from io import StringIO

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_app.callbacks import progress, rates
from tests.strategies.harness import each_layout, on_ranks, stock_trainer, trainer_for
from tests.strategies.modules import Base


class Tokens(L.LightningModule):
    """A batch has 4 samples of 5 tokens, of which 3 are no padding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 7))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch["input_ids"]).mT, batch["input_ids"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        ids = torch.randint(7, (16, 5), generator=torch.Generator().manual_seed(0))
        return DataLoader([{"input_ids": row, "attention_mask": torch.arange(5) < 3} for row in ids], 4)


class Notes(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_metrics(self, metrics, step=None):
        self.rows.setdefault(step, {}).update(metrics)


def plain_losses_and_norms():
    module, found = Tokens(), []
    optimizer = module.configure_optimizers()
    for batch in module.train_dataloader():
        (loss := module.training_step(batch)).backward()
        found.append((loss.item(), nn.utils.clip_grad_norm_(module.parameters(), 0.1).item()))
        optimizer.step()
        optimizer.zero_grad()
    return list(zip(*found, strict=True))


@on_ranks(2)
@each_layout
@pytest.mark.parametrize("device", ["cpu", "pretend"])
def test_the_logged_norm_tokens_and_utilisation_are_those_of_the_whole_batch(processes, layout, device):
    options = {"logger": (notes := Notes()), "log_every_n_steps": 1, "callbacks": [rates.RateMonitor()]}
    trainer = trainer_for(layout, processes, device=device, max_epochs=1, gradient_clip_val=0.1, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rates, "peak_flops", lambda device, precision: 1e6)
        trainer.fit(Tokens())
    rows = list(trainer.strategy.broadcast(notes.rows).values())
    assert [row["GradientNorm/train"] for row in rows] == pytest.approx(plain_losses_and_norms()[1], rel=1e-5)
    for row in rows:
        assert row["TokensPerSecond/train"] == pytest.approx(3 * row["SamplesPerSecond/train"], rel=1e-5)
        assert row["MFU/train"] == pytest.approx(row["TokensPerSecond/train"] * 6 * (64 + 56) / 2e6, rel=1e-5)
        assert 0.05 < row["PeakMemory/train"] < 20  # GB


def test_piped_progress_shows_the_loss_and_the_time_left(monkeypatch):
    class Minute(L.Callback):
        def on_train_batch_start(self, *args):
            clock[0] += 60

    clock = [0.0]
    monkeypatch.setattr(progress, "time", type(time)("time"))
    progress.time.monotonic = lambda: clock[0]
    options = {"callbacks": [Minute(), progress.Progress()], "enable_progress_bar": True, "gradient_clip_val": 0.1}
    with redirect_stdout(StringIO()) as said:
        stock_trainer(max_epochs=2, **options).fit(Tokens())
    lines = re.findall(r"Epoch 1/2  batch \d/4  loss (\S+)  (\S+) left", said.getvalue())
    assert [float(loss) for loss, _ in lines] == pytest.approx(plain_losses_and_norms()[0], rel=1e-4)
    assert [left for _, left in lines] == ["07:00", "06:00", "05:00", "04:00"]


def test_an_epoch_shows_its_own_metrics_and_no_earlier_ones():
    class Numbered(Base):
        def on_train_epoch_end(self):
            self.log("number", self.current_epoch + 1.0)

    options = {"callbacks": [progress.Progress()], "enable_progress_bar": True, "check_val_every_n_epoch": 2}
    with redirect_stdout(StringIO()) as said:
        stock_trainer(max_epochs=4, **options).fit(module := Numbered(), module.loader(), module.loader())
    lines = said.getvalue().splitlines()
    assert [" val " in line for line in lines] == [False, True, False, True]
    assert all(" train_epoch " in line and f" number {n} " in line for n, line in enumerate(lines, 1))
