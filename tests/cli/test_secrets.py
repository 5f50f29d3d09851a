"""What a class leaves out of its hyperparameters stays out of checkpoints, and a command that needs it asks for it."""

import argparse
import collections
import functools
import shlex
import stat
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import DataLoader, TensorDataset

from lightning_app import UserError
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.models import MLP
from lightning_app.tasks import Classifier
from tests.cli.test_resuming import STOPPER
from tests.strategies.harness import trainer_for

SECRET = "DUMMY-1234"
LAST = Path("runs/own/version_0/checkpoints/last.ckpt")
CODE = """
import lightning as L

class Guarded(Points):
    def __init__(self, rows: int = 10, token: str = ""):
        super().__init__(rows)
        self.save_hyperparameters(ignore=["token"])
        open("tokens.txt", "a").write(f"{token},")

class Teacher(L.LightningModule):
    def __init__(self, key: str = "", depth: int = 1):
        super().__init__()
        self.save_hyperparameters("depth")

class Student(Regression):
    def __init__(self, teacher: L.LightningModule, width: int = 4):
        super().__init__(width)
        self.save_hyperparameters()

class Scaled(Regression):
    def __init__(self, scaler=None, offset: float = 0.0, loss=nn.MSELoss()):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def test_step(self, batch, batch_idx):
        self.log("offset", self.hparams.offset)
"""
GUARDED = f"fit --name own --model mine.Regression --data mine.Guarded --data.token {SECRET} --trainer.max_epochs 2"


@pytest.fixture(autouse=True)
def code(folder):
    Path("mine.py").write_text(Path("mine.py").read_text() + CODE)


def files_with_secret():
    files = (path for path in Path().rglob("*") if path.is_file() and path.name != "tokens.txt")
    return {str(path): stat.S_IMODE(path.stat().st_mode) for path in files if SECRET.encode() in path.read_bytes()}


@pytest.mark.parametrize("kind", ["false", "true"], ids=["file", "folder"])
def test_only_a_private_config_holds_it_and_commands_ask_for_it(cli, refused, kind):
    cli(f"{GUARDED} --trainer.strategy.sharded_checkpoints {kind}")
    cli(f"export --ckpt_path {LAST} --output net.safetensors")
    cli("export --ckpt_path last --output net.pth")
    assert files_with_secret() == {"runs/own/version_0/config.yaml": 0o600}
    for command in ("fit", "test", "predict", "verify", "test --data mine.Guarded"):
        assert "cannot give --data.token" in refused(f"{command} --ckpt_path {LAST}")
    cli(f"test --ckpt_path {LAST} --data.token other")
    cli(f"test --ckpt_path {LAST} --config runs/own/version_0/config.yaml")
    cli(f"test --ckpt_path {LAST} --data mine.Points")
    assert Path("tokens.txt").read_text() == f"{SECRET},other,{SECRET},"
    assert set(files_with_secret().values()) == {0o600}


def test_an_argument_that_had_its_default_is_not_asked_for(cli):
    cli(GUARDED.replace(f"--data.token {SECRET}", ""))
    cli(f"test --ckpt_path {LAST}")
    assert Path("runs/own/version_0/config.yaml").stat().st_mode == Path("mine.py").stat().st_mode


def test_the_command_that_resumes_does_not_show_it(cli):
    Path("stopper.py").write_text(STOPPER)
    said = cli(f"{GUARDED} --trainer.callbacks+=stopper.Stop", status=143).out
    assert SECRET not in said
    cli("", *shlex.split(said.splitlines()[-2])[1:])
    assert read_checkpoint(LAST)["global_step"] == 6


def test_that_of_a_module_within_a_module_is_left_out_too(cli, refused):
    model = f"--model mine.Student --model.teacher mine.Teacher --model.teacher.key {SECRET} --model.teacher.depth 3"
    logger = '{"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "tables"}}'
    cli(f"fit --name own {model} --data mine.Points --trainer.max_epochs 1 --trainer.logger", logger)
    assert "depth: 3" in next(Path("tables").rglob("hparams.yaml")).read_text()
    assert files_with_secret() == {"runs/own/version_0/config.yaml": 0o600}
    assert "cannot give --model.teacher.key:" in refused(f"test --ckpt_path {LAST}")
    assert "depth: 3" in cli(f"test --ckpt_path {LAST} --model.teacher.key other --print_config").out


class Licensed(Classifier):
    def __init__(self, token: str = "", scaler=None):
        super().__init__(MLP([3, 2]))
        self.save_hyperparameters(ignore=["token", "model"], logger=False)


def trained(module, path):
    rows = torch.ones(2, 3)
    trainer = trainer_for("ddp", 1, max_steps=1)
    targets = torch.zeros(2, dtype=torch.long) if isinstance(module, Classifier) else rows[:, :1]
    trainer.fit(module, DataLoader(TensorDataset(rows, targets), 2))
    trainer.save_checkpoint(path)


def test_a_task_that_was_made_in_python_asks_too_and_builds_objects_only_on_request(monkeypatch):
    monkeypatch.setitem(sys.modules, __name__, types.SimpleNamespace(Licensed=Licensed))
    trained(Licensed(SECRET, types.SimpleNamespace(scale=100.0)), "task.ckpt")
    assert files_with_secret() == {}
    with pytest.raises(UserError, match="cannot give scaler and token"):
        Licensed.load_from_checkpoint("task.ckpt")
    assert Licensed.load_from_checkpoint("task.ckpt", weights_only=False, token="a").hparams.scaler.scale == 100.0


class Runs:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_commands_build_no_object_and_never_put_a_default_in_its_place(cli, refused):
    cli("fit --config own.yaml --trainer.max_epochs 1")
    odd = [Runs(), collections.defaultdict(list, a=[1]), collections.deque([1]), functools.partial(max, 1), np.float32]
    torch.save(torch.load(LAST) | {"hyper_parameters": {"odd": odd, "options": argparse.Namespace(a=Runs())}}, LAST)
    for command in ("test", "test --trainer.strategy auto", "export --output net.pth", "fit --trainer.max_epochs 2"):
        cli(f"{command} --ckpt_path {LAST}")
    assert not Path("ran").exists()

    scaled = sys.modules["mine"].Scaled
    trained(scaled(offset=7.0), "plain.ckpt")
    trained(scaled(types.SimpleNamespace(scale=100.0)), "scaled.ckpt")
    job = "test --model mine.Scaled --data mine.Points --ckpt_path"
    assert "offset  7" in cli(f"{job} plain.ckpt").out
    assert "cannot give --model.scaler:" in refused(f"{job} scaled.ckpt")
    cli(f"{job} scaled.ckpt --model.scaler null")


def test_an_object_in_the_state_of_training_stops_only_a_resume(cli, refused):
    cli("fit --config own.yaml --trainer.max_epochs 1")
    checkpoint = torch.load(LAST)
    torch.save(checkpoint | {"own entry": [Runs()]}, "entry.ckpt")
    checkpoint["optimizer_states"][0]["state"] = {0: {"projector": Runs()}}
    torch.save(checkpoint, "state.ckpt")
    cli("test --ckpt_path state.ckpt")
    for line in ("fit --ckpt_path state.ckpt", "test --ckpt_path entry.ckpt"):
        assert "holds a Python object" in refused(line)
    assert not Path("ran").exists()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(arrays.scalar_dtypes().filter(lambda kind: kind.kind in "biufc"), arrays.array_shapes(min_side=0)),
    st.booleans(),
)
def test_numpys_numbers_are_read_without_numpys_unpickling(tmp_path_factory, array, transposed):
    array, path = array.T if transposed else array, tmp_path_factory.getbasetemp() / "numpy.ckpt"
    torch.save({"state_dict": {}, "own": (array, *array.flat[:1])}, path)
    found = read_checkpoint(path)["own"]
    np.testing.assert_array_equal(found[0], array, strict=False)
    np.testing.assert_array_equal(found[1:], array.flat[:1])


def test_a_network_among_the_hyperparameters_may_get_a_local_hook(folder):
    class Hooked(Classifier):
        def __init__(self, model, rate=0.1):
            super().__init__(model)
            self.hparams.update(network=model, rate=rate)

        def on_fit_start(self):
            self.hparams.network.register_forward_hook(lambda *args: None)

    trainer = trainer_for("ddp", 1, max_steps=1)
    trainer.fit(Hooked(MLP([3, 2])), DataLoader(TensorDataset(torch.ones(2, 3), torch.tensor([0, 1]))))
    with pytest.warns(UserWarning, match="network"):
        trainer.save_checkpoint("hooked.ckpt")
    assert read_checkpoint("hooked.ckpt")["hyper_parameters"]["rate"] == 0.1


def test_a_config_with_the_key_of_a_service_is_private(cli):
    code = "import lightning as L\nclass Tracker(L.Callback):\n    def __init__(self, key: str): pass"
    Path("tracking.py").write_text(code)
    cli("fit --config job.yaml")
    cli(f"fit --config job.yaml --trainer.callbacks+=tracking.Tracker --trainer.callbacks.key {SECRET}")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(Path("runs/job").glob("*/config.yaml"))]
    assert modes == [stat.S_IMODE(Path("tracking.py").stat().st_mode), 0o600]
