"""Reading a block's roles from its data flow, and comparing the split block with the whole one before it is trusted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from lightning_app.parallel.batch.seeds import reseed
from lightning_app.parallel.batch.trials import CannotTry, trial
from lightning_app.parallel.group import unsharded
from lightning_app.parallel.packing import pack
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.tensor.axis import Axis, Mode
from lightning_app.parallel.tensor.layers import Role, SplitLinear
from lightning_app.parallel.tensor.roles import Pair, features, find_pairs
from lightning_app.parallel.tensor.split_tensor import Gather, whole
from lightning_app.parallel.torch_internals import swap_parameters
from lightning_app.parallel.trees import tensors_in

_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 0.1


class BlockPlan(NamedTuple):
    """For one kind of block, by the names of the layers within it."""

    roles: dict[str, Role]
    remarks: dict[str, str]
    """Why a layer stays whole, or what it costs beyond the usual."""
    heads: int | None = None
    """The number of attention heads, if the ranks cannot divide it."""


class SplitCheck:
    """The ranks of ``axis`` run it together, on whole copies of one block's weights. It leaves no trace.

    Args:
        block: The block.
        layers: Its linear layers.
        call: Its forward, and the arguments of a real call.
        axis: The ranks.
        has_values: False for a plan's fake weights, whose results cannot be compared.
    """

    def __init__(
        self, block: nn.Module, layers: Mapping[str, SplitLinear], call: partial[Any], axis: Axis, has_values: bool
    ) -> None:
        self.block, self.layers, self.call, self.axis, self.has_values = block, layers, call, axis, has_values
        self._expected: list[Tensor] = []

    def plan(self) -> BlockPlan:
        with self._on_copies():
            try:
                pairs = self._whole_pass()
            except Exception as error:
                reason = str(error) if isinstance(error, CannotTry) else f"it cannot be tried ({error!r:.80})"
                return BlockPlan({}, dict.fromkeys(self.layers, reason))
            return self._judge(pairs)

    def works_plainly(self) -> bool:
        """Whether the call computes right with ordinary tensors of a rank's columns, as a compiled block has."""
        roles = {name: layer.role for name, layer in self.layers.items()}
        with self._on_copies(), suppress(Exception):
            self._whole_pass()
            problem, gathers = self._split_pass(roles, Mode(keeps_split=True))
            return not (problem or gathers or self._split_pass(roles, Mode(keeps_split=True, is_plain=True))[0])
        return False

    @contextmanager
    def _on_copies(self) -> Iterator[None]:
        with Patches() as patches, saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            for layer in self.layers.values():
                patches.set(layer, "role", None)
                patches.set(layer, "is_checked", True)
            swap_parameters(self.block, self._copy, patches)
            yield

    def _judge(self, pairs: list[Pair]) -> BlockPlan:
        remarks = dict.fromkeys(self.layers, "no other linear layer pairs with it")
        roles, heads = dict[str, Role](), None
        for pair in pairs:
            own, outputs = pair.roles(), {name: features(self.layers[name].layer)[1] for name in pair.columns}
            inputs = [features(self.layers[name].layer)[0] for name in pair.rows]
            remarks |= dict.fromkeys(own, "")
            if not all(min(self.axis.sizes(size)) for size in (*outputs.values(), *inputs)):
                remarks |= dict.fromkeys(own, "it is too narrow")
                continue
            problem, gathers = self._split_pass(own, Mode(keeps_split=True))
            for origin, operation, count in gathers:
                name = next(name for name, layer in self.layers.items() if layer.name == origin)
                if count and pair.is_attention and outputs[name] == max(outputs.values()):
                    heads, problem = count if count > 1 else heads, f"the ranks cannot divide its {count} heads"
                elif count and pair.is_attention:
                    own[name], remarks[name] = None, f"the ranks cannot divide its {count} key or value heads"
                else:
                    remarks[name] = remarks[name] or f"its output is gathered for {operation}"
            remarks |= dict.fromkeys(own, problem) if problem else {}
            roles |= {} if problem else own
        roles = {name: role for name, role in roles.items() if role}
        return BlockPlan(roles, {name: text for name, text in remarks.items() if text}, heads)

    def _whole_pass(self) -> list[Pair]:
        calls: dict[str, list[tuple[Tensor, Tensor]]] = {}

        def note(name: str, compute: Callable[..., Tensor], input: Tensor, *weights: Any) -> Tensor:
            calls.setdefault(name, []).append((input, output := compute(input, *weights).clone()))
            return output.clone()  # The block may change it in place.

        with Patches() as patches, self.axis.in_mode(Mode()):
            for name, layer in self.layers.items():
                patches.wrap(layer, "compute", partial(note, name))
            sizes = {name: layer.layer.weight.numel() for name, layer in self.layers.items()}
            self._expected, pairs = self._pass(lambda residual: find_pairs(calls, sizes, residual))
        return pairs

    def _split_pass(self, roles: Mapping[str, Role], mode: Mode) -> tuple[str | None, list[Gather]]:
        """What is wrong, if anything, and the gathers that it has needed."""
        for name, layer in self.layers.items():
            layer.role = roles.get(name)
        self.axis.gathers, problem = (gathers := list[Gather]()), None
        try:
            with self.axis.in_mode(mode):
                found, _ = self._pass(lambda residual: None)
            if self.has_values and not self._matches(found):
                problem = "its split form gives other outputs or gradients"
        except Exception as error:
            problem = f"its split form fails ({error!r:.80})"
        self.axis.gathers = None
        return next(filter(None, self.axis.group.all_gather_checked("checking a split layer", problem)), None), gathers

    def _pass(self, inspect: Callable[[Any], Any]) -> tuple[list[Tensor], Any]:
        """The outputs and all gradients, and what ``inspect`` makes of its input's node before the backward pass."""
        if (inputs := pack((self.call.args, self.call.keywords))) is None:
            raise CannotTry("its arguments cannot be copied")
        with trial(self.block), torch.enable_grad():
            reseed(0)
            leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs.tensors]
            copies = [leaf.clone() for leaf in leaves]
            args, kwargs = inputs.unpack(copies)
            residual = next((copy.grad_fn for copy in copies if copy.requires_grad), None)
            outputs = [one for one in tensors_in(whole(self.call.func(*args, **kwargs))) if one.requires_grad]
            found = inspect(residual)
            wanted = [tensor for tensor in (*leaves[:1], *self.block.parameters()) if tensor.requires_grad]
            weights = [torch.randn_like(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, wanted, weights, allow_unused=True, materialize_grads=True)
        return [*(output.detach() for output in outputs), *gradients], found

    def _matches(self, found: Sequence[Tensor]) -> bool:
        """Some gradients, such as that of the keys' bias, are nothing but rounding."""
        if [one.shape for one in found] != [one.shape for one in self._expected]:
            return False
        is_half = torch.is_autocast_enabled(found[0].device.type) or any(one.itemsize == 2 for one in found)
        norms = torch.stack([one.nan_to_num(0, 0, 0).float().norm() for one in self._expected])
        errors = torch.stack(
            [(a - b).nan_to_num(0, 0, 0).float().norm() for a, b in zip(found, self._expected, strict=True)]
        )
        return bool((errors <= (_TOLERANCE_IN_16_BITS if is_half else _TOLERANCE) * (norms + norms.mean() / 10)).all())

    def _copy(self, weight: Tensor) -> Tensor:
        """A weight that begins at zero, as an adapter's does, would hide what comes before it."""
        values = unsharded(weight.detach(), weight.device)
        if self.has_values and values.ndim == 2 and not values.any():
            values = (torch.arange(values.numel(), device=values.device).sin().view_as(values) / 10).to(values.dtype)
        return values.detach().requires_grad_(values.is_floating_point())
