"""Taking a run's first batch during set-up, so that nothing which the run does later is changed by it."""

import copy
from contextlib import ExitStack
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_app.parallel.batches.loading import Delivery, is_indexed
from lightning_app.parallel.batches.step import Step
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.snapshot import Snapshot
from lightning_app.strategies import internals
from lightning_app.strategies.feeding import LARGEST_STATE, Feed


def first_batch(feed: Feed, patches: Patches) -> tuple[Step, Any, tuple[int, ...]]:
    """The first step, this replica's share of its batch on the device, and the step's other arguments.

    A loader that can start again is put back as it was, and the loop asks for it again: a hook may still change it.
    A stream may give each batch only once, so the loop gets that same loader, with its first batch put back.
    """
    trainer = feed.trainer
    module, source = trainer.lightning_module, internals.data_source(trainer)
    owners = Snapshot(module, trainer.datamodule, largest_array=LARGEST_STATE)  # type: ignore[attr-defined]
    loaders = source.dataloader()
    combined = internals.combined_like(loaders, trainer.training)
    is_sequence = not trainer.training and not isinstance(loaders, CombinedLoader)
    with ExitStack() as undo:
        firsts: list[list[Delivery]] = []
        for loader in combined.flattened:
            firsts.append([] if is_sequence and any(firsts) else _peek(loader, feed, undo))
        if feed.peeked:
            unused = [loaders]
            patches.wrap(source, "dataloader", lambda build: unused.pop() if unused else build())
        else:
            undo.callback(owners.restore)
        combined.flattened = firsts
        delivered, _, number = next(iter(combined))
        batch = feed.open(delivered)
        step = feed.make_step(number)
        undo.callback(Snapshot(module, trainer.datamodule, largest_array=LARGEST_STATE).restore)  # type: ignore[attr-defined]
        # The loop may get this batch too, and a transfer hook may change it in place.
        batch = feed.on_device(copy.deepcopy(batch) if feed.peeked else batch, number)
    method = getattr(module, step.method)
    arguments = (0,) if is_param_in_hook_signature(method, "batch_idx", min_args=2) else ()
    return step, batch, (*arguments, number) if len(firsts) > 1 and is_sequence else arguments


def _peek(loader: Any, feed: Feed, undo: ExitStack) -> list[Delivery]:
    state, shared = Snapshot(loader, getattr(loader, "dataset", None), largest_array=LARGEST_STATE), feed.share(loader)
    if not is_indexed(loader) and (sized_len(loader) is None or state.holds_stream):
        feed.peeked[id(getattr(loader, "dataset", loader))] = shared
    else:
        undo.callback(state.restore)
        undo.callback(shared.end_workers)
    return shared.peek()
