"""What the planner knows of torch's operators: how each treats its arguments, and how much work it is."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lightning_app.parallel.torch_internals import schema_of

_UNMARKED_VIEWS = ("unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk", "set_")
_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


@dataclass(frozen=True)
class Kind:
    name: str
    """Without the underscores in front."""
    is_view: bool
    returns: int
    makes_tensors: bool
    """Whether it returns new tensors, and changes none."""
    is_in_place: bool
    """Whether it returns nothing new, and leaves all shapes as they are."""
    has_out: bool
    reads: bool
    """Whether it hands values to Python."""
    shape_needs_values: bool
    takes_device: bool
    writes: tuple[tuple[int, str], ...]
    """The positions and names of the arguments that it changes."""

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        return [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]

    @property
    def is_resize(self) -> bool:
        return self.name == "resize_"

    @property
    def is_indexing(self) -> bool:
        return self.name == "index"

    @property
    def ignores_values(self) -> bool:
        return self.name in _LIKE

    @property
    def packs_sequences(self) -> bool:
        return self.name == "pack_padded_sequence"


@cache
def kind_of(func: Any) -> Kind:
    schema, name = schema_of(func), func.overloadpacket.__name__.lstrip("_")
    writes = tuple((at, a.name) for at, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write)
    has_out = any(argument.is_out for argument in schema.arguments)
    return Kind(
        name,
        is_view=func.is_view or torch.Tag.inplace_view in func.tags or name in _UNMARKED_VIEWS,
        returns=len(schema.returns),
        makes_tensors=not writes and func.namespace == "aten" and any("Tensor" in str(r.type) for r in schema.returns),
        is_in_place=not has_out and all(result.alias_info for result in schema.returns),
        has_out=has_out,
        reads=torch.Tag.data_dependent_output in func.tags,
        shape_needs_values=torch.Tag.dynamic_output_shape in func.tags,
        takes_device=any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments),
        writes=writes,
    )


def without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The same index with positions in place of masks, so that the result's shape needs no values."""
    return [
        part for i in indices for part in (i.nonzero().unbind(1) if i is not None and i.dtype == torch.bool else [i])
    ]


def on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = func(*args, **kwargs)
    if kind_of(func).name == "mkldnn_rnn_layer":  # Its meta kernel leaves out what it saves for the backward pass.
        return *result[:3], torch.empty(_lstm_workspace(args[0], result[0]), dtype=torch.uint8, device="meta")
    return result


def _lstm_workspace(input: Tensor, output: Tensor) -> int:
    """oneDNN keeps the gates and outputs, and five arrays of states, each with two layers and one more time step."""
    (steps, rows, features), hidden = input.shape, output.shape[-1]

    def padded(width: int) -> int:
        width = -(-width // 16) * 16
        return width + 16 * (width % 256 == 0)

    states = 2 * (steps + 1) * (3 * padded(max(features, hidden)) + 2 * hidden)
    return rows * (steps * (padded(4 * hidden) + padded(hidden)) + states) * 4


def flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Of matrix products, convolutions, attention and RNNs. The time of other operations goes into moving memory."""
    name = kind_of(func).name
    if name.startswith("scaled_dot_product_flash_attention_for_cpu"):
        query, key = args[1:3] if name.endswith("backward") else args[:2]
        return (10 if name.endswith("backward") else 4) * query.numel() * key.shape[-2]
    if name.startswith("mkldnn_rnn_layer"):
        return (4 if name.endswith("backward") else 2) * args[0].shape[:2].numel() * (args[1].numel() + args[2].numel())
    formula = flop_registry.get(func.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0
