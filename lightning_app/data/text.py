"""Text and conversations as batches for a causal language model."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from lightning_app.checkpoints import hugging_face
from lightning_app.console import SayOnce, listing, say
from lightning_app.data import conversations
from lightning_app.data.base import OptionalValidation
from lightning_app.data.packing import Conversations, Sample, pad_to_longest
from lightning_app.data.shuffling import ComputedShuffle
from lightning_app.data.text_files import files_of_data_set, find_files, has_rows, read_documents
from lightning_app.data.token_cache import Reading, Tokens, cached_tokens
from lightning_app.errors import UserError
from lightning_app.files import cache_folder
from lightning_app.locations import local_path


class Sequences(Dataset[Sample]):
    """The tokens from ``start`` to ``stop``, packed into samples of one length.

    A sample begins with the last token of the one before, so every token but the first is predicted exactly once. The
    last sample is padded, with labels of -100.
    """

    def __init__(self, tokens: Tokens, start: int, stop: int, length: int) -> None:
        self.tokens, self.start, self.stop, self.length = tokens, start, stop, length

    def __len__(self) -> int:
        return max(math.ceil((self.stop - self.start - 1) / (self.length - 1)), 0)

    def __getitem__(self, index: int) -> Sample:
        first = self.start + range(len(self))[index] * (self.length - 1)
        tokens = torch.from_numpy(self.tokens.read(first, min(first + self.length, self.stop)))
        padding = (0, self.length - len(tokens))
        return {"input_ids": F.pad(tokens, padding), "labels": F.pad(tokens, padding, value=hugging_face.IGNORED)}


Samples = Sequences | Conversations


class TextDataModule(OptionalValidation):
    """Tokenizes files once, into a memory-mapped cache, and serves ``input_ids`` and ``labels``.

    The files hold plain text or conversations. Of a conversation, only the answers have labels.

    Args:
        data_dir: A text, JSON, JSON Lines, CSV or Parquet file, a folder of them, or a saved Hugging Face data set.
        tokenizer: A name on the Hugging Face Hub, or a folder. Default: the module's attribute tokenizer, or else the
            tokenizer that comes with its model.
        sequence_length: Tokens in a sample.
        batch_size: Samples in a step, over all ranks together.
        val_split: Fraction of the tokens held out for validation, from the end of the text.
        test_split: Fraction held out for testing, after those.
        val_dir: Files to validate on, in place of val_split.
        test_dir: Files to test on, in place of test_split.
        text_key: The key of the text in each row.
        encoding: The encoding of those files that are not Unicode, such as cp1252.
        cache_dir: Where the tokens are kept. Default: ~/.cache/lightning_app/text.
        dataset: The name of a data set on the Hugging Face Hub, in place of data_dir.
        dataset_subset: Its subset, if it has several.
        dataset_split: Its split.
        chat_template: In place of the tokenizer's: a Jinja template, its file, or a model or folder that has one.
        conversations: Recognise conversations by their keys. If false, each row is the plain text under text_key.
        packing: Put several conversations into a sample, if the module's accepts_packed_samples is true.
    """

    def __init__(
        self,
        data_dir: str | None = None,
        tokenizer: str | None = None,
        sequence_length: int = 512,
        batch_size: int = 8,
        val_split: float = 0.05,
        test_split: float = 0.0,
        val_dir: str | None = None,
        test_dir: str | None = None,
        text_key: str = "text",
        encoding: str | None = None,
        cache_dir: str | None = None,
        dataset: str | None = None,
        dataset_subset: str | None = None,
        dataset_split: str = "train",
        chat_template: str | None = None,
        conversations: bool = True,
        packing: bool = True,
    ) -> None:
        super().__init__()
        hugging_face.require("transformers", "TextDataModule")
        self.sources = {"train": data_dir, "val": val_dir, "test": test_dir}
        self.fractions = {"val": 0 if val_dir else val_split, "test": 0 if test_dir else test_split}
        if batch_size < 1 or sequence_length < 2:
            raise UserError(f"batch_size is {batch_size} and sequence_length {sequence_length}. Give at least 1 and 2.")
        if not (val_split >= 0 and test_split >= 0 and sum(self.fractions.values()) <= 1):
            raise UserError(
                f"val_split is {val_split} and test_split {test_split}. Give fractions that add up to at most 1."
            )
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise UserError(f"--data.encoding {encoding} is unknown. Give one of Python's, such as cp1252.") from None
        if dataset and data_dir:
            raise UserError("--data.dataset and --data.data_dir both name the data to train on. Give only one.")
        if not dataset and (dataset_subset or dataset_split != "train"):
            raise UserError("dataset_subset and dataset_split need --data.dataset. Of a folder, name the split's own.")
        self.dataset = (dataset, dataset_subset, dataset_split) if dataset else None
        self.tokenizer, self.chat_template, self.packing = tokenizer, chat_template, packing
        self.reading = Reading(text_key, encoding, conversations and text_key == "text")
        self.sequence_length, self.batch_size = sequence_length, batch_size
        self.cache_dir = local_path(cache_dir, "--data.cache_dir") if cache_dir else cache_folder("text")
        self.splits: dict[str, Samples] = {}
        self.loaded_tokenizer: Any = None
        self._read: dict[str, list[str]] = {}
        self._trained: dict[str, Any] = {}
        self._say_once = SayOnce()

    @property
    def has_conversations(self) -> bool:
        return any(isinstance(samples, Conversations) for samples in self.splits.values())

    def prepare_data(self) -> None:
        self._load(self.trainer.state.fn if self.trainer else None)

    def setup(self, stage: str | None = None) -> None:
        self.splits = self._load(stage)
        if "train" in self.splits:
            self._trained = {"samples": self._identity("train"), "files": self._read["train"]}
            if self.chat_template:  # Its file may change before the model is exported.
                self._trained["chat_template"] = self.loaded_tokenizer.chat_template
        if self.trainer is not None:
            strategy, own = self.trainer.strategy, [self._identity(split) for split in self.splits]
            if not strategy.reduce_boolean_decision(own == strategy.broadcast(own)):
                raise UserError(
                    "The ranks have read different text: a file has just changed, or the machines' copies differ. "
                    "Give all of them the same files, and run the command again."
                )
        for split, samples in self.splits.items():
            count = samples.stop - samples.start
            if len(samples) and isinstance(samples, Conversations):
                self._say_once(f"For {split}: {samples.describe()}")
                first = samples.show_first(self.loaded_tokenizer)
                self._say_once(f"The loss counts what is in [[ ]]:\n{first}", topic="a conversation")
            elif len(samples):
                self._say_once(f"Text for {split}: {count:,} tokens in {len(samples):,} samples")
            elif stage == "fit" and split == "val" and not (self.sources["val"] or self.fractions["val"]):
                self.skip_validation()
            elif stage is not None:
                remedy = f"Raise {split}_split or set {split}_dir"
                if split == "train":
                    remedy = "The rest is held out: add data, or lower val_split and test_split"
                if isinstance(samples, Conversations):
                    remedy = "Raise --data.sequence_length" if samples.counts["left out"] else remedy
                    raise UserError(f"The {split} split has {samples.describe()}. {remedy}.")
                raise UserError(f"The {split} split has {count} tokens, and needs at least 2. {remedy}.")

    def train_dataloader(self) -> DataLoader[Sample]:
        return self._loader("train", ComputedShuffle(self.splits["train"]))

    def val_dataloader(self) -> DataLoader[Sample]:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._loader("test")

    def load_tokenizer(self, module: Any) -> Any:
        """The tokenizer for ``module``, which may be None, with the chat template that the conversations are given."""
        if self.tokenizer and getattr(module, "added_tokens", None):
            raise UserError("--model.added_tokens are added to the model's own tokenizer. Leave out --data.tokenizer.")
        tokenizer = hugging_face.tokenizer_for(_network_of(module), self, module, option="--data.tokenizer")
        if tokenizer is None:
            raise UserError("TextDataModule needs a tokenizer. Give its name or folder as --data.tokenizer.")
        if self.chat_template:
            tokenizer.chat_template = _template(self.chat_template)
        return tokenizer

    def state_dict(self) -> dict[str, Any]:
        return self._trained

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "train" in self.splits and state_dict["samples"] != self._identity("train"):
            say(
                "Notice: the training samples are not those that the checkpoint was trained on. The files, the "
                "tokenizer, the splits, packing or sequence_length have changed, so the run may repeat or skip text."
            )
        digest, _, trained_until, *_ = state_dict["samples"]
        for split, samples in self.splits.items():
            overlaps = samples.tokens.digest == digest and samples.start < min(trained_until, samples.stop)
            if split != "train" and (overlaps or set(self._read.get(split, ())) & set(state_dict["files"])):
                say(
                    f"Notice: the {split} split has text from the checkpoint's training split, so its perplexity may "
                    f"be too low. Hold text out before training, or give new files as --data.{split}_dir."
                )

    def _loader(self, split: str, sampler: Any = None) -> DataLoader[Sample]:
        samples = self.splits[split]
        collate = pad_to_longest if isinstance(samples, Conversations) and not samples.packs else None
        return DataLoader(samples, self.batch_size, sampler=sampler, collate_fn=collate)

    def _identity(self, split: str) -> list[Any]:
        samples = self.splits[split]
        packing = [samples.packs] if isinstance(samples, Conversations) else []
        return [samples.tokens.digest, samples.start, samples.stop, samples.length, *packing]

    def _load(self, stage: str | None) -> dict[str, Samples]:
        """The splits that ``stage`` needs: with None, all."""
        if stage == "predict":
            raise UserError("TextDataModule has nothing to predict. To generate text, export the model to a folder.")
        wanted = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"]}.get(stage or "", list(self.sources))
        origins = {split: split if self.sources[split] else "train" for split in wanted}
        files = {origin: self._files(origin) for origin in dict.fromkeys(origins.values())}
        self._read = {origin: [str(path.resolve()) for path in paths] for origin, paths in files.items()}
        module = self.trainer.lightning_module if self.trainer else None
        network, tokenizer = _network_of(module), self.load_tokenizer(module)
        self.loaded_tokenizer, packs = tokenizer, self.packing and getattr(module, "accepts_packed_samples", False)
        _check_limit(network, "max_position_embeddings", self.sequence_length, "sequence_length", "Lower it")
        splits: dict[str, Samples] = {}
        for origin, paths in files.items():
            tokens = cached_tokens(self.cache_dir, paths, tokenizer, self.reading)
            _check_limit(network, "vocab_size", tokens.largest + 1, "The text's vocabulary", "Use its own tokenizer")
            if (blank := tokens.about["unanswered"])["count"]:
                self._say_once(f"Left out {blank['count']:,} rows without an answer. The first is {blank['first']}.")
            spans = self._spans(len(tokens)) if origin == "train" else {origin: (0, len(tokens))}
            kind = (
                partial(Conversations, packs=packs, cache_dir=self.cache_dir) if tokens.about["is_chat"] else Sequences
            )
            splits |= {s: kind(tokens, *spans[s], self.sequence_length) for s in wanted if origins[s] == origin}
        return splits

    def _spans(self, count: int) -> dict[str, tuple[int, int]]:
        test = count - round(count * self.fractions["test"])
        val = count - round(count * sum(self.fractions.values()))
        return {"train": (0, val), "val": (val, test), "test": (test, count)}

    def _files(self, split: str) -> list[Path]:
        """Those of val_dir and test_dir are never trained on, also where they lie inside data_dir."""
        source, option = self.sources[split], f"--data.{'data' if split == 'train' else split}_dir"
        if split == "train" and self.dataset:
            return files_of_data_set(*self.dataset)
        if source is None:
            raise UserError(f"Name the text or the conversations with {option}: a file, or a folder of them.")
        files, others = find_files(source, option, split)
        if split == "train":
            held_out = {
                file.resolve() for other in self.fractions if self.sources[other] for file in self._files(other)
            }
            files, others = ([path for path in paths if path.resolve() not in held_out] for paths in (files, others))
            if not files:
                raise UserError(f"val_dir and test_dir hold out every file of {source}. Give them files of their own.")
        if self.reading.finds_conversations and not any(map(has_rows, files)):
            for other in filter(self._has_conversations, others):
                raise UserError(f"{source} has plain text, and conversations in {other}. Give {option} only one kind.")
        if others:
            names = listing(path.name for path in others)
            self._say_once(f"Left out {len(others)} of the files in {source}, for their names or types: {names}")
        return files

    def _has_conversations(self, file: Path) -> bool:
        with suppress(UserError):  # It need not be data at all.
            return conversations.are_in(file, self.reading.encoding)
        return False


def _network_of(module: Any) -> Any:
    return next(iter(hugging_face.models_in(module).values()), None) if module else None


def _template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    if (path := Path(given).expanduser()).is_file():
        return "".join(text for document in read_documents(path, "", None) for text in document)
    if not (template := hugging_face.load_tokenizer(given, "--data.chat_template").chat_template):
        raise UserError(f"--data.chat_template: {given} has no chat template. Name an instruction-tuned model.")
    return template


def _check_limit(network: Any, setting: str, needed: int, what: str, remedy: str) -> None:
    limit = getattr(network.config.get_text_config(), setting, None) if network else None
    if isinstance(limit, int) and 0 < limit < needed:
        raise UserError(f"{what} is {needed:,}, and the model's {setting} is only {limit:,}. {remedy}.")
