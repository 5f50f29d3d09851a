"""Each token's loss from a causal model, without ever holding the logits of all tokens.

The model's own forward would return them whole. So it gets an argument ``targets``, with which it runs its decoder and
then its head a chunk at a time. That happens inside their calls, where FSDP and a pipeline have put their weights.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_app.checkpoints.hugging_face import IGNORED
from lightning_app.parallel.patches import Patches

_SMALLEST_CHUNK = 1 << 22  # Logits. Otherwise a chunk is as large as the head, whose gradient each chunk has to add up.


class Losses(NamedTuple):
    tokens: Tensor
    """(B, T), in nats, and 0 where there is no target."""
    balancing: Tensor | None
    """The weighted balancing loss of a mixture of experts."""


class _Tail(NamedTuple):
    """What a model does to its head's output: Cohere's and Granite's scale it, and Gemma's caps it."""

    scale: float
    cap: float

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if math.isinf(self.cap) else torch.tanh(logits / self.cap) * self.cap


class _Forward:
    """Takes the place of one layer's ``forward``. Without ``targets``, it is that."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """``generate`` reads the signature."""
        return type(self.layer).forward.__get__(self.layer)

    def __call__(self, *args: Any, targets: Tensor | None = None, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs) if targets is None else self.losses(targets, *args, **kwargs)

    def losses(self, targets: Tensor, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _HeadForward(_Forward):
    def __init__(self, layer: nn.Module, tail: _Tail, chunk: int) -> None:
        super().__init__(layer)
        self.tail, self.chunk = tail, chunk

    def losses(self, targets: Tensor, hidden: Tensor) -> Tensor:
        rows, wanted = hidden.flatten(0, 1), targets.flatten()  # (B * T, H) and (B * T)
        # Prompts need no logits. On a GPU, the host would have to wait to learn how many tokens remain.
        kept = (wanted != IGNORED).nonzero()[:, 0] if wanted.is_cpu else None
        if kept is not None:
            rows, wanted = rows[kept], wanted[kept]
        *chunks, last = zip(rows.split(self.chunk), wanted.split(self.chunk), strict=True)
        # The backward pass begins with the last chunk, so its logits need not be computed again.
        parts = [checkpoint(self._chunk, *one, use_reentrant=False, preserve_rng_state=True) for one in chunks]
        losses = torch.cat([*parts, self._chunk(*last)])
        return (losses if kept is None else losses.new_zeros(targets.numel()).index_copy(0, kept, losses)).view_as(
            targets
        )

    def _chunk(self, rows: Tensor, targets: Tensor) -> Tensor:
        return _cross_entropy(self.tail(self.__wrapped__(rows)), targets)


class _ModelForward(_Forward):
    def __init__(self, layer: nn.Module, is_chunked: bool) -> None:
        super().__init__(layer)
        self.is_chunked = is_chunked

    def losses(self, targets: Tensor, *args: Any, **inputs: Any) -> Losses:
        model = self.layer
        inputs = {name: value for name, value in inputs.items() if value is not None}  # peft passes all that it knows.
        if not self.is_chunked:
            output = self.__wrapped__(**inputs)
            return Losses(_cross_entropy(output.logits, targets), _balancing(model, output))
        if not balances_experts(model):
            return Losses(model.get_output_embeddings()(model.base_model(**inputs)[0], targets=targets), None)
        hidden: list[Tensor] = []  # Only the model's own forward knows its formula for the balancing loss.
        mask = inputs.get("attention_mask")
        if "packed_positions" in inputs:  # That formula leaves out padding by a mask, which the decoder must not get.
            sequences = (inputs["packed_positions"] == 0).cumsum(1)
            inputs["attention_mask"] = sequences <= (sequences * (targets != IGNORED)).amax(1, keepdim=True)
        with (
            model.base_model.register_forward_pre_hook(
                lambda layer, arguments, named: (arguments, named | {"attention_mask": mask}), with_kwargs=True
            ),
            model.base_model.register_forward_hook(lambda layer, arguments, output: hidden.append(output[0])),
        ):
            output = self.__wrapped__(**inputs, logits_to_keep=1)
        return Losses(model.get_output_embeddings()(hidden[-1], targets=targets), _balancing(model, output))


def add_targets_argument(model: Any) -> bool:
    """Let ``model(targets=...)`` return ``Losses``. Returns whether those are computed in chunks."""
    if (tail := _find_tail(model)) is not None:
        head, (vocabulary, width) = model.get_output_embeddings(), model.get_output_embeddings().weight.shape
        head.forward = _HeadForward(head, tail, max(width, _SMALLEST_CHUNK // vocabulary))
    model.forward = _ModelForward(model, tail is not None)
    return tail is not None


def balances_experts(model: Any) -> bool:
    """As in transformers, the config says whether the balancing loss is added."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def _balancing(model: Any, output: Any) -> Tensor | None:
    loss = getattr(output, "aux_loss", None)
    return model.config.get_text_config().router_aux_loss_coef * loss if isinstance(loss, Tensor) else None


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none").view_as(targets)


class _Decoded:
    """A decoder's output that has nothing but its hidden states."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _find_tail(model: Any) -> _Tail | None:
    """Run the model's forward around stand-ins for its decoder and head, which reads no weights.

    None if it does anything but hand the tokens to the one, their states to the other, and scale or cap the result.
    """
    head, seen = model.get_output_embeddings(), dict[str, Any]()
    with suppress(Exception), Patches() as patches, torch.no_grad():
        vocabulary, width = head.weight.shape
        ids, hidden = torch.ones(1, 2, dtype=torch.long), torch.linspace(-1, 1, 2 * width).view(1, 2, width)
        # The first token's logits are tiny, and the second's go up to where any cap is reached.
        values = torch.stack([torch.full((vocabulary,), 2.0**-20), torch.logspace(-2, 6, vocabulary)])[None].float()

        def decode(input_ids: Tensor, *args: Any, **kwargs: Any) -> _Decoded:
            seen["ids"] = input_ids
            return _Decoded(hidden)

        def project(states: Tensor) -> Tensor:
            seen["hidden"] = states
            return values.clone()

        patches.set(model.base_model, "forward", decode)
        patches.set(head, "forward", project)
        logits = model(input_ids=ids, use_cache=False).logits.float()
        scale, largest = float(f"{float(logits[0, 0, 0]) * 2**20:.6g}"), float(logits[0, 1, -1])
        tail = _Tail(scale, largest if largest < 0.5e6 * scale else math.inf)
        is_plain = seen["ids"] is ids and torch.allclose(seen["hidden"].float(), hidden.float(), atol=1e-2)
        if is_plain and torch.allclose(tail(values), logits, rtol=1e-5, atol=0):
            return tail
    return None
