"""Every private name of Lightning that the package relies on."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_unflatten

from lightning_app.parallel.patches import Patches

HYPERPARAMETERS = "_hparams"
"""The attribute behind a module's ``hparams``."""
SET_BY_TRAINER = ("_accelerator", "_precision_plugin", "_checkpoint_io", "cluster_environment", "_parallel_devices")
SET_BY_TRAINER += ("_num_nodes", "_layer_sync", "_launcher")  # type: ignore[assignment]
"""The attributes of a strategy that a Trainer's constructor sets."""
_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")
_COUNTS = ("ready", "started", "processed", "completed")

Handler = Callable[[int, Any], None]


def patch_trainer(trainer: Trainer, patches: Patches, on_sigterm: Handler, on_requeue_signal: Handler) -> None:
    """Switch off, in this trainer only, what the strategies do in another way."""
    patches.set(trainer._accelerator_connector, "use_distributed_sampler", False)
    # Lightning broadcasts inside its SIGTERM handler, and once more, blocking, before every step.
    patches.set(trainer._signal_connector, "_sigterm_notifier_fn", on_sigterm)
    patches.set(trainer._signal_connector, "_slurm_sigusr_handler_fn", on_requeue_signal)
    patches.set(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)
    # Tensors made under inference_mode cannot be updated by later collectives or training steps.
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patches.set(loop, "inference_mode", False)


def connector_that_asks() -> Any:
    """For a property of a strategy: the part of a Trainer that is reading it to look for the user's settings."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code.co_name == "_check_config_and_set_final_flags" else None


def forget_logged(module: Any) -> None:
    """Each value that an earlier run of ``module`` has logged refers to that run's strategy."""
    if (trainer := getattr(module, "_trainer", None)) is not None:
        for loop in (*_loops(trainer).values(), trainer.fit_loop.epoch_loop):
            (vars(loop).get("_results") or {}).clear()


def wrap_epochs(trainer: Trainer, patches: Patches, begin: Callable[..., None], end: Callable[..., None]) -> None:
    """Hand ``begin`` and ``end`` the functions that start and finish a training epoch, with all their hooks."""
    patches.wrap(trainer.fit_loop, "on_advance_start", begin)
    patches.wrap(trainer.fit_loop, "on_advance_end", end)


def wrap_batch_end(trainer: Trainer, patches: Patches, end: Callable[..., None], validate: Callable[..., Any]) -> None:
    """Hand ``end`` the function that follows a training batch, and ``validate`` the validation that this may run."""
    patches.wrap(trainer.fit_loop.epoch_loop, "on_advance_end", end)
    patches.wrap(trainer.fit_loop.epoch_loop.val_loop, "run", validate)


def wrap_checkpoint_choice(trainer: Trainer, patches: Patches, choose: Callable[[Any], Any]) -> None:
    """Let ``choose`` change the checkpoint that a command starts from.

    Under SLURM, Lightning would take any ``hpc_ckpt_N.ckpt`` in the root folder, whichever job has written it.
    """
    connector = trainer._checkpoint_connector

    def parse(as_usual: Callable[..., Any], command: Any, given: Any, model_provided: bool, **others: Any) -> Any:
        path = as_usual(command, given, model_provided=model_provided, **others)
        if given is None and path is not None and path == connector._hpc_resume_path:
            path = None if model_provided else as_usual(command, "best", model_provided=False, **others)
        return choose(path)

    patches.wrap(connector, "_parse_ckpt_path", parse)


def wrap_save_last(callback: Any, patches: Patches, save: Callable[..., None]) -> None:
    """Hand ``save`` the method with which a ``ModelCheckpoint`` serves ``save_last``, the Trainer and the metrics."""
    patches.wrap(callback, "_save_last_checkpoint", save)


def wrap_loading(trainer: Trainer, patches: Patches, build: Callable[..., None]) -> None:
    """Hand ``build`` the name of a stage, and the function that asks the user's code for its loaders if it is due."""
    for stage, loop in _loops(trainer).items():
        patches.wrap(loop, "setup_data", partial(build, stage))


def replace_loaders(trainer: Trainer, replace: Callable[[Any], Any]) -> None:
    for loop in _loops(trainer).values():
        if (combined := loop._combined_loader) is not None:
            combined.flattened = [replace(loader) for loader in combined.flattened]


def show_loaders(trainer: Trainer, stage: str, replace: Callable[[Any], Any]) -> None:
    """Change what ``trainer.train_dataloader`` or a sibling gives, and not what the loop iterates over."""
    if (combined := _loops(trainer)[stage]._combined_loader) is not None:
        combined._iterables = tree_unflatten(list(map(replace, combined.flattened)), combined._spec)


def running_loaders(trainer: Trainer) -> list[Any]:
    """Those of the loop that is running."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else combined.flattened


def _loops(trainer: Trainer) -> dict[str, Any]:
    loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
    return loops | {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}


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


def training_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def combined_training_loaders(trainer: Trainer) -> CombinedLoader:
    """A new ``CombinedLoader`` over the loaders that training uses."""
    combined: Any = trainer.fit_loop._combined_loader
    return CombinedLoader(tree_unflatten(combined.flattened, combined._spec), combined._mode)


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


def fetches_ahead(trainer: Trainer) -> bool:
    return getattr(trainer.fit_loop._data_fetcher, "length", 0) is None


def is_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def is_epoch_done(trainer: Trainer) -> bool:
    """Whether no further batch of this epoch will run."""
    return trainer.fit_loop.epoch_loop.done


def is_cut_short(trainer: Trainer) -> bool:
    """Whether the run ends in the middle of this epoch."""
    return is_epoch_done(trainer) and not is_last_batch(trainer)


def has_no_more_steps(trainer: Trainer) -> bool:
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.should_stop or trainer.global_step == trainer.max_steps or (is_last_epoch and is_last_batch(trainer))


def is_run_done(trainer: Trainer) -> bool:
    return trainer.fit_loop.done


def validates_before_next_step(trainer: Trainer) -> bool:
    """Whether a validation will come while the next optimizer step's gradients are half summed."""
    inner, interval = trainer.fit_loop.epoch_loop, trainer.val_check_batch
    if not (isinstance(interval, int) and inner._should_check_val_epoch()):
        return False
    batches = inner.batch_progress
    until = interval - (batches.current if trainer.check_val_every_n_epoch else batches.total).ready % interval
    return until < min(trainer.accumulate_grad_batches, trainer.num_training_batches - batches.current.ready)


def is_validation_over(trainer: Trainer) -> bool:
    """For a hook in a validation: whether all its batches have run."""
    batches: Any = trainer.fit_loop.epoch_loop.val_loop.batch_progress
    return batches.is_last_batch and batches.current.completed == batches.current.ready


def metrics_about_to_reset(trainer: Trainer) -> set[int]:
    """The ids of the logged torchmetrics whose validation or epoch is ending."""
    results = trainer._results if trainer.evaluating or end_of_epoch(trainer) == "hooks" else None
    return {id(result.value) for result in (results or {}).values() if not result.is_tensor}


def last_metrics(trainer: Trainer) -> dict[str, Any]:
    """``trainer.callback_metrics`` as it stands. The property would compute whatever is pending."""
    return trainer._logger_connector._callback_metrics


def epoch_values(trainer: Trainer) -> dict[str, tuple[Any, ...]]:
    """For each value that training has logged for this epoch: its running total, its samples, and how it was logged."""
    values = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        if result.meta.on_epoch and not result.has_reset:
            options = {name: getattr(result.meta, name) for name in _LOG_OPTIONS}
            options["reduce_fx"] = result.meta.reduce_fx.__name__
            total = result.value if result.is_tensor else None
            values[key] = total, getattr(result, "cumulated_batch_size", None), options
    return values


def add_epoch_values(trainer: Trainer, values: dict[str, Any]) -> dict[str, Any]:
    """Add ``epoch_values`` of an earlier run. Returns those whose names have not been logged yet."""
    results = trainer.fit_loop.epoch_loop._results
    for key in values.keys() & results.keys():
        result, (total, samples, *_) = results[key], values[key]
        if total is None or not result.is_tensor:  # A torchmetric keeps its own state.
            continue
        total = total.to(result.value.device)
        extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
        result.value = result.meta.reduce_fx(total, result.value) if extreme else total + result.value
        if result.meta.is_mean_reduction and samples is not None:
            result.cumulated_batch_size = result.cumulated_batch_size + samples.to(total.device)
    return {key: value for key, value in values.items() if key not in results}


@contextmanager
def logged_again(trainer: Trainer, values: dict[str, Any]) -> Iterator[None]:
    """Around an epoch's end, for ``epoch_values`` of an earlier run whose names this run has not logged."""
    results, module = trainer.fit_loop.epoch_loop._results, trainer.lightning_module
    layers, before = dict(module.named_modules()), set(results)
    for total, samples, *options in values.values():
        value = total.to(module.device) if total is not None else layers.get(options[0]["metric_attribute"])
        if options and value is not None:  # Format 1 has no options.
            results.log(value=value, batch_size=1, sync_dist=True, **options[0])
            if samples is not None:
                results[next(reversed(results))].cumulated_batch_size = samples.to(module.device)
    added = results.keys() - before
    yield
    for key in added:  # The next epoch logs them with its own way to synchronise.
        del results[key]


def saved_arguments(owner: Any) -> set[str] | None:
    """The names of the arguments that ``save_hyperparameters`` has kept, or None if it was never called."""
    if not hasattr(owner, "_hparams_initial"):
        return None
    return {*(owner.hparams if isinstance(owner.hparams, Mapping) else ()), getattr(owner, "_hparams_name", None)}  # type: ignore[arg-type]


def all_hyperparameters(owner: Any) -> list[dict[str, Any]]:
    """Those that checkpoints get, and the copy that loggers get."""
    return [one for name in (HYPERPARAMETERS, "_hparams_initial") if isinstance(one := getattr(owner, name, 0), dict)]


def draws_graph(logger: Any) -> bool:
    return getattr(logger, "_log_graph", False) is True


def is_called_by_loop() -> bool:
    """For a loader's ``__iter__``: whether Lightning's loop is its caller, and not the user's code."""
    return sys._getframe(2).f_globals.get("__name__") == CombinedLoader.__module__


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


class LoopPosition(NamedTuple):
    """Where in the training loop a checkpoint was saved."""

    epoch: int
    batches: int
    """Those of the epoch that have run."""
    is_last: bool = False
    """Whether the epoch has no more batches, although it has not ended."""
    pending: str = ""
    """What the last batch still has to be followed by: its "validation" and "schedulers", or only the latter."""


def loop_position(trainer: Trainer, pending: str) -> LoopPosition:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    if end_of_epoch(trainer) != "nothing":
        return LoopPosition(epochs.processed, 0)
    is_last = batches.ready == batches.processed and is_last_batch(trainer)
    return LoopPosition(epochs.processed, batches.processed, is_last, pending)


def batches_processed(trainer: Trainer) -> int:
    """In all epochs together."""
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed  # type: ignore[attr-defined]


def loader_states(loops: dict[str, Any]) -> list[Any]:
    """The list in a checkpoint's ``loops`` in which Lightning keeps the states of its training loaders."""
    return loops["fit_loop"].setdefault("state_dict", {}).setdefault("combined_loader", [])


def resume_loops(
    trainer: Trainer, loops: dict[str, Any], position: LoopPosition | None, patches: Patches
) -> LoopPosition:
    """Put the fit loop just before the first thing that the checkpoint has not seen, and return that position.

    Lightning's own restart depends on the hook that saved, and takes a run that ``max_steps`` ended in mid-epoch to
    have finished that epoch. Here every resume looks like the start of an epoch whose first batches are done.
    """
    forget_unstarted(loops)
    fit, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit.load_state_dict({**loops["fit_loop"], "state_dict": {}})
    batches: Any = inner.batch_progress
    limit = trainer.limit_train_batches if isinstance(trainer.limit_train_batches, int) else math.inf
    if position is None:  # Stock Lightning's checkpoints, and those of format 1, have only the counters.
        done, started = batches.current.processed, fit.epoch_progress.current.started  # type: ignore[attr-defined]
        finished = done and (batches.is_last_batch or done >= limit)
        position = LoopPosition(started, 0) if finished else LoopPosition(max(0, started - 1), done)
        if batches.current.completed < done:  # Saved in on_train_batch_end, before this is counted.
            inner._batches_that_stepped += 1
    elif position.batches and position.batches >= limit:
        position = LoopPosition(position.epoch, position.batches, True, position.pending)

    for tracker in (fit.epoch_progress.current, fit.epoch_progress.total):
        _set_counts(tracker, position.epoch)
    _set_counts(batches.total, batches.total.processed)
    batches.is_last_batch = False
    for loop in (fit, inner, inner.val_loop, inner.automatic_optimization, inner.manual_optimization):
        loop.on_iteration_done()  # Clears the flags that say "restarting".
    set_batches_done(trainer, position.batches, patches)
    if position.is_last or position.pending:
        _finish_last_batch(trainer, position, patches)
    return position


def _finish_last_batch(trainer: Trainer, position: LoopPosition, patches: Patches) -> None:
    """Begin with what still had to follow the last batch, also if that batch has reached ``max_steps``."""
    fit, inner, is_due = trainer.fit_loop, trainer.fit_loop.epoch_loop, [True]

    def start(as_usual: Callable[[Any], None], fetcher: Any) -> None:
        as_usual(fetcher)
        if is_due and is_due.pop():
            inner.batch_progress.is_last_batch = position.is_last
            if position.pending:
                inner._skip_next_val = position.pending != "validation"
                inner.on_advance_end(fetcher)

    def done(loop: Any) -> bool:
        return base.done.fget(loop) if trainer.should_stop or not is_due else False

    base: Any = type(fit)
    patches.wrap(inner, "on_run_start", start)
    fit.__class__ = type(base.__name__, (base,), {"done": property(done)})
    patches.on_undo(partial(setattr, fit, "__class__", base))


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
