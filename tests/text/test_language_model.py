"""The task, against stock transformers and peft in one process."""

import json
import math
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist

from lightning_app.checkpoints import read_weights
from lightning_app.data import TextDataModule
from lightning_app.errors import UserError
from lightning_app.tasks import LanguageModel
from tests.strategies.harness import init_process_group, on_ranks, stock_trainer, trainer_for, weights_of
from tests.text.tiny import make_tokenizer, prose, stock_loss, stock_model, write_model

LAST = "runs/text/version_0/checkpoints/last.ckpt"


class InOrder(TextDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.splits["train"], self.batch_size)


def stock_fit(network, batches):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for batch in batches:
        loss = network(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "rank"),
    [("ddp", 2), ("fsdp", 0), ("pipeline", 0)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in (("ddp", 0), ("fsdp", 2), ("pipeline", 2))],
)
def test_a_layout_gives_the_weights_and_the_perplexity_of_stock_code(processes, layout, rank):
    from peft import LoraConfig, get_peft_model

    init_process_group(processes)
    if dist.get_rank() == 0:
        write_model("tiny")
        Path("train.txt").write_text(prose(51), encoding="utf-8")
        Path("val.txt").write_text(prose(26, seed=1), encoding="utf-8")
    dist.barrier()
    L.seed_everything(0)
    constant = partial(torch.optim.lr_scheduler.ConstantLR, factor=1.0)
    task = LanguageModel("tiny", partial(torch.optim.SGD, lr=0.1), constant, lora_rank=rank)
    data = InOrder("train.txt", val_dir="val.txt", sequence_length=12, batch_size=5, cache_dir="cache")
    units = {"layer_classes": ["LlamaDecoderLayer"]} if layout == "fsdp" else None
    trainer = trainer_for(layout, processes, units, max_epochs=1)
    with redirect_stdout(StringIO()) as said:
        trainer.fit(task, data)
    assert "Notice" not in said.getvalue()
    # Both splits end in a short batch, with a padded sample. It leaves a rank without any.
    assert [len(data.splits["train"]) % 5, len(data.splits["val"]) % 5] == [1, 1]
    assert all(samples[-1]["labels"][-1] == -100 for samples in data.splits.values())

    L.seed_everything(0)
    network = stock_model("tiny")
    if rank:
        network = get_peft_model(network, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    last_loss = stock_fit(network, data.train_dataloader())
    weights = {name.removeprefix("model."): value for name, value in weights_of(trainer).items()}
    torch.testing.assert_close(weights, dict(network.state_dict()), rtol=0, atol=1e-5)
    tokens = [*make_tokenizer()(prose(26, seed=1))["input_ids"], 2]
    loss = stock_loss(network, tokens, 12)
    expected = {"Loss/train": last_loss, "Loss/val": loss, "Perplexity/val": math.exp(loss)}
    found = {name: value.item() for name, value in trainer.callback_metrics.items()}
    assert found.pop("Tokens/val") == len(tokens) - 1
    assert found == pytest.approx(expected, rel=1e-5)


@on_ranks(2)
def test_ranks_with_different_text_stop(processes):
    init_process_group(processes)
    name = f"{dist.get_rank()}.txt"
    if dist.get_rank() == 0:
        write_model("tiny")
    dist.barrier()
    Path(name).write_text(prose(40) + [" the", " king"][dist.get_rank()], encoding="utf-8")
    data = TextDataModule(name, sequence_length=8, cache_dir="cache")
    with pytest.raises(UserError, match="ranks have read different text"):
        trainer_for("ddp", processes).validate(LanguageModel("tiny"), data)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_a_mask_marks_does_not_count(tiny, side):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"
    texts = [prose(3), prose(9)]
    batch = dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
    (found,) = stock_trainer().test(LanguageModel(tiny), iter([batch]), verbose=False)
    counts = [len(tokens) - 1 for tokens in tokenizer(texts)["input_ids"]]
    losses = [stock_loss(stock_model(tiny), tokens, 100) for tokens in tokenizer(texts)["input_ids"]]
    assert found["Tokens/test"] == sum(counts)
    assert found["Loss/test"] == pytest.approx(sum(map(float.__mul__, losses, counts)) / sum(counts), rel=1e-5)


def test_the_loss_of_many_batches_is_summed_exactly_under_bf16_true(tiny):
    batch = dict(make_tokenizer()([prose(3)], return_tensors="pt"))
    trainer = stock_trainer(precision="bf16-true")
    one, many = (trainer.test(LanguageModel(tiny), iter([batch] * n), verbose=False)[0] for n in (1, 50))
    assert many["Loss/test"] == pytest.approx(one["Loss/test"], rel=1e-6)


def test_a_model_fetches_no_kernels_from_the_hub(tiny):
    assert not LanguageModel(tiny).eval().model.use_kernels


def test_the_defaults_train_in_float32_with_dropout_warm_up_and_cosine(job):
    task, rates = LanguageModel(write_model("gpt2", "GPT2"), lora_rank=2, lora_targets=["c_attn"]), []
    assert all(layer.training for layer in task.modules()) and task.model.dtype == torch.float32
    assert sum(parameter.requires_grad for parameter in task.parameters()) == 4
    note = L.pytorch.callbacks.LambdaCallback(
        on_before_optimizer_step=lambda trainer, module, optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    data = TextDataModule("play.txt", sequence_length=4, batch_size=1, val_split=0, cache_dir="cache")
    trainer = stock_trainer(max_steps=20, callbacks=[note])
    trainer.fit(task, data)
    assert rates == pytest.approx([5e-4, 1e-3] + [5e-4 * (1 + math.cos(math.pi * step / 18)) for step in range(18)])
    trainer.save_checkpoint("saved.ckpt")
    torch.testing.assert_close(LanguageModel.load_from_checkpoint("saved.ckpt").state_dict(), task.state_dict())


@pytest.mark.slow
def test_a_run_learns_and_resumes_exactly_without_reading_its_text_again(job, cli):
    def perplexity(name):
        return json.loads(Path(f"runs/{name}/version_0/metrics.json").read_text())["Perplexity/val"]

    fit = "fit --config text.yaml --model.scheduler lightning_app.schedules.WarmupCosine --model.scheduler.total 9"
    assert "Tokenizing play.txt" in cli("validate --config text.yaml --name before").out
    cli(f"{fit} --trainer.max_epochs 2 --name unbroken")
    assert perplexity("unbroken") < 0.5 * perplexity("before")
    cli(f"{fit} --trainer.max_steps 2")
    resumed = cli("fit --name text --ckpt_path last --trainer.max_epochs 2")
    assert "Tokenizing" not in resumed.out and "Notice" not in resumed.out
    torch.testing.assert_close(read_weights(LAST), read_weights(LAST.replace("text", "unbroken")), rtol=0, atol=0)
    assert "Notice: the test split has text from" in cli(f"test --ckpt_path {LAST} --data.test_split 0.5").out
    Path("play.txt").write_text(prose(250).replace("king", "queen"), encoding="utf-8")
    assert "Notice: the training samples are not those" in cli(f"fit --ckpt_path {LAST} --trainer.max_epochs 3").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "./absent"}, "is not a folder"),
        ({"model": "play.txt"}, "is not a folder"),
        ({"model": "."}, "cannot be loaded from .*save_pretrained"),
        ({"lora_rank": -1}, "lora_rank must be"),
        ({"lora_alpha": 16}, "no effect while lora_rank is 0"),
        ({"lora_rank": 2, "lora_targets": ["q_proj", "vproj"]}, "no linear layer 'vproj'. Choose from q_proj, k_proj"),
    ],
)
def test_bad_options_are_explained(job, options, message):
    with pytest.raises(UserError, match=message):
        LanguageModel(**{"model": "tiny"} | options)


def test_a_model_that_does_not_suit_the_job_is_refused(job):
    def validate(model, **options):
        data = TextDataModule("play.txt", cache_dir="cache", **{"sequence_length": 8} | options)
        stock_trainer().validate(LanguageModel(model), data)

    with pytest.raises(UserError, match="is an encoder"):
        validate(write_model("bert", "Bert"))
    with pytest.raises(UserError, match="sequence_length is 129, and the model's max_position_embeddings is only 128"):
        validate("tiny", sequence_length=129)
    with pytest.raises(UserError, match="vocab_size is only 50"):
        validate(write_model("small", vocab_size=50))
    for path in Path("tiny").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(UserError, match=r"--data\.tokenizer: a tokenizer cannot be loaded"):
        validate("tiny")
    Path("tiny/model.safetensors").write_bytes(Path("tiny/model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="cannot be loaded from tiny"):
        validate("tiny")


def test_without_the_extra_the_message_names_it(job, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match=r"LoRA needs peft.*'\.\[text\]'"):
        LanguageModel("tiny", lora_rank=2)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="extra text"):
        TextDataModule("play.txt")
    for line in ("fit --config text.yaml", "export --ckpt_path last --output saved"):
        assert "'.[text]'" in refused(line)
