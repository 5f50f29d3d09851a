"""Attention within each of the sequences that are packed into a sample.

A mask would give the same result, but the kernel would still compute every pair of the sample's tokens, and keep the
mask for the backward pass of each layer. So sequences of like length are padded on the right and form a batch, which
causal attention needs no mask for.
"""

import math
import sys
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_app.tasks.causal.transformers_internals import attention_kernel

_PREFIX = "packed_"
_LAYER_TYPES = {"full_attention", "sliding_attention"}

_batches = WeakIdKeyDictionary()
"""For each tensor of positions, the ``_Batches`` made from it. On a GPU, reading it waits once a step."""


class _Batches(NamedTuple):
    shapes: list[tuple[int, int, int]]
    """For each batch: its first sequence's first token, its number of sequences, and their padded length."""
    padded: np.ndarray
    """The packed tokens that make up all batches."""
    packed: np.ndarray
    """The place of each packed token among those."""


def separate_sequences(model: Any) -> bool:
    """Make ``model(packed_positions=...)`` begin a new sequence at each position 0. Returns whether it can.

    It cannot if tokens also mix outside attention, as in a recurrent layer, which always has a convolution.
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
    length, longest = query.shape[2], query.shape[2]  # The longest sequence that needs no mask.
    if attention_mask is not None:
        longest = 0 if attention_mask.is_floating_point() else getattr(layer.config, "sliding_window", None) or length
    batches = _batches_of(packed_positions, longest if getattr(layer, "is_causal", True) else 0)
    sizes = [count * width for _, count, width in batches.shapes]
    # Each layer makes its own indices. A pipeline could not cut between layers that shared them.
    padded, packed = (torch.tensor(one).to(query.device, non_blocking=True) for one in batches[1:])
    # One split has one backward pass, where each slice would make a gradient of the whole size.
    parts = (one.transpose(1, 2).flatten(0, 1).index_select(0, padded).split(sizes) for one in (query, key, value))
    outputs = []
    for (first, count, width), *states in zip(batches.shapes, *parts, strict=True):
        mask, (sample, start) = None, divmod(first, length)
        if attention_mask is not None and width > longest:
            span = slice(start, start + width)
            mask = attention_mask.expand(len(query), -1, -1, -1)[sample : sample + 1, :, span, span]
        states = [one.unflatten(0, (count, width)).transpose(1, 2) for one in states]
        outputs.append(attend(layer, *states, mask, *args, **kwargs)[0].flatten(0, 1))
    output = torch.cat(outputs).index_select(0, packed)
    return output.unflatten(0, packed_positions.shape), None  # (B, T, heads, head size)


def _eager_kernel(kind: type) -> Any:
    """Each model's file has its own. FSDP derives a class of its own from the layer's."""
    found = (getattr(sys.modules[base.__module__], "eager_attention_forward", None) for base in kind.__mro__)
    return next(filter(None, found))


def _batches_of(positions: Tensor, longest: int) -> _Batches:
    """A batch's lengths differ by a factor of √2 at most. A sequence of more than ``longest`` tokens stands alone."""
    starts, known = _batches.get(positions) or _batches.setdefault(positions, (_starts(positions), {}))
    if longest not in known:
        groups: dict[int, list[range]] = {}
        for tokens in (range(*ends) for ends in pairwise(starts)):
            key = -tokens.stop if len(tokens) > longest else math.ceil(2 * math.log2(len(tokens)))
            groups.setdefault(key, []).append(tokens)
        shapes, padded, packed = [], list[int](), [0] * starts[-1]
        for group in groups.values():
            shapes.append((group[0].start, len(group), width := max(map(len, group))))
            for tokens in group:
                packed[tokens.start : tokens.stop] = range(len(padded), len(padded) + len(tokens))
                padded += [*tokens, *[tokens.start] * (width - len(tokens))]
        known[longest] = _Batches(shapes, np.array(padded), np.array(packed))
    return known[longest]


def _starts(positions: Tensor) -> list[int]:
    """Where each sequence begins among the tokens of all samples, and where the last one ends."""
    flat, length = positions.flatten().tolist(), positions.shape[1]
    return [*(at for at, position in enumerate(flat) if not (position and at % length)), len(flat)]
