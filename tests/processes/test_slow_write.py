import subprocess
import sys

import pytest

from lightning_app.checkpoints.reading import read_checkpoint

SCRIPT = """
import time, lightning as L, torch
from lightning_app.callbacks import LastCheckpoint
from lightning_app.processes import ranks
from lightning_app.strategies import DDPStrategy

ranks._GRACE_SECONDS, save = 0, torch.save
torch.save = lambda *args, **kwargs: (isinstance(args[0], dict) and time.sleep(5), save(*args, **kwargs))

class Job(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        raise ValueError("a bug in the validation")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

batches = torch.utils.data.DataLoader(torch.ones(16, 4), 4)
options = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "num_sanity_val_steps": 0, "logger": False}
L.Trainer(strategy=DDPStrategy(), callbacks=[LastCheckpoint()], **options).fit(Job(), batches, batches)
"""


@pytest.mark.slow
def test_a_write_is_finished_although_another_rank_has_failed(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode and "a bug in the validation" in done.stderr
    assert read_checkpoint(tmp_path / "checkpoints" / "last.ckpt")["global_step"] == 4
