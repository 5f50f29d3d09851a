"""A model that is being built keeps its weights in scratch files, with the values that it would have in memory."""

import copy
import errno
import gc
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_app import UserError
from lightning_app.checkpoints import load_pretrained
from lightning_app.parallel.sharding import spilling as spilling_module
from lightning_app.parallel.sharding.spilling import is_spilled, spilling
from lightning_app.processes import scratch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling_module, "BUDGET", 200_000)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    yield tmp_path / "scratch"
    scratch.SCRATCH.clear()


def stack():
    return nn.Sequential(*(nn.Linear(160, 160) for _ in range(6)))


def initialised_twice():
    net = stack()
    for layer in net:
        nn.init.orthogonal_(layer.weight)
    for layer in net:
        layer.weight.data[1:].mul_(0.5)
    return net


def with_teacher():
    student = stack()
    return nn.ModuleList([student, copy.deepcopy(student)])


def from_numpy():
    net = stack()
    for layer in net:
        layer.weight.data = torch.from_numpy(np.random.rand(160, 160))
    return net


def written_through_old_views():
    net, views = nn.Sequential(), []
    for _ in range(6):
        views.append(net.append(nn.Linear(160, 160))[-1].weight.detach()[0])
    for view in views:
        view.zero_()
    views.clear()
    del view
    return net


def channels_last():
    return nn.Sequential(*(nn.Conv2d(64, 64, 3) for _ in range(4))).to(memory_format=torch.channels_last)


def llama():
    sizes = {"hidden_size": 144, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, tie_word_embeddings=True, **sizes))


def seeded(build):
    torch.manual_seed(0)
    np.random.seed(0)
    return build(), torch.rand(())


def large_weights(module):
    return [parameter for parameter in module.parameters() if parameter.ndim > 1]


@pytest.mark.parametrize(
    "build", [stack, initialised_twice, with_teacher, from_numpy, written_through_old_views, channels_last, llama]
)
def test_the_weights_and_the_draws_are_those_of_an_ordinary_build(build, folder):
    with spilling():
        module, draw = seeded(build)
    plain, expected = seeded(build)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0, check_stride=True)
    assert draw == expected and all(map(is_spilled, large_weights(module)))
    del module
    gc.collect()
    assert list(folder.iterdir()) == []


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 5), st.sampled_from(["add", "copy", "out", "new"])), max_size=20
    )
)
def test_any_order_of_writes_gives_the_same_values(writes):
    def build():
        net = stack()
        with torch.no_grad():
            for first, second, kind in writes:
                target, source = net[first].weight, net[second].weight
                if kind == "new":
                    target.data = source * 2
                elif kind == "out":
                    torch.add(source, 1, out=target)
                else:
                    getattr(target.data, f"{kind}_")(source)
        return net

    with spilling():
        module, _ = seeded(build)
    torch.testing.assert_close(module.state_dict(), seeded(build)[0].state_dict(), rtol=0, atol=0)


def test_equal_weights_share_a_file_and_change_apart(folder):
    with spilling():
        student, teacher = with_teacher()
    before = teacher[0].weight.clone()
    student[0].weight.data.add_(1)
    assert len(list(folder.glob("*/[!.]*"))) == 6 and teacher[0].weight.equal(before)


def test_two_processes_store_the_same_bytes_once():
    one, other = scratch.Scratch(), scratch.Scratch()
    paths = [own.store(memoryview(b"weights")) for own in (one, other)]
    assert paths[0] != paths[1] and paths[0].samefile(paths[1])
    one.release(paths[0])
    assert paths[1].read_bytes() == b"weights"
    other.clear()


def test_a_small_model_stays_in_memory_and_nothing_stays_patched(folder):
    make = nn.Parameter.__new__
    with spilling():
        layer = nn.Linear(160, 160)
    assert not is_spilled(layer.weight) and list(folder.iterdir()) == [] and nn.Parameter.__new__ is make


def test_a_full_disk_gives_one_message_and_leaves_no_file(folder, monkeypatch, capsys):
    def write_half(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with spilling():
        stack()
    assert capsys.readouterr().out.count("No space left on device") == 1
    monkeypatch.setattr(spilling_module, "_MOST_WITHOUT_DISK", 300_000)
    with pytest.raises(UserError, match=r"No space left on device.*TMPDIR"), spilling():
        stack()
    assert list(folder.iterdir()) == []


def test_a_killed_process_leaves_no_file(folder):
    code = "import os; from lightning_app.processes.scratch import SCRATCH; SCRATCH.store(memoryview(b'x')); "
    code += "print(os.listdir(os.environ['TMPDIR']), flush=True); os.kill(os.getpid(), 9)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert ended.returncode == -signal.SIGKILL and scratch.PREFIX in ended.stdout
    deadline = time.monotonic() + 30
    while list(folder.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert list(folder.iterdir()) == []


def test_from_pretrained_spills_only_what_it_converts(tmp_path):
    saved = llama()
    saved.save_pretrained(tmp_path / "saved")
    with spilling():
        same_type, converted = (
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", dtype=dtype)
            for dtype in (torch.float32, torch.float64)
        )
    assert not any(map(is_spilled, large_weights(same_type))) and all(map(is_spilled, large_weights(converted)))
    torch.testing.assert_close(converted.state_dict(), saved.double().state_dict(), rtol=0, atol=0)


def test_a_buffer_beside_weights_is_computed_and_the_weights_stay(tmp_path):
    class Scaled(nn.Linear):
        def reset_parameters(self):
            super().reset_parameters()
            self.register_buffer("scale", torch.full((2,), 3.0), persistent=False)

    saved = nn.Sequential(Scaled(2, 2))
    torch.save(saved.state_dict(), tmp_path / "saved.pt")
    with torch.device("meta"):
        model = nn.Sequential(Scaled(2, 2))
    load_pretrained(model, tmp_path / "saved.pt")
    assert model[0].scale.tolist() == [3, 3] and model[0].weight.equal(saved[0].weight)


def test_a_model_on_the_meta_device_is_filled_from_a_folder_of_safetensors(tmp_path):
    saved, tokens = llama(), torch.arange(12).view(2, 6)
    saved.save_pretrained(tmp_path / "saved", max_shard_size="300KB")
    with torch.device("meta"):
        model = llama()
    load_pretrained(model, tmp_path / "saved")
    assert model.lm_head.weight is model.model.embed_tokens.weight and all(map(is_spilled, large_weights(model)))
    assert model(tokens).logits.equal(saved(tokens).logits)
    (tmp_path / "saved" / "model.safetensors.index.json").write_text("[]")
    with pytest.raises(UserError, match=r"index\.json is damaged"):
        load_pretrained(model, tmp_path / "saved")
