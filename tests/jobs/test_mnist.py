import gzip
import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from torchvision import datasets, transforms

from lightning_app.data import MNISTDataModule
from lightning_app.errors import UserError
from tests.jobs.fake_mnist import write_fake_mnist

GREY_LEVEL = 2 / 255


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def closed_port():
    """The address of a loopback port that is ours but refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server of small archives, whose checksums stand in for the official ones."""
    folder = write_fake_mnist(tmp_path / "served")
    checksums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in sorted(folder.iterdir())}
    monkeypatch.setattr(MNISTDataModule, "checksums", checksums)
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/", folder=folder, requests=requests)
        server.shutdown()


def ready(data_dir, mirror, **options):
    data = MNISTDataModule(data_dir, mirror=mirror, **options)
    data.prepare_data()
    data.setup()
    return data


def whole(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


def assert_like_torchvision(loader, unpacked_dir):
    steps = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    expected = datasets.MNIST(unpacked_dir, train=False, transform=steps)
    images, labels = whole(loader)
    assert torch.equal(labels, expected.targets)
    torch.testing.assert_close(images, torch.stack([image for image, _ in expected]), rtol=0, atol=GREY_LEVEL + 1e-6)


@pytest.mark.parametrize("packed", [True, False])
def test_a_complete_folder_is_read_like_torchvision_and_never_written(tmp_path, closed_port, packed):
    write_fake_mnist(tmp_path / "theirs", packed=False)
    folder = write_fake_mnist(tmp_path / "ours", packed=packed)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    folder.chmod(0o555)
    assert_like_torchvision(ready(tmp_path / "ours", closed_port).test_dataloader(), tmp_path / "theirs")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_the_official_files(real_data, tmp_path, closed_port):
    unpacked = tmp_path / "MNIST" / "raw"
    unpacked.mkdir(parents=True)
    for name, checksum in MNISTDataModule.checksums.items():
        archive = (real_data / "MNIST" / "raw" / f"{name}.gz").read_bytes()
        assert hashlib.md5(archive).hexdigest() == checksum
        (unpacked / name).write_bytes(gzip.decompress(archive))
    data = ready(real_data, closed_port, val_split=0.05)
    assert {split: len(rows) for split, rows in data.splits.items()} == {"train": 57000, "val": 3000, "test": 10000}
    assert_like_torchvision(data.test_dataloader(), tmp_path)


def test_validation_images_are_held_out_unshifted_and_the_same_for_every_seed(tmp_path, closed_port):
    write_fake_mnist(tmp_path)
    torch.manual_seed(1)
    plain = ready(tmp_path, closed_port, val_split=0.25)
    torch.manual_seed(2)
    shifted = ready(tmp_path, closed_port, val_split=0.25, shift=2)
    train, val = whole(plain.train_dataloader())[0], whole(plain.val_dataloader())[0]
    assert (len(train), len(val), len(torch.cat([train, val]).unique(dim=0))) == (30, 10, 40)
    assert torch.equal(val, whole(shifted.val_dataloader())[0])
    assert not ready(tmp_path, closed_port).val_dataloader()


def test_runs_that_share_a_folder_download_each_missing_file_once(tmp_path, mirror):
    (write_fake_mnist(tmp_path / "data") / "train-images-idx3-ubyte.gz").unlink()
    with ThreadPoolExecutor() as pool:
        modules = list(pool.map(lambda _: ready(tmp_path / "data", mirror.url), range(3)))
    assert mirror.requests == ["/train-images-idx3-ubyte.gz"] * 2  # torchvision first asks for redirects.
    assert [len(data.splits["train"]) for data in modules] == [40] * 3


def test_a_new_folder_gets_all_four_files(tmp_path, mirror):
    data = ready(tmp_path / "new", mirror.url)
    for served in mirror.folder.iterdir():
        assert (data.folder / served.name).read_bytes() == served.read_bytes()


@pytest.mark.parametrize(("served", "message"), [(b"<html>Log in</html>", "checksum differs"), (None, "not found")])
def test_a_bad_download_leaves_no_file(tmp_path, mirror, served, message):
    archive = mirror.folder / "t10k-images-idx3-ubyte.gz"
    archive.write_bytes(served) if served else archive.unlink()
    with pytest.raises(UserError, match=f"{archive.name}.*{message}"):
        ready(tmp_path / "data", mirror.url)
    assert not list((tmp_path / "data").rglob("*ubyte*"))


def test_no_network(tmp_path, closed_port):
    with pytest.raises(UserError, match=r"Could not download .*refused.*copy the four MNIST archives into"):
        ready(tmp_path, closed_port)


def test_a_folder_that_cannot_be_made(tmp_path, closed_port):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot be written there"):
        ready(tmp_path / "file", closed_port)


def test_setup_without_the_files(tmp_path, closed_port):
    with pytest.raises(UserError, match=r"has no train-images-idx3-ubyte\.gz"):
        MNISTDataModule(tmp_path, mirror=closed_port).setup("fit")


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:5], lambda b: b"", lambda b: b"junk" + b[4:]])
def test_a_damaged_file_is_named(tmp_path, closed_port, packed, damage):
    (path,) = write_fake_mnist(tmp_path, packed=packed).glob("train-images*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path.name} is truncated or damaged"):
        ready(tmp_path, closed_port)


def test_labels_of_other_images(tmp_path, closed_port):
    folder = write_fake_mnist(tmp_path)
    (folder / "train-labels-idx1-ubyte.gz").write_bytes((folder / "t10k-labels-idx1-ubyte.gz").read_bytes())
    with pytest.raises(UserError, match="40 images, and 12 labels"):
        ready(tmp_path, closed_port)


@pytest.mark.parametrize("option", [{"val_split": 1.0}, {"val_split": -0.1}, {"shift": -1}, {"batch_size": 0}])
def test_bad_options_are_named(tmp_path, closed_port, option):
    write_fake_mnist(tmp_path)
    with pytest.raises(UserError, match=f"{next(iter(option))} is"):
        ready(tmp_path, closed_port, **option)
