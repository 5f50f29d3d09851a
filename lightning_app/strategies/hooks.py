"""The hooks of the user's module and callbacks, by when Lightning calls them."""

from collections import Counter
from collections.abc import Iterable, Iterator

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_app.parallel.group import Group

HookOwner = LightningModule | Callback

_STAGES = ("train", "validation", "test")

WITHOUT_BATCH = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
"""They run within a batch, but do not see its samples."""

IN_BATCH = (*(f"on_{stage}_batch_{end}" for stage in _STAGES for end in ("start", "end")), *WITHOUT_BATCH)
"""They run once for each batch or optimizer step, and may log."""

BETWEEN_BATCHES = (
    *(f"on_{stage}_epoch_{end}" for stage in _STAGES for end in ("start", "end")),
    *(f"on_{stage}_start" for stage in _STAGES),
)
"""They run outside any batch, and may log."""

BEFORE_STEPS = (
    "on_train_batch_start",
    *(f"on_{stage}_{part}start" for stage in ("validation", "test", "predict") for part in ("", "epoch_", "batch_")),
)
"""A seed that one of them sets reaches the step. One for a whole epoch of training could not be resumed."""

MODE_SWITCHES = ("on_validation_model_eval", "on_test_model_eval", "on_predict_model_eval")
MODE_SWITCHES += ("on_validation_model_train", "on_test_model_train")  # type: ignore[assignment]
"""Through these Lightning calls ``eval()`` and ``train()``."""

OTHERS = (
    "on_fit_start",
    "on_sanity_check_start",
    "on_sanity_check_end",
    "on_before_batch_transfer",
    "on_after_batch_transfer",
    "optimizer_zero_grad",
    "optimizer_step",
    "backward",
    "on_save_checkpoint",
    "configure_gradient_clipping",
    *(f"{stage}_dataloader" for stage in ("train", "val", "test", "predict")),
    *(f"on_{stage}_end" for stage in _STAGES),
    *(f"on_predict_{part}{end}" for part in ("", "epoch_", "batch_") for end in ("start", "end")),
)


def owners_on_all_ranks(trainer: Trainer, world: Group) -> list[HookOwner]:
    """The module, and the callbacks that every rank has. Only their hooks can wait for the other ranks."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    own = Counter(type(callback).__qualname__ for callback in callbacks)
    ranks = world.all_gather_checked("setting up", own)
    common = {name for name, count in own.items() if all(other[name] == count for other in ranks)}
    return [trainer.lightning_module, *(c for c in callbacks if type(c).__qualname__ in common)]


def defined_hooks(owners: Iterable[HookOwner], names: Iterable[str]) -> Iterator[tuple[HookOwner, str]]:
    """Each of the hooks ``names`` that one of ``owners`` implements."""
    names = list(names)
    for owner in owners:
        base = LightningModule if isinstance(owner, LightningModule) else Callback
        yield from ((owner, name) for name in names if hasattr(base, name) and is_overridden(name, owner, base))


def users_hooks(owners: Iterable[HookOwner], names: Iterable[str]) -> list[tuple[HookOwner, str]]:
    """The defined hooks that neither Lightning nor this package has written."""
    hooks = defined_hooks(owners, names)
    return [hook for hook in hooks if package_of_hook(*hook) not in ("lightning", "lightning_app")]


def has_users_hook(trainer: Trainer, names: Iterable[str]) -> bool:
    return bool(users_hooks([trainer.lightning_module, *trainer.callbacks], names))  # type: ignore[attr-defined]


def package_of_hook(owner: HookOwner, name: str) -> str:
    """The top-level package whose class implements the hook."""
    kind = next((kind for kind in type(owner).__mro__ if name in vars(kind)), type(owner))
    return kind.__module__.partition(".")[0]
