import sys
import types
import zipfile
from argparse import Namespace
from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from safetensors.torch import save_file, save_model
from torch import nn

from lightning_app.checkpoints.pretrained import freeze, load_pretrained
from lightning_app.errors import UserError
from tests.blood_pressure_model.networks import OwnNetwork


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


FORMS = {
    "state dict": lambda model: model.state_dict(),
    "DDP": lambda model: prefixed(model, "module."),
    "compiled under DDP": lambda model: prefixed(model, "module._orig_mod."),
    "whole module": lambda model: model,
    "whole module in DataParallel": nn.DataParallel,
    "training script": lambda model: {
        "model_state_dict": model.state_dict(),
        "best": np.float64(3),
        "history": defaultdict(list, loss=[np.ones(2)]),
        "arguments": Namespace(rate=1),
    },
    "Lightning": lambda model: {"state_dict": prefixed(model, "net."), "hyper_parameters": AttributeDict(a=1, b=2)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_loads(form, tmp_path, capsys):
    source, model = OwnNetwork(), OwnNetwork()
    torch.save(FORMS[form](source), tmp_path / "weights.pt")
    assert load_pretrained(model, tmp_path / "weights.pt") == {}
    assert_same_weights(model, source)
    assert "Loaded 13 of 13 tensors" in capsys.readouterr().out


def test_safetensors_and_the_old_torch_format(tmp_path):
    source = OwnNetwork()
    save_file(source.state_dict(), tmp_path / "weights.safetensors")
    torch.save(source.state_dict(), tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    for path in tmp_path.iterdir():
        model = OwnNetwork()
        load_pretrained(model, path)
        assert_same_weights(model, source)


def test_a_tied_weight_needs_only_one_of_its_names(tmp_path):
    source, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    for network in (source, model):
        network[1].weight = network[0].weight
    save_model(source, tmp_path / "tied.safetensors")
    load_pretrained(model, tmp_path / "tied.safetensors")
    assert_same_weights(model, source)


def test_a_whole_module_from_a_gpu_loads_without_its_source(tmp_path, monkeypatch):
    lab = types.ModuleType("lab_model")
    lab.Net = type("Net", (OwnNetwork,), {"__module__": "lab_model"})
    source = lab.Net()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "lab_model", lab)
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(source, tmp_path / "whole.pt")
    assert b"cuda:3" in zipfile.ZipFile(tmp_path / "whole.pt").read("whole/data.pkl")
    (tmp_path / "lab_model.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    allowed = set(torch.serialization.get_safe_globals())

    model = OwnNetwork()
    load_pretrained(model, tmp_path / "whole.pt")
    assert_same_weights(model, source)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_call_in_the_file_is_not_made(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    source, model = OwnNetwork(), OwnNetwork()
    source.extra = Touches()
    torch.save(source, tmp_path / "whole.pt")
    load_pretrained(model, tmp_path / "whole.pt")
    assert_same_weights(model, source)
    assert not (tmp_path / "touched").exists()


def test_a_mismatch_is_an_error_unless_allowed(tmp_path, capsys):
    source, model = OwnNetwork(), OwnNetwork()
    weights = source.state_dict() | {"heads.sbp.weight": torch.ones(1, 9), "extra": torch.ones(1)}
    del weights["heads.dbp.bias"]
    torch.save(weights, tmp_path / "weights.pt")
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    with pytest.raises(UserError, match=r"(?s)allow_partial.*heads.dbp.bias.*extra.*heads.sbp.weight \(1, 9\)"):
        load_pretrained(model, tmp_path / "weights.pt")
    torch.testing.assert_close(model.state_dict(), before)

    load_pretrained(model, tmp_path / "weights.pt", allow_partial=True)
    assert "Loaded 11 of 13" in capsys.readouterr().out
    assert torch.equal(model.lstm.weight_hh_l1, source.lstm.weight_hh_l1)
    assert torch.equal(model.heads["sbp"].weight, before["heads.sbp.weight"])
    with pytest.raises(UserError, match="No tensor"):
        load_pretrained(nn.Linear(7, 7), tmp_path / "weights.pt", allow_partial=True)


def test_bad_files(tmp_path):
    torch.save(OwnNetwork(), tmp_path / "whole.pt")
    save_file(OwnNetwork().state_dict(), tmp_path / "whole.safetensors")
    for name in ("whole.pt", "whole.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save([1, 2], tmp_path / "list.pt")
    for path in [*tmp_path.iterdir(), tmp_path / "missing.pt"]:
        with pytest.raises(UserError, match=path.name):
            load_pretrained(OwnNetwork(), path)


def test_freezing_by_name():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))
    freeze(model, ["1", "2.b*"])
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    assert frozen == ["1.weight", "1.bias", "2.bias"]
    with pytest.raises(UserError, match=r"no 'lstm'.*0, 1, 2"):
        freeze(model, ["lstm"])
    with pytest.raises(UserError, match="nothing to train"):
        freeze(model, ["*"])
