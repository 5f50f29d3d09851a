"""Files as people save them give the same documents, or a message, and cutting a document changes no token."""

import gzip
import json
from functools import cache
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_app.data import tokenizing
from lightning_app.data.text_files import find_files, read_documents
from lightning_app.errors import UserError
from tests.text.tiny import make_tokenizer, prose

TEXT = "Café, naïve\n\n“quoted” €5\n"
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in (TEXT, " ", "Ay"))
tokenizer_of = cache(make_tokenizer)


def documents(path, key="text", encoding=None):
    return ["".join(document) for document in read_documents(path, key, encoding)]


@pytest.mark.parametrize(("name", "clean", "expected"), [("a.txt", TEXT, [TEXT]), ("a.JSONL", LINES, [TEXT, "Ay"])])
def test_encodings_and_line_ends_change_nothing(tmp_path, name, clean, expected):
    forms = [clean.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")]
    forms += [clean.replace("\n", end).encode() for end in ("\r\n", "\r")]
    forms += [clean.encode() + b"\x1a", ("\ufeff" + clean).encode("utf-16-be")]
    for form in forms:
        (tmp_path / name).write_bytes(form)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(form))
        for path in (tmp_path / name, tmp_path / f"{name}.gz"):
            assert documents(path, encoding="cp1252") == expected


def test_json_lines_may_be_strings_and_have_blank_lines_and_any_key(tmp_path):
    (tmp_path / "a.json").write_text('\n"one"\n\n\ufeff{"body": "t\two\u2028", "text": 1}', encoding="utf-8")
    assert documents(tmp_path / "a.json", "body") == ["one", "t\two\u2028"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ntwo\ncafé\n".encode("cp1252"), r"a.txt, line 3: this is not UTF-8 .*--data.encoding"),
        ("a.txt", b"x\n" * 50_000 + b"\xe9", "line 50001"),
        ("a.txt", "plain".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.txt", "cut".encode("utf-16")[:-1], "not UTF-16"),
        ("a.txt", b'{"text": "a"}\n', "Rename it to .jsonl"),
        ("a.xlsx", b"PK", "is a workbook"),
        ("a.csv", b"text,id\na,1\nb,c,2\n", "a.csv, row 3 is not CSV: it has 3 cells"),
        ("a.csv", b'text\na\n"b', "a.csv, row 3 is not CSV"),
        ("a.parquet", b"PAR1", "a.parquet cannot be read"),
        ("a.txt.gz", gzip.compress(b"words" * 100)[:-9], "a.txt.gz cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON: Unterminated string starting at column 10"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}', "line 1 has no key 'text'. Its keys are: prompt, answer"),
        ("a.jsonl", b'{"text": null}', "line 1: 'text' is null, which is no text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not JSON"),
        ("a.json", b'[{"text": "a"}, 5]', "item 2 is 5, which is no text"),
        ("a.json", b'[\n  {"text": "a"},\n]', "line 3 is not JSON"),
        ("a.txt", b"one\ntwo\0", "line 2: .*NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        documents(tmp_path / name)


def test_a_folder_gives_its_texts_once_and_in_order(tmp_path):
    for name in ("b.txt", "a.jsonl.gz", "in/c.MD", "README.md", "info.json", "x.png", "._b.txt", ".git/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("in")
    files, others = ([str(path.relative_to(tmp_path)) for path in paths] for paths in find_files(tmp_path, "--dir"))
    assert (files, others) == (["a.jsonl.gz", "b.txt", "in/c.MD"], ["README.md", "info.json", "x.png"])
    (tmp_path / "empty").mkdir()
    for source, message in ((tmp_path / "empty", r"has no \.txt"), (tmp_path / "absent", "no file"), ("", "no file")):
        with pytest.raises(UserError, match=f"--dir: .*{message}"):
            find_files(source, "--dir")


PARTS = st.one_of(
    st.builds(prose, st.integers(0, 150), st.integers(0, 9)),
    st.sampled_from(["</s>", " " * 40, "\n" * 9, "東京" * 150, "😀" * 70]),
    st.text(max_size=10),
)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(texts=st.lists(st.lists(PARTS, min_size=1, max_size=8), min_size=1, max_size=3))
def test_pieces_give_the_tokens_of_the_whole_document(kind, texts):
    tokenizer = tokenizer_of(kind)
    ends = ([2] * (not "".join(parts).rstrip().endswith("</s>")) for parts in texts)
    expected = [t for parts, end in zip(texts, ends, strict=True) for t in tokenizer("".join(parts))["input_ids"] + end]
    with mock.patch.multiple(tokenizing, _PIECE=250, _CONTEXT=64, _BATCH=700):
        assert [token for run in tokenizing.tokenize(texts, tokenizer) for token in run] == expected


@pytest.mark.parametrize("word", ["the king ", "東京"])
def test_a_long_document_is_never_held_whole(tokenizer, word):
    taken = []
    endless = (taken.append(word * 1000) or taken[-1] for _ in range(10**4))
    with mock.patch.multiple(tokenizing, _PIECE=2000, _BATCH=4000):
        assert next(tokenizing.tokenize([endless], tokenizer))
    assert sum(map(len, taken)) < 20_000


@pytest.mark.parametrize(
    ("read", "left_out"),
    [(["train.json"], ["test.jsonl"]), (["train/a.txt", "train/driving_test.txt"], ["test/train_delays.txt"])],
)
def test_files_of_another_split_are_never_trained_on(tmp_path, read, left_out):
    for name in (*read, *left_out):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_files(tmp_path, "--dir") == tuple([tmp_path / name for name in names] for names in (read, left_out))
