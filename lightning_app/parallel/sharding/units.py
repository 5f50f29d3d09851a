"""Choosing the units: the submodules whose weights are gathered together, just while they run."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import nn

from lightning_app.errors import UserError
from lightning_app.parallel.blocks import ancestors, repeated_layers
from lightning_app.parallel.layout import Layout, Sharding
from lightning_app.parallel.plan import Plan
from lightning_app.parallel.torch_internals import BatchNorm

# Small units mean many small collectives, and large ones mean much memory. A sixteenth of the model suits most.
_UNITS, _SMALLEST, _LARGEST = 16, 100_000, 100_000_000
_MOST_EXACT = 0.05  # Of a unit in bfloat16. Its other weights go to the root, which stays gathered.
_PRODUCTS = re.compile(
    r"(torch\.nn\..*\.(Linear|Conv(Transpose)?[123]d|MultiheadAttention)|transformers\..*\.Conv1D)\.forward"
)


def plan_units(module: nn.Module, layout: Layout, plan: Plan) -> Plan:
    """``plan`` with the units and recomputed submodules that ``layout`` asks for. Each lies within one stage."""
    if not (layout.sharding or layout.recompute):
        return plan
    options, names = layout.sharding or Sharding(), {layer: name for name, layer in module.named_modules()}

    def spans_stages(layer: nn.Module) -> bool:
        holders = {plan.holders.get(name) for name, _ in layer.named_parameters(names[layer])}
        return len(holders) > 1 or names[layer] in ancestors(plan.cuts)

    excluded = {layer for layer in names if spans_stages(layer)} if plan.cuts else {module}
    excluded |= {layer.out_proj for layer in names if isinstance(layer, nn.MultiheadAttention)}  # It is never called.
    # A block is compiled, and examined for tensor parallelism, only if it has no unit inside.
    if layout.tensor > 1 or (layout.compile and options.min_params is None and not options.layer_classes):
        excluded |= {inner for layer in repeated_layers(module) for inner in layer.modules() if inner is not layer}
    min_params = default_threshold(module) if options.min_params is None else options.min_params
    units = choose_units(module, min_params, options.layer_classes, excluded, divides_large=options.min_params is None)
    recomputed = innermost(units or choose_units(module, 1, (), excluded)) if layout.recompute else []
    if options.min_params is None and not options.layer_classes:
        recomputed = _repeated_layers_around(recomputed, module, excluded)
    # Its statistics are synchronised around its forward, which a recomputation of that alone would leave out.
    recomputed = [layer for layer in recomputed if not isinstance(layer, BatchNorm)]
    units = units if layout.sharding else []
    lowered = weights_in_bfloat16(units, module) if layout.bf16_mixed else set()
    in_bfloat16 = tuple(name for name, parameter in module.named_parameters() if parameter in lowered)

    def named(layers: Sequence[nn.Module]) -> tuple[str, ...]:
        return tuple(names[layer] for layer in layers)

    return replace(plan, units=named(units), in_bfloat16=in_bfloat16, recomputed=named(recomputed))


def default_threshold(module: nn.Module) -> int:
    total = sum(parameter.numel() for parameter in module.parameters())
    return min(max(total // _UNITS, _SMALLEST), _LARGEST)


def choose_units(
    module: nn.Module,
    min_params: int,
    classes: Sequence[str],
    excluded: Collection[nn.Module],
    divides_large: bool = False,
) -> list[nn.Module]:
    """The units of ``module``, inner ones first. What is in none of them forms one more unit, the root.

    With ``divides_large``, a stack of layers that are each too small, and together far too large, has a unit for each.
    """
    if classes:
        _require_classes(module, classes)
    uses = _count_uses(module)
    units: list[nn.Module] = []

    def claim(current: nn.Module, free: set[nn.Parameter]) -> bool:
        """All uses of a tied weight must be in one unit, and a container without a forward is never called."""
        own_uses = _count_uses(current)
        whole = all(own_uses[parameter] == uses[parameter] for parameter in free)
        is_possible = (
            bool(free) and whole and current not in excluded and type(current).forward is not nn.Module.forward
        )
        if is_possible and current not in set(units):
            units.append(current)
        return is_possible

    def divide(current: nn.Module, free: set[nn.Parameter]) -> set[nn.Parameter]:
        for child in current.children():
            own = free.intersection(child.parameters())
            if _size(own) >= _SMALLEST:
                free = free - own if claim(child, own) else (free - own) | divide(child, own)
        return free

    def visit(current: nn.Module) -> set[nn.Parameter]:
        """Return the parameters of ``current`` that are in no unit yet."""
        free = set(current.parameters(recurse=False)).union(*(visit(child) for child in current.children()))
        if divides_large and not classes and _size(free) >= 2 * min_params:
            free = divide(current, free)
        wanted = _is_one_of(current, classes) if classes else _size(free) >= min_params
        return set() if wanted and claim(current, free) else free

    visit(module)
    return units


def weights_in_bfloat16(units: Sequence[nn.Module], module: nn.Module) -> set[nn.Parameter]:
    """Those that autocast rounds anyway, in each unit that has few others. ``units`` has the inner ones first."""
    owners = [(layer, set(layer.parameters(recurse=False))) for layer in module.modules()]
    exact = set().union(*(own for layer, own in owners if not _is_rounded_by_autocast(layer)))
    found, left = set[nn.Parameter](), set(module.parameters())
    for unit in units:
        free = left.intersection(unit.parameters())
        if _size(free & exact) <= _MOST_EXACT * _size(free) and exact.isdisjoint(unit.parameters(recurse=False)):
            found |= free - exact
        left -= free
    return found


def _is_rounded_by_autocast(layer: nn.Module) -> bool:
    """Whether it is one of torch's products, or GPT-2's linear layer. A subclass may use its weight in any way."""
    own = dict(layer.named_parameters(recurse=False))
    is_plain = all(p.dtype == torch.float32 and name.endswith(("weight", "bias")) for name, p in own.items())
    forward = type(layer).forward
    name = f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"
    return is_plain and _PRODUCTS.fullmatch(name) is not None


def innermost(units: Sequence[nn.Module]) -> list[nn.Module]:
    chosen = set(units)
    return [unit for unit in units if len(chosen.intersection(unit.modules())) == 1]


def _repeated_layers_around(
    units: Sequence[nn.Module], module: nn.Module, excluded: Collection[nn.Module]
) -> list[nn.Module]:
    """In a large transformer a layer's MLP is a unit of its own. Recomputing only that would save little."""
    around: dict[nn.Module, nn.Module] = {}
    for stack in module.modules():  # Outer ones come first, and so give way to inner ones.
        layers = list(stack.children()) if isinstance(stack, nn.ModuleList | nn.Sequential) else []
        kinds = Counter(map(type, layers))
        for layer in layers:
            if kinds[type(layer)] > 1 and layer not in excluded and type(layer).forward is not nn.Module.forward:
                around |= dict.fromkeys(layer.modules(), layer)
    return innermost(list(dict.fromkeys(around.get(unit, unit) for unit in units)))


def _size(parameters: Collection[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _count_uses(module: nn.Module) -> dict[nn.Parameter, int]:
    uses: dict[nn.Parameter, int] = {}
    for _, parameter in module.named_parameters(remove_duplicate=False):
        uses[parameter] = uses.get(parameter, 0) + 1
    return uses


def _is_one_of(module: nn.Module, classes: Sequence[str]) -> bool:
    names = {name.rpartition(".")[2] for name in classes}
    return any(kind.__name__ in names for kind in type(module).__mro__)


def _require_classes(module: nn.Module, classes: Sequence[str]) -> None:
    layers = [layer for layer in module.modules() if layer is not module and next(layer.parameters(), None) is not None]
    for name in classes:
        if not any(_is_one_of(layer, [name]) for layer in layers):
            found = ", ".join(sorted({type(layer).__name__ for layer in layers}))
            raise UserError(f"layer_classes names {name}, but the model has no such layer. Choose from: {found}.")
