import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli, folder, refused  # noqa: F401
from tests.text.tiny import make_tokenizer, prose, write_model

JOB = """
name: text
trainer: {max_epochs: 1, accelerator: cpu, num_sanity_val_steps: 0, logger: false}
model:
  class_path: lightning_app.tasks.LanguageModel
  init_args: {model: tiny, optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.02}}}
data:
  class_path: lightning_app.data.TextDataModule
  init_args: {data_dir: play.txt, sequence_length: 16, batch_size: 8, val_split: 0.2, cache_dir: cache}
"""


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def job(folder, tiny):  # noqa: F811
    """Adds text.yaml to the user's folder, with its model in tiny/ and its text in play.txt."""
    shutil.copytree(tiny, "tiny")
    Path("play.txt").write_text(prose(250), encoding="utf-8")
    Path("text.yaml").write_text(JOB)
