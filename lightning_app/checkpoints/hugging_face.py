"""Hugging Face models and tokenizers, whose libraries come with the extra ``text`` and are imported on first use."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_app.errors import UserError, is_out_of_memory

IGNORED = -100
"""The label of a token that the loss does not count."""
ANSWER_MARK = "\ue000answer\ue001"
"""Stands in for an answer, to show where a chat template puts it."""


def require(package: str, purpose: str) -> None:
    """Refuse ``purpose`` unless ``package``, one of the extra ``text``, is installed."""
    if find_spec(package) is None:
        raise UserError(
            f"{purpose} needs {package}, which comes with the extra text. Run pip install '.[text]' in the project's "
            "folder, or pip install transformers peft datasets."
        )


def load_causal_model(
    name: str | os.PathLike[str], option: str, dtype: torch.dtype, attention: str | None, from_scratch: bool
) -> Any:
    """Most models are stored in bfloat16, in which small updates would be rounded away. So ``dtype`` is not theirs."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForCausalLM

    if attention and "/" in attention:
        raise UserError(f"--model.attention {attention} would run code from the Hub. Name a kernel such as sdpa.")
    options = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": False}
    with _loading("a causal language model", name, option) as source:
        if from_scratch:
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            network = AutoModelForCausalLM.from_config(config, **options)
        else:  # Kernels are code from the Hub too. On a GPU, train() and eval() would fetch them.
            network = AutoModelForCausalLM.from_pretrained(source, use_kernels=False, **options)
    if hasattr(network, "peft_config"):
        raise UserError(f"{option} {name} is an adapter, not a whole model. Export it with --merge, and name that.")
    # An encoder loads without an error, and would then learn to copy the next token.
    if type(network.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(network.config, "is_decoder", False):
        raise UserError(f"{option} {name} is an encoder, which sees the tokens that it is to predict. Name a decoder.")
    return network


def add_tokens(network: Any, tokens: list[str]) -> tuple[Any, list[int]]:
    """The network's tokenizer with ``tokens``, and their ids. The embeddings of new ones start as the mean."""
    tokenizer = load_tokenizer(network.name_or_path, "--model.model")
    known = len(tokenizer)
    tokenizer.add_tokens(tokens, special_tokens=True)
    if len(tokenizer) > network.get_input_embeddings().num_embeddings:
        network.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        for weight in {network.get_input_embeddings().weight, network.get_output_embeddings().weight}:
            weight[known : len(tokenizer)] = weight[:known].mean(0)
    return tokenizer, sorted(set(tokenizer.convert_tokens_to_ids(tokens)))


def load_tokenizer(name: str | os.PathLike[str], option: str) -> Any:
    from transformers import AutoTokenizer

    with _loading("a tokenizer", name, option) as source:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # From a folder without a tokenizer's files, transformers makes one that drops all text.
        if not tokenizer("a", add_special_tokens=False)["input_ids"] or len(tokenizer) <= len(
            tokenizer.all_special_ids
        ):
            raise ValueError("it has no vocabulary")
    return tokenizer


def end_tokens(tokenizer: Any) -> tuple[int | None, int | None]:
    """The special tokens with which the chat template ends an answer in the middle of a conversation, and the last."""
    turn = [{"role": "user", "content": "?"}, {"role": "assistant", "content": ANSWER_MARK}]
    try:
        _, middle, last = tokenizer.apply_chat_template(turn * 2, tokenize=False).split(ANSWER_MARK)
    except Exception:  # There is no template, or it has its own ideas of a conversation.
        return None, None
    special = tokenizer.added_tokens_decoder.keys() - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
    following = [tokenizer.encode(text, add_special_tokens=False) for text in (middle.partition("?")[0], last)]
    if all(tokenizer.eos_token_id in tokens for tokens in following):  # Other special tokens may come before it.
        return tokenizer.eos_token_id, tokenizer.eos_token_id
    first, second = (
        next((t for t in tokens if t in special and tokenizer.decode(t).strip()), None) for tokens in following
    )
    return first, second


def stop_tokens(network: Any, tokenizer: Any) -> list[int]:
    """Those with which training ends a text or an answer. The model's own stay if ``tokenizer`` uses them."""
    own = getattr(network.generation_config, "eos_token_id", None)
    own = [own] if isinstance(own, int) else list(own or ())
    stops = [*own * (tokenizer.eos_token_id in own), tokenizer.eos_token_id, *end_tokens(tokenizer)]
    return [token for token in dict.fromkeys(stops) if token is not None]


def models_in(module: nn.Module) -> dict[str, Any]:
    """The outermost models of transformers and peft in ``module``, by name."""
    # A library that nobody has imported has made no model.
    classes = {"transformers": "PreTrainedModel", "peft": "PeftModel"}
    kinds = tuple(getattr(sys.modules[name], kind) for name, kind in classes.items() if sys.modules.get(name))
    found: dict[str, Any] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, kinds) and not any(not outer or name.startswith(f"{outer}.") for outer in found):
            found[name] = layer
    return found


def tokenizer_for(network: Any, *holders: Any, option: str) -> Any:
    """The attribute ``tokenizer`` of the first holder that has one, or else the tokenizer stored with ``network``.

    The attribute may be a tokenizer, or its name or folder. If neither way leads to one, the result is None.
    """
    from transformers import PreTrainedTokenizerBase

    for held in (*(getattr(holder, "tokenizer", None) for holder in holders), getattr(network, "name_or_path", None)):
        if isinstance(held, PreTrainedTokenizerBase):
            return held
        if held and isinstance(held, str | os.PathLike):
            return load_tokenizer(held, option)
    return None


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Every rank would draw its own bar for loading the weights. Those of downloads stay."""
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    if not logging.is_progress_bar_enabled() or are_progress_bars_disabled():
        yield
        return
    logging.disable_progress_bar()
    enable_progress_bars()
    try:
        yield
    finally:
        logging.enable_progress_bar()


@contextmanager
def _loading(what: str, name: str | os.PathLike[str], option: str) -> Iterator[str]:
    """Yields what to give ``from_pretrained``. A folder is made absolute, since an adapter keeps its base's name."""
    path = Path(name).expanduser()
    is_path = isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or path.is_file()
    if not name or (is_path and not path.is_dir()):
        raise UserError(f"{option}: {str(name)!r} is not a folder. Give a name on the Hugging Face Hub, or a folder.")
    try:
        with without_progress_bars():
            yield str(path.resolve()) if path.is_dir() else str(name)
    except Exception as error:  # Each library and file format has its own.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).strip().split("\n")[0].split())[:300].rstrip(".")
        remedy = "It must hold what save_pretrained writes" if path.is_dir() else "Check the name, or give a folder"
        raise UserError(f"{option}: {what} cannot be loaded from {name}: {cause}. {remedy}.") from error
