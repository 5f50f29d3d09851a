"""A text, a tokenizer and a model that are made on the spot, and the stock code that results are compared with."""

import json
import random
from pathlib import Path

import torch

WORDS = "the king queen of and shall speak naïve 東京 love's 1601 O! thee, night.\n\n what?\n  ay"

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ '\\n' }}{% endif %}"
)


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(WORDS.split(" "), k=words))


def chat(seed, turns=1, words=6):
    """A conversation's messages, of random lengths."""
    lengths = random.Random(seed).choices(range(1, words + 1), k=2 * turns)
    return [
        {"role": ["user", "assistant"][n % 2], "content": prose(k, 9 * seed + n).strip() or "ay"}
        for n, k in enumerate(lengths)
    ]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_tokenizer(kind="bytes", size=300, template=False):
    """Like GPT-2's, or with ``kind="pieces"`` like Llama 2's, which marks a text's beginning and has no word limits."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator([prose(500)], trainer)
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE if template else None, **special)


def write_model(folder, family="Llama", **options):
    """Tied, and stored in bfloat16, as small pretrained models are."""
    import transformers

    sizes = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "max_position_embeddings": 128, "tie_word_embeddings": True}
    config = getattr(transformers, f"{family}Config")(**sizes | options, bos_token_id=1, eos_token_id=2)
    config.initializer_range = 0.2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def stock_model(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def stock_loss(network, tokens, length):
    """The mean loss of all tokens but the first, by the model's own loss, one unpadded sequence at a time."""
    total = 0.0
    for start in range(0, len(tokens) - 1, length - 1):
        sequence = torch.tensor([tokens[start : start + length]])
        with torch.no_grad():
            total += network(sequence, labels=sequence).loss.item() * (sequence.shape[1] - 1)
    return total / (len(tokens) - 1)
