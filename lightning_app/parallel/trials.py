"""Running the user's code to learn something about it, with no effect on the run and with no randomness."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_app.parallel.batches.seeds import remember_random_state, reseed
from lightning_app.parallel.muting import mute_loggers
from lightning_app.parallel.operations import Gathering, WeightWrites, name_of_operation
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.parallel.torch_internals import BatchNorm, is_in_transform, without_modes
from lightning_app.parallel.trees import tensors_in

_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
_DRAWS = {"rand", "rand_like", "uniform_", "randn", "randn_like", "normal", "normal_", "randint", "randint_like"}
_DRAWS |= {"bernoulli", "bernoulli_", "exponential_"}
_TYPICAL: dict[str, Callable[[Tensor], Tensor]] = {
    "standard_gamma": Tensor.clone,
    "sample_dirichlet": lambda concentration: concentration / concentration.sum(-1, keepdim=True),
    "poisson": Tensor.round,
}
_WEIGHTED = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
_MOST_DRAWS = 1000  # Code that draws until it likes the result must come to an end.


def dropout_rates(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The dropout rates that layers keep: Dropout's ``p``, an LSTM's or attention's ``dropout``, a ``drop_prob``."""
    for layer in module.modules():
        drops = any(word in type(layer).__name__ for word in ("Drop", "StochasticDepth"))
        for name, value in list(vars(layer).items()):
            if isinstance(value, float) and value and ("drop" in name or (drops and name == "p")):
                yield layer, name


class Trial(TorchFunctionMode):
    """Skips writes to weights, and gives each sample the same draws whatever batch it is in."""

    def __init__(self, state: Snapshot) -> None:
        super().__init__()
        self.state = state
        self.writes_weights = self.has_hidden_inputs = False
        self.couples_gradients = False
        """Whether one sample's gradient depends on the others, although its output does not."""
        self.logger_calls: list[Any] = []
        self._draws, self._seed = 0, torch.initial_seed()
        self._writes = WeightWrites(state.uncopied)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of_operation(func), kwargs or {}
        if Gathering.now or is_in_transform():
            return func(*args, **kwargs)
        if self._writes.is_write(name, args, kwargs):
            self.writes_weights = True
            if not name.startswith("embedding"):
                return args[0] if args and not name.endswith(("__set__", "__setitem__")) else None
            kwargs = kwargs | {"max_norm": None}
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        if name in _WEIGHTED and len(args) > 1 and _is_zero_weight(args[1]):  # It would hide all that comes before it.
            pattern = torch.arange(args[1].numel(), device=args[1].device).sin().view(args[1].shape)
            args = (args[0], (pattern / args[1][0].numel() ** 0.5).to(args[1].dtype), *args[2:])
        if name in ("embedding", "embedding_bag") and kwargs.get("scale_grad_by_freq"):
            self.couples_gradients = True
        if name == "rrelu":
            kwargs = kwargs | {"training": False}
        if name.lstrip("_") in _TYPICAL:
            return _TYPICAL[name.lstrip("_")](args[0])
        if name == "gumbel_softmax":
            return args[0].softmax(kwargs["dim"])
        if not torch.is_grad_enabled() and not name.endswith("__get__"):
            self.has_hidden_inputs |= any(tensor.grad_fn is not None for tensor in tensors_in((args, kwargs)))
        result = func(*args, **kwargs)
        self._writes.note(name, args, result)
        if name == "multinomial" and args[0].ndim == 2:
            return (
                args[0]
                .topk(min(result.shape[1], args[0].shape[1]))
                .indices.repeat(1, result.shape[1])[:, : result.shape[1]]
            )
        # A generator that the code seeds itself gives all ranks the same draws, so those do depend on the division.
        is_ours = name in _DRAWS and kwargs.get("generator") is None and torch.initial_seed() == self._seed
        if is_ours and self._draws < _MOST_DRAWS:
            self._draws += 1
            return result.copy_(_fixed_draw(name, args, kwargs, result))
        return result


@contextmanager
def trial(module: nn.Module, *others: Any) -> Iterator[Trial]:
    """Inside the block, dropout is off and BatchNorm uses its running statistics. Afterwards all is as it was."""
    with Patches() as patches:
        patches.on_undo(remember_random_state())
        for layer, name in list(dropout_rates(module)):
            patches.set(layer, name, 0.0)
        for layer in module.modules():
            if isinstance(layer, BatchNorm) and layer.training:
                patches.set(layer, "training", False)
        state = Snapshot(module, *others)
        patches.on_undo(state.restore)
        state.block_streams(patches)
        reseed(0)
        with full_precision(), Trial(state) as mode:
            mode.logger_calls = mute_loggers(module, patches)
            yield mode


@contextmanager
def full_precision() -> Iterator[None]:
    """A GPU may round float32 products to ten bits, differently for each batch size.

    torch has an older and a newer set of switches for that. Reading an older one raises while the two disagree, and
    writing it overwrites the newer ones. So both are set, and both are restored.
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    before = [switch.fp32_precision for switch in switches]

    def set_all(convolutions: bool, products: str, precisions: list[str]) -> None:
        cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = "none"  # It then follows its back end's switch, as it may have done before.
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision

    for switch in switches:
        switch.fp32_precision = "ieee"
    products = torch.get_float32_matmul_precision()
    try:
        convolutions = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "ieee".
        convolutions = True
    set_all(False, "highest", ["ieee"] * len(switches))
    try:
        yield
    finally:
        set_all(convolutions, products, before)


def tolerance_for(tensor: Tensor) -> float:
    """How far, relative to its largest element, rounding may move a result when the batch has another size."""
    halved = tensor.dtype in (torch.float16, torch.bfloat16) or (tensor.is_cuda and torch.is_autocast_enabled("cuda"))
    if halved or (tensor.is_cpu and torch.is_autocast_enabled("cpu")):
        return 5e-2
    return 2e-5


def _is_zero_weight(tensor: Any) -> bool:
    with without_modes():
        has_values = type(tensor) is nn.Parameter and tensor.numel() > 0 and tensor.untyped_storage().nbytes() > 0
        return has_values and not tensor[0].any() and not tensor.any()


def _fixed_draw(name: str, args: Any, kwargs: dict[str, Any], like: Tensor) -> Tensor:
    """The draws vary along the last dimension of a matrix, and along no other, since any of those may hold samples."""
    positions = torch.arange(like.shape[-1]) if like.ndim > 1 else torch.tensor(0)
    uniform = ((0.37 + 0.618034 * positions) % 1).clamp(0.01, 0.99).to(like.device)
    given = [*args[1:], None, None]
    if name.startswith("bernoulli"):
        chance = kwargs.get("p", given[0] if given[0] is not None else args[0] if name == "bernoulli" else 0.5)
        return uniform < chance
    if name.startswith("randint"):
        bounds = [*(a for a in args if isinstance(a, int)), *(kwargs[key] for key in ("low", "high") if key in kwargs)]
        low, high = [0, *bounds][-2:]
        return low + (uniform * (high - low)).long()
    if name == "uniform_":
        low, high = given[0] or kwargs.get("a", 0), given[1] if given[1] is not None else kwargs.get("b", 1)
        return low + uniform * (high - low)
    if name in ("normal", "normal_"):
        mean, std = (*args[name == "normal_" :], None, None)[:2]
        mean, std = kwargs.get("mean", 0 if mean is None else mean), kwargs.get("std", 1 if std is None else std)
        return mean + std * (3 * uniform - 1.5)
    return 3 * uniform - 1.5 if name.startswith("randn") else uniform
