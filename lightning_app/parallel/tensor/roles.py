"""Which layers are split by columns and which by rows: guessed before there is a batch, then read from data flow."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_app.parallel.blocks import has_forward, repeated_layers
from lightning_app.parallel.tensor.layers import Role, is_linear
from lightning_app.parallel.torch_internals import parameter_table


class Pair(NamedTuple):
    """Layers whose outputs reach some others with no residual sum on the way, as in an attention or an MLP."""

    columns: tuple[str, ...]
    rows: tuple[str, ...]
    is_attention: bool

    def roles(self) -> dict[str, Role]:
        return {**dict.fromkeys(self.columns, "columns"), **dict.fromkeys(self.rows, "rows")}


def blocks_of(module: nn.Module) -> dict[str, nn.Module]:
    """The repeated layers, and the networks without any, that have several linear layers."""

    def visit(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_stack = child not in repeated and not repeated.keys().isdisjoint(child.modules())
            if is_stack or not has_forward(child):
                yield from visit(child)
            elif len(linear_layers(child)) > 1:
                yield child

    repeated = repeated_layers(module)
    found = set(visit(module)) or {module} if len(linear_layers(module)) > 1 else set()
    return {name: layer for name, layer in module.named_modules() if layer in found}


def linear_layers(block: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in block.named_modules() if is_linear(layer)}


def features(layer: Any) -> tuple[int, int]:
    """How many go in, and how many come out."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)


def guess_roles(block: nn.Module, is_repeated: bool) -> dict[str, Role]:
    """From sizes and order. It only decides how the weights rest until the first step, so a wrong guess is cheap."""
    layers = linear_layers(block)
    if not is_repeated:
        paired = list(layers)[: len(layers) // 2 * 2]
        return {name: "rows" if number % 2 else "columns" for number, name in enumerate(paired)}
    width, roles = features(next(iter(layers.values())))[0], dict[str, Role]()
    for name, layer in layers.items():
        siblings = [other for other in layers if other.rpartition(".")[0] == name.rpartition(".")[0]]
        inputs, outputs = features(layer)
        is_last = name == siblings[-1] and len(siblings) != 3  # Three are q, k and v.
        roles[name] = "rows" if outputs == width and (inputs > width or is_last) else "columns"
    return roles


def find_pairs(calls: Mapping[str, list[tuple[Tensor, Tensor]]], sizes: Mapping[str, int], residual: Any) -> list[Pair]:
    """From the autograd graph of a call of a block.

    Args:
        calls: The inputs and outputs of each linear layer.
        sizes: Their numbers of weights. Large layers choose first, so that an adapter follows its layer.
        residual: The node that has made the block's input.
    """
    made_by = {output.grad_fn: name for name, own in calls.items() for _, output in own}
    pairs: list[Pair] = []
    for name in sorted(calls, key=lambda name: -sizes[name]):
        nodes, unvisited = set[Any](), [input.grad_fn for input, _ in calls[name]]
        while unvisited:
            if (node := unvisited.pop()) is not None and node not in nodes:
                nodes.add(node)
                unvisited += [] if node in made_by else [earlier for earlier, _ in node.next_functions]
        sources = [other for other in calls if any(made_by.get(node) == other for node in nodes)]
        roles = {layer: role for pair in pairs for layer, role in pair.roles().items()}
        if residual in nodes or not sources or name in (*roles, *sources) or "rows" in map(roles.get, sources):
            continue
        is_attention = any(word in node.name() for node in nodes for word in ("Softmax", "Attention"))
        same = [pair for pair in pairs if not set(pair.columns).isdisjoint(sources)]
        columns = dict.fromkeys([*(layer for pair in same for layer in pair.columns), *sources])
        rows = (*(layer for pair in same for layer in pair.rows), name)
        pairs = [*(pair for pair in pairs if pair not in same), Pair(tuple(columns), rows, is_attention)]
    return pairs


def vocabulary_layers(module: nn.Module, blocks: Mapping[str, nn.Module]) -> dict[str, Any]:
    """The largest embedding, and any other that has a head of its size, with those heads."""
    inside = {layer for block in blocks.keys() & _repeated_names(module) for layer in blocks[block].modules()}
    outside = {name: layer for name, layer in module.named_modules() if layer not in inside}
    tables = {name: layer for name, layer in outside.items() if _is_plain_embedding(layer)}
    sizes = {len(table.weight) for table in tables.values()}
    heads = {
        n: one for n, one in outside.items() if type(one) is nn.Linear and is_linear(one) and one.out_features in sizes
    }
    heads = {n: one for n, one in heads.items() if any(t.weight.shape == one.weight.shape for t in tables.values())}
    wanted = {max(sizes, default=0), *(head.out_features for head in heads.values())}
    return {name: table for name, table in tables.items() if len(table.weight) in wanted} | heads


def _repeated_names(module: nn.Module) -> set[str]:
    repeated = repeated_layers(module)
    return {name for name, layer in module.named_modules() if layer in repeated}


def _is_plain_embedding(layer: Any) -> bool:
    """A subclass, such as one that scales its output, is fine: the split is served at its call of ``F.embedding``."""
    is_table = isinstance(layer, nn.Embedding) and "weight" in parameter_table(layer)
    return is_table and not (layer.max_norm or layer.sparse or layer.scale_grad_by_freq)
