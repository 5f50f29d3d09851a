"""Models that both this project and a hand-written loop train, each with one batch that every step repeats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Workload(NamedTuple):
    model: Any
    batch: tuple[Tensor, Tensor]
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]


def build(name: str, samples: int | None = None) -> Workload:
    """``name`` is resnet, narrow, wide, or a Hugging Face Llama's."""
    torch.manual_seed(0)
    if name == "resnet":
        from torchvision.models import resnet18

        batch = torch.randn(64, 3, 64, 64), torch.randint(10, (64,))
        return Workload(resnet18(num_classes=10), batch, lambda model, x, y: F.cross_entropy(model(x), y))
    from transformers import LlamaConfig, LlamaForCausalLM

    from benchmarks.contenders import language

    if name in _LLAMAS:
        layers, width, vocabulary, shape = _LLAMAS[name]
        sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 3 * width}
        model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=vocabulary, num_attention_heads=8, use_cache=False))
    else:
        model, shape = language.load(name), (language.BATCH, language.LENGTH)
    tokens = torch.randint(model.config.vocab_size, (samples or shape[0], shape[1]))
    return Workload(model, (tokens, tokens), lambda model, x, y: model(input_ids=x, labels=y).loss)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


# Layers, width, vocabulary, and the batch's shape.
_LLAMAS = {"narrow": (30, 128, 512, (8, 8)), "wide": (8, 768, 16384, (2, 256))}
