"""Tuning on conversations, against stock transformers on one unpacked conversation at a time."""

import copy
import json
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate
from transformers import MistralConfig, MistralModel

from lightning_app.checkpoints import read_weights
from lightning_app.errors import UserError
from lightning_app.tasks import LanguageModel
from lightning_app.tasks.causal import packed_attention, token_losses
from tests.strategies.harness import init_process_group, on_ranks, trainer_for, weights_of
from tests.text.tiny import TEMPLATE, chat, make_tokenizer, stock_model, write_model, write_rows

SGD, CONSTANT = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.lr_scheduler.ConstantLR, factor=1.0)
LAST = "runs/text/version_0/checkpoints/last.ckpt"


def packed(count, length=24):
    """Samples of one to three sequences, of which very different parts count."""
    generator = torch.Generator().manual_seed(0)
    for number in range(count):
        lengths = [[length], [5, length - 5], [9, 7, length - 16]][number % 3]
        ids, positions = torch.randint(3, 300, (length,), generator=generator), torch.cat([*map(torch.arange, lengths)])
        labels = torch.where(positions >= [1, 4, 6, 2, 23][number % 5], ids, -100)
        yield {"input_ids": ids, "labels": labels, "position_ids": positions}


def stock_loss(network, samples):
    total = count = 0
    for sample in samples:
        starts = (sample["position_ids"] == 0).nonzero()[1:, 0].tolist()
        for ids, labels in zip(*(sample[key].tensor_split(starts) for key in ("input_ids", "labels")), strict=True):
            logits = network(input_ids=ids[None]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
            count += (labels[1:] != -100).sum()
    return total / count


def stock_fit(network, losses):
    optimizer = SGD(network.parameters())
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def assert_same(trainer, network, loss):
    weights = {name.removeprefix("model."): value for name, value in weights_of(trainer).items()}
    torch.testing.assert_close(weights, dict(network.state_dict()), rtol=0, atol=1e-5)
    assert trainer.callback_metrics["Loss/train"].item() == pytest.approx(loss, rel=1e-5)


def shared_model(processes, *args, **options):
    init_process_group(processes)
    if dist.get_rank() == 0:
        write_model("tiny", *args, **options)
    dist.barrier()


@on_ranks(2)
@pytest.mark.parametrize(
    ("layout", "options", "tied"),
    [
        ("ddp", {"activation_checkpointing": True}, True),
        ("fsdp", {}, False),
        ("pipeline", {}, True),
        pytest.param("fsdp", {"activation_checkpointing": True}, True, marks=pytest.mark.slow),
        pytest.param("fsdp", {"whole_batch": False}, True, marks=pytest.mark.slow),
        pytest.param("pipeline", {"activation_checkpointing": True}, False, marks=pytest.mark.slow),
    ],
)
def test_accumulated_packed_batches_in_chunks_give_the_steps_of_large_unpacked_ones(processes, layout, options, tied):
    shared_model(processes, tie_word_embeddings=tied)
    samples, token_losses._SMALLEST_CHUNK = list(packed(17)), 0  # 4 + 4 + 4, and then 4 + 1
    try:
        task = LanguageModel("tiny", SGD, CONSTANT)
    finally:
        token_losses._SMALLEST_CHUNK = 1 << 22
    trainer = trainer_for(layout, processes, options, max_epochs=1, accumulate_grad_batches=3)
    with redirect_stdout(StringIO()) as said:
        trainer.fit(task, DataLoader(samples, 4))
    assert "Notice" not in said.getvalue()
    network = stock_model("tiny")
    assert_same(trainer, network, stock_fit(network, (stock_loss(network, p) for p in (samples[:12], samples[12:]))))


class OwnStep(LanguageModel):
    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss


class OwnHooks(LanguageModel):
    def on_train_batch_start(self, batch, batch_idx):
        pass

    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize("kind", [OwnStep, OwnHooks])
def test_only_a_subclass_with_its_own_step_accumulates_as_lightning_does(tiny, kind):
    samples, network = [{key: one[key] for key in ("input_ids", "labels")} for one in packed(4)], stock_model(tiny)
    (trainer := trainer_for("ddp", 1, max_steps=1, accumulate_grad_batches=4)).fit(
        kind(tiny, SGD, CONSTANT), DataLoader(samples)
    )
    batches = DataLoader(samples, 1 if kind is OwnStep else 4)
    stock_fit(network, [sum(network(**batch).loss for batch in batches) / len(batches)])
    torch.testing.assert_close(trainer.lightning_module.model.state_dict(), network.state_dict(), rtol=0, atol=1e-5)


HEADS = {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": None}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GPT2", {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
        ("Gemma2", HEADS | {"final_logit_softcapping": 2.0, "sliding_window": 6}),
        ("Cohere", HEADS | {"logit_scale": 0.3}),
        ("Granite", HEADS | {"logits_scaling": 3.0}),
        ("Mistral", HEADS | {"sliding_window": 6}),
    ],
)
def test_other_families_keep_their_caps_scales_and_windows(tmp_path, family, options):
    write_model(tmp_path, family, **options)
    task, network, samples = LanguageModel(tmp_path, SGD, CONSTANT), stock_model(tmp_path), list(packed(3))
    assert task.accepts_packed_samples and task._is_chunked
    (trainer := trainer_for("ddp", 1, max_steps=1)).fit(task, DataLoader(samples, 3))
    assert_same(trainer, network, stock_fit(network, [stock_loss(network, samples)]))


def test_a_mask_that_adds_to_the_scores_stays_in_a_packed_sample(tmp_path):
    network, [sample] = stock_model(write_model(tmp_path, "Doge", **HEADS)), list(packed(3))[2:]
    for layer in network.model.layers:
        layer.self_attn.A.data.copy_(torch.linspace(1, 2, len(layer.self_attn.A)))
    network.save_pretrained(tmp_path)
    task, batch = LanguageModel(tmp_path), default_collate([sample])
    loss = task._losses(batch).tokens.sum() / task.batch_weight(batch)
    torch.testing.assert_close(loss, stock_loss(network, [sample]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sets(st.integers(1, 23)), min_size=1, max_size=3), st.sampled_from([None, 4]))
def test_packed_sequences_attend_as_each_would_alone(cuts, window):
    torch.manual_seed(0)
    config = MistralConfig(vocab_size=30, hidden_size=8, intermediate_size=8, num_hidden_layers=2, head_dim=4)
    config.update({"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": window, "use_cache": False})
    stock = MistralModel(config)
    ours = copy.deepcopy(stock)
    assert packed_attention.separate_sequences(ours)
    ids = torch.randint(30, (len(cuts), 24))
    sequences = [one for row, at in zip(ids, cuts, strict=True) for one in row.tensor_split(sorted(at))]
    positions = torch.cat([torch.arange(len(one)) for one in sequences]).view_as(ids)
    found = ours(ids, position_ids=positions, packed_positions=positions)[0].flatten(0, 1)
    expected = torch.cat([stock(one[None])[0][0] for one in sequences])
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.sin().sum(), net.parameters()) for y, net in ((found, ours), (expected, stock)))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_padding_is_no_part_of_the_balancing_loss(tmp_path):
    write_model(tmp_path, "Mixtral", num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=1.0)
    ids, pad = torch.arange(5, 25)[None], partial(torch.nn.functional.pad, pad=(0, 60))
    positions = torch.cat([torch.arange(20), torch.arange(60)])[None]
    batch = {"input_ids": pad(ids), "labels": pad(ids, value=-100), "position_ids": positions}
    losses, stock = LanguageModel(tmp_path)._losses(batch), stock_model(tmp_path)(ids, labels=ids)
    torch.testing.assert_close(losses.tokens.sum() / 19 + losses.balancing, stock.loss)


def test_lora_trains_an_added_token_that_the_tokenizer_had_reserved(tiny):
    task = LanguageModel(tiny, lora_rank=2, added_tokens=["<s>"])
    assert [p.shape for n, p in task.named_parameters() if p.requires_grad and "lora_" not in n] == [(1, 16)]


def test_a_recurrent_model_gets_no_packed_samples(tmp_path):
    assert not LanguageModel(write_model(tmp_path, "Mamba", state_size=4)).accepts_packed_samples


def test_no_tensor_has_the_logits_of_all_tokens(tiny, monkeypatch):
    monkeypatch.setattr(token_losses, "_SMALLEST_CHUNK", 0)
    task, batch = LanguageModel(tiny), {"input_ids": torch.randint(300, (4, 100))}
    with torch.profiler.profile(record_shapes=True) as profile:
        task._losses(batch).tokens.sum().backward()
    shapes = [shape for event in profile.events() for shape in event.input_shapes if shape and 300 in shape]
    assert max(torch.Size(shape).numel() for shape in shapes) == 16 * 300


@on_ranks(2)
@pytest.mark.parametrize(
    "layout", ["ddp", *(pytest.param(one, marks=pytest.mark.slow) for one in ("fsdp", "pipeline"))]
)
def test_a_mixture_of_experts_keeps_its_balancing_loss(processes, layout):
    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    shared_model(processes, "Mixtral", num_key_value_heads=2, **experts)
    ids, network = torch.randint(3, 300, (8, 12), generator=torch.Generator().manual_seed(0)), stock_model("tiny")
    trainer = trainer_for(
        layout, processes, {"layer_classes": ["MixtralDecoderLayer"]} if layout == "fsdp" else {}, max_epochs=1
    )
    trainer.fit(LanguageModel("tiny", SGD, CONSTANT), DataLoader([{"input_ids": row} for row in ids], 4))
    assert_same(trainer, network, stock_fit(network, (network(rows, labels=rows).loss for rows in ids.split(4))))


@on_ranks(2)
def test_the_eager_kernel_serves_a_sharded_attention_layer(processes):
    shared_model(processes)
    samples, network = list(packed(4)), stock_model("tiny")
    trainer = trainer_for("fsdp", processes, {"layer_classes": ["LlamaAttention"]}, max_steps=1)
    trainer.fit(LanguageModel("tiny", SGD, CONSTANT, attention="eager"), DataLoader(samples, 4))
    assert_same(trainer, network, stock_fit(network, [stock_loss(network, samples)]))


@on_ranks(2)
@pytest.mark.parametrize(("layout", "options"), [("ddp", {}), ("fsdp", {"lora_rank": 2, "base_dtype": "bfloat16"})])
def test_small_updates_and_rotary_frequencies_survive_bf16_true(processes, layout, options):
    shared_model(processes)
    moved = []
    for precision in ("32-true", "bf16-true"):
        L.seed_everything(0)
        task = LanguageModel("tiny", partial(torch.optim.AdamW, lr=1e-5), CONSTANT, **options)
        before = torch.cat([p.detach().flatten().clone() for p in task.parameters() if p.requires_grad])
        trainer_for(layout, processes, max_steps=3, precision=precision).fit(task, DataLoader(list(packed(12)), 4))
        moved.append(torch.cat([p.detach().flatten() for p in task.parameters() if p.requires_grad]) - before)
    assert torch.cosine_similarity(*moved, 0) > 0.95 and moved[1].norm() == pytest.approx(
        moved[0].norm().item(), rel=0.05
    )
    assert {buffer.dtype for buffer in task.buffers()} == {torch.float32}
    assert {p.dtype for p in task.parameters() if not p.requires_grad} == ({torch.bfloat16} if options else set())
    with pytest.raises(UserError, match="16-mixed or bf16-mixed"):
        trainer_for(layout, processes, max_steps=1, precision="16-true").fit(task, DataLoader(list(packed(4)), 4))


def test_muon_gets_the_layers_matrices_and_adamw_the_rest_also_after_a_resume(tiny, folder):
    samples, network = list(packed(3)), stock_model(tiny)
    for steps in (1, 3):
        task = LanguageModel(tiny, partial(torch.optim.Muon, lr=0.02), CONSTANT, adamw_lr=0.003)
        trainer = trainer_for("ddp", 1, max_steps=steps)
        trainer.fit(task, DataLoader(samples, 3), ckpt_path="muon.ckpt" if steps > 1 else None)
        trainer.save_checkpoint("muon.ckpt")
    named = dict(network.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith("proj.weight")]
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(named.values(), lr=0.003)]
    for _ in range(3):
        stock_loss(network, samples).backward()
        for optimizer in optimizers:
            optimizer.step()
        network.zero_grad()
    for name, start in stock_model(tiny).state_dict().items():  # Muon computes in bfloat16.
        found, wanted = (model.state_dict()[name] - start for model in (task.model, network))
        assert (found - wanted).norm() < 0.03 * wanted.norm(), name


@pytest.fixture
def chats(job):
    write_rows("chats.jsonl", [{"messages": chat(seed)} for seed in range(20)])
    Path("template.jinja").write_text(TEMPLATE.replace("</s>", "<end>"))
    options = "--data.data_dir chats.jsonl --data.sequence_length 64 --data.chat_template template.jinja"
    return f"--config text.yaml {options} --model.added_tokens [<end>]"


@pytest.mark.parametrize("sharded", ["false", pytest.param("true", marks=pytest.mark.slow)])
def test_a_lora_checkpoint_has_the_adapters_and_knows_its_base(cli, chats, sharded):
    fit = f"fit {chats} --model.lora_rank 2 --trainer.strategy.sharded_checkpoints {sharded}"
    fit += " --model.scheduler lightning_app.schedules.WarmupCosine --model.scheduler.total 9 --data.batch_size 3"
    cli(f"{fit} --name unbroken")
    cli(f"{fit} --trainer.max_steps 2")
    cli(f"{fit} --ckpt_path last")
    weights = read_weights(LAST)
    torch.testing.assert_close(weights, read_weights(LAST.replace("text", "unbroken")), rtol=0, atol=0)
    assert all("lora_" in name or "trainable_tokens" in name for name in weights)
    cli("export --name text --ckpt_path last --output merged --merge")
    assert "Give generate eos_token_id=[2, 300]" in cli("export --name text --ckpt_path last --output adapter").out
    task, ids = LanguageModel.load_from_checkpoint(LAST).eval(), torch.tensor([[1, 7, 300, 9]])
    torch.testing.assert_close(stock_model("merged")(ids).logits, task(input_ids=ids).logits, rtol=0, atol=1e-4)
    started = LanguageModel("tiny", lora_rank=2, added_tokens=["<end>"], pretrained=LAST).eval()
    torch.testing.assert_close(started(input_ids=ids).logits, task(input_ids=ids).logits)
    assert "LoRA options" in cli(f"validate --ckpt_path {LAST} --model.lora_targets [q_proj]", status=1).err
    (network := stock_model("tiny")).model.norm.weight.data.mul_(2)
    network.save_pretrained("tiny")
    assert "whose weights were not those" in cli(f"validate --ckpt_path {LAST}", status=1).err


def test_the_best_export_follows_the_template_and_stops_by_itself(cli, chats):
    from transformers import AutoTokenizer

    write_rows("chats.jsonl", [{"prompt": "O!", "completion": "the king"}] * 24)
    keeper = json.dumps({"class_path": "ModelCheckpoint", "init_args": {"monitor": "Loss/val"}})
    fit = f"fit {chats} --model.from_scratch true --model.prompts [O!] --data.batch_size 1 --model.optimizer.lr 0.03"
    said = cli(f"{fit} --trainer.max_epochs 3 --trainer.callbacks+", keeper).out
    assert said.count("'O!' -> ") == 3 and "'O!' -> 'the king'" in said
    Path("template.jinja").unlink()
    cli("export --name text --ckpt_path best --output tuned")
    tokenizer = AutoTokenizer.from_pretrained("tuned")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "O!"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = stock_model("tuned").generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "the king<end>"
    cli("fit --config text.yaml --trainer.max_steps 1 --trainer.callbacks+", keeper)
    assert "its best checkpoint is its last" in cli("validate --name text --ckpt_path best").out
    cli("fit --config text.yaml --trainer.max_steps 1")
    assert "has kept no best checkpoint" in cli("test --name text --ckpt_path best", status=1).err


def test_an_export_stops_at_the_token_that_training_taught(job, cli):
    (tokenizer := make_tokenizer()).eos_token = "<unk>"
    tokenizer.save_pretrained("other")
    assert "max_epochs ended the run" in cli("fit --config text.yaml --data.tokenizer other --trainer.max_steps 99").out
    cli("export --ckpt_path last --output tuned")
    assert stock_model("tuned").generation_config.eos_token_id == 0


@on_ranks(2)
@pytest.mark.parametrize(("layout", "limit"), [("pipeline", 2.0), pytest.param("fsdp", 0.0, marks=pytest.mark.slow)])
def test_prompts_are_continued_under_a_split_model(processes, layout, limit):
    shared_model(processes)
    task = LanguageModel("tiny", prompts=["the king"], max_new_tokens=4)
    with redirect_stdout(StringIO()) as said:
        trainer_for(layout, processes, {"gather_limit": limit}).validate(
            task, DataLoader(list(packed(4)), 4), verbose=False
        )
    ids = make_tokenizer()("the king", return_tensors="pt")
    new = stock_model("tiny").generate(**ids, max_new_tokens=4, do_sample=False)[0, ids["input_ids"].shape[1] :]
    assert (f"'the king' -> {make_tokenizer().decode(new, skip_special_tokens=True)!r}" in said.getvalue()) == (
        not dist.get_rank()
    )
