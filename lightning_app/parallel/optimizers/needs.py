"""Finding out what an optimizer must see, by stepping copies of it on small weights: whole ones, and split ones."""

import copy
import math
import warnings
from collections import defaultdict
from enum import Enum, IntEnum, auto
from functools import partial
from itertools import cycle
from numbers import Real
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn, optim
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.optim import Optimizer

from lightning_app.errors import UserError
from lightning_app.parallel.batch.seeds import remember_random_state, reseed
from lightning_app.parallel.group import unsharded
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.optimizers.references import referents, swap
from lightning_app.parallel.sharding.optimizer_states import parameters_of
from lightning_app.parallel.sharding.remote import View, seen_as
from lightning_app.parallel.trees import tensors_in

# These update each element by itself. Their subclasses are tried like any other optimizer.
_ELEMENTWISE = {optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam}
_ELEMENTWISE |= {optim.RMSprop, optim.Adagrad, optim.Adadelta}
_LENGTH = 72  # Of a small weight's dimensions. Some optimizers quantize only weights of over 4,096 elements.
# Of the gradients in each step, so that any clipping is both off and on.
_SCALES = (1e-3, 1e-2, 0.1, 1.0, 30.0, 1e3, 1.0, 1e3, 1e3)
# For the last three steps its counters jump past any warm-up, to just before a multiple of most periods.
_JUMP_AFTER, _LATE_STEP = 6, 3_600_000 - 2


class StepScope(IntEnum):
    OWN_PART = 0
    WHOLE_WEIGHTS = 1
    """Each weight by itself, as Muon and Adafactor do."""
    ALL_WEIGHTS = 2
    """All of them together, as Prodigy does."""


class Needs(NamedTuple):
    sees: StepScope
    begins_with_closure: bool = True
    """Whether it calls the closure once, before it changes any weight."""


class _Part(Enum):
    """What a trial has of the weights. Those that it lacks are empty, as those of another stage are."""

    WHOLE = auto()
    EVEN_WEIGHTS = auto()
    ODD_WEIGHTS = auto()
    FIRST_WEIGHTS = auto()
    MIDDLE_ROWS = auto()
    SHARDS = auto()


class _Outcome(NamedTuple):
    updates: list[dict[int, Tensor]]
    """How far the weights have moved, at each call of the closure and after each step."""
    numbers: list[float]
    """Those in its groups and attributes, such as a step size that it has estimated."""
    begins_with_closure: bool
    has_other_state: bool
    """Whether it keeps tensors beside ``state``. Nothing says which weight's they are, so no rank can own them."""


def needs_of(optimizer: Optimizer, mesh: Mesh) -> Needs:
    """Whatever cannot be shown to work on a part gets the whole. All ranks call it."""
    if type(optimizer) in _ELEMENTWISE or not parameters_of(optimizer):
        return Needs(StepScope.OWN_PART)
    whole = _try(optimizer, mesh, _Part.WHOLE)
    if whole and not any(update.any() for update in whole.updates[-1].values()):
        whole = None  # It has shown nothing.
    if whole is None and any(isinstance(item, nn.Module) for item in referents(optimizer)):
        raise UserError(
            f"{type(optimizer).__name__} reaches into the model by itself, where a rank has only a part of the "
            "weights. Use plain ddp, or let it work on its param_groups."
        )

    def works_on(*parts: _Part) -> bool:
        return all(_matches(_try(optimizer, mesh, part), whole) for part in parts)

    by_weight = works_on(_Part.EVEN_WEIGHTS, _Part.ODD_WEIGHTS, _Part.FIRST_WEIGHTS)
    # What is right on small shards through DTensor's collectives may be wrong on others, so it must need none.
    # Tensor parallelism mixes several layouts in one group, which only torch's own optimizers are known to handle.
    on_shards = mesh.layout.tensor == 1 and (not mesh.layout.sharding or works_on(_Part.MIDDLE_ROWS, _Part.SHARDS))
    if on_shards and (by_weight or mesh.pipeline.size == 1):
        sees = StepScope.OWN_PART
    else:
        sees = StepScope.WHOLE_WEIGHTS if by_weight and whole and not whole.has_other_state else StepScope.ALL_WEIGHTS
    sees = max(mesh.world.all_gather_checked("trying an optimizer", sees))
    return Needs(sees, whole is not None and whole.begins_with_closure)


def _matches(part: _Outcome | None, whole: _Outcome | None) -> bool:
    if part is None or whole is None or len(part.updates) != len(whole.updates):
        return False
    if len(part.numbers) != len(whole.numbers):
        return False
    moments = zip(part.updates, whole.updates, strict=True)
    pairs = (
        (own, right[at] if own.shape == right[at].shape else _middle_rows(right[at]))
        for found, right in moments
        for at, own in found.items()
    )
    numbers = zip(part.numbers, whole.numbers, strict=True)
    return all((own - right).norm() <= 1e-4 * right.norm() for own, right in pairs) and all(
        math.isclose(*pair, rel_tol=1e-4) for pair in numbers
    )


def _middle_rows(values: Tensor) -> Tensor:
    return values[len(values) // 3 : len(values) - len(values) // 3] if values.ndim else values


def _try(optimizer: Optimizer, mesh: Mesh, part: _Part) -> _Outcome | None:
    """None if it fails."""
    restore = remember_random_state()
    try:
        with warnings.catch_warnings(action="ignore"):
            reseed(0)
            return _Trial(optimizer, mesh, part).run()
    except Exception:
        return None
    finally:
        restore()


class _Trial:
    def __init__(self, optimizer: Optimizer, mesh: Mesh, part: _Part) -> None:
        self.mesh, self.part, self.originals = mesh, part, parameters_of(optimizer)
        self.starts: dict[int, Tensor] = {}
        copies: dict[int, Any] = {}
        turns = defaultdict(partial(cycle, (_Part.ODD_WEIGHTS, _Part.EVEN_WEIGHTS)))  # type: ignore[var-annotated]
        for index, parameter in enumerate(self.originals):
            with seen_as(View.GUARDED):  # Matrices and vectors take turns apart, since they often alternate.
                lacking = {next(turns[parameter.ndim]), *[_Part.FIRST_WEIGHTS] * (2 * index >= len(self.originals))}
            if is_here := part not in lacking:
                self.starts[index] = 0.01 * self._small(parameter, index)
            values = self._placed(self.starts[index]) if is_here else torch.empty(0, device=mesh.device)
            copies[id(parameter)] = nn.Parameter(values, values.is_floating_point())
            vars(copies[id(parameter)]).update(vars(parameter) | vars(copies[id(parameter)]))
        weights = dict(copies)
        self.optimizer = self._copy(optimizer, copies)
        swap(self.optimizer, weights)

    def run(self) -> _Outcome:
        weights, calls = parameters_of(self.optimizer), list[bool]()
        updates = [self._updates()]

        def closure() -> Any:
            updates.append(self._updates())
            calls.append(all(map(torch.equal, updates[-1].values(), updates[-2].values())))
            return torch.ones((), device=self.mesh.device)

        for group in self.optimizer.param_groups:
            if isinstance(group.get("lr"), float):  # A warm-up begins at 0, which would show nothing.
                group["lr"] = max(group["lr"], 1e-2)
        getattr(self.optimizer, "train", lambda: None)()
        for number, scale in enumerate(_SCALES):
            for index in self.starts:
                draw = partial(self._small, self.originals[index])
                gradient = draw(-index - 1) + 0.3 * draw(index + 1000 * number + 1000)
                weights[index].grad = self._placed(scale * 10 ** (index % 3 - 1) * gradient)
            self.optimizer.step(closure=closure)
            updates.append(self._updates())
            if number + 1 == _JUMP_AFTER:
                self._jump()
                updates.append(self._updates())
        values = (value for holder in (*self.optimizer.param_groups, vars(self.optimizer)) for value in holder.values())
        numbers = [float(v) for v in values if isinstance(v, Real) or (isinstance(v, Tensor) and not v.ndim)]
        usual = set(map(id, (*weights, *tensors_in(list(self.optimizer.state.values())))))
        others = [one for one in referents(self.optimizer) if isinstance(one, Tensor) and id(one) not in usual]
        return _Outcome(updates, numbers, calls == [True] * len(_SCALES), any(tensor.ndim for tensor in others))

    def _jump(self) -> None:
        """A number that equals the steps so far is taken to count them. The weights begin anew, so small steps show."""
        for index, start in self.starts.items():
            parameters_of(self.optimizer)[index].data.copy_(self._placed(start))
        items = referents(self.optimizer)
        for holder in (vars(one) if isinstance(one, Optimizer) else one for one in items):
            for key, value in holder.items() if isinstance(holder, dict) else ():
                is_number = type(value) in (int, float) or (type(value) is Tensor and not value.ndim)
                if is_number and value == _JUMP_AFTER:
                    holder[key] = value + (_LATE_STEP - _JUMP_AFTER)

    def _updates(self) -> dict[int, Tensor]:
        weights = parameters_of(self.optimizer)
        return {at: unsharded(weights[at].detach(), self.mesh.device) - start for at, start in self.starts.items()}

    def _copy(self, optimizer: Optimizer, copies: dict[int, Any]) -> Optimizer:
        """torch would copy only an optimizer's groups and state. The copy has no hooks and no patched methods."""
        items = referents(optimizer)
        for item in items:
            if isinstance(item, nn.Module | Trainer):
                copies[id(item)] = None
            elif isinstance(item, Optimizer):
                copies[id(item)] = object.__new__(type(item))
            elif isinstance(item, Tensor) and id(item) not in copies and item.ndim:
                copies[id(item)] = self._placed(self._small(item, 0).abs())
        for one in (item for item in items if isinstance(item, Optimizer)):
            own = {
                name: type(value)() if name.endswith("_hooks") else value
                for name, value in vars(one).items()
                if not callable(getattr(type(one), name, None))
            }
            vars(copies[id(one)]).update(copy.deepcopy(own, copies))
        return copies[id(optimizer)]

    def _small(self, like: Tensor, seed: int) -> Tensor:
        """Its rows differ widely in size, so that a statistic of one shard is not that of the whole."""
        with seen_as(View.GUARDED):
            shape = [min(size, max(_LENGTH, 2 * self.mesh.shards.size)) for size in like.shape]
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        rows = torch.linspace(-2, 2, shape[0]).exp().view(-1, *[1] * (len(shape) - 1)) if shape else 1
        values = (values * rows).to(self.mesh.device, like.dtype)
        return _middle_rows(values) if self.part is _Part.MIDDLE_ROWS else values

    def _placed(self, values: Tensor) -> Tensor:
        if not (self.part is _Part.SHARDS and (mesh := self.mesh.fsdp)):
            return values.clone()
        placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if values.ndim else Replicate()]
        return distribute_tensor(values.clone(), mesh, placements, src_data_rank=None)
