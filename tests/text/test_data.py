"""The samples, and the cache that they come from."""

import json
import multiprocessing
import os
import pickle
import signal
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.data import TextDataModule, token_cache, tokenizing
from lightning_app.data.shuffling import ComputedShuffle
from lightning_app.data.text import Sequences
from lightning_app.data.token_cache import Reading, cached_tokens
from lightning_app.errors import UserError
from tests.text.tiny import make_tokenizer, prose

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("play.txt").write_text(prose(100), encoding="utf-8")
    return Path("play.txt")


@pytest.fixture
def tokenized(monkeypatch):
    """The number of times that any process has tokenized."""
    tokenize = tokenizing.tokenize

    def counted(*args):
        with Path("count").open("a") as file:
            file.write("x")
        return tokenize(*args)

    monkeypatch.setattr(tokenizing, "tokenize", counted)
    return lambda: len(Path("count").read_text())


def cached(file, tokenizer, text_key="text"):
    return cached_tokens(Path("cache"), [file], tokenizer, Reading(text_key, None, True))


def all_of(tokens):
    return tokens.read(0, len(tokens)).tolist()


def whole(file, tokenizer):
    return [*tokenizer(file.read_text(encoding="utf-8"))["input_ids"], tokenizer.eos_token_id]


def data_of(tokenizer, source, stage=None, **options):
    data = TextDataModule(source, tokenizer, cache_dir="cache", **{"sequence_length": 8} | options)
    data.setup(stage)
    return data


def tokens_in(loader):
    labels = torch.cat([batch["labels"] for batch in loader])
    return [token for token in (labels[0, 0].item(), *labels[:, 1:].flatten().tolist()) if token != -100]


def test_every_token_but_the_first_is_predicted_once(play, tokenizer):
    tokens, expected = cached(play, tokenizer), whole(play, tokenizer)

    @seeded
    @given(start=st.integers(0, 30), count=st.integers(0, 60), length=st.integers(2, 20))
    def check(start, count, length):
        samples = list(Sequences(tokens, start, start + count, length))
        targets = [[token for token in sample["labels"][1:].tolist() if token != -100] for sample in samples]
        assert all(targets) and [token for some in targets for token in some] == expected[start + 1 : start + count]
        for sample in samples:
            assert sample["input_ids"].tolist() == sample["labels"].clamp(min=0).tolist()
            assert len(sample["labels"]) == length

    check()


def test_the_splits_follow_one_another_and_share_no_token(play, tokenizer):
    data = data_of(tokenizer, "play.txt", val_split=0.2, test_split=0.1)
    train = tokens_in(torch.utils.data.DataLoader(data.splits["train"]))
    val, test, expected = tokens_in(data.val_dataloader()), tokens_in(data.test_dataloader()), whole(play, tokenizer)
    assert train + val + test == expected
    assert [len(val), len(test)] == pytest.approx([0.2 * len(expected), 0.1 * len(expected)], abs=1)


def test_held_out_files_are_not_trained_on(play, tokenizer, capsys):
    Path("texts").mkdir()
    Path("texts/train.jsonl").write_text('{"text": "the king"}\n{"text": "of night"}')
    Path("texts/val.txt").write_text("the queen")
    Path("texts/notes.docx").touch()
    Path("texts/failed.txt").touch()
    data = data_of(tokenizer, "texts", val_dir="texts/val.txt", test_dir="play.txt", sequence_length=100)
    assert tokenizer.decode(tokens_in(data.train_dataloader())) == "the king</s>of night</s>"
    assert tokenizer.decode(tokens_in(data.val_dataloader())) == "the queen</s>"
    assert tokens_in(data.test_dataloader()) == whole(play, tokenizer)
    said = capsys.readouterr().out
    assert "Left out 1 of the files in texts, for their names or types: notes.docx" in said
    assert "There is no text in texts/failed.txt" in said


@pytest.mark.parametrize(
    ("options", "is_seen"),
    [
        ({"val_split": 0, "test_split": 0.2}, False),
        ({"val_split": 0, "test_split": 0.25}, True),
        ({"test_dir": "texts/a.txt"}, True),
        ({"test_dir": "play.txt"}, False),
    ],
)
def test_testing_on_text_that_was_trained_on_gets_a_notice(play, tokenizer, capsys, options, is_seen):
    Path("texts").mkdir()
    for seed, name in enumerate("ab", 1):
        Path(f"texts/{name}.txt").write_text(prose(50, seed), encoding="utf-8")
    trained = data_of(tokenizer, "texts", "fit", val_split=0.2).state_dict()
    data_of(tokenizer, "texts", "test", **options).load_state_dict(trained)
    assert ("Notice: the test split has text from" in capsys.readouterr().out) == is_seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": None}, "Name the text or the conversations with --data.data_dir"),
        ({"source": "blank.txt"}, "no text in blank.txt"),
        ({"tokenizer": None}, "--data.tokenizer"),
        ({"tokenizer": "./absent"}, "is not a folder"),
        ({"sequence_length": 1}, "sequence_length 1"),
        ({"val_split": 0.7, "test_split": 0.7}, "fractions"),
        ({"val_split": 1.0}, "train split has 0 tokens"),
        ({"val_split": 0.001}, "Raise val_split"),
        ({"stage": "test"}, "Raise test_split"),
        ({"stage": "predict"}, "nothing to predict"),
        ({"val_dir": "play.txt"}, "hold out every file"),
        ({"encoding": "ansi"}, "ansi is unknown"),
    ],
)
def test_bad_options_are_explained(play, tokenizer, options, message):
    Path("blank.txt").write_text(" \n")
    with pytest.raises(UserError, match=message):
        data_of(**{"tokenizer": tokenizer, "source": "play.txt", "stage": "fit"} | options)


def test_text_is_read_again_only_if_the_tokens_would_differ(play, tokenizer, tokenized, monkeypatch):
    with monkeypatch.context() as patch:
        first, before = cached(play, tokenizer), whole(play, tokenizer)
        patch.setattr(token_cache, "read_documents", None)
        data_of(make_tokenizer(), "play.txt", sequence_length=5, val_split=0.3)
    sent = pickle.dumps(first)
    assert tokenized() == 1 and len(sent) < 300 and all_of(pickle.loads(sent)) == before

    status = play.stat()
    play.write_bytes(play.read_bytes().replace(b"king", b"love"))
    os.utime(play, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert all_of(cached(play, tokenizer)) == whole(play, tokenizer) != before
    assert all_of(first) == before and len(list(Path("cache").glob("*.tokens"))) == 1
    with pytest.raises(UserError, match="changed during this run"):
        pickle.loads(sent)

    other = make_tokenizer(size=280)
    assert all_of(cached(play, other)) == whole(play, other) != whole(play, tokenizer)
    Path("two.jsonl").write_text(json.dumps({"a": "king", "b": "queen"}))
    texts = [tokenizer.decode(all_of(cached(Path("two.jsonl"), tokenizer, key))) for key in "ab"]
    assert texts == ["king</s>", "queen</s>"]


def test_tokens_beyond_16_bits_are_kept(play):
    tokenizer = make_tokenizer()
    tokenizer.get_vocab = lambda: {"last": 70_000}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenizing, "tokenize", lambda *_: [[70_000, 3]])
        assert all_of(cached(play, tokenizer)) == [70_000, 3]


def test_a_damaged_entry_is_replaced_and_one_of_another_version_is_left(play, tokenizer, monkeypatch):
    path = cached(play, tokenizer).path
    good = path.read_bytes()
    for damaged in (b"", good[:5], good[:-1], good[2:], bytes(len(good))):
        path.write_bytes(damaged)
        assert cached(play, tokenizer).path.read_bytes() == good
    monkeypatch.setattr(token_cache, "VERSION", token_cache.VERSION + 1)
    assert cached(play, tokenizer).path != path and path.read_bytes() == good


def test_a_file_that_changes_meanwhile_or_an_unwritable_cache_leaves_no_entry(play, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizing, "tokenize", lambda *_: [[play.write_text("shorter")]])
    with pytest.raises(UserError, match=r"play\.txt changed while"):
        cached(play, tokenizer)
    assert {path.suffix for path in Path("cache").iterdir()} <= {".lock"}
    with pytest.raises(UserError, match=r"--data\.cache_dir"):
        cached_tokens(play / "cache", [play], tokenizer, Reading("text", None, True))


def test_after_a_kill_one_of_several_processes_tokenizes(play, tokenizer, tokenized, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    context, expected = multiprocessing.get_context("fork"), whole(play, tokenizer)
    start = context.Barrier(3)

    def killed():
        tokenizing.tokenize = lambda *_: (os.kill(os.getpid(), signal.SIGKILL) if n else [7] * 10**5 for n in (0, 1))
        cached(play, tokenizer)

    def racing():
        start.wait()
        assert all_of(cached(play, tokenizer)) == expected

    def exit_codes(*targets):
        processes = [context.Process(target=target, daemon=True) for target in targets]
        for process in processes:
            process.start()
        return [process.join(60) or process.exitcode for process in processes]

    assert exit_codes(killed) == [-signal.SIGKILL] and list(Path("cache").glob("*.partial"))
    assert exit_codes(racing, racing, racing) == [0, 0, 0]
    assert tokenized() == 1 and not list(Path("cache").glob("*.partial"))


def order(size, seed):
    return ComputedShuffle(range(size), generator=torch.Generator().manual_seed(seed))


@seeded
@given(size=st.integers(1, 300), seed=st.integers(0, 9))
def test_the_shuffle_has_each_sample_once(size, seed):
    assert sorted(order(size, seed)) == list(range(size))


def test_the_shuffle_is_even_and_needs_no_memory():
    counts = Counter(tuple(order(3, seed)) for seed in range(300))
    assert len(counts) == 6 and min(counts.values()) > 30  # 50 are expected, with a deviation of 6.5.
    tracemalloc.start()
    try:
        first = list(islice(order(10**7, 0), 100))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert len({index // 10**6 for index in first}) == 10
