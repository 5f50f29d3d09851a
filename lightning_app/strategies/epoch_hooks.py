"""``on_train_epoch_start`` runs once for each epoch, also if the run resumes in the middle of one.

What such a hook does to weights and optimizers is in the checkpoint, so running it again would do that twice. But it
may also set attributes, such as the weight of a loss term, which stock Lightning loses for the rest of that epoch.
Those are found by comparing attributes before and after the hook, and are stored.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from lightning_app.console import say
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.torch_internals import unsaved_buffers, write_count
from lightning_app.strategies import internals
from lightning_app.strategies.hooks import defined_hooks, package_of_hook

HOOK = "on_train_epoch_start"
_DEPTH, _MOST_ITEMS = 4, 64  # How far to look from the module, a callback or a loader, and into how long a container.
_MOST_VALUES = 10_000
OPAQUE = (Tensor, nn.Module, Trainer, Callback, Optimizer, LRScheduler, type, ModuleType, FunctionType, MethodType)
_SCALARS = (type(None), bool, int, float, str)
_TRAINABLE = ("requires_grad",)

Path = tuple[Any, ...]


class EpochStartHooks:
    """Watches the hooks of the module and the callbacks, and skips them when their epoch is resumed."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._values: dict[Path, Any] = {}
        """The attributes that a hook has ever set, with their values."""
        self._done: list[str] = []
        """The hooks that have run in this epoch, and set nothing that cannot be stored."""
        self._resumed = False
        self._loaded_by_user: set[Path] = set()

    def watch(self, of_module: Patches, of_callbacks: Patches) -> None:
        callbacks = [c for c in self.trainer.callbacks if not isinstance(c, ProgressBar)]  # type: ignore[attr-defined]
        for owner, name in defined_hooks([self.trainer.lightning_module, *callbacks], [HOOK]):
            if (package := package_of_hook(owner, name)) != "lightning_app":
                label = owner.state_key if isinstance(owner, Callback) else type(owner).__name__
                patches = of_callbacks if isinstance(owner, Callback) else of_module
                patches.wrap(owner, name, partial(self._run, label, package != "lightning"))

    def state(self) -> dict[str, Any]:
        if not (self.trainer.evaluating or self.trainer.sanity_checking):  # Layers are in evaluation mode then.
            self._refresh()
        return {"values": dict(self._values), "done": list(self._done)}

    def note_loaded_attributes(self) -> Callable[[], None]:
        """Call this before a checkpoint is loaded, and its result after. What the user's code loads takes priority."""
        before = self._attributes()
        return lambda: self._loaded_by_user.update(_changes(before, self._attributes()))

    def remember(self) -> Callable[[], dict[Path, Any]]:
        """Returns a function that gives the former values of the numbers and strings that have changed since now."""
        before = self._attributes()
        return lambda: {
            path: before[path]
            for path in _changes(before, self._attributes())
            if type(before.get(path, ())) in _SCALARS
        }

    def resume(self, state: Mapping[str, Any], in_mid_epoch: bool, former: Mapping[Path, Any]) -> None:
        """``former`` is from ``remember``."""
        self._values, self._resumed = dict(state["values"]), in_mid_epoch
        self._done = list(state["done"]) if in_mid_epoch else []
        values = {path: value for path, value in self._values.items() if path not in self._loaded_by_user} | {**former}
        holders = dict(self._holders()) if values else {}
        parameters = dict(self.trainer.lightning_module.named_parameters())
        for path, value in values.items():
            if path[:-1] == _TRAINABLE and path[-1] in parameters:
                parameters[path[-1]].requires_grad_(value)
            elif path[:-1] in holders:
                with suppress(IndexError):
                    holders[path[:-1]][path[-1]] = copy.deepcopy(value)

    @contextmanager
    def epoch_start(self) -> Iterator[None]:
        """The block in which Lightning calls the hooks."""
        if not self._resumed:
            self._done = []
        yield
        self._resumed = False
        self._refresh()

    def _refresh(self) -> None:
        """Other code may have changed since what a hook once set."""
        current = self._attributes() if self._values else {}
        self._values |= {path: current[path] for path in self._values if type(current.get(path, ())) in _SCALARS}

    def _run(self, label: str, is_users: bool, hook: Callable[..., None], *args: Any) -> None:
        if self._resumed and label in self._done:
            if is_users:
                say(
                    f"Notice: {label}.{HOOK} has run for this epoch and does not run again. The numbers and strings "
                    "that it set on the module, the callbacks and the data are restored; any other effect is not."
                )
            return
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        rates = [group.get("lr") for group in groups]
        before = self._attributes()
        hook(*args)
        changes = _changes(before, self._attributes())
        storable = {path: copy.deepcopy(value) for path, value in changes.items() if _count(value) <= _MOST_VALUES}
        self._values = {path: value for path, value in self._values.items() if path not in changes} | storable
        if len(storable) == len(changes):
            self._done.append(label)
        elif self._resumed:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
            if is_users:
                name = next(path[-1] for path in changes if path not in storable)
                say(
                    f"Notice: {label}.{HOOK} runs again for the resumed epoch, because a checkpoint cannot hold the "
                    f"attribute {name} that it sets. Whatever it does to weights or counters happens twice."
                )

    def _attributes(self) -> dict[Path, Any]:
        found = {(*path, key): _watched(value) for path, holder in self._holders() for key, value in _items(holder)}
        for name, layer in self.trainer.lightning_module.named_modules():
            found |= {("buffer", name, key): _watched(b) for key, b in unsaved_buffers(layer).items()}
        parameters = self.trainer.lightning_module.named_parameters()
        return found | {(*_TRAINABLE, name): parameter.requires_grad for name, parameter in parameters}

    def _holders(self) -> Iterator[tuple[Path, Any]]:
        """The dictionaries and lists in which a hook is likely to set something, each under a path."""
        trainer: Any = self.trainer
        layers = trainer.lightning_module.named_modules()
        roots: dict[Path, Any] = {("module", name): layer for name, layer in layers if not isinstance(layer, Metric)}
        roots |= {("callback", c.state_key): c for c in trainer.callbacks if not isinstance(c, ProgressBar)}
        roots |= {("data",): trainer.datamodule} if trainer.datamodule else {}
        for number, loader in enumerate(internals.training_loaders(trainer)):
            for name in ("dataset", "sampler", "batch_sampler", "collate_fn"):
                if hasattr(part := getattr(loader, name, None), "__dict__") and not isinstance(part, OPAQUE):
                    roots[("loader", number, name)] = part
        yield ("trainer",), vars(trainer)
        seen = {id(root) for root in roots.values()}
        for path, root in roots.items():
            yield from _walk(path, vars(root), seen, _DEPTH)


class _Contents(NamedTuple):
    """Enough of a tensor, an array or a long list to see that it was changed in place."""

    target: Any
    size: int
    sample: Any


def _watched(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Contents(value, 0, write_count(value))
    if type(value) is np.ndarray:
        return _Contents(value, value.size, value.flat[:_MOST_ITEMS].tobytes())
    if type(value) is list and len(value) > _MOST_ITEMS:
        return _Contents(value, len(value), [id(item) for item in value[:_MOST_ITEMS]])
    return value


def _walk(path: Path, holder: Any, seen: set[int], depth: int) -> Iterator[tuple[Path, Any]]:
    yield path, holder
    for key, value in _items(holder) if depth else ():
        internal = isinstance(key, str) and key.startswith("_") and key != internals.HYPERPARAMETERS
        if internal or isinstance(value, _SCALARS + OPAQUE) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list):
            if len(value) <= _MOST_ITEMS:
                yield from _walk((*path, key), value, seen, depth - 1)
        elif isinstance(getattr(value, "__dict__", None), dict):
            yield from _walk((*path, key), vars(value), seen, depth - 1)


def _items(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, list):
        return list(enumerate(holder))
    return [(key, value) for key, value in holder.items() if type(key) in (str, int) and key != "should_stop"]


def _changes(before: dict[Path, Any], after: dict[Path, Any]) -> dict[Path, Any]:
    """The attributes that were set. One that was replaced stands for all that is inside it."""
    changed = {
        path: value.target if isinstance(value, _Contents) else value
        for path, value in after.items()
        # What a hook appends to a list is a record, and no setting.
        if (_differ(before[path], value) if path in before else not isinstance(after.get(path[:-1]), list))
    }
    changed |= {path: after[path] for path in changed if path in before and _is_overwritten(before[path], after[path])}
    return {path: value for path, value in changed.items() if not any(path[:n] in changed for n in range(len(path)))}


def _is_overwritten(old: Any, new: Any) -> bool:
    return isinstance(old, _Contents) and isinstance(new, _Contents) and old.target is new.target


def _differ(old: Any, new: Any) -> bool:
    if _is_overwritten(old, new):
        return old.size == new.size and old.sample != new.sample
    return old is not new and not (type(old) is type(new) and type(new) in _SCALARS and old == new)


def _count(value: Any, depth: int = 8) -> float:
    """How many plain values ``value`` holds, or infinity if it holds anything else."""
    if type(value) in _SCALARS:
        return 1
    if type(value) not in (list, tuple, dict) or not depth or len(value) > _MOST_VALUES:
        return float("inf")
    return sum(_count(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value))
