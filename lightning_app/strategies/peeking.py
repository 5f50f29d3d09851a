"""Taking a run's first batch during set-up, so that nothing which the run does later is changed by it."""

import copy
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_app.parallel.batches.loading import Delivery, SharedLoader, is_indexed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.strategies import internals
from lightning_app.strategies.feeding import LARGEST_STATE, Feed, state_of
from lightning_app.strategies.hooks import has_users_hook


class TooEarly(Exception):
    """The first batch cannot be taken yet without changing the run."""


def first_batch(feed: Feed, patches: Patches) -> tuple[Step, Any, tuple[int, ...]]:
    """The first step, this replica's share of its batch on the device, and the step's other arguments.

    Loaders whose state can be put back are dropped again, and the loop asks for new ones, which a hook may still
    change. A stream may give each batch only once. So the loop gets those same loaders with their first batches put
    back, which is right only if none of the user's hooks runs in between.
    """
    trainer = feed.trainer
    module, source = trainer.lightning_module, internals.data_source(trainer)
    owners = Snapshot(module, trainer.datamodule, largest_array=LARGEST_STATE)  # type: ignore[attr-defined]
    may_keep = _goes_straight_to_first_batch(trainer)
    if owners.holds_stream and not may_keep:
        raise TooEarly
    with ExitStack() as undo:
        undo.callback(owners.restore)
        loaders = source.dataloader()
        combined = internals.combined_like(loaders, trainer.training)
        states = [state_of(loader) for loader in combined.flattened]
        is_repeatable = all(is_indexed(loader) or type(loader) in (list, tuple) for loader in combined.flattened)
        keeps = owners.holds_stream or not is_repeatable or any(part.holds_stream for state in states for part in state)
        if keeps and not may_keep:
            raise TooEarly
        if keeps:
            undo.pop_all()
            unused = [loaders]
            patches.wrap(source, "dataloader", lambda build: unused.pop() if unused else build())
        is_sequence = not trainer.training and not isinstance(loaders, CombinedLoader)
        firsts: list[list[Delivery]] = []
        siblings: list[SharedLoader] = []
        for loader, state in zip(combined.flattened, states, strict=True):
            siblings.append(shared := feed.share(loader, siblings.copy))
            if keeps:
                feed.peeked.setdefault(id(loader), shared)
            else:
                for action in (shared.end_workers, *(part.restore for part in state)):
                    undo.callback(action)
            firsts.append([] if is_sequence and any(firsts) else shared.peek())
        combined.flattened = firsts
        delivered, _, number = next(iter(combined))
        batch = feed.open(delivered)
        step = feed.make_step(number)
        undo.callback(Snapshot(module, trainer.datamodule, largest_array=LARGEST_STATE).restore)  # type: ignore[attr-defined]
        # The loop may get this batch too, and a transfer hook may change it in place.
        batch = feed.on_device(copy.deepcopy(batch) if keeps else batch, number)
    method = getattr(module, step.method)
    arguments = (0,) if is_param_in_hook_signature(method, "batch_idx", min_args=2) else ()
    return step, batch, (*arguments, number) if len(firsts) > 1 and is_sequence else arguments


def _goes_straight_to_first_batch(trainer: Trainer) -> bool:
    """Lightning builds its loaders anew to predict or to overfit, and a resumed run those of an earlier epoch."""
    starts = [f"on_{stage}_start" for stage in ("fit", "sanity_check", "train", "validation", "test")]
    starts += [f"on_{stage}_epoch_start" for stage in ("train", "validation", "test")]
    has_hooks = has_users_hook(trainer, starts)
    is_resumed = trainer.training and trainer.global_step > 0
    return not (has_hooks or trainer.predicting or trainer.overfit_batches or is_resumed)  # type: ignore[attr-defined]
