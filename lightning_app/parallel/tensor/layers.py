"""Linear layers and embeddings that compute with a rank's part of their weights.

How a layer computes does not depend on how its weight rests: one that rests in another way is exchanged for the call.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn import functional as F
from torch.overrides import handle_torch_function

from lightning_app.parallel.batch.batch_shard import BatchShard
from lightning_app.parallel.tensor.axis import Axis
from lightning_app.parallel.tensor.split_tensor import SplitTensor, current, whole
from lightning_app.parallel.torch_internals import active_modes, parameter_table, without_subclasses, write_count

Role = Literal["columns", "rows"] | None
"""By columns a rank computes some of the outputs. By rows it takes some of the inputs, and the terms are summed."""

LONG = 1 << 20
"""Elements from which an activation is divided along its sequence. Each norm's gradient then needs an all-reduce."""


def is_linear(layer: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is transposed. A subclass may use its weight in any way."""
    kind, weight = type(layer), parameter_table(layer).get("weight")  # Asking a parametrized layer would run code.
    is_plain = weight is not None and weight.is_floating_point()
    return is_plain and (kind is nn.Linear or (kind.__name__ == "Conv1D" and hasattr(layer, "nf")))


class SplitLinear:
    """Takes the place of a layer's ``forward``.

    Attributes:
        role: How it computes.
        is_checked: Whether its output may stay split.
    """

    def __init__(self, layer: Any, name: str, axis: Axis, role: Role) -> None:
        self.layer, self.name, self.axis, self.role = layer, name, axis, role
        self.is_checked, self.is_transposed = False, not isinstance(layer, nn.Linear)

    def __call__(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._traced(input, self.layer.weight, self.layer.bias)
        return linear(input, self.layer.weight, self.layer.bias, self)

    def dimension(self, role: Role) -> int | None:
        """That of the weight which a role splits."""
        return None if role is None else int((role == "rows") != self.is_transposed)

    def compute(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The user's own class of tensor is to see the product as it would in one process.
        axis, role = self.axis, self.role if type(input) in (Tensor, nn.Parameter, SplitTensor, BatchShard) else None
        outputs = weight.shape[int(self.is_transposed)]
        weight = _part(weight, self.dimension(role), axis)
        weight = weight.T if self.is_transposed else weight
        bias = None if bias is None else _part(bias, 0 if role == "columns" else None, axis)
        if role is None:
            return F.linear(input, weight, bias)
        keeps_split = axis.mode.keeps_split and self.is_checked
        with without_subclasses():
            input = current(input)
            if role == "columns":
                own = F.linear(_shared(input, axis), weight, bias)
                if keeps_split:
                    return own if axis.mode.is_plain else SplitTensor.of(own, axis, -1, outputs, self.name)
                return axis.gather(own, -1, outputs)
            if not ((isinstance(input, SplitTensor) and input.at == -1) or axis.mode.is_plain):
                input = axis.scatter(whole(input), -1)
            term = F.linear(input, weight)  # (B, T, outputs)
            if axis.mode.splits_sequence and term.ndim == 3 and term.numel() >= LONG and not term.shape[1] % axis.size:
                own = axis.summed_part(term, -2)
                own = own if bias is None else own + axis.shared(bias).to(own.dtype)
                return SplitTensor.of(own, axis, -2, term.shape[1], self.name)
            return axis.summed(term) if bias is None else axis.summed(term) + bias.to(term.dtype)

    def _traced(self, input: Tensor, weight: Any, bias: Any) -> Tensor:
        """Through DTensor's collectives, which torch.compile can put into its graph."""
        own = weight.to_local() if isinstance(weight, DTensor) else weight
        own = own.T if self.is_transposed else own
        if self.role == "columns":
            copies = DTensor.from_local(input, weight.device_mesh, [Replicate()], run_check=False)
            return F.linear(
                copies.to_local(grad_placements=[Partial()]), own, None if bias is None else bias.to_local()
            )
        if self.role == "rows":
            total = DTensor.from_local(
                F.linear(input, own), weight.device_mesh, [Partial()], run_check=False
            ).full_tensor()
            return total if bias is None else total + bias.to(total.dtype)
        return F.linear(input, own, bias)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, layer: SplitLinear) -> Tensor:
    """To a ``TorchFunctionMode`` it is one operation, as ``F.linear`` is."""
    if active_modes():
        return handle_torch_function(linear, (), input, weight, bias, layer)
    return layer.compute(input, weight, bias)


def head(input: Tensor, weight: Tensor, bias: Tensor | None, role: Role, axis: Axis) -> Tensor:
    """``F.linear`` wherever the user's code calls it with a split weight."""
    layer = SplitLinear(None, "the head", axis, role)
    layer.is_checked, layer.is_transposed = not axis.mode.is_plain, False
    return layer.compute(input, weight, bias)


def embedding(indices: Tensor, weight: DTensor, padding: int | None, axis: Axis) -> Tensor:
    """For a table that is split by vocabulary. Each rank looks up its own tokens, and gives zeros for the others."""
    start, length = axis.span(total := len(weight))
    is_own = (indices >= start) & (indices < start + length)
    is_invalid = (indices < 0) | (indices >= total)  # It is to raise, as in one process.
    padding = padding % total - start if padding is not None and 0 <= padding % total - start < length else None
    rows = F.embedding((indices - start).where(is_own | is_invalid, 0), weight.to_local(), padding)
    return axis.summed(rows.where(is_own[..., None], 0))


def _part(weight: Tensor, dimension: int | None, axis: Axis) -> Tensor:
    """With None, the whole of it."""
    if isinstance(weight, DTensor):
        rests_in = weight.placements[0].dim  # type: ignore[attr-defined]
        if rests_in == dimension:
            return weight.to_local()
        weight = axis.gather(weight.to_local(), rests_in - weight.ndim, weight.shape[rests_in])
    return weight if dimension is None else axis.scatter(weight, dimension - weight.ndim)


def _shared(input: Tensor, axis: Axis) -> Tensor:
    """The whole input, whose gradient the ranks add up once for all layers that take it.

    It is rounded here, or autocast would keep a copy for each of those layers, and twice the bytes would travel.
    """
    is_rounded = torch.is_autocast_enabled(device := input.device.type) and input.dtype == torch.float32
    dtype = torch.get_autocast_dtype(device) if is_rounded else input.dtype
    state = write_count(input), torch.is_grad_enabled(), dtype
    for earlier, earlier_state, shared in axis.inputs:
        if earlier is input and earlier_state == state:
            return shared
    if isinstance(input, SplitTensor) and not input.total % axis.size:
        shared = axis.gather_shared(input.to(dtype), input.at, input.total)
    else:
        shared = axis.shared(whole(input).to(dtype))
    if axis.mode.keeps_split and shared is not input:
        axis.inputs.append((input, state, shared))
    return shared
