"""Applying tensor parallelism to a module, and learning at each kind of block's first call how to split it."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_app.parallel import torch_internals
from lightning_app.parallel.batch.rows import ShardScope
from lightning_app.parallel.blocks import ancestors, count_parameters, repeated_layers
from lightning_app.parallel.operations import Gathering, has_users_hooks_inside, without_fused_encoder
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.sharding.remote import View, seen_as
from lightning_app.parallel.tensor.axis import Axis, Mode
from lightning_app.parallel.tensor.examining import BlockPlan, SplitCheck
from lightning_app.parallel.tensor.layers import Role, SplitLinear
from lightning_app.parallel.tensor.roles import blocks_of, guess_roles, linear_layers, vocabulary_layers
from lightning_app.parallel.tensor.split_tensor import SplitTensor, gather_for_autograd_functions
from lightning_app.parallel.trees import map_instances, tensors_in

_LARGEST_EXAMINED = 1 << 26  # Weights of a block that is not repeated. Its examination needs three whole copies.


class TensorParallel:
    """One module's split layers. It outlives a placing, so that the next one can lay the weights out as they are used.

    Activations stay split inside the outermost call that nothing else steps into, and are whole outside it.

    Attributes:
        findings: By the name of the first block of each kind.
        is_undisturbed: Whether a step is running, and nothing steps in at the calls of a layer's children.
        returns_logits_split: Whether a large output may reach the step as it is.
        compiles: Whether blocks are to be compiled.
        has_values: False for a plan's fake weights.
    """

    def __init__(self, axis: Axis, returns_logits_split: bool, has_values: bool = True) -> None:
        self.axis, self.returns_logits_split, self.has_values = axis, returns_logits_split, has_values
        self.is_undisturbed: Callable[[], bool] = bool
        self.compiles = False
        self.findings: dict[str, BlockPlan] = {}
        self.kinds: dict[str, list[str]] = {}
        """The names of the blocks, by that of the first of their kind."""
        self.vocabulary: dict[str, Any] = {}
        self.layers: dict[str, dict[str, SplitLinear]] = {}
        self._blocks: dict[nn.Module, tuple[str, str]] = {}  # With its own name and its kind's.
        self._latest: dict[nn.Module, bool] = {}
        self._uncompiled: set[nn.Module] = set()
        self._is_examining = False

    def survey(self, module: nn.Module) -> None:
        """Find the blocks of a whole module, and give their layers the roles that are known or guessed."""
        blocks, repeated, firsts = blocks_of(module), repeated_layers(module), dict[Hashable, str]()
        tables = vocabulary_layers(module, blocks).items()
        self.vocabulary = {name: layer for name, layer in tables if min(self.axis.sizes(len(layer.weight)))}
        self.kinds, self.layers, self._blocks = {}, {}, {}
        for name, block in blocks.items():
            form = type(block), *((own, weight.shape) for own, weight in block.named_parameters())
            self.kinds.setdefault(first := firsts.setdefault(form, name), []).append(name)
            self._blocks[block], guessed = (name, first), guess_roles(block, block in repeated)
            self.layers[name] = {
                own: SplitLinear(layer, _joined(name, own), self.axis, self._if_wide(layer, guessed.get(own)))
                for own, layer in linear_layers(block).items()
                if "forward" not in vars(layer) and _joined(name, own) not in self.vocabulary
            }
        self.adopt(self.findings)

    def adopt(self, findings: Mapping[str, BlockPlan]) -> None:
        self.findings = {first: finding for first, finding in findings.items() if first in self.kinds}
        for first, finding in self.findings.items():
            for own, layer in (item for name in self.kinds[first] for item in self.layers[name].items()):
                layer.role, layer.is_checked = finding.roles.get(own), True

    def dimensions(self, earlier: Mapping[str, int] | None = None) -> dict[str, int]:
        """The split dimension of each weight that has one, by any of its names. ``earlier`` ones replace guesses."""
        found: dict[str, int] = {}
        for layer in (layer for own in self.layers.values() for layer in own.values()):
            if earlier and not layer.is_checked:
                roles: dict[Any, Role] = {layer.dimension("columns"): "columns", layer.dimension("rows"): "rows"}
                layer.role = self._if_wide(layer.layer, roles.get(earlier.get(f"{layer.name}.weight")))
            found |= {f"{layer.name}.weight": layer.dimension(layer.role) or 0} if layer.role else {}
            found |= {f"{layer.name}.bias": 0} if layer.role == "columns" and layer.layer.bias is not None else {}
        for name, table in self.vocabulary.items():
            found |= {f"{name}.{own}": 0 for own in ("weight", "bias") if getattr(table, own, None) is not None}
        return found

    def install_layers(self, patches: Patches) -> None:
        gather_for_autograd_functions(patches)
        for layer in (layer for own in self.layers.values() for layer in own.values()):
            patches.set(layer.layer, "forward", layer)

    def install_calls(self, module: nn.Module, units: Collection[nn.Module], compiles: bool, patches: Patches) -> None:
        """Around whatever else runs a block, such as its compiled form."""
        names = [layer.name for own in self.layers.values() for layer in own.values()] + list(self.vocabulary)
        repeated, self.compiles = repeated_layers(module), compiles
        for name in sorted(ancestors(names) | self.vocabulary.keys()):
            inner = set((layer := module.get_submodule(name)).modules()) - {layer}
            with seen_as(View.PLANNED):
                is_small = layer in repeated or count_parameters(layer) <= _LARGEST_EXAMINED
            may_examine = layer in self._blocks and is_small and inner.isdisjoint(units)
            patches.wrap(layer, "forward", partial(self._call, layer, may_examine, not inner.isdisjoint(repeated)))

    def split(self, module: nn.Module, dimensions: Mapping[str, int], mesh: DeviceMesh, only: Iterable[Tensor]) -> None:
        """Put a DTensor in the place of each of the weights ``only`` that rests split. No ranks talk."""
        chosen, parts, named = (
            set(only),
            dict[Tensor, nn.Parameter](),
            list(module.named_parameters(remove_duplicate=False)),
        )
        for name, weight in named:
            if name in dimensions and weight in chosen and weight not in parts:
                own = weight.detach().narrow(at := dimensions[name], *self.axis.span(weight.shape[at]))
                own = own.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
                stride = torch.empty(weight.shape, device="meta").stride()
                part = DTensor.from_local(own, mesh, [Shard(at)], shape=weight.shape, stride=stride)
                parts[weight] = nn.Parameter(part, weight.requires_grad)
        for name, weight in named:
            if weight in parts:
                owner, _, attribute = name.rpartition(".")
                torch_internals.parameter_table(module.get_submodule(owner))[attribute] = parts[weight]

    def is_compilable(self, layer: nn.Module) -> bool:
        """A compiled block's weights must rest as they are used."""
        if layer not in self._blocks:
            return not any(isinstance(weight, DTensor) for weight in layer.parameters())
        name, first = self._blocks[layer]
        own = self.layers[name].values()
        return first in self.findings and all(_rests_in(one.layer.weight) == one.dimension(one.role) for one in own)

    def run_compiled(self, block: nn.Module, eager: partial[Any], compiled: Callable[[], Any]) -> tuple[Any] | None:
        """None if the block is not to be compiled. Each new graph is checked, since it sees only a rank's columns.

        torch's own guards say when a call needs a new graph, as after a flag has changed.
        """
        if block not in self._blocks:
            return (compiled(),)
        if block in self._uncompiled or self.axis.has_drawn:
            return None
        if output := torch_internals.run_if_compiled(compiled):
            return output
        with self._checking(block, eager) as check:
            may_compile = torch_internals.is_in_backward() or check.works_plainly()
        if may_compile and (output := torch_internals.run_as_one_graph(compiled)):
            return output
        self._uncompiled.add(block)
        return None

    def _call(
        self,
        layer: nn.Module,
        may_examine: bool,
        is_stack: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if torch.compiler.is_compiling() or self._is_examining:
            return forward(*args, **kwargs)
        is_outermost = not self.axis.mode.keeps_split and self._may_keep_split(layer)
        if may_examine and (is_outermost or self.axis.mode.keeps_split) and self._blocks[layer][1] not in self.findings:
            self._examine(layer, partial(forward, *args, **kwargs))
        if not is_outermost:
            return forward(*args, **kwargs)
        with self.axis.in_mode(Mode(True, is_stack and not self.compiles)), without_fused_encoder():
            output = forward(*args, **kwargs)
            is_split = any(isinstance(tensor, SplitTensor) for tensor in tensors_in(output))
            return map_instances(SplitTensor, self._returned, output) if is_split else output

    def _returned(self, output: SplitTensor) -> Tensor:
        is_large = output.at == -1 and output.numel() >= ShardScope.smallest
        return output if is_large and self.returns_logits_split else output.whole()

    def _may_keep_split(self, layer: nn.Module) -> bool:
        """A recomputation does as the first pass has done."""
        if torch_internals.is_in_backward():
            return self._latest.get(layer, False)
        is_idle = all(getattr(mode, "is_idle", True) for mode in torch_internals.active_modes())
        may_keep = is_idle and self.is_undisturbed() and not has_users_hooks_inside(layer)
        if torch.is_grad_enabled() or torch_internals.is_in_autograd_function():
            self._latest[layer] = may_keep
        return may_keep

    def _examine(self, block: nn.Module, call: partial[Any]) -> None:
        with torch_internals.without_modes():
            if torch_internals.is_in_backward() or any(_rests_in(weight) == -1 for weight in block.parameters()):
                return
        if has_users_hooks_inside(block):  # They may have been added since the outermost call began.
            return
        with self._checking(block, call) as check:
            plan = check.plan()
        self.adopt(self.findings | {self._blocks[block][1]: plan})

    @contextmanager
    def _checking(self, block: nn.Module, call: partial[Any]) -> Iterator[SplitCheck]:
        before, Gathering.now, self._is_examining = Gathering.now, False, True
        try:
            with torch_internals.without_some_modes(lambda mode: hasattr(mode, "is_idle")), without_fused_encoder():
                yield SplitCheck(block, self.layers[self._blocks[block][0]], call, self.axis, self.has_values)
        finally:
            Gathering.now, self._is_examining = before, False

    def _if_wide(self, layer: Any, role: Role) -> Role:
        return role if min(self.axis.sizes(min(layer.weight.shape))) else None


def _rests_in(weight: Tensor) -> int | None:
    """The dimension in which it is split, None if it is whole, or -1 if FSDP has yet to gather it."""
    if not isinstance(weight, DTensor):
        return None
    return weight.placements[0].dim if weight.device_mesh.mesh_dim_names == ("tensor",) else -1  # type: ignore[attr-defined]


def _joined(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
