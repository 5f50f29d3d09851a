"""Building a checkpoint's module without allocating for sizes that its weights do not bear out.

Only a module's own code knows what its settings will cost, so the constructor runs under a budget that follows from
the stored weights. Nearly every module stays within it, and is built once. Past the budget, tensors are made on the
meta device, which takes no memory, and the result is only a trial: if the stored weights load into it, as they do
where a checkpoint leaves out a frozen backbone, the module is built again for real.
"""

import functools
import gc
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_app.checkpoints.folder import InFolder
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.console import nothing_twice
from lightning_app.errors import UserError, is_out_of_memory
from lightning_app.locations import location
from lightning_app.parallel.batch.seeds import remember_random_state
from lightning_app.parallel.torch_internals import TorchDispatchMode, schema_of
from lightning_app.parallel.trees import map_instances, map_tensors, tensors_in

Module = TypeVar("Module", bound=LightningModule)

# A constructor may hold twice as many numbers and parameters as are stored, and these on top.
SPARE_NUMBERS = 2**24
SPARE_PARAMETERS = 20_000
_SMALL = 2**10  # Tensors up to this size are always real, since constructors compute with them: a list of rates, say.
_IMPOSSIBLE_SIZE = re.compile(r"negative dimension|size calculation overflow|Overflow when unpacking|numel: integer")


class _Endless(BaseException):
    """The constructor keeps adding parameters. It is no Exception, so that nothing on the way catches it."""


class _Budget(TorchDispatchMode):
    """Lets torch hold so many numbers at a time, and from then on gives tensors without memory."""

    def __init__(self, numbers: int) -> None:
        super().__init__()
        self.whole = self.left = numbers
        self.spent = False
        self.largest_bytes = 0
        self.stand_ins: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.from_file.default:  # A weight that has spilled to disk still counts.
            return self._charge(func(*args, **kwargs))
        allocates = not any(result.alias_info for result in schema_of(func).returns)
        trial = _on_meta(func, args, kwargs) if allocates else None
        if not isinstance(trial, Tensor) or kwargs.get("device") == torch.device("meta"):
            return func(*args, **kwargs)
        from_meta = any(tensor.is_meta for tensor in tensors_in(args))
        is_large = trial.numel() > _SMALL
        self.spent = self.spent or (is_large and not from_meta and trial.numel() > self.left)
        if self.spent and (from_meta or is_large):
            self.largest_bytes = max(self.largest_bytes, trial.nbytes)
            if trial.layout == torch.strided:
                self.stand_ins.add(trial.untyped_storage())
            return trial
        result = func(*args, **kwargs)
        return self._charge(result, trial.numel()) if is_large and not from_meta else result

    def _charge(self, result: Any, numbers: int | None = None) -> Any:
        numbers = result.numel() if numbers is None else numbers
        self.left -= numbers
        if type(result) is Tensor and result.layout == torch.strided:  # Initialisers make many temporaries.
            weakref.finalize(result.untyped_storage(), self._refund, numbers)
        return result

    def _refund(self, numbers: int) -> None:
        self.left += numbers


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the operation gives on the meta device, or None if it cannot run there."""
    takes_device = any(argument.name == "device" and argument.kwarg_only for argument in schema_of(func).arguments)
    if not (takes_device or tensors_in(args)):
        return None
    try:
        args = map_tensors(lambda tensor: tensor.to("meta"), args)
        return func(*args, **(kwargs | {"device": torch.device("meta")} if takes_device else kwargs))
    except Exception:
        return None


def build_to_fit(build: Callable[[], Module], path: str | os.PathLike[str], strict: bool | None = None) -> Module:
    """Return ``build()``, or raise UserError where its sizes are far from those of the weights in ``path``.

    Small differences are left to the loading of the weights.

    Args:
        build: Makes the module. It may be called a second time.
        path: The checkpoint that the module is for.
        strict: Whether the weights must cover the module. By default the module's ``strict_loading`` says.
    """
    path = location(path)
    checkpoint = read_checkpoint(path, check_tensors=False)
    stored = [value for value in checkpoint["state_dict"].values() if isinstance(value, Tensor | InFolder)]
    # A file can claim any shape for one stored number, but holds no more numbers than bytes.
    numbers = sum(value.shape.numel() for value in stored)
    budget = _Budget(2 * min(numbers, numbers if path.is_dir() else path.stat().st_size) + SPARE_NUMBERS)
    most_parameters = 2 * len(stored) + SPARE_PARAMETERS
    restore_random_state = remember_random_state()
    with nothing_twice(), _refusing_sizes(path):
        module = None
        try:
            with _at_most_parameters(most_parameters), budget:
                module = build()
        except Exception as error:
            if _is_about_size(error) or (isinstance(error, UserError) and not budget.spent):
                raise
            # The constructor may need real numbers, so the trial tells no more than the sizes so far.
        if module is not None and is_overridden("configure_model", module):
            # The Trainer will make more layers in that hook, so this module serves for a trial of it.
            budget.spent = True
            with suppress(Exception), _at_most_parameters(most_parameters), budget:
                module.configure_model()
        if module is not None and not budget.spent:
            return module
        if module is not None:
            _check_fit(module, checkpoint, budget, module.strict_loading if strict is None else strict, path)
        _check_memory(budget.largest_bytes, path)
        del module, checkpoint
        restore_random_state()
        return _build_again(build, budget, path)


def _build_again(build: Callable[[], Module], budget: _Budget, path: Path) -> Module:
    """The trial's tensors hold no numbers, so none may come back from a cache, as a backbone that is loaded once."""
    if budget.stand_ins:
        gc.collect()
    if budget.stand_ins:
        cache_type = type(functools.cache(int))
        for cached in (one for one in gc.get_objects() if type(one) is cache_type):
            if _holds_stand_in(gc.get_referents(cached), budget):
                cached.cache_clear()
    module = build()
    if _holds_stand_in(module, budget):
        raise UserError(
            f"The model is much larger than the weights in {path}, so it was first built without memory, to check its "
            "sizes. Its constructor has kept tensors from that trial. Make them anew in each call, or keep them with "
            "functools.cache."
        )
    return module


def _holds_stand_in(value: Any, budget: _Budget, depth: int = 4) -> bool:
    if isinstance(value, Tensor):
        return value.is_meta and not nn.parameter.is_lazy(value) and value.untyped_storage() in budget.stand_ins
    if isinstance(value, nn.Module):
        return any(_holds_stand_in(tensor, budget) for tensor in (*value.parameters(), *value.buffers()))
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return depth > 0 and any(_holds_stand_in(item, budget, depth - 1) for item in list(items))


def _check_fit(module: LightningModule, checkpoint: dict[str, Any], budget: _Budget, strict: bool, path: Path) -> None:
    # One zero stands for each stored tensor, so that nothing is read.
    checkpoint["state_dict"] = map_instances(
        (Tensor, InFolder), lambda t: torch.zeros((), dtype=t.dtype).expand(t.shape), checkpoint["state_dict"]
    )
    try:
        with budget:
            module.on_load_checkpoint(checkpoint)  # It may drop, resize or fill in weights, as may load_state_dict.
    except Exception:
        strict = False  # It may need a Trainer or real numbers, so what it would have filled in is unknown.
    stored = checkpoint["state_dict"]
    try:
        with budget:
            module.load_state_dict(stored, strict=strict)
    except Exception:
        own = {
            name: tensor
            for name, tensor in module.state_dict().items()
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        }
        misfits = {
            name: tensor
            for name, tensor in own.items()
            if (getattr(stored[name], "shape", None) != tensor.shape if name in stored else strict)
        }
        # In setup, a module may yet replace a small layer, or rename all of them, as torch.compile does.
        too_large = sum(tensor.numel() for tensor in own.values()) > budget.whole
        if too_large and sum(tensor.numel() for tensor in misfits.values()) > SPARE_NUMBERS:
            name = max(misfits, key=lambda name: misfits[name].numel())
            found = f"has the shape {tuple(stored[name].shape)}" if hasattr(stored.get(name), "shape") else "is missing"
            raise _misfit(
                path, f"{name} would have the shape {tuple(misfits[name].shape)}, and {found} there"
            ) from None
    tensors = (*module.parameters(), *module.buffers())
    _check_memory(sum(tensor.nbytes for tensor in tensors if tensor.is_meta) if _builds_at_once(module) else 0, path)


def _builds_at_once(module: LightningModule) -> bool:
    """Whether one process has to hold all of the module. Layers from ``configure_model`` may be made in shards."""
    return not is_overridden("configure_model", module)


def _check_memory(needed: int, path: Path) -> None:
    with suppress(AttributeError, ValueError):  # Windows has no sysconf.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            raise UserError(
                f"The model settings for {path} need {needed / 2**30:,.0f} GiB, and this machine has "
                f"{memory / 2**30:,.0f} GiB of memory. Check their sizes, which --print_config shows."
            )


@contextmanager
def _at_most_parameters(most: int) -> Iterator[None]:
    places: set[tuple[int, str]] = set()

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        places.add((id(module), name))
        if len(places) > most:
            raise _Endless(most)

    with register_module_parameter_registration_hook(count):
        yield


@contextmanager
def _refusing_sizes(path: Path) -> Iterator[None]:
    try:
        yield
    except _Endless as endless:
        raise _misfit(path, f"the model would have more than {endless.args[0]:,} parameter tensors") from None
    except Exception as error:
        if not _is_about_size(error):
            raise
        cause = str(error).partition("\n")[0] or "memory ran out"
        raise UserError(
            f"The model settings for {path} ask for sizes that cannot be allocated: {cause}. Check their sizes, which "
            "--print_config shows."
        ) from None


def _is_about_size(error: Exception) -> bool:
    return is_out_of_memory(error) or bool(_IMPOSSIBLE_SIZE.search(str(error)))


def _misfit(path: Path, cause: str) -> UserError:
    return UserError(
        f"The model settings do not fit the weights in {path}: {cause}. Give the settings that it was trained with, "
        "such as with --config and the run's config.yaml."
    )
