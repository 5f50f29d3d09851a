"""Running a network's forward to learn something about it, with no effect on the run."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.forward_code import code_of_forward
from lightning_app.parallel.operations import READS, Gathering, WeightWrites, name_of_operation, without_dropout
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.precision import full_precision
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.torch_internals import (
    BatchNorm,
    is_in_transform,
    set_caches_aside,
    without_modes,
    wrap_recomputed_functions,
)
from lightning_app.parallel.trees import tensors_in

_WEIGHTED = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
_REDUCTIONS = {"sum", "nansum", "mean", "nanmean", "prod", "max", "min", "amax", "amin", "median", "quantile", "norm"}
_REDUCTIONS |= {"linalg_vector_norm", "std", "var", "std_mean", "var_mean", "logsumexp", "count_nonzero", "any", "all"}
_MODES = ("__torch_function__", "handle_torch_function")


class CannotTry(Exception):
    """Ends a trial before something that could not be taken back, or that needs all samples. It says what that is."""


class Reduction(NamedTuple):
    name: str
    elements: int
    results: int


def dropout_rates(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The dropout rates that layers keep: Dropout's ``p``, an LSTM's or attention's ``dropout``, a ``drop_prob``."""
    for layer in module.modules():
        for name, value in list(vars(layer).items()):
            if isinstance(value, float) and value and ("drop" in name or (name == "p" and _is_dropout(layer))):
                yield layer, name


class Trial(TorchFunctionMode):
    """Watches a forward pass without gradients. Its weights are the real ones.

    Attributes:
        refusal: Why it was ended, if it was. The user's code may have caught the exception.
        has_hidden_inputs: Whether a gradient would go to a tensor that is neither an argument nor a weight.
        has_own_dropout: Whether it has switched off a dropout layer that is not torch's, and may draw in any way.
        uniform: If this is set, torch's draws from 0 to 1 all have this value.
        largest: The elements of the largest tensor that it has made.
        recomputes: Whether it has called torch's ``checkpoint``.
        reductions: All that it has made, in order.
        sums: Of the inputs of the operations that are switched off here, and so show nothing in the output.
    """

    running: ClassVar[list["Trial"]] = []
    is_idle = False

    def __init__(self, state: Snapshot, with_gradients: bool) -> None:
        super().__init__()
        self.state, self.with_gradients = state, with_gradients
        self.refusal: str | None = None
        self.has_hidden_inputs = self.recomputes = self.has_own_dropout = False
        self.uniform: float | None = None
        self.reductions: list[Reduction] = []
        self.sums: list[Tensor] = []
        self.largest = 0
        self._writes = WeightWrites(state.uncopied)
        self._sources = WeakIdKeyDictionary()  # For a tensor, a bit for each reduction behind it.
        self._read = 0

    @classmethod
    def refuse(cls, refusal: str) -> None:
        """End any trial that is running."""
        for one in cls.running:
            one.refusal = refusal
        if cls.running:
            raise CannotTry(refusal)

    @classmethod
    def note_sent(cls, tensors: list[Tensor]) -> None:
        """No trial can follow tensors to another stage, so all that is behind them counts as behind the outputs."""
        for one in cls.running:
            one.note_used(tensors)

    def note_used(self, tensors: list[Tensor]) -> None:
        self._read |= self._sources_of(tensors)
        self._note_hidden_inputs(tensors)

    def note_recomputed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.recomputes = True
        return function

    def reductions_behind(self, outputs: list[Tensor]) -> list[int]:
        """The numbers of those that ``outputs`` are computed from, and of those of floats that Python has read."""
        bits = self._read | self._sources_of(outputs)
        return [number for number in range(len(self.reductions)) if bits >> number & 1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        if Gathering.now or is_in_transform():
            return func(*args, **kwargs)
        if self._writes.is_write(name, args, kwargs):
            self.refuse("it changes weights or a large buffer")
        if self.with_gradients and (name in ("register_hook", "retain_grad") or kwargs.get("scale_grad_by_freq")):
            self.refuse("it looks at a gradient, which has to be that of all samples")
        if name == "requires_grad__get__" and self.with_gradients and _is_asked_outside_torch():
            return func(*args) or _may_have_gradient(args[0])
        if name in _WEIGHTED and len(args) > 1 and _is_zero_weight(args[1]):  # It would hide all that comes before it.
            pattern = torch.arange(args[1].numel(), device=args[1].device).sin().view(args[1].shape)
            args = (args[0], (pattern / args[1][0].numel() ** 0.5).to(args[1].dtype), *args[2:])
        tensors = tensors_in((args, kwargs))
        stops_gradient = name == "detach" and self.with_gradients and _is_asked_outside_torch()
        if (name == "batch_norm" or stops_gradient) and _may_have_gradient(given := tensors[0]):
            with without_modes():
                self.sums.append(
                    given.abs().sum([0, *range(2, given.ndim)] if name == "batch_norm" else None, dtype=torch.float32)
                )
        if not torch.is_grad_enabled() and not name.endswith("__get__"):
            self._note_hidden_inputs(tensors)
        result = without_dropout(func)(*args, **kwargs)
        if self.uniform is not None and (name in ("rand", "rand_like") or (name == "uniform_" and len(args) == 1)):
            result.fill_(self.uniform)
        self._writes.note(name, args, result)
        if type(result) is Tensor and not name.endswith("__get__"):
            with without_modes():
                self.largest = max(self.largest, result.numel())
        self._follow_reductions(name, tensors, tensors_in(args[0] if name == "__setitem__" else result))
        return result

    def _note_hidden_inputs(self, tensors: list[Tensor]) -> None:
        with without_modes():
            self.has_hidden_inputs |= any(tensor.grad_fn is not None for tensor in tensors)

    def _follow_reductions(self, name: str, given: list[Tensor], made: list[Tensor]) -> None:
        """A mask's ``all()`` or a length's ``max()`` that Python reads chooses a kernel or a shape, and no values."""
        bits = self._sources_of(given)
        is_loss = name.endswith(("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div"))
        if made and given and (is_loss or (name in _REDUCTIONS and len(given) == 1)):
            bits |= 1 << len(self.reductions)
            self.reductions.append(Reduction(name + "_of_floats" * given[0].is_floating_point(), *_sizes(given, made)))
        if name in READS:
            of_floats = (n for n, one in enumerate(self.reductions) if bits >> n & 1 and one.name.endswith("floats"))
            self._read |= sum(1 << number for number in of_floats)
        for tensor in made if bits else ():
            self._sources[tensor] = bits

    def _sources_of(self, tensors: list[Tensor]) -> int:
        bits = 0
        for tensor in tensors if self.reductions else ():
            bits |= self._sources.get(tensor, 0)
        return bits


@contextmanager
def trial(layer: nn.Module, *others: Any) -> Iterator[Trial]:
    """Inside the block, gradients and dropout are off, and BatchNorm uses its running statistics.

    Afterwards the generators, the layers' attributes and ``others`` are as they were.
    """
    with Patches() as patches:
        patches.on_undo(remember_random_state())
        set_caches_aside(patches)
        rates = list(dropout_rates(layer))
        for inner, name in rates:
            if _is_dropout(inner) or len(code_of_forward(type(inner)).names) == 1:  # The user's own may be any number.
                patches.set(inner, name, 0.0)
        for inner in layer.modules():
            if isinstance(inner, BatchNorm) and inner.training:
                patches.set(inner, "training", False)
        state = Snapshot(layer, *others, of_forward=True)
        patches.on_undo(state.restore)
        Trial.running.append(mode := Trial(state, torch.is_grad_enabled()))
        patches.on_undo(Trial.running.pop)
        mode.has_own_dropout = any(
            _is_dropout(one) and type(one).__module__ != nn.Dropout.__module__ for one, _ in rates
        )
        wrap_recomputed_functions(mode.note_recomputed, patches)
        patches.wrap(torch, "is_grad_enabled", lambda ask: ask() or (mode.with_gradients and _is_asked_by_user()))
        if state.holds_iterator:
            Trial.refuse("it holds an iterator")
        with full_precision(), torch.no_grad(), mode:
            yield mode
        if mode.refusal:
            raise CannotTry(mode.refusal)


def _is_asked_by_user() -> bool:
    """For a patch of a function: whether its caller is neither torch nor this package."""
    caller: Any = inspect.currentframe().f_back.f_back.f_back  # type: ignore[union-attr]
    return caller.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "lightning_app")


def _is_dropout(layer: nn.Module) -> bool:
    return any(word in type(layer).__name__ for word in ("Dropout", "DropPath", "DropBlock", "StochasticDepth"))


def _sizes(given: list[Tensor], made: list[Tensor]) -> tuple[int, int]:
    with without_modes():
        return given[0].numel(), made[0].numel()


def _may_have_gradient(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def _is_asked_outside_torch() -> bool:
    """Code that hooks a gradient asks first whether there will be one."""
    frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
    while frame.f_code.co_name in _MODES:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(("torch.", "lightning_app."))


def _is_zero_weight(tensor: Any) -> bool:
    with without_modes():
        has_values = type(tensor) is nn.Parameter and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
        return has_values and not tensor[0].any() and not tensor.any()
