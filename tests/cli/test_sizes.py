"""Stored sizes that cannot be built, or do not fit the stored weights, get one message."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_app import UserError
from lightning_app.checkpoints import sizes
from lightning_app.checkpoints.folder import write_folder
from lightning_app.checkpoints.reading import KEY
from lightning_app.models import MLP
from lightning_app.tasks import Classifier

pytestmark = [pytest.mark.usefixtures("capped"), pytest.mark.timeout(60)]


@pytest.fixture
def sized(folder, monkeypatch):
    shutil.copy(Path(__file__).with_name("sized.py"), ".")
    monkeypatch.syspath_prepend(folder)
    yield import_module("sized")
    del sys.modules["sized"]


def checkpoint_of(module, model):
    settings = {"name": "job", "model": model, "data": {"class_path": "mine.Points"}}
    return {"state_dict": module.state_dict(), "pytorch-lightning_version": L.__version__, KEY: {"settings": settings}}


def save(module_class, built_with, stored):
    module = module_class(built_with)
    module.setup("fit")
    module.configure_model()
    spec = {"class_path": f"sized.{module_class.__name__}", "init_args": {"size": stored}}
    torch.save(checkpoint_of(module, spec), "it.ckpt")
    return module


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        *((name, 10**7, "cannot be allocated") for name in ("ByHand", "Recurrent", "Repeated", "Mask", "Frozen")),
        *(("Drawn", size, "cannot be allocated") for size in (10**6, 10**12, 10**30, -1)),
        ("Deep", 10**9, "parameter tensors"),
    ],
)
def test_sizes_that_cannot_be_built_are_refused(refused, sized, monkeypatch, name, size, cause):
    monkeypatch.setattr(sizes, "MAX_PARAMETER_TENSORS", 200)
    save(getattr(sized, name), 2, size)
    error = refused("test --ckpt_path it.ckpt")
    assert cause in error and "it.ckpt" in error
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["Late", "Mask", "Frozen", "Refilled", "RefilledByRank", "Renamed"])
def test_a_module_need_not_match_its_checkpoint_when_it_is_built(cli, sized, name):
    module = save(getattr(sized, name), 50, 50)
    sized.Base.built = 0
    cli("test --ckpt_path it.ckpt")
    metrics = json.loads(Path("runs/job/version_0/metrics.json").read_text())
    assert metrics == {"real": 1, "bias": pytest.approx(module.head.bias.item())}
    assert sized.Base.built == 1


def test_the_limit_is_the_stated_one():
    assert f"| {sizes.MAX_PARAMETER_TENSORS:,} |" in (Path(__file__).parents[2] / "docs/commands.md").read_text()


def classifier(widths):
    network = {"class_path": "lightning_app.models.MLP", "init_args": {"sizes": widths}}
    return {"class_path": "lightning_app.tasks.Classifier", "init_args": {"model": network}}


@pytest.mark.parametrize("write", [torch.save, write_folder])
@pytest.mark.parametrize(("width", "cause"), [(10**6, "it.ckpt ask for sizes"), (5, "it.ckpt is of another model")])
def test_every_way_in_refuses_them(refused, write, width, cause):
    write(checkpoint_of(Classifier(MLP([3, 4, 4, 2])), classifier([3, width, width, 2])), Path("it.ckpt"))
    pytest.importorskip("onnxscript")
    for line in ("fit", "predict", "verify", "export --output net.onnx"):
        assert cause in refused(f"{line} --ckpt_path it.ckpt")
    with pytest.raises(UserError, match=cause):
        Classifier.load_from_checkpoint("it.ckpt")


def test_a_shape_with_no_numbers_behind_it_buys_no_memory(refused):
    write_folder({"state_dict": {"weight": torch.ones(2)}}, Path("folder.ckpt"))
    index = torch.load("folder.ckpt/checkpoint.pt")
    torch.save(index | {"state_dict": {"weight": torch.empty(10**13, device="meta")}}, "folder.ckpt/checkpoint.pt")
    assert "do not hold model/weight" in refused("export --ckpt_path folder.ckpt --output net.pth")


def test_data_too_large_for_memory_gets_one_message(refused):
    assert "memory ran out" in refused(f"fit --config job.yaml --data.rows {10**12}")
