"""LoRA adapters on a frozen base."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.checkpoints import hugging_face
from lightning_app.errors import UserError


def with_lora(
    network: nn.Module, rank: int, alpha: float, dropout: float, targets: list[str] | None, new_tokens: list[int]
) -> Any:
    """The embeddings of ``new_tokens`` are trained too, and so are their rows of the head."""
    hugging_face.require("peft", "LoRA")
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    # peft is content if one of several names matches.
    for target in targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"--model.lora_targets: the model has no linear layer {target!r}. Choose from {known}.")
    model: Any = network
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ends = [embedding] if head.weight is embedding.weight else [embedding, head]  # peft sees to a tied head.
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=targets or "all-linear",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),  # GPT-2 transposes its weights.
        trainable_token_indices={name: new_tokens for name, layer in model.named_modules() if layer in ends}
        if new_tokens
        else None,
    )
    return get_peft_model(model, config)


def identify(weights: Mapping[str, Tensor]) -> str:
    """A checksum of some numbers of each weight. It reads little, and is the same in float32 and in bfloat16."""
    checksum = 0
    for name in sorted(weights):
        first = weights[name].detach().flatten()[:256].to("cpu", torch.bfloat16)
        checksum = checksum if first.is_meta else zlib.crc32(first.view(torch.int16).numpy().tobytes(), checksum)
    return f"{checksum:08x}"
