"""Every private name of Lightning's loops and connectors, and of torch's optimizers, that the strategies rely on."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

_COUNTS = ("ready", "started", "processed", "completed")


def take_over(trainer: Trainer, on_sigterm: Callable[[int, Any], None]) -> None:
    """Switch off, in this trainer only, what the strategies do in another way."""
    trainer._accelerator_connector.use_distributed_sampler = False
    # Lightning broadcasts inside its SIGTERM handler, and once more, blocking, before every step.
    trainer._signal_connector._sigterm_notifier_fn = on_sigterm  # type: ignore[method-assign, assignment]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    # Tensors made under inference_mode cannot be updated by later collectives or training steps.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False


def active_loaders(trainer: Trainer) -> list[Any]:
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else combined.flattened


def batches_begun(trainer: Trainer) -> int:
    """How many training batches of this epoch have been fetched."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the current training batch is followed by another before the optimizer steps."""
    return trainer.fit_loop._should_accumulate()


def set_device(module: LightningModule, device: torch.device) -> None:
    """Make ``module.device`` answer ``device`` without moving the weights."""
    for child in module.modules():
        if isinstance(child, LightningModule):
            child._device = device


def add_to_epoch_value(module: LightningModule, name: str, value: Tensor, batch_size: int) -> bool:
    """Add to a value that this step has logged before, for the epoch only. False if there is no such value.

    ``log`` would check all its arguments again, which takes a twentieth of a small model's step.
    """
    results, key = module.trainer._results, f"{module._current_fx_name}.{name}"
    if results is None or results.dataloader_idx is not None or key not in results or results[key].meta.on_step:
        return False
    results.update_metrics(key, value, batch_size)
    return True


def skip_graph_check(optimizer: Optimizer) -> None:
    """For a run on CPUs. A CUDA build of torch looks for the GPU driver in every step if it has found none."""
    for name in ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check"):
        if hasattr(optimizer, name):
            setattr(optimizer, name, lambda: None)


def forget_unstarted(loops: dict[str, Any]) -> None:
    """In a checkpoint from the start of an epoch or a batch, do not count that one, or Lightning would skip it."""
    for key in ("epoch_progress", "epoch_loop.batch_progress"):
        progress = loops["fit_loop"][key]
        if progress["current"]["ready"] > progress["current"]["started"]:
            for tracker in (progress["current"], progress["total"]):
                tracker["ready"] = tracker["started"]
            if "is_last_batch" in progress:
                progress["is_last_batch"] = False


def resume_loops(trainer: Trainer, loops: dict[str, Any]) -> None:
    """Put the fit loop just before the first batch that the checkpoint has not seen.

    Lightning's own restart depends on the hook that saved, and takes a run that ``max_steps`` ended in mid-epoch to
    have finished that epoch. Here every resume looks like the start of an epoch whose first batches are done.
    """
    forget_unstarted(loops)
    fit, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit.load_state_dict({**loops["fit_loop"], "state_dict": {}})
    batches: Any = inner.batch_progress
    done, total = batches.current.processed, batches.total.processed
    limit = trainer.limit_train_batches
    finished = batches.is_last_batch or not done or (isinstance(limit, int) and done >= limit)
    started = fit.epoch_progress.current.started  # type: ignore[attr-defined]
    epoch = max(0, started if finished and done else started - 1)
    done = 0 if finished else done
    if batches.current.completed < batches.current.processed:  # Saved in on_train_batch_end, before this is counted.
        inner._batches_that_stepped += 1

    def set_counts(tracker: Any, value: int) -> None:
        for name in _COUNTS:
            setattr(tracker, name, value)

    def reset_once() -> None:
        del inner.reset
        inner.reset()
        set_counts(batches.current, done)

    set_counts(fit.epoch_progress.current, epoch)
    set_counts(fit.epoch_progress.total, epoch)
    set_counts(batches.current, done)
    set_counts(batches.total, total)
    batches.is_last_batch = False
    for loop in (fit, inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization):
        loop.on_iteration_done()  # Clears the flags that say "restarting".
    inner.reset = reset_once  # type: ignore[method-assign]
