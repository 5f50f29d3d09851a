"""Configs and stored settings past a limit, or with a repeated key, get one message by every way in."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app import UserError
from lightning_app.checkpoints import read_weights
from lightning_app.checkpoints.reading import KEY
from lightning_app.config import limits
from lightning_app.config.limits import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    MAX_VALUES,
    InvalidConfig,
    check_settings,
    check_yaml,
)
from lightning_app.tasks import Classifier

pytestmark = [pytest.mark.usefixtures("capped"), pytest.mark.timeout(60)]


def aliases(level):
    rows = [f"a{n}: &a{n} " + level(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {k: 1}", *rows])


BAD_YAML = {
    "aliases": (aliases(lambda items: f"[{items}]"), "1,000,000 values"),
    "merges": (aliases(lambda items: f"{{<<: [{items}]}}"), "1,000,000 values"),
    "a long alias": (f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 300}]", "10,000,000 characters"),
    "itself": ("a: &a {x: *a}", "32 levels"),
    "deep": ("a: " + "[" * 60_000 + "]" * 60_000, "32 levels"),
    "long": ("a: 1\n" + "# padding\n" * 1_100_000, "10,000,000 characters"),
    "repeated": ("{a: 1,\nb: {c: 2},\n'a': 3}", "line 3 repeats the key 'a' of line 1"),
}


@pytest.mark.parametrize("kind", BAD_YAML)
def test_a_config_file_or_text_is_refused(refused, kind):
    text, cause = BAD_YAML[kind]
    Path("bad.yaml").write_text(text)
    for line in ("fit --config bad.yaml", "verify -c job.yaml --model=bad.yaml", "test --trainer bad.yaml"):
        error = refused(line)
        assert "bad.yaml is not a valid config" in error and cause in error
    assert cause in refused("fit --config", text)


@pytest.mark.parametrize("kind", BAD_YAML)
def test_a_nested_file_or_an_option_is_refused_by_name(refused, kind):
    text, cause = BAD_YAML[kind]
    Path("parts").mkdir()
    Path("parts/bad.yaml").write_text(text)
    Path("parts/outer.yaml").write_text(
        "model: {class_path: lightning_app.tasks.Classifier, init_args: {model: bad.yaml}}"
    )
    error = refused("fit --config parts/outer.yaml")
    assert "parts/outer.yaml is not a valid config" in error and cause in error
    error = refused("fit --config job.yaml --model.model.sizes", text)
    assert "--model.model.sizes is not a valid config" in error and cause in error


def test_files_that_include_themselves_or_hold_no_text_are_refused(refused):
    Path("loop.yaml").write_text("class_path: lightning_app.tasks.Classifier\ninit_args: {model: loop.yaml}")
    assert "loop" in refused("fit --model loop.yaml")
    Path("weights.pth").write_bytes(bytes(range(128, 256)))
    assert "decode" in refused("fit --config job.yaml --model.model weights.pth")


def test_anchors_merges_and_a_key_that_a_later_file_repeats_are_welcome(cli):
    Path("more.yaml").write_text(
        "trainer:\n  max_epochs: &n 7\n  callbacks:\n"
        "  - {class_path: ModelCheckpoint, init_args: &best {monitor: a, save_top_k: *n}}\n"
        "  - {class_path: EarlyStopping, init_args: {<<: {monitor: a, patience: *n}, monitor: b}}"
    )
    trainer = yaml.safe_load(cli("fit --config job.yaml --config more.yaml --print_config").out)["trainer"]
    stopping = trainer["callbacks"][1]["init_args"]
    assert (trainer["max_epochs"], stopping["monitor"], stopping["patience"]) == (7, "b", 7)


class Worded(Classifier):
    def __init__(self, words: list[str], prompt: str):
        super().__init__(torch.nn.Identity())
        self.words, self.prompt = words, prompt


@pytest.mark.parametrize("count", [1, pytest.param(11_000, marks=pytest.mark.slow)])
def test_a_stored_vocabulary_and_a_prompt_with_several_examples_open(cli, count):
    arguments = {"words": [f"w{n}" for n in range(count)], "prompt": "Q: 1 - 1?\nA: 0\nQ: 2 - 1?\nA: 1\n"}
    model = {"class_path": f"{__name__}.Worded", "init_args": arguments}
    torch.save({"state_dict": {}, KEY: {"settings": {"model": model}}}, "it.ckpt")
    task = Worded.load_from_checkpoint("it.ckpt")
    assert {"words": task.words, "prompt": task.prompt} == arguments
    assert limits.load_yaml(cli("test --ckpt_path it.ckpt --print_config").out)["model"]["init_args"] == arguments


def test_a_file_in_block_style_may_not_repeat_a_key(refused):
    Path("options.yaml").write_text("sizes: [8, 1]\nsizes: [8, 2]\n")
    assert "line 2 repeats the key 'sizes'" in refused("fit --config job.yaml --model.model options.yaml")
    Path("outer.yaml").write_text("model: {init_args: {model: options.yaml}}")
    assert "options.yaml" in refused("fit --config job.yaml --config outer.yaml")


@pytest.mark.parametrize("text", ["trainer: 3", "trainer: [max_epochs: 1]", "last_checkpoint: false"])
def test_a_section_that_holds_no_options_is_refused(refused, text):
    Path("bad.yaml").write_text(text)
    assert "must hold options by name" in refused("fit --config job.yaml --config bad.yaml")


def test_a_section_whose_lines_are_commented_out_changes_nothing(cli):
    text = "name: job\ntrainer:\n#  max_epochs: 9\nlast_checkpoint:\n"
    Path("more.yaml").write_text(text)
    plain = cli("fit --config job.yaml --print_config").out
    for more in ("more.yaml", text):
        assert cli("fit --config job.yaml --config", more, "--print_config").out == plain


def test_weights_that_no_trainer_saved_are_refused_as_a_checkpoint(refused):
    torch.save({"state_dict": {}, "epoch": 3}, "script.pth")
    assert "--model.pretrained" in refused("test --config job.yaml --ckpt_path script.pth")


def nested(depth, width=1):
    value = [1] * width
    for _ in range(depth - 1):
        value = [value] * width
    return value


def endless():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("check", [check_settings, lambda value: check_yaml(json.dumps(value))], ids=["stored", "yaml"])
def test_the_limits_are_the_stated_ones(check, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 500)
    for within, beyond in [
        (nested(MAX_DEPTH), nested(MAX_DEPTH + 1)),
        ([0] * 499, [0] * 500),
        (["x" * (MAX_CHARACTERS - 4)], ["x" * (MAX_CHARACTERS + 1)]),
    ]:
        check(within)
        with pytest.raises(InvalidConfig):
            check(beyond)
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    assert all(f"| {limit:,} |" in manual for limit in (MAX_CHARACTERS, MAX_VALUES, MAX_DEPTH))


scalars = st.none() | st.booleans() | st.integers(-3, 3) | st.text("ab1 ", max_size=3)
keys = st.integers(0, 2) | st.sampled_from(["0", "1", "a", "null", "true"])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=12), keys)
def test_a_key_is_refused_only_where_it_is_repeated(value, key):
    text = yaml.safe_dump({key: value, "other": {key: value}})
    check_yaml(text)
    with pytest.raises(InvalidConfig, match=f"line {len(text.splitlines()) + 1} repeats"):
        check_yaml(text + yaml.safe_dump({key: 0}))


def task_with(**arguments):
    network = {"class_path": "lightning_app.models.MLP", "init_args": arguments}
    return {"class_path": "lightning_app.tasks.Classifier", "init_args": {"model": network}}


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        (lambda: nested(10, 9), "1,000,000 values"),
        (lambda: nested(100), "32 levels"),
        (endless, "32 levels"),
        (lambda: [1] * 20_000, "15,000 values"),
        (lambda: ["x" * 50_000] * 300, "10,000,000 characters"),
        (lambda: BAD_YAML["merges"][0], "1,000,000 values"),
    ],
)
def test_stored_settings_are_refused(refused, monkeypatch, sizes, cause):
    if "15,000" in cause:
        monkeypatch.setattr(limits, "MAX_VALUES", 15_000)
    torch.save({"state_dict": {}, KEY: {"settings": {"model": task_with(sizes=sizes())}}}, "bad.ckpt")
    for line in ("test", "export --output net.pth --name job"):
        error = refused(f"{line} --ckpt_path bad.ckpt")
        assert "settings in bad.ckpt were refused" in error and cause in error
    with pytest.raises(UserError, match=cause):
        Classifier.load_from_checkpoint("bad.ckpt")


def test_other_entries_of_a_checkpoint_are_held_to_the_limits_too(refused):
    hyperparameters = {"_class_path": "mine.Regression", "width": nested(10, 9)}
    for entries, cause in [
        ({"hyper_parameters": hyperparameters}, "1,000,000 values"),
        ({KEY: {"settings": {"model": task_with(sizes=torch.ones(2))}}}, "such as a tensor"),
        ({KEY: {"format": nested(10, 9)}}, "format"),
    ]:
        torch.save({"state_dict": {}, **entries}, "bad.ckpt")
        assert cause in refused("test --ckpt_path bad.ckpt")


def test_a_large_state_is_not_held_to_the_limits_of_settings(tmp_path, monkeypatch):
    words = list(map(str, range(501)))
    monkeypatch.setattr(limits, "MAX_VALUES", 500)
    torch.save({"state_dict": {"_extra_state": words}}, tmp_path / "large.ckpt")
    assert read_weights(tmp_path / "large.ckpt") == {"_extra_state": words}
