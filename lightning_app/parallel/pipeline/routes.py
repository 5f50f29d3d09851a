"""What a microbatch sends from stage to stage: traced for the first shapes of input, and predicted for later ones."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_app.parallel.blocks import Output, TensorSpec
from lightning_app.parallel.pipeline.tracing import Inner, Trace
from lightning_app.parallel.plan import CannotOverlap, Plan
from lightning_app.parallel.trees import tensors_in

_KEPT = 512  # Routes. Each is a few lists.
_EXAMPLES = 8  # The latest traces, from which a route is predicted.


class Route:
    """The way of one kind of microbatch through the stages.

    All that crosses a cut travels as one flat tensor. That keeps it and its gradient contiguous, which gloo needs, and
    lets microbatches of different sizes share a receive buffer.
    """

    def __init__(self, module: LightningModule, trace: Trace, stages: Sequence[int], plan: Plan) -> None:
        self.calls, self.stages = trace.calls, stages
        self.blocks = {call.name: module.get_submodule(call.name) for call in self.calls}
        self.crossing: list[dict[Output, TensorSpec]] = [{} for _ in range(plan.stages + 1)]
        """For each stage, what it receives. A skip connection appears at every cut that it passes."""
        parameters = dict(module.named_parameters())
        for stage, needs in (
            *zip(stages, (c.needs for c in self.calls), strict=True),
            (plan.stages - 1, trace.final_needs),
        ):
            for source in sorted(needs, key=str):
                if isinstance(source, Output):
                    for receiver in range(stages[source.call] + 1, stage + 1):
                        self.crossing[receiver][source] = spec = self.calls[source.call].specs[source.number]
                        if spec.dtype.is_complex:
                            raise CannotOverlap(f"the output of {self.calls[source.call].name} is complex")
                elif isinstance(source, Inner) and stages[source.call] != stage:
                    raise CannotOverlap(f"it uses a tensor that {self.calls[source.call].name} does not return")
                elif source in parameters and plan.rank_of(stage) not in plan.ranks_holding(str(source)):
                    raise CannotOverlap(f"it uses the weight {source} outside its stage")
        self.losses = trace.losses
        if any(loss.block is not None and stages[loss.block] < plan.stages - 1 for loss in self.losses):
            raise CannotOverlap("it computes a cross-entropy before the last stage")
        self.caches: set[str] = set()
        """The attributes in which the step keeps tensors that do not depend on its samples."""
        self.is_predicted = False
        """Whether it comes from the traces of other shapes. Its run must then confirm every block's output."""

    def size(self, stage: int) -> int:
        return sum(spec.shape.numel() for spec in self.crossing[stage].values())

    def unflatten(self, stage: int, received: Tensor) -> dict[Output, Tensor]:
        specs = self.crossing[stage]
        pieces = received[: self.size(stage)].split([spec.shape.numel() for spec in specs.values()]) if specs else ()
        return {key: spec.unflatten(piece) for (key, spec), piece in zip(specs.items(), pieces, strict=True)}

    def dtype(self, stage: int) -> torch.dtype:
        """A type that holds all that ``stage`` receives exactly. float64 serves for indices and masks."""
        kinds = [
            spec.dtype if spec.dtype.is_floating_point else torch.float64 for spec in self.crossing[stage].values()
        ]
        return reduce(torch.promote_types, kinds) if kinds else torch.bfloat16

    def outline(self) -> Any:
        """All but the sizes of the tensors."""
        specs = [[(spec.dtype, spec.is_cpu, spec.order) for spec in call.specs] for call in self.calls]
        calls = [(call.name, call.needs, call.form) for call in self.calls]
        return calls, specs, self.stages, [list(crossing) for crossing in self.crossing], self.losses

    def sizes(self) -> list[int]:
        return [size for call in self.calls for spec in call.specs for size in spec.shape]

    def with_sizes(self, sizes: Sequence[int]) -> "Route":
        route, remaining = copy(self), iter(sizes)
        route.calls = calls = [replace(call, specs=list(map(copy, call.specs))) for call in self.calls]
        for spec in (spec for call in calls for spec in call.specs):
            spec.shape = torch.Size(islice(remaining, len(spec.shape)))
        route.crossing = [{key: calls[key.call].specs[key.number] for key in keys} for keys in self.crossing]
        route.is_predicted = True
        return route


class Key(NamedTuple):
    """Microbatches with the same key are taken to go the same way."""

    kind: Hashable
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, kind: Hashable, microbatch: Any) -> "Key":
        tensors = tensors_in(microbatch)
        sizes = tuple(size for tensor in tensors for size in tensor.shape)
        return cls((kind, *((tensor.ndim, tensor.dtype) for tensor in tensors)), sizes)


class Routes:
    """The latest traced routes. The ranks of a pipeline see the same keys, so they keep and predict the same ones."""

    def __init__(self) -> None:
        self._traced: dict[Key, Route] = {}

    def add(self, key: Key, route: Route) -> None:
        self._traced[key] = route
        if len(self._traced) > _KEPT:
            del self._traced[next(iter(self._traced))]

    def find(self, key: Key, may_predict: bool) -> Route | None:
        if key in self._traced:
            self._traced[key] = self._traced.pop(key)
            return self._traced[key]
        return self._predict(key) if may_predict else None

    def _predict(self, key: Key) -> Route | None:
        known = [(other.sizes, route) for other, route in self._traced.items() if other.kind == key.kind][-_EXAMPLES:]
        if len(known) < 2:
            return None
        inputs, routes = zip(*known, strict=True)
        outline = routes[0].outline()
        if any(route.caches or route.outline() != outline for route in routes):
            return None
        outputs = predict_sizes(inputs, [route.sizes() for route in routes], key.sizes)
        return None if outputs is None else routes[0].with_sizes(outputs)


def predict_sizes(
    inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]], new: Sequence[int]
) -> list[int] | None:
    """The output sizes for ``new`` input sizes, or None if the examples leave any doubt.

    Each must have been a constant, one input size plus a constant, or a multiple of one input size.
    """
    columns = list(zip(zip(*inputs, strict=True), new, strict=True))
    if any(set(seen) != {size} and len(set(seen)) == 1 for seen, size in columns):
        return None
    predicted: list[int] = []
    for sizes in zip(*outputs, strict=True):
        candidates = set(sizes) if len(set(sizes)) == 1 else set()
        for seen, size in columns if not candidates else ():
            offset, factor = sizes[0] - seen[0], sizes[0] // max(seen[0], 1)
            if sizes == tuple(earlier + offset for earlier in seen):
                candidates.add(size + offset)
            if sizes == tuple(earlier * factor for earlier in seen):
                candidates.add(size * factor)
        if len(candidates) != 1 or min(candidates) < 0:
            return None
        predicted += candidates
    return predicted
