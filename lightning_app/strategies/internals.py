"""Every private name of Lightning that the package relies on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_app.parallel.patches import Patches

HYPERPARAMETERS = "_hparams"
"""The attribute behind a module's ``hparams``."""
_COUNTS = ("ready", "started", "processed", "completed")


def take_over(trainer: Trainer, patches: Patches, on_sigterm: Callable[[int, Any], None]) -> None:
    """Switch off, in this trainer only, what the strategies do in another way."""
    patches.set(trainer._accelerator_connector, "use_distributed_sampler", False)
    # Lightning broadcasts inside its SIGTERM handler, and once more, blocking, before every step.
    patches.set(trainer._signal_connector, "_sigterm_notifier_fn", on_sigterm)
    patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
    # Tensors made under inference_mode cannot be updated by later collectives or training steps.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patches.set(loop, "inference_mode", False)


def wrap_epochs(trainer: Trainer, patches: Patches, begin: Callable[..., None], end: Callable[..., None]) -> None:
    """Hand ``begin`` and ``end`` the functions that start and finish a training epoch, with all their hooks."""
    patches.wrap(trainer.fit_loop, "on_advance_start", begin)
    patches.wrap(trainer.fit_loop, "on_advance_end", end)


def wrap_loading(trainer: Trainer, patches: Patches, build: Callable[..., None]) -> None:
    """Hand ``build`` the name of a stage, and the function that asks the user's code for its loaders if it is due."""
    for stage, loop in _loops(trainer).items():
        patches.wrap(loop, "setup_data", partial(build, stage))


def replace_loaders(trainer: Trainer, replace: Callable[[Any], Any]) -> None:
    for loop in _loops(trainer).values():
        if (combined := loop._combined_loader) is not None:
            combined.flattened = [replace(loader) for loader in combined.flattened]


def running_loaders(trainer: Trainer) -> list[Any]:
    """Those of the loop that is running."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else combined.flattened


def _loops(trainer: Trainer) -> dict[str, Any]:
    loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
    return loops | {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}


def data_source(trainer: Trainer) -> Any:
    """That of the running command. Its method ``dataloader`` asks the user's code for the loaders."""
    loop: Any = trainer.fit_loop if trainer.state.fn == TrainerFn.FITTING else trainer._active_loop
    return loop._data_source


def combined_like(loaders: Any, training: bool) -> CombinedLoader:
    """A new ``CombinedLoader``, which takes batches from ``loaders`` as the loop will."""
    if isinstance(loaders, CombinedLoader):
        return CombinedLoader(loaders.iterables, loaders._mode)
    return CombinedLoader(loaders, "max_size_cycle" if training else "sequential")


def transfer(module: LightningModule, batch: Any, device: torch.device, loader: int) -> Any:
    """Take a batch through the user's three transfer hooks."""
    return module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch, loader), device, loader)


def before_reading_metrics(trainer: Trainer, patches: Patches, action: Callable[[], None]) -> None:
    connector = trainer._logger_connector
    base = type(connector)

    def read(name: str, self: Any) -> Any:
        action()
        return getattr(base, name).fget(self)

    names = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
    connector.__class__ = type(base.__name__, (base,), {name: property(partial(read, name)) for name in names})
    patches.on_undo(partial(setattr, connector, "__class__", base))


def active_loaders(trainer: Trainer) -> list[Any]:
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else combined.flattened


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combined_training_loaders(trainer: Trainer) -> CombinedLoader:
    """A new ``CombinedLoader`` over the loaders that training uses."""
    return combined_like(trainer.fit_loop._combined_loader, training=True)


def replace_training_step(
    trainer: Trainer, patches: Patches, replacement: Callable[[Callable[[Any, int], Any]], Any]
) -> None:
    """Hand ``replacement`` a function of a batch and its index, which runs the step, backward pass and optimizer."""

    def instead(run: Callable[..., Any], *args: Any) -> Any:
        *others, arguments = args

        def step(batch: Any, index: int) -> Any:
            return run(
                *others, arguments | {"batch": batch} | ({"batch_idx": index} if "batch_idx" in arguments else {})
            )

        return replacement(step)

    for loop in (trainer.fit_loop.epoch_loop.automatic_optimization, trainer.fit_loop.epoch_loop.manual_optimization):
        patches.wrap(loop, "run", instead)


def epochs_of_loading(trainer: Trainer) -> dict[str, int]:
    """The epochs in which the training and validation loaders were last built."""
    fit = trainer.fit_loop
    epochs = {"train": fit._last_train_dl_reload_epoch, "val": fit.epoch_loop.val_loop._last_val_dl_reload_epoch}
    return {stage: int(epoch) for stage, epoch in epochs.items() if epoch >= 0}


@contextmanager
def pretend_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    progress: Any = trainer.fit_loop.epoch_progress.current
    real, progress.completed = progress.completed, epoch
    try:
        yield
    finally:
        progress.completed = real


def restart_training_data(trainer: Trainer) -> None:
    iter(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]


def is_between_steps(trainer: Trainer) -> bool:
    """Whether no validation is running, and no epoch is about to end."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    inner: Any = trainer.fit_loop.epoch_loop
    unstarted = inner.batch_progress.current.ready > inner.batch_progress.current.started
    in_epoch = epochs.started > epochs.processed and (unstarted or not inner._num_ready_batches_reached())
    return not trainer.evaluating and not trainer.sanity_checking and (in_epoch or epochs.started == epochs.completed)


def last_metrics(trainer: Trainer) -> dict[str, Any]:
    """``trainer.callback_metrics`` as it stands. The property would compute whatever is pending."""
    return trainer._logger_connector._callback_metrics


def epoch_values(trainer: Trainer) -> dict[str, tuple[Tensor, Tensor | None]]:
    """The running total and the number of samples of each value that training has logged for this epoch."""
    return {
        key: (result.value, getattr(result, "cumulated_batch_size", None))
        for key, result in trainer.fit_loop.epoch_loop._results.items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }


def add_epoch_values(trainer: Trainer, values: dict[str, Any]) -> dict[str, Any]:
    """Add ``epoch_values`` of an earlier run. Returns those whose names have not been logged yet."""
    results = trainer.fit_loop.epoch_loop._results
    for key in values.keys() & results.keys():
        result, (total, samples) = results[key], values[key]
        total = total.to(result.value.device)
        extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
        result.value = result.meta.reduce_fx(total, result.value) if extreme else total + result.value
        if result.meta.is_mean_reduction and samples is not None:
            result.cumulated_batch_size = result.cumulated_batch_size + samples.to(total.device)
    return {key: value for key, value in values.items() if key not in results}


def draws_graph(logger: Any) -> bool:
    return getattr(logger, "_log_graph", False) is True


def is_called_by_loop() -> bool:
    """For a loader's ``__iter__``: whether Lightning's loop is its caller, and not the user's code."""
    return sys._getframe(2).f_globals.get("__name__") == CombinedLoader.__module__


def is_called_by_lightning() -> bool:
    """For a method of the strategy: whether Lightning is its caller, and not the user's code."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("lightning.")


def end_of_epoch(trainer: Trainer) -> str:
    """How much of the current epoch's end has run: "nothing", the "hooks", or "all", with the plateau schedulers."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return "nothing" if epochs.started > epochs.processed else "hooks" if epochs.processed > epochs.completed else "all"


def step_plateau_schedulers(trainer: Trainer) -> None:
    """As at the end of the epoch before this one."""
    with pretend_epoch(trainer, trainer.current_epoch - 1):
        trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)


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


def forget_unstarted(loops: dict[str, Any]) -> None:
    """In a checkpoint from the start of an epoch or a batch, do not count that one, or Lightning would skip it."""
    for key in ("epoch_progress", "epoch_loop.batch_progress"):
        progress = loops["fit_loop"][key]
        if progress["current"]["ready"] > progress["current"]["started"]:
            for tracker in (progress["current"], progress["total"]):
                tracker["ready"] = tracker["started"]
            if "is_last_batch" in progress:
                progress["is_last_batch"] = False


def resume_loops(trainer: Trainer, loops: dict[str, Any], patches: Patches) -> None:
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

    for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
        _set_counts(tracker, epoch)
    _set_counts(batches.total, total)
    batches.is_last_batch = False
    for loop in (fit, inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization):
        loop.on_iteration_done()  # Clears the flags that say "restarting".
    set_batches_done(trainer, done, patches)


def set_batches_done(trainer: Trainer, done: int, patches: Patches) -> None:
    """Begin the next training epoch after its first ``done`` batches."""
    inner, pending = trainer.fit_loop.epoch_loop, [done]

    def reset(as_usual: Callable[[], None]) -> None:
        as_usual()
        if pending:
            _set_counts(inner.batch_progress.current, pending.pop())

    _set_counts(inner.batch_progress.current, done)
    patches.wrap(inner, "reset", reset)


def _set_counts(tracker: Any, value: int) -> None:
    for name in _COUNTS:
        setattr(tracker, name, value)
