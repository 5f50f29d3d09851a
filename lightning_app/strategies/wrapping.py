"""Running the user's hooks so that they see the whole model, and so that all ranks have what they log."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ProgressBar

from lightning_app.parallel.batch import batch_norm
from lightning_app.parallel.metric_snapshot import MetricSnapshot
from lightning_app.parallel.patches import Patches
from lightning_app.strategies import hooks
from lightning_app.strategies.hooks import HookOwner, defined_hooks, package_of_hook
from lightning_app.strategies.steps import StepRunner


def wrap_hooks(steps: StepRunner, owners: list[HookOwner], patches: Patches) -> None:
    """The module's patches are the placed model's. Those of the Trainer and the callbacks go into ``patches``."""
    placed, logs = steps.placed, steps.logs

    def patches_of(owner: HookOwner) -> Patches:
        return placed.patches if owner is placed.module else patches

    def on_whole_model(name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = placed.run_hook(hook, *args, **kwargs)
        if not logs.is_collecting:  # Otherwise the exchange of logged values serves as this barrier.
            placed.mesh.world.all_gather_checked(f"past the hook {name}")
        return output

    def noting_seeds(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, output = torch.initial_seed(), hook(*args, **kwargs)
        if torch.initial_seed() != before:
            steps.keep_users_seed()
        return output

    def collecting(owner: HookOwner, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = steps.feed.step if name in hooks.IN_BATCH else None
        with Patches() as of_hook:
            if step and not step.counts and name not in hooks.WITHOUT_BATCH:
                repeated = MetricSnapshot(placed.module, owner)
                of_hook.on_undo(lambda: repeated.drop_samples(repeated.updates()))
            if step and not step.is_whole and placed.layout.sync_batch_norm and name not in hooks.WITHOUT_BATCH:
                batch_norm.synchronise(placed.module, placed.mesh.replicas, lambda layer: True, of_hook)
            return logs.collect(name, step, partial(hook, *args, **kwargs))

    if placed.layout.splits_model:
        may_use_weights = [owner for owner in owners if not isinstance(owner, Checkpoint | EarlyStopping | ProgressBar)]
        for owner, name in defined_hooks(may_use_weights, hooks.IN_BATCH + hooks.BETWEEN_BATCHES + hooks.OTHERS):
            if package_of_hook(owner, name) != "lightning_app":
                patches_of(owner).wrap(owner, name, partial(on_whole_model, name))
        if any(type(layer).train is not torch.nn.Module.train for layer in placed.module.modules()):
            for name in hooks.MODE_SWITCHES:  # A layer may write its weights there, as to merge an adapter.
                placed.patches.wrap(placed.module, name, partial(on_whole_model, name))
    for owner, name in hooks.users_hooks(owners, hooks.BEFORE_STEPS):
        patches_of(owner).wrap(owner, name, noting_seeds)
    for owner in (placed.module, *steps.trainer.callbacks):  # type: ignore[attr-defined]
        patches_of(owner).set(owner, "log", logs.log)
    for owner, name in hooks.users_hooks(owners, hooks.IN_BATCH + hooks.BETWEEN_BATCHES):
        patches_of(owner).wrap(owner, name, partial(collecting, owner, name))
