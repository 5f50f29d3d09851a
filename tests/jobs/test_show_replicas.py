import contextlib
import io
import re

import lightning.pytorch as pl
import pytest
import torch

from lightning_app import UserError
from lightning_app.callbacks import ShowReplicas
from lightning_app.data import SyntheticDataModule
from lightning_app.models import TwoLinear
from lightning_app.strategies import DDPStrategy
from lightning_app.tasks import Classifier
from tests.strategies.harness import on_ranks


@on_ranks(2)
def test_each_row_is_listed_once_and_a_rank_that_drifts_is_seen(processes):
    class DriftInSecondEpoch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1 and trainer.global_rank == 1:
                with torch.no_grad():
                    module.model.output.bias += 1e-4

    trainer = pl.Trainer(
        accelerator="cpu",
        devices=processes,
        strategy=DDPStrategy(),
        max_epochs=2,
        callbacks=[DriftInSecondEpoch(), ShowReplicas()],
        enable_progress_bar=False,
    )
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(UserError, match="different values"):
        # The last batch has one row, so rank 1 runs a filler row that must not be listed.
        trainer.fit(Classifier(TwoLinear()), SyntheticDataModule(rows=9, batch_size=4))
    printed = trainer.strategy.broadcast(output.getvalue())
    shares = [[int(row) for row in rows.split()] for rows in re.findall(r"samples: (.*)", printed)]
    assert [len(share) for share in shares] == [5, 4, 5, 4]
    assert sorted(shares[0] + shares[1]) == sorted(shares[2] + shares[3]) == list(range(9))
    assert shares[:2] != shares[2:]
    assert re.findall(r"The weights (are equal|DIFFER)", printed) == ["are equal", "DIFFER"]


def test_a_long_list_is_cut_short_under_a_stock_strategy(tmp_path, capsys):
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=[ShowReplicas(limit=3)], default_root_dir=tmp_path, barebones=True
    )
    trainer.fit(Classifier(TwoLinear()), SyntheticDataModule(rows=5, batch_size=2, shuffle=False))
    assert "5 samples: 0 1 2 ...\n" in capsys.readouterr().out
