"""``export --output FOLDER``, judged by what stock transformers and peft load from it."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lightning_app.checkpoints import model_folder, read_weights
from lightning_app.checkpoints.model_folder import write_model_folder
from lightning_app.cli.export import _kind_of
from lightning_app.errors import UserError
from lightning_app.tasks import LanguageModel
from tests.text.tiny import make_tokenizer, prose, stock_model

LAST = "runs/text/version_0/checkpoints/last.ckpt"
TOKENS = torch.arange(3, 23).reshape(2, 10)


def logits(network):
    with torch.no_grad():
        return network.eval()(TOKENS).logits


def assert_same_logits(network, expected):
    torch.testing.assert_close(logits(network), expected, rtol=0, atol=1e-4)
    assert not torch.allclose(logits(stock_model("tiny")), expected, atol=0.01)


def stored(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def adapted(**options):
    """A model as LoRA's training leaves it."""
    torch.manual_seed(0)
    network = get_peft_model(stock_model("tiny"), LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return network


def test_lora_exports_as_an_adapter_or_merged(job, cli, tokenizer, monkeypatch):
    cli("fit --config text.yaml --model.lora_rank 2 --trainer.strategy.sharded_checkpoints true")
    expected = logits(LanguageModel.load_from_checkpoint(LAST))
    Path("play.txt").unlink()
    assert cli(f"export --ckpt_path {LAST} --output out/tuned-0.1b")[1:] == ("out/tuned-0.1b\n", "", [])
    saved = Path("out/tuned-0.1b").resolve()
    assert all(".lora_" in name for name in stored(saved))
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("out")
        network = AutoPeftModelForCausalLM.from_pretrained(saved, dtype=torch.float32)
    assert_same_logits(network, expected)
    with pytest.raises(UserError, match="is an adapter"):
        LanguageModel(saved)

    (saved / "README.md").write_text("mine")
    cli(f"export --ckpt_path {LAST} --output {saved} --merge")
    assert names(saved) == sorted([*names("tiny"), "README.md"]) and (saved / "README.md").read_text() == "mine"
    assert stored(saved).keys() == stored("tiny").keys() and "lm_head.weight" not in stored(saved)
    assert_same_logits(stock_model(saved), expected)
    assert AutoTokenizer.from_pretrained(saved)(prose(30)) == tokenizer(prose(30))


@pytest.mark.slow
def test_a_users_module_exports_the_submodule_with_the_tokenizer_of_its_data(job, cli, refused):
    shutil.copy(Path(__file__).with_name("own_code.py"), "mine.py")
    other = make_tokenizer(size=280)
    other.save_pretrained("other")
    data = "--data lightning_app.data.TextDataModule --data.data_dir play.txt --data.cache_dir cache"
    more = "--data.tokenizer other --data.sequence_length 16 --trainer.max_epochs 1 --trainer.accelerator cpu"
    cli(f"fit --name text --model mine.Tuned {data} {more}")
    assert "--submodule student or teacher" in refused("export --ckpt_path last --output saved")
    assert "holds none" in refused("export --ckpt_path last --output saved --submodule student.lm_head")
    assert "builds on" in refused("export --ckpt_path last --output tiny --submodule student")
    cli("export --ckpt_path last --output saved --submodule student")
    weights = {f"student.{name}": value for name, value in stock_model("saved").state_dict().items()}
    trained = {name: value for name, value in read_weights(LAST).items() if name.startswith("student.")}
    torch.testing.assert_close(weights, trained, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained("saved")(prose(30)) == other(prose(30))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"], "use_dora": True},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_on_tied_weights_keep_their_effect(job, options):
    network = adapted(**options)
    expected = logits(network)
    write_model_folder(network, None, Path("adapter"), merge=False)
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32), expected)
    write_model_folder(network, None, Path("merged"), merge=True)
    assert_same_logits(stock_model("merged"), expected)


def test_an_adapter_is_refused_if_its_base_has_been_trained_too(job):
    network = adapted()
    network.get_base_model().model.norm.weight.data += 1e-4
    with pytest.raises(UserError, match=r"model\.norm\.weight is not that of tiny.*--merge"):
        write_model_folder(network, None, Path("saved"), merge=False)
    with pytest.raises(UserError, match="get_peft_model"):
        write_model_folder(network.get_base_model(), None, Path("saved"), merge=False)
    assert not Path("saved").exists()


def test_merging_is_in_place_and_an_export_replaces_the_shards_of_the_last(job, monkeypatch):
    network = adapted(target_modules="all-linear")
    frozen = {parameter.data_ptr() for parameter in network.parameters() if not parameter.requires_grad}
    expected = logits(network)
    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "_SHARD", "10KB")
        write_model_folder(network, None, Path("saved"), merge=True)
    assert {parameter.data_ptr() for parameter in network.parameters()} == frozen
    assert len(list(Path("saved").glob("model-*.safetensors"))) > 2
    assert_same_logits(stock_model("saved"), expected)
    write_model_folder(stock_model("tiny"), None, Path("saved"), merge=False)
    assert names("saved") == ["config.json", "generation_config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in Path("saved").iterdir()}) == 1


def test_a_failed_export_loses_nothing(job):
    def fill_disk(folder):
        raise OSError(28, "No space left on device")

    tokenizer = AutoTokenizer.from_pretrained("tiny")
    tokenizer.save_pretrained = fill_disk
    shutil.copytree("tiny", "earlier")
    for output in ("earlier", "new"):
        with pytest.raises(UserError, match=f"Cannot write {output}: No space left"):
            write_model_folder(adapted(), tokenizer, Path(output), merge=True)
    assert names("earlier") == names("tiny") and not Path("new").exists()
    torch.testing.assert_close(stored("earlier"), stored("tiny"), rtol=0, atol=0)


def test_the_output_must_be_a_place_for_a_model(job, refused):
    kinds = [_kind_of(name) for name in ("out", "llama-3.2", "qwen-0.5B", "net.v2/", "out/net.pth")]
    assert kinds == ["folder"] * 4 + [".pth"]
    assert "slash for a folder" in refused("export --ckpt_path last --output net.gguf")
    Path("model.safetensors").touch()
    assert "other files and no model" in refused("export --ckpt_path last --output .")
    assert "is a file" in refused("export --ckpt_path last --output play.txt/")
    assert "--merge" in refused("export --ckpt_path last --output net.pth --merge")
