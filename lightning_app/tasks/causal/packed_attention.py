"""Attention within each of the sequences that are packed into a sample.

A mask would give the same result, but the kernel would still compute every pair of the sample's tokens, and keep the
mask for the backward pass of each layer.
"""

import sys
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_app.tasks.causal.transformers_internals import attention_kernel

_PREFIX = "packed_"
_LAYER_TYPES = {"full_attention", "sliding_attention"}

_lengths = WeakIdKeyDictionary()
"""For each tensor of positions, the lengths of each sample's sequences. On a GPU, reading them waits once a step."""


def separate_sequences(model: Any) -> bool:
    """Make ``model(packed_positions=...)`` begin a new sequence at each position 0. Returns whether it can.

    It cannot if tokens also meet outside attention, as in a recurrent layer, which always has a convolution.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    config = model.config.get_text_config()
    has_other_layers = not set(getattr(config, "layer_types", None) or ()) <= _LAYER_TYPES
    has_other_layers = has_other_layers or any(isinstance(layer, nn.Conv1d) for layer in model.modules())
    if has_other_layers or not model.is_backend_compatible():
        return False
    kernel = attention_kernel(model)
    if kernel not in ("sdpa", "eager"):
        return kernel.startswith("flash_attention")  # It reads the sequences from the positions by itself.
    AttentionInterface.register(_PREFIX + kernel, partial(_attend, kernel))
    AttentionMaskInterface.register(_PREFIX + kernel, AttentionMaskInterface()[kernel])
    model.set_attn_implementation(_PREFIX + kernel)
    return attention_kernel(model) == _PREFIX + kernel


def _attend(
    kernel: str,
    layer: Any,
    query: Tensor,  # (B, heads, T, head size), as are the keys and values
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    packed_positions: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    from transformers import AttentionInterface

    attend = AttentionInterface()[kernel] if kernel != "eager" else _eager_kernel(type(layer))
    if packed_positions is None:
        return attend(layer, query, key, value, attention_mask, *args, **kwargs)
    window = getattr(layer.config, "sliding_window", None) or query.shape[2]
    lengths = [length for sample in _lengths_of(packed_positions) for length in sample]
    # One split has one backward pass, where each slice would make a gradient of the whole size.
    parts = (states.transpose(1, 2).flatten(0, 1).split(lengths) for states in (query, key, value))
    outputs, first = [], 0
    for length, *states in zip(lengths, *parts, strict=True):
        mask, (sample, start) = None, divmod(first, query.shape[2])
        if attention_mask is not None and (attention_mask.is_floating_point() or length > window):
            mask = attention_mask.expand(len(query), -1, -1, -1)[
                sample : sample + 1, :, start : start + length, start : start + length
            ]
        outputs.append(attend(layer, *(one[None].transpose(1, 2) for one in states), mask, *args, **kwargs)[0][0])
        first += length
    return torch.cat(outputs).unflatten(0, packed_positions.shape), None  # (B, T, heads, head size)


def _eager_kernel(kind: type) -> Any:
    """Each model's file has its own. FSDP derives a class of its own from the layer's."""
    found = (getattr(sys.modules[base.__module__], "eager_attention_forward", None) for base in kind.__mro__)
    return next(filter(None, found))


def _lengths_of(positions: Tensor) -> list[list[int]]:
    if positions not in _lengths:
        starts = (
            [0, *(at for at, position in enumerate(row) if at and not position), len(row)] for row in positions.tolist()
        )
        _lengths[positions] = [[stop - start for start, stop in pairwise(row)] for row in starts]
    return _lengths[positions]
