"""Stored sizes that do not fit the stored weights are refused before they are allocated, and no others are."""

import json
import shutil
import sys
from importlib import import_module
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_app import UserError
from lightning_app.checkpoints import KEY, sizes, write_folder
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
        ("ByHand", 10**6, "weight would have the shape (1000000, 1000000), and has the shape (2, 2)"),
        ("ByHand", 12_000, "do not fit the weights"),  # There would be room for it.
        ("Drawn", 10**6, "do not fit the weights"),
        ("Recurrent", 10**6, "do not fit the weights"),
        ("Repeated", 10**6, "do not fit the weights"),
        ("Late", 10**6, "do not fit the weights"),
        ("Deep", 10**9, "parameter tensors"),
        ("Mask", 10**7, "GiB"),
        ("Peeks", 10**7, "GiB"),
        ("Frozen", 10**7, "GiB"),
        ("Drawn", 10**12, "cannot be allocated"),
        ("Drawn", 10**30, "cannot be allocated"),
        ("Drawn", -1, "cannot be allocated"),
    ],
)
def test_sizes_that_the_weights_do_not_bear_out_are_refused(refused, sized, monkeypatch, name, size, cause):
    monkeypatch.setattr(sizes, "SPARE_PARAMETERS", 200)
    save(getattr(sized, name), 2, size)
    error = refused("test --ckpt_path it.ckpt")
    assert cause in error and "it.ckpt" in error
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "large", "builds"),
    [
        ("ByHand", False, 1),
        ("Recurrent", False, 1),
        ("Late", False, 2),
        *((name, True, 2) for name in ("Mask", "Peeks", "Frozen", "Refilled", "Trimmed")),
        *((name, True, 2) for name in ("RefilledByRank", "Renamed", "Cached")),
    ],
)
def test_a_module_may_be_larger_than_its_checkpoint(cli, sized, name, large, builds):
    size = sized.BACKBONE if large else 2
    module = save(getattr(sized, name), size, size)
    sized.Base.built = 0
    sized.table.cache_clear()
    cli("test --ckpt_path it.ckpt")
    metrics = json.loads(Path("runs/job/version_0/metrics.json").read_text())
    assert metrics == {"real": 1, "bias": pytest.approx(module.head.bias.item())}
    assert sized.Base.built == builds


def test_empty_tensors_that_a_constructor_keeps_from_the_trial_are_reported(refused, sized):
    save(sized.Hoarded, 2, sized.BACKBONE)
    assert "kept tensors from that trial" in refused("test --ckpt_path it.ckpt")


def classifier(widths):
    network = {"class_path": "lightning_app.models.MLP", "init_args": {"sizes": widths}}
    return {"class_path": "lightning_app.tasks.Classifier", "init_args": {"model": network}}


@pytest.mark.parametrize("write", [torch.save, write_folder])
def test_every_way_in_refuses_them(refused, write):
    write(checkpoint_of(Classifier(MLP([3, 4, 4, 2])), classifier([3, 10**6, 10**6, 2])), Path("it.ckpt"))
    pytest.importorskip("onnxscript")
    for line in ("fit", "predict", "verify", "export --output net.onnx"):
        assert "do not fit the weights in it.ckpt" in refused(f"{line} --ckpt_path it.ckpt")
    with pytest.raises(UserError, match="do not fit the weights"):
        Classifier.load_from_checkpoint("it.ckpt")


def test_a_shape_with_no_numbers_behind_it_buys_no_memory(refused):
    with torch.device("meta"):
        checkpoint = checkpoint_of(Classifier(MLP([10**7, 10**7])), classifier([10**7, 10**7]))
    checkpoint["state_dict"] = {name: torch.zeros(()).expand(t.shape) for name, t in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "it.ckpt")
    assert "GiB" in refused("test --ckpt_path it.ckpt")

    write_folder({"state_dict": {"weight": torch.ones(2)}}, Path("folder.ckpt"))
    index = torch.load("folder.ckpt/checkpoint.pt")
    torch.save(index | {"state_dict": {"weight": torch.empty(10**13, device="meta")}}, "folder.ckpt/checkpoint.pt")
    assert "do not hold model/weight" in refused("export --ckpt_path folder.ckpt --output net.pth")


def test_data_too_large_for_memory_gets_one_message(refused):
    assert "memory ran out" in refused(f"fit --config job.yaml --data.rows {10**12}")
