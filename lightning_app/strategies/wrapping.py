"""Running the user's hooks so that they see the whole model, and so that what they log is merged."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_app.console import SayOnce
from lightning_app.parallel.batches.fingerprints import fingerprint
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.execution import batch_norm
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.placement.placed_model import PlacedModel
from lightning_app.parallel.snapshot import Change
from lightning_app.parallel.step_snapshot import StepSnapshot
from lightning_app.parallel.trees import tensors_in
from lightning_app.strategies import hooks, internals
from lightning_app.strategies.division_results import accumulates
from lightning_app.strategies.exact_logging import Logs
from lightning_app.strategies.hooks import HookOwner, defined_hooks, package_of_hook


def wrap_hooks(
    trainer: Trainer,
    owners: list[HookOwner],
    placed: PlacedModel,
    logs: Logs,
    step: Callable[[], Step],
    patches: Patches,
    checks_division: bool,
    say_once: SayOnce,
) -> None:
    """The module's patches are ``placed``'s. Those of the Trainer and the callbacks go into ``patches``."""

    checked: set[tuple[int, str]] = set()

    def patches_of(owner: HookOwner) -> Patches:
        return placed.patches if owner is placed.module else patches

    def on_whole_model(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = placed.run_hook(hook, *args, **kwargs)
        if not logs.is_collecting:  # Otherwise the exchange of logged values serves as this barrier.
            placed.mesh.world.meet(f"past the hook {name}")
        return output

    def merged(owner: HookOwner, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        current, run = step() if name in hooks.IN_BATCH else None, partial(hook, *args, **kwargs)
        if current and not current.counts and name not in hooks.WITHOUT_BATCH:
            run = partial(_without_trace_of_samples, run, (args, kwargs), placed, owner)
        if current and not current.is_whole and placed.layout.sync_batch_norm and name not in hooks.WITHOUT_BATCH:
            run = partial(_with_whole_statistics, run, placed, current)
        if (
            current
            and not current.is_whole
            and name not in hooks.WITHOUT_BATCH
            and (owner_id := (id(owner), name)) not in checked
        ):
            checked.add(owner_id)
            if checks_division and placed.layout.replicas > 1:
                run = partial(_noting_own_state, run, (args, kwargs), name, owner, placed, say_once)
        return logs.collect(name, current, run)

    if placed.layout.splits_model:
        may_use_weights = [owner for owner in owners if not isinstance(owner, Checkpoint | EarlyStopping | ProgressBar)]
        for owner, name in defined_hooks(may_use_weights, hooks.IN_BATCH + hooks.BETWEEN_BATCHES + hooks.OTHERS):
            if package_of_hook(owner, name) != "lightning_app":
                patches_of(owner).wrap(owner, name, partial(on_whole_model, name))
    for owner, name in hooks.users_hooks(owners, hooks.BEFORE_STEPS):
        patches_of(owner).wrap(owner, name, partial(_noting_seeds, name, say_once))
    for owner in (placed.module, *trainer.callbacks):  # type: ignore[attr-defined]
        patches_of(owner).set(owner, "log", logs.log)
    internals.before_reading_metrics(trainer, patches, logs.flush)
    for owner, name in hooks.users_hooks(owners, hooks.IN_BATCH + hooks.BETWEEN_BATCHES):
        patches_of(owner).wrap(owner, name, partial(merged, owner, name))


def _noting_seeds(name: str, say_once: SayOnce, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before, output = torch.initial_seed(), hook(*args, **kwargs)
    if torch.initial_seed() != before:
        say_once(
            f"Notice: {name} seeds torch's generator, but the strategy seeds it again before each sample and step. "
            "For noise that repeats, draw from a torch.Generator of your own, or seed inside the step."
        )
    return output


def _with_whole_statistics(hook: Callable[[], Any], placed: PlacedModel, step: Step) -> Any:
    """For a batch hook that may call the model on its share."""
    layers = batch_norm.training_batch_norms(placed.module) if placed.layout.replicas > 1 else {}
    with Patches() as patches:
        batch_norm.synchronise(layers, placed.mesh.replicas, step.share.rows > 0, lambda layer: True, patches)
        return hook()


class _Uses(TorchFunctionMode):
    """Notes whether any operation, even a question about its length, has one of some tensors for an argument."""

    def __init__(self, nested: Any) -> None:
        super().__init__()
        self.watched, self.any = {id(tensor) for tensor in tensors_in(nested)}, False
        self._gathered: dict[int, Tensor] = {}  # Tensors of the whole batch, and those computed from them alone.

    def gathering(self, gather: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._note_gathered(gather(*args, **kwargs))

    def has_only_gathered(self, change: Change) -> bool:
        is_list = isinstance(change.target, list)
        return self._are_gathered(tensors_in(change.after[len(change.before) :] if is_list else change.after))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in((args, kwargs))
        self.any = self.any or any(id(tensor) in self.watched for tensor in tensors)
        result = func(*args, **kwargs or {})
        return self._note_gathered(result) if self._are_gathered(tensors) else result

    def _are_gathered(self, tensors: list[Tensor]) -> bool:
        return bool(tensors) and all(id(tensor) in self._gathered for tensor in tensors)

    def _note_gathered(self, result: Any) -> Any:
        self._gathered |= {id(tensor): tensor for tensor in tensors_in(result)}
        return result


def _without_trace_of_samples(hook: Callable[[], Any], arguments: Any, placed: PlacedModel, owner: HookOwner) -> Any:
    """For a batch hook whose samples count nowhere. One that does not look at them may be counting batches."""
    before, strategy = StepSnapshot(placed.module, owner), placed.module.trainer.strategy
    with Patches() as patches, _Uses(arguments) as uses:
        for name in ("all_gather", "gather_rows"):
            patches.wrap(strategy, name, uses.gathering)
        output = hook()
    if uses.any:
        before.undo_filler({change.place.path for change in before.changes() if uses.has_only_gathered(change)})
    return output


def _noting_own_state(
    hook: Callable[[], Any], arguments: Any, name: str, owner: HookOwner, placed: PlacedModel, say_once: SayOnce
) -> Any:
    """For a batch hook's first call. Say so if it looks at its samples, and keeps something else on each replica."""
    before = StepSnapshot(placed.module, owner)
    with _Uses(arguments) as uses:
        output = hook()
    changes = [c for c in before.changes() if uses.any and c.place.metric is None and accumulates(c)]
    with placed.as_placed():
        own = {change.place.path: fingerprint(change.after) for change in changes}
    replicas = placed.mesh.by_replica(placed.mesh.world.meet(f"past the first call of {name}", own))
    differing = [path for kept in replicas for path in kept if len({other.get(path) for other in replicas}) > 1]
    if differing:
        say_once(
            f"Notice: in {name}, {differing[0]} depends on how the batch is divided, and the hook sees only a part of "
            "it. Set whole_batch (--trainer.strategy.whole_batch true) to get the result of one process."
        )
    return output
