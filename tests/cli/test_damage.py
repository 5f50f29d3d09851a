"""A checkpoint with damaged bytes is refused, or else opens with exactly what was saved."""

import os
import shutil
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app import UserError
from lightning_app.checkpoints import archives, read_weights
from lightning_app.checkpoints.folder import load_whole, write_folder
from lightning_app.checkpoints.io import SafeCheckpointIO
from lightning_app.checkpoints.pretrained import load_pretrained
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.models import MLP
from lightning_app.tasks import Classifier
from tests.release import jobs
from tests.strategies.harness import init_process_group, on_ranks

each_kind = pytest.mark.parametrize("kind", ["file", "folder"])


def released(kind, target):
    """A copy of a checkpoint that the first release wrote."""
    copy = shutil.copytree if kind == "folder" else shutil.copy
    return Path(copy(jobs.STORED / jobs.last(kind), target))


def damage_a_weight(path):
    row = read_weights(path)["model.layers.0.weight"][-1].numpy().tobytes()
    (file,) = [file for file in (path.glob("*/*.distcp") if path.is_dir() else [path]) if row in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(row, bytes(len(row))))


def contents(path):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return (
            list(map(plain, value)) if isinstance(value, list) else value.tolist() if torch.is_tensor(value) else value
        )

    return plain(load_whole(read_checkpoint(path)))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    paths = {kind: released(kind, folder / kind) for kind in ("file", "folder")}
    write_folder(load_whole(read_checkpoint(paths["file"])), folder / "new")
    return {name: (path, contents(path)) for name, path in (paths | {"new folder": folder / "new"}).items()}


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("file", None), ("folder", "*/.metadata"), ("folder", "*/__1_0*"), ("folder", "*.pt"), ("new folder", "*/.meta*")],
)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(draws=st.randoms(use_true_random=True))
def test_a_flipped_bit_is_refused_or_changes_nothing(whole, kind, pattern, draws):
    path, expected = whole[kind]
    file = next(path.glob(pattern)) if pattern else path
    original = file.read_bytes()
    changed = bytearray(original)
    changed[draws.randrange(len(changed))] ^= 1 << draws.randrange(8)
    file.write_bytes(changed)
    try:
        assert contents(path) == expected
    except UserError as error:
        assert str(path) in str(error)
    finally:
        file.write_bytes(original)


@each_kind
def test_every_way_in_refuses_a_damaged_weight(refused, kind):
    damage_a_weight(released(kind, "it.ckpt"))
    for line in ("fit", "test --trainer.strategy auto", "verify", "export --output net.pth"):
        assert "it.ckpt is damaged" in refused(f"{line} --ckpt_path it.ckpt")
    assert "checksums" in refused("fit --config job.yaml --model.model.sizes [5,7,4,2] --model.pretrained it.ckpt")
    with pytest.raises(UserError, match="damaged"):
        Classifier.load_from_checkpoint("it.ckpt")
    assert not Path("runs").exists()


def test_bare_pretrained_weights_are_checked(tmp_path):
    weights, path = MLP().state_dict(), tmp_path / "net.pth"
    torch.save(weights, path)
    path.write_bytes(path.read_bytes().replace(weights["layers.1.bias"].numpy().tobytes(), bytes(4)))
    with pytest.raises(UserError, match="checksums"):
        load_pretrained(MLP(), path)


def test_files_without_checksums_or_packed_anew(refused):
    network = MLP([8, 6, 1])
    torch.save({"state_dict": network.state_dict()}, "old.ckpt", _use_new_zipfile_serialization=False)
    assert "legacy format" in refused("test --config job.yaml --ckpt_path old.ckpt")
    load_pretrained(other := MLP([8, 6, 1]), "old.ckpt")
    torch.testing.assert_close(other.state_dict(), network.state_dict())

    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"state_dict": network.state_dict()}, "unchecked.ckpt")
    torch.testing.assert_close(read_weights("unchecked.ckpt"), network.state_dict())

    with zipfile.ZipFile(released("file", "it.ckpt")) as source, zipfile.ZipFile("packed.ckpt", "w") as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name), zipfile.ZIP_DEFLATED)
    assert "compressed" in refused("test --ckpt_path packed.ckpt")


@contextmanager
def tensors_checked():
    """The sizes of the tensors whose bytes are read for their checksums."""
    sizes, open_record = [], zipfile.ZipFile.open

    def record(archive, name, *args):
        sizes.extend([archive.getinfo(name).file_size] if "/data/" in name else [])
        return open_record(archive, name, *args)

    with mock.patch.object(zipfile.ZipFile, "open", record):
        yield sizes


@pytest.mark.parametrize("write", [torch.save, write_folder])
def test_the_bytes_are_read_once_and_at_most_a_tensor_at_a_time(tmp_path, monkeypatch, write):
    path = tmp_path / "it.ckpt"
    write({"state_dict": {f"weight{number}": torch.ones(2**18) for number in range(16)}}, path)
    monkeypatch.setattr(archives, "_SETTLED_NS", 0)
    with tensors_checked() as sizes:
        tracemalloc.start()
        for _ in range(3):
            read_checkpoint(path)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert sizes == [2**20] * 16 and peak < 2**22


@each_kind
def test_damage_after_a_check_is_found(tmp_path, monkeypatch, kind):
    path = released(kind, tmp_path / "it.ckpt")
    for file in [path, *path.rglob("*")]:
        os.utime(file, (0, 0))
    monkeypatch.setattr(archives, "_SETTLED_NS", 0)
    damage_a_weight(path)
    with pytest.raises(UserError, match="checksums"):
        read_checkpoint(path)


@on_ranks(2)
@each_kind
def test_one_rank_of_a_machine_checks_the_tensors_and_all_refuse(processes, kind):
    init_process_group(processes)
    if dist.get_rank() == 0:
        released(kind, "whole.ckpt")
        damage_a_weight(released(kind, "damaged.ckpt"))
    dist.barrier()
    with tensors_checked() as sizes:
        SafeCheckpointIO().load_checkpoint("whole.ckpt")
    assert bool(sizes) == (dist.get_rank() == 0)
    with pytest.raises(UserError, match=r"damaged\.ckpt is damaged"):
        SafeCheckpointIO().load_checkpoint("damaged.ckpt")
    with pytest.raises(UserError, match=r"damaged\.ckpt is damaged"):
        SafeCheckpointIO().load_checkpoint(["whole.ckpt", "damaged.ckpt"][dist.get_rank()])
    with pytest.raises(UserError, match="different checkpoints"):
        SafeCheckpointIO().load_checkpoint(jobs.STORED / jobs.last(["file", "pipeline"][dist.get_rank()]))
