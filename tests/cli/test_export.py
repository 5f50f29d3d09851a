import gc
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_app.checkpoints import exporting, read_weights
from lightning_app.checkpoints.folder import write_folder
from lightning_app.checkpoints.shards import Shards
from lightning_app.models import MLP, BloodPressureLSTM
from lightning_app.tasks import Classifier

LAST = "runs/job/version_0/checkpoints/last.ckpt"


def assert_same_outputs(path, network, shape):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    for rows in (1, 5):
        inputs = torch.randn(rows, *shape, generator=torch.Generator().manual_seed(rows))
        expected = network(inputs)
        found = [torch.from_numpy(output) for output in session.run(None, {"input": inputs.numpy()})]
        torch.testing.assert_close(
            found, list(expected) if isinstance(expected, tuple) else [expected], atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("as_folder", [False, True])
def test_weights_load_into_the_bare_network(cli, as_folder):
    cli(f"fit --config job.yaml --trainer.strategy.sharded_checkpoints {as_folder}")
    assert Path(LAST).is_dir() == as_folder
    expected = Classifier.load_from_checkpoint(LAST).model.state_dict()
    for name, load in (("net.pth", torch.load), ("net.safetensors", safetensors.torch.load_file)):
        cli(f"export --ckpt_path {LAST} --output out/{name}")
        network = MLP([8, 6, 1])
        network.load_state_dict(load(f"out/{name}"))
        torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_users_module_exports_whole_or_in_part(cli):
    cli("fit --config own.yaml --trainer.strategy.sharded_checkpoints true")
    cli("export --ckpt_path last --output whole.pth")
    torch.testing.assert_close(torch.load("whole.pth"), read_weights("runs/own/version_0/checkpoints/last.ckpt"))
    cli("export --ckpt_path last --output net.pth --submodule net")
    network = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    network.load_state_dict(torch.load("net.pth"))
    pytest.importorskip("onnxscript")
    assert cli("export --ckpt_path last --output net.onnx")[1:] == ("net.onnx\n", "", [])
    assert_same_outputs("net.onnx", network, (3,))
    assert b".py" not in Path("net.onnx").read_bytes()  # torch's stack traces would show the user's folders.


@pytest.mark.slow
def test_an_lstm_exports_with_a_free_batch_size(tmp_path):
    pytest.importorskip("onnxscript")
    network = BloodPressureLSTM()
    shape = (network.channels, 64)
    exporting.write_onnx(network, (torch.zeros(1, *shape),), tmp_path / "net.onnx")
    assert_same_outputs(tmp_path / "net.onnx", network, shape)


def test_tied_and_transposed_weights_go_into_safetensors(tmp_path):
    weight = torch.arange(6.0).reshape(2, 3)
    weights = {"a": weight, "b": weight, "c": weight.T}
    exporting.write_weights(weights, tmp_path / "tied.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "tied.safetensors"), weights)


@pytest.mark.parametrize(("name", "load"), [("a.pth", torch.load), ("a.safetensors", safetensors.torch.load_file)])
def test_a_folder_is_exported_one_tensor_at_a_time(tmp_path, monkeypatch, name, load):
    weights = {"flag": torch.tensor([True] * 3), "count": torch.tensor(7), "none": torch.zeros(0, 2)}
    weights |= {str(dtype): torch.arange(15).reshape(3, 5).to(dtype) for dtype in (torch.bfloat16, torch.float64)}
    write_folder({"state_dict": weights}, tmp_path / "last.ckpt")
    read, original = [], Shards.load

    def load_alone(shards, targets):
        gc.collect(1)
        assert len(targets) == 1 and not any(storage() is not None and storage().nbytes() for storage in read)
        read.extend(weakref.ref(target.untyped_storage()) for target in targets.values())
        original(shards, targets)

    monkeypatch.setattr(Shards, "load", load_alone)
    exporting.write_weights(exporting.network_weights(tmp_path / "last.ckpt"), tmp_path / name)
    torch.testing.assert_close(load(tmp_path / name), weights, rtol=0, atol=0)
    assert len(read) >= 4 and {path.name for path in tmp_path.iterdir()} == {"last.ckpt", name}


def test_bad_requests_are_explained(cli):
    cli("fit --config job.yaml")
    assert ".safetensors" in cli(f"export --ckpt_path {LAST} --output net.h5", status=1).err
    assert "does not exist" in cli("export --ckpt_path absent.ckpt --output net.pth", status=1).err
    assert "Its parts are: model" in cli(f"export --ckpt_path {LAST} --output net.pth --submodule x", status=1).err
    pytest.importorskip("onnxscript")
    assert "shape (5,)" in cli(f"export --ckpt_path {LAST} --output net.onnx --input_shape 5", status=1).err
    assert not any(Path().glob("net.*"))
