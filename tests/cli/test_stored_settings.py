"""A checkpoint's settings lead only to models, tasks, data modules, optimizers and schedulers."""

import json
from pathlib import Path

import pytest
import torch

from lightning_app import UserError
from lightning_app.checkpoints.reading import KEY
from lightning_app.tasks import Classifier

# A harmless script that shows whether it was imported.
SCRIPT = "open('imported', 'w').close()\ndef run(*args): pass\nclass Plain: pass\n"
MLP = {"class_path": "lightning_app.models.MLP"}
WRITER = {"class_path": "logging.FileHandler", "init_args": {"filename": "imported"}}


def task(**arguments):
    return {"class_path": "lightning_app.tasks.Classifier", "init_args": {"model": MLP, **arguments}}


def resnet(**arguments):
    return task(model={"class_path": "torchvision.models.resnet18", **arguments})


@pytest.mark.parametrize(
    "model",
    [
        WRITER,
        {"class_path": "script.Plain"},
        task(model={"class_path": "script.run"}),
        task(model=WRITER),
        task(model=json.dumps(WRITER)),
        task(model="nested.yaml"),
        task(optimizer="script.run"),
        task(optimizer={"class_path": "torch.load"}),
        task(freeze=json.dumps([WRITER])),
        task(**{"model.class_path": "script.Plain"}),
        resnet(init_args={"norm_layer": "script.run"}),
        resnet(dict_kwargs={"norm_layer": WRITER}),
        "script.Plain",
    ],
)
def test_anything_else_is_refused_before_it_is_imported_or_called(cli, model):
    Path("script.py").write_text(SCRIPT)
    Path("nested.yaml").write_text("class_path: script.Plain")
    torch.save({"state_dict": {}, KEY: {"settings": {"model": model}}}, "other.ckpt")
    assert "refused" in cli("test --ckpt_path other.ckpt", status=1).err
    with pytest.raises(UserError, match="refused"):
        Classifier.load_from_checkpoint("other.ckpt")
    assert not Path("imported").exists()


def test_hyperparameters_are_checked_too_and_name_no_instantiator(cli):
    Path("script.py").write_text(SCRIPT)
    parameters = {"_class_path": "script.Plain", "_instantiator": "script.run"}
    torch.save({"state_dict": {}, "hyper_parameters": parameters}, "other.ckpt")
    assert "refused" in cli("test --ckpt_path other.ckpt", status=1).err
    assert not Path("imported").exists()


def test_a_checkpoint_chooses_neither_callbacks_nor_folders_and_a_config_replaces_what_is_refused(cli):
    cli("fit --config own.yaml")
    checkpoint = torch.load("runs/own/version_0/checkpoints/last.ckpt", weights_only=True)
    settings = checkpoint[KEY]["settings"]
    settings["trainer"] = {"callbacks": [WRITER], "default_root_dir": "imported"}
    settings["data"] = WRITER
    torch.save(checkpoint, "other.ckpt")
    assert "refused" in cli("test --ckpt_path other.ckpt", status=1).err
    assert cli("test --ckpt_path other.ckpt --data mine.Points").out.endswith("runs/own/version_1\n")
    assert not Path("imported").exists()
