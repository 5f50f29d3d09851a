"""Conversations in each form and format give the same samples, in which only the answers count."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.checkpoints.hugging_face import end_tokens
from lightning_app.data import TextDataModule, answers, conversations, tokenizing
from lightning_app.data.text_files import Row
from lightning_app.errors import UserError
from tests.text.tiny import TEMPLATE, chat, make_tokenizer, write_rows

PAIRS = [('Say, "who"?\nNow', "The king; ay"), ("東京", "NA"), ("1601", "night.")]
FORMS = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a, "text": "Alpaca has this column too."},
}


def samples(source, packs=True, **options):
    """The training samples, as a module that accepts packed ones or not would get them."""
    data = TextDataModule(source, **{"tokenizer": "chat", "val_split": 0, "cache_dir": "cache"} | options)
    module = torch.nn.Module()
    module.accepts_packed_samples = packs
    data.trainer = SimpleNamespace(lightning_module=module)
    return data._load(None)


@pytest.fixture
def chat_tokenizer(folder):
    (tokenizer := make_tokenizer(template=True)).save_pretrained("chat")
    return tokenizer


def marked(tokenizer, tokens, counted):
    runs, text = torch.unique_consecutive(torch.as_tensor(counted), return_counts=True), ""
    for is_counted, run in zip(runs[0], torch.as_tensor(tokens).split(runs[1].tolist()), strict=True):
        text += ("[{}]" if is_counted else "{}").format(tokenizer.decode(run))
    return text


def shown(row, tokenizer):
    [found] = answers.tokenize([conversations.conversation_of(Row(row, ""))], tokenizer)
    return marked(tokenizer, *found)


def write(rows, kind):
    table = pd.DataFrame(rows)
    if kind in ("csv", "tsv", "semicolons.csv"):
        table = table.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell))
        table.to_csv(f"rows.{kind}", sep={"csv": ",", "tsv": "\t"}.get(kind, ";"), index=False, encoding="utf-8-sig")
    elif kind == "parquet":
        table.to_parquet("rows.parquet")
    elif kind == "saved":
        import datasets

        splits = {"train": rows, "test": rows[:1]}
        datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()}).save_to_disk("rows.saved")
    else:
        table.to_json(f"rows.{kind}", orient="records", lines=kind != "json", indent=2 * (kind == "json"))
    return f"rows.{kind}"


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "json", "csv", "tsv", "semicolons.csv", "parquet", "saved"])
def test_each_form_in_each_format(chat_tokenizer, kind):
    for form in FORMS.values():
        rows = samples(write([form(*pair) for pair in PAIRS], kind), packs=False)["train"]
        found = [marked(chat_tokenizer, row["input_ids"], row["labels"] != -100) for row in rows]
        assert found == [f"<s>user\n{question}</s>\n<s>assistant\n[{answer}</s>]" for question, answer in PAIRS]


def test_a_data_set_by_name_is_read_through_its_library(chat_tokenizer, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("downloads").resolve())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    Path("me/chats").mkdir(parents=True)  # The library takes a folder of that name for the Hub's repository.
    for split, count in (("train", 3), ("test", 1)):
        write_rows(f"me/chats/{split}.jsonl", [FORMS["completion"](*pair) for pair in PAIRS[:count]])
    assert len(samples(None, packs=False, dataset="me/chats")["train"]) == 3
    with pytest.raises(UserError, match=r"--data\.dataset: me/chats cannot be loaded"):
        samples(None, dataset="me/chats", dataset_split="other")


TALK = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["O", "ay", "the", "king"], strict=True)
]
LOOP = "{%% for m in messages %%}%s{%% endfor %%}%s"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "<s>user\nO</s>\n<s>assistant\n[ay</s>]\n<s>user\nthe</s>\n<s>assistant\n[king</s>]"),
        (  # No generation prompt, and a space between an answer and its end, as in Llama 2's
            LOOP % ("{% if m.role == 'user' %}<s>({{ m.content }}){% else %}{{ m.content }} </s>{% endif %}", ""),
            "<s>(O)[ay </s>]<s>(the)[king </s>]",
        ),
        (  # No special tokens at all
            LOOP % ("{{ m.role }}:{{ m.content }};", "{% if add_generation_prompt %}assistant:{% endif %}"),
            "user:O;assistant:[ay;]user:the;assistant:[king;</s>]",
        ),
        (  # Its own end of a turn, and another token after the last, as in Phi-3's
            LOOP % ("{{ m.role }}:{{ m.content }}<end>", "{{ 'assistant:' if add_generation_prompt else eos_token }}"),
            "user:O<end>assistant:[ay<end>]user:the<end>assistant:[king<end>]",
        ),
        (  # Two tokens close each turn, as in Command R7B's
            LOOP % ("{{ m.role }}:{{ m.content }}<end></s>", "{{ 'assistant:' if add_generation_prompt }}"),
            "user:O<end></s>assistant:[ay<end></s>]user:the<end></s>assistant:[king<end></s>]",
        ),
        (  # Only the last answer shows its reasoning, as in Qwen3's
            LOOP
            % (
                "{{ m.role }}:{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>",
                "{{ 'assistant:' if add_generation_prompt }}",
            ),
            "user:O<end>assistant:[ay<end>]user:the<end>assistant:[(hm)king<end>]",
        ),
    ],
)
def test_an_answer_counts_from_its_first_token_to_the_end_of_its_turn(template, expected):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = template
    assert shown({"messages": TALK}, tokenizer) == expected


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "ask", "arguments": '{"who": 1}'}}]}
WITH_TOOL = [TALK[0], CALL, {"role": "tool", "content": "queen"}, TALK[1]]
CALLING = "{%% for c in m.tool_calls or [] %%}{{ c.function.name }}{{ c.function.arguments | tojson }}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (  # A call in place of the content, as in Mistral's
            "{{ m.role }}:{% if m.tool_calls %}" + CALLING % "" + "{% else %}{{ m.content }}{% endif %}<end>",
            'user:O<end>assistant:[ask{"who": 1}<end>]tool:queen<end>assistant:[ay<end>]',
        ),
        (  # A call has an end of its own, as in gpt-oss's
            "{{ m.role }}:{{ m.content }}" + CALLING % "<s>" + "{{ '<end>' if not m.tool_calls }}",
            'user:O<end>assistant:[ask{"who": 1}<s>]tool:queen<end>assistant:[ay<end>]',
        ),
        (  # A turn ends only as the next begins, as in GLM's
            "{{ {'user': '<end>', 'tool': '<s>'}.get(m.role, 'assistant:') }}{{ m.content }}" + CALLING % "",
            '<end>Oassistant:[ask{"who": 1}<s>]queenassistant:[ay</s>]',
        ),
    ],
)
def test_a_tool_call_counts_and_its_result_does_not(turn, expected):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.chat_template = LOOP % (turn, "{{ 'assistant:' if add_generation_prompt }}")
    assert shown({"messages": WITH_TOOL}, tokenizer) == expected


@pytest.mark.parametrize(
    ("messages", "content", "message"),
    [
        (WITH_TOOL, "m.content", "a tool call of message 2"),
        ([{"role": "system", "content": "O"}, *TALK], "m.content if m.role != 'system'", "message 1, whose role is sy"),
        (TALK, "m.value", "message 1, whose role is user"),
        ([TALK[0], TALK[1] | {"content": "<hm>the</hm>ay"}], "m.content.split('</hm>')[-1]", "a part of the last"),
    ],
)
def test_a_template_that_would_lose_a_part_is_refused(messages, content, message):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = TEMPLATE.replace("m.content", content)
    with pytest.raises(UserError, match=f"it leaves out {message}"):
        shown({"messages": messages}, tokenizer)


def test_an_end_token_that_also_stands_for_unknown_text_ends_an_answer():
    tokenizer = make_tokenizer(template=True)
    tokenizer.unk_token = tokenizer.eos_token
    assert end_tokens(tokenizer) == (tokenizer.eos_token_id,) * 2


@pytest.mark.parametrize("kind", ["parquet", "saved", "name"])
def test_columns_add_no_keys_to_a_tool_call(chat_tokenizer, monkeypatch, kind):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("downloads").resolve())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    calls = [{"function": {"name": "ask", "arguments": arguments}} for arguments in ({"who": "I"}, {"when": 1})]
    rows = [{"messages": [TALK[0], {"role": "assistant", "content": "", "tool_calls": [call]}]} for call in calls]
    Path("calls").mkdir()
    write_rows("calls/train.jsonl", rows)
    options = {"packs": False, "chat_template": TEMPLATE.replace("</s>", CALLING % "" + "</s>")}
    found = samples(None, dataset="calls", **options) if kind == "name" else samples(write(rows, kind), **options)
    labels = (row["labels"][row["labels"] != -100] for row in found["train"])
    assert list(map(chat_tokenizer.decode, labels)) == ['ask{"who": "I"}</s>', 'ask{"when": 1}</s>']


@pytest.mark.parametrize(
    "row",
    [
        {
            "text": "A title",
            "conversations": [
                {"from": who, "value": text}
                for who, text in zip(["human", "gpt"] * 2, ["O", "ay", "so\n\nbe", "it"], strict=True)
            ],
        },
        {"history": [["O", "ay"]], "instruction": "so", "context": "be", "output": "it"},
    ],
    ids=["ShareGPT", "Alpaca"],
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_no_turn_of_a_row_is_lost(chat_tokenizer, row, name):
    pd.DataFrame([row]).to_csv(name, index=False) if name == "rows.csv" else write_rows(name, [row])
    [found] = samples(name, packs=False)["train"]
    expected = "<s>user\nO</s>\n<s>assistant\n[ay</s>]\n<s>user\nso\n\nbe</s>\n<s>assistant\n[it</s>]"
    assert marked(chat_tokenizer, found["input_ids"], found["labels"] != -100) == expected


def test_a_row_may_have_arguments_for_the_template(chat_tokenizer):
    write_rows("rows.jsonl", [{"messages": TALK[:2], "chat_template_kwargs": {"opening": "Hark"}}])
    [row] = samples("rows.jsonl", packs=False, chat_template="{{ opening }}" + TEMPLATE)["train"]
    assert chat_tokenizer.decode(row["input_ids"]).startswith("Hark<s>user")


@pytest.mark.parametrize("form", [{"messages": TALK[:2]}, {"prompt": TALK[:1], "completion": TALK[1:2]}])
@pytest.mark.parametrize("spell", [json.dumps, str])
def test_a_cell_may_hold_messages_as_json_or_as_pandas_writes_them(chat_tokenizer, form, spell):
    pd.DataFrame([form]).map(spell).to_csv("rows.csv", index=False)
    [row] = samples("rows.csv", packs=False)["train"]
    assert marked(chat_tokenizer, row["input_ids"], row["labels"] != -100) == "<s>user\nO</s>\n<s>assistant\n[ay</s>]"


def test_a_blank_answer_is_not_learnt(chat_tokenizer, capsys):
    Path("rows.csv").write_text("prompt,completion\nO,ay\nthe\nking, \n")
    assert len(samples("rows.csv", packs=False)["train"]) == 1
    assert "Left out 2 rows without an answer. The first is rows.csv, row 3." in capsys.readouterr().out


@pytest.mark.parametrize(
    "names",
    [
        ("data/train_sft-00000-of-00001", "data/test_sft-00000-of-00001"),
        ("chat_train", "chat_test"),
        ("train", "eval"),
        ("training/train_data", "training/val_data"),
    ],
)
def test_files_of_other_splits_are_not_trained_on(chat_tokenizer, names):
    for name, count in zip(names, (2, 1), strict=True):
        (path := Path("rows", f"{name}.jsonl")).parent.mkdir(parents=True, exist_ok=True)
        write_rows(path, [{"messages": TALK}] * count)
    assert len(samples("rows", packs=False)["train"]) == 2


def test_notes_beside_conversations_do_not_take_their_place(chat_tokenizer):
    Path("rows").mkdir()
    Path("rows/notes.md").write_text("About these rows")
    Path("rows/chats.json").write_text(json.dumps([{"messages": TALK}]))
    with pytest.raises(UserError, match=r"has plain text, and conversations in rows/chats\.json"):
        samples("rows")


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"prompt": TALK[:3], "completion": TALK[3:]}, True, "ay</s>\n<s>user\nthe</s>\n<s>assistant\n[king</s>]"),
        ({"instruction": "O", "input": "ay", "output": "king"}, True, "<s>user\nO\n\nay</s>\n<s>assistant\n[king</s>]"),
        ({"prompt": "O!", "completion": " the king"}, False, "O![ the king</s>]"),
        ({"prompt": "<s>O!", "completion": " ay</s>"}, True, "<s>O![ ay</s>]"),
        ({"prompt": "<s>O!", "completion": " ay</s>\n"}, True, "<s>O![ ay</s>]"),
        ({"messages": [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]]}, True, "the</s>\n<s>assistant\n[king</s>]"),
    ],
)
def test_prompts_do_not_count(row, template, expected):
    tokenizer = make_tokenizer(template=template)
    assert shown(row, tokenizer).endswith(expected) and shown(row, tokenizer).count("[") == 1


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(seeds=st.lists(st.integers(0, 999), min_size=8, max_size=30), length=st.integers(45, 120))
def test_packing_keeps_each_conversation_once_and_in_one_split(tmp_path_factory, seeds, length):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("packing"))
        (tokenizer := make_tokenizer(template=True)).save_pretrained("chat")
        write_rows("rows.jsonl", [{"messages": chat(seed, 1 + seed % 2, words=3)} for seed in seeds])
        splits = samples("rows.jsonl", sequence_length=length, val_split=0.3, test_split=0.1)
    found = Counter()
    for sample in (sample for split in splits.values() for sample in split):
        assert {len(values) for values in sample.values()} == {length}
        starts = (sample["position_ids"] == 0).nonzero()[1:, 0].tolist()
        parts = zip(sample["input_ids"].tensor_split(starts), sample["labels"].tensor_split(starts), strict=True)
        found.update(tuple(ids.tolist()) for ids, labels in parts if (labels != -100).any())
    texts = (tokenizer.apply_chat_template(chat(seed, 1 + seed % 2, words=3), tokenize=False) for seed in seeds)
    assert found == Counter(tuple(tokenizer.encode(text.rstrip())[:length]) for text in texts)


def test_long_conversations_are_counted_and_one_is_shown(chat_tokenizer, capsys):
    rows = [("O", "ay"), ("O", "the king " * 30), ("the king " * 30, "ay")]
    write_rows("rows.jsonl", [FORMS["completion"](*row) for row in rows])
    TextDataModule("rows.jsonl", "chat", 30, val_split=0, cache_dir="cache").setup("fit")
    said = capsys.readouterr().out
    assert "2 had more than sequence_length's 30 tokens: 1 lost their end, and 1 were left out" in said
    assert "<s>user\nO</s>\n<s>assistant\n[[ay</s>]]\n" in said


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "is no conversation"),
        ({"prompt": "a", "completion": None}, "is no conversation.*keys with a value are: prompt"),
        ({"prompt": "a", "completion": 5}, "'completion' is 5, which is no text"),
        ({"messages": "hello"}, "messages is not JSON"),
        ({"messages": [{"speaker": "human"}]}, "message 1 has the role None"),
        ({"messages": TALK[:1]}, "has no answer to learn"),
        ({"messages": TALK[:2] * 9}, "does not suit the chat template: too long"),
    ],
)
def test_a_bad_row_is_named(chat_tokenizer, row, message):
    write_rows("rows.jsonl", [{"messages": TALK}, row])
    strict = "{{ raise_exception('too long') if messages | length > 9 }}" + TEMPLATE
    with pytest.raises(UserError, match=f"rows.jsonl, line 2.*{message}"):
        samples("rows.jsonl", chat_template=strict)


def test_a_template_may_come_from_a_file_or_another_tokenizer(chat_tokenizer):
    make_tokenizer().save_pretrained("plain")
    write_rows("rows.jsonl", [{"messages": TALK}])
    Path("template.jinja").write_text(TEMPLATE)
    with pytest.raises(UserError, match="has no chat template"):
        samples("rows.jsonl", tokenizer="plain")
    for source in ("template.jinja", "chat"):
        found = samples("rows.jsonl", tokenizer="plain", chat_template=source)["train"][0]
        torch.testing.assert_close(found, samples("rows.jsonl")["train"][0])


def test_text_from_a_template_keeps_one_first_and_one_last_token():
    tokenizer = make_tokenizer("pieces")
    [tokens] = tokenizing.tokenize([["<s>the king</s>\n"], ["ay"]], tokenizer)
    assert (tokens.count(tokenizer.bos_token_id), tokens.count(tokenizer.eos_token_id)) == (2, 2)
