"""What a run needs besides weights, optimizers and loop counters to go on as if it had never stopped."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor
from torchmetrics import Metric

from lightning_app.checkpoints.io import is_plain
from lightning_app.checkpoints.reading import KEY
from lightning_app.console import say
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.parallel.batch.loading import SharedLoader
from lightning_app.parallel.batch.stateful import LoaderState
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.metric_internals import merge_metric_state, set_update_count
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import map_tensors
from lightning_app.strategies import internals
from lightning_app.strategies.early_end import EarlyEnd, undo_early_end
from lightning_app.strategies.epoch_hooks import EpochStartHooks
from lightning_app.strategies.epoch_records import EpochRecords
from lightning_app.strategies.internals import LoopPosition

STOPPING_RULE = ("monitor", "mode", "patience", "min_delta", "stopping_threshold", "divergence_threshold")


class RunState:
    """Writes the checkpoint's entry ``progress``, and applies it as the resumed run reaches each part.

    A checkpoint without that entry, such as stock Lightning's, resumes from its loop counters alone.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, patches: Patches) -> None:
        self.trainer, self.mesh, self.patches = trainer, mesh, patches
        self.epoch_hooks, self.records = EpochStartHooks(trainer), EpochRecords(trainer)
        self.early_end: EarlyEnd | None = None
        self._stored: Mapping[str, Any] = {}
        self._resumed_at: LoopPosition | None = None
        """Until the resumed run begins to train."""
        self._former_attributes: Mapping[Any, Any] = {}
        self._stored_loaders: list[Any] = []
        self._loaders: list[LoaderState] = []
        self._batches_ended = internals.batches_processed(trainer)
        self._in_validation = False
        self._epoch_values: dict[str, Any] = {}
        self._loaded_in: dict[str, int] = {}
        self._rules = [_rule(stopper) for stopper in trainer.early_stopping_callbacks]  # As given, not as restored.

    # Saving

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """All ranks call it."""
        internals.forget_unstarted(checkpoint["loops"])
        if states := self._stored_loaders or [loader.current() for loader in self._loaders]:
            internals.loader_states(checkpoint["loops"])[:] = states
        progress = self._stored if self._resumed_at else self.early_end.progress if self.early_end else self._state()
        if self.early_end:
            self.early_end.add_to(checkpoint)
        checkpoint[KEY]["progress"] = dict(progress)

    def _state(self) -> dict[str, Any]:
        trainer = self.trainer
        stopped = [
            rule
            for rule, stopper in zip(self._rules, trainer.early_stopping_callbacks, strict=False)
            if trainer.should_stop and stopper.stopping_reason_message
        ]
        pending = ""
        if internals.batches_processed(trainer) > self._batches_ended:
            pending = "schedulers" if self._in_validation and internals.is_validation_over(trainer) else "validation"
        position = internals.loop_position(trainer, pending)
        own = _metric_states(trainer), self.records.state(self._in_validation) if position.batches else {}
        ranks, records = zip(*self.mesh.world.all_gather_checked("saving a checkpoint", own), strict=True)
        state = {
            "position": tuple(position),
            "records": list(records),
            "unstepped": 0 if position.is_last else position.batches % trainer.accumulate_grad_batches,
            "batch_sizes": _batch_sizes(trainer),
            "batches": trainer.num_training_batches,
            "loaded_in": internals.epochs_of_loading(trainer) | self._loaded_in,
            "callback_metrics": {name: v for name, v in internals.last_metrics(trainer).items() if is_plain(v)},
            "epoch_values": self._epoch_values | internals.epoch_values(trainer),
            "metrics": [own for rank, own in enumerate(ranks) if self.mesh.counts(rank)],
            "epoch_hooks": self.epoch_hooks.state(),
            "stopped_by": stopped,
            "epoch_end": internals.end_of_epoch(trainer),
        }
        return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)

    # Following the loop

    def end_batch(self, as_usual: Callable[..., None], *args: Any) -> None:
        as_usual(*args)
        self._batches_ended = internals.batches_processed(self.trainer)

    def validate(self, as_usual: Callable[[], Any]) -> Any:
        self._in_validation = True
        self.records.begin_validation()
        result = as_usual()
        self._in_validation = False
        return result

    def end_epoch(self, as_usual: Callable[[], None]) -> None:
        self._batches_ended = internals.batches_processed(self.trainer)
        if internals.is_cut_short(self.trainer):
            self.early_end = EarlyEnd(self.trainer, self._state(), self.epoch_hooks)
        with internals.logged_again(self.trainer, self._epoch_values), ExitStack() as stack:
            if self.early_end:  # Lightning blames the module for a validation that has not come yet.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*could not find the monitored key")
            self._epoch_values = {}
            as_usual()
        if self.early_end:
            self.early_end.finish()

    # Resuming

    def undo_early_end(self, checkpoint: dict[str, Any], source: str) -> None:
        self._former_attributes = undo_early_end(checkpoint, source)

    def load(self, loops: dict[str, Any], state: Mapping[str, Any], source: str) -> None:
        """Called as the checkpoint is read."""
        position = LoopPosition(*state["position"]) if "position" in state else None
        self._resumed_at = position = internals.resume_loops(self.trainer, loops, position, self.patches)
        self._batches_ended = internals.batches_processed(self.trainer) - bool(position.pending)
        self._stored, self._stored_loaders = state, internals.loader_states(loops)
        self._loaded_in = dict(state.get("loaded_in", {}))
        if any(rule in self._rules for rule in state.get("stopped_by", [])):
            self.trainer.should_stop = True
            say(f"Notice: early stopping ended the run in {source}. To train on, run the job without that callback.")
        elif state.get("stopped_by"):
            say(f"Notice: early stopping had ended the run in {source}. It goes on, since that rule is no longer set.")

    def build_loaders(self, stage: str, build: Callable[[], None]) -> None:
        """Build the loaders of a resumed run as in the epoch in which the stopped run last built them."""
        epoch = self._loaded_in.pop(stage, None)
        if epoch is not None and epoch < self.trainer.current_epoch:
            with internals.pretend_epoch(self.trainer, epoch):
                build()
            self._note_loaders(stage)
        build()
        self._note_loaders(stage)

    def _note_loaders(self, stage: str) -> None:
        if stage != "train":
            return
        loaders = internals.training_loaders(self.trainer)
        self._loaders = [loader.state for loader in loaders if isinstance(loader, SharedLoader) and loader.state]
        states, self._stored_loaders = self._stored_loaders, []
        if states and len(states) != len(self._loaders):
            raise UserError(
                f"The checkpoint holds the states of {len(states)} training loaders, but {len(self._loaders)} of this "
                f"run's have a load_state_dict. Resume with the same kinds of loaders. {AS_WEIGHTS}"
            )
        for loader, state in zip(self._loaders, states, strict=False):
            loader.stored = [state]

    def start_training(self, source: str) -> None:
        self.early_end = None
        if (position := self._resumed_at) is None:
            return
        trainer, stored, device = self.trainer, self._stored, self.trainer.lightning_module.device
        self._stored, self._resumed_at = {}, None
        if stored:
            self.epoch_hooks.resume(stored["epoch_hooks"], position.batches > 0, self._former_attributes)
            internals.last_metrics(trainer).update(map_tensors(lambda t: t.to(device), stored["callback_metrics"]))
            self._restore_metrics(stored["metrics"])
            if position.batches:
                self._epoch_values = dict(stored["epoch_values"])
                if records := stored.get("records"):
                    self.records.stored = records[trainer.global_rank % len(records)]
                if stored.get("unstepped"):
                    say(
                        f"Notice: {source} was saved between two optimizer steps, so the next step lacks the "
                        f"gradients of {stored['unstepped']} of its batches. LastCheckpoint's last.ckpt never is."
                    )
                if not position.is_last:
                    self._follow_batch_size(stored, source)
            elif stored["epoch_end"] == "hooks":
                internals.step_plateau_schedulers(trainer)
        if trainer.current_epoch == 0:  # Lightning begins later epochs' passes by itself.
            internals.restart_training_data(trainer)

    def add_earlier_values(self) -> None:
        """Add the batches before the stop to each epoch mean, once the resumed run has logged that name."""
        if self._epoch_values and self.trainer.training:
            self._epoch_values = internals.add_epoch_values(self.trainer, self._epoch_values)

    def _follow_batch_size(self, stored: Mapping[str, Any], source: str) -> None:
        old, new, done = stored["batch_sizes"], _batch_sizes(self.trainer), internals.batches_begun(self.trainer)
        if old != new and len(old) == len(new) == 1 and old[0] and new[0]:
            batches, repeated = divmod(done * old[0], new[0])
            internals.set_batches_done(self.trainer, batches, self.patches)
            again = f", so {repeated} samples are used twice" if repeated else ""
            say(
                f"Notice: the batch size was {old[0]} in {source} and is {new[0]} now. The epoch stopped after "
                f"{done * old[0]} samples and goes on after {batches * new[0]}{again}."
            )
        elif (old, stored["batches"]) != (new, self.trainer.num_training_batches):
            say(
                f"Notice: the training batches are not those of {source}, which stopped in the middle of an epoch. "
                f"That epoch goes on after batch {done} of the new ones, so it may repeat or skip samples."
            )

    def _restore_metrics(self, ranks: list[dict[str, Any]]) -> None:
        layers = dict(self.trainer.lightning_module.named_modules())
        restored = set()
        layout = self.mesh.layout
        for states in ranks if layout.whole_batch else ranks[self.mesh.replica :: layout.replicas]:
            for name, (updates, state) in states.items():
                metric = layers.get(name)
                if not isinstance(metric, Metric) or state.keys() != metric.metric_state.keys():
                    continue
                state = map_tensors(lambda tensor: tensor.to(metric.device, copy=True), state)  # noqa: B023
                if name in restored:  # The stopped run had more ranks.
                    merge_metric_state(metric, state)
                else:
                    for key, value in state.items():
                        setattr(metric, key, value)
                    set_update_count(metric, updates)
                restored.add(name)


def _rule(stopper: EarlyStopping) -> dict[str, Any]:
    """The arguments that decide when ``stopper`` ends a run."""
    values = {name: getattr(stopper, name) for name in STOPPING_RULE} | {"min_delta": abs(stopper.min_delta)}
    return {
        name: value if value is None or isinstance(value, str | int) else float(value) for name, value in values.items()
    }


def _batch_sizes(trainer: Trainer) -> list[int | None]:
    sizes = (
        getattr(getattr(loader, "batch_sampler", None), "batch_size", getattr(loader, "batch_size", None))
        for loader in internals.training_loaders(trainer)
    )
    return [size if isinstance(size, int) else None for size in sizes]


def _metric_states(trainer: Trainer) -> dict[str, tuple[int, dict[str, Tensor | list[Tensor]]]]:
    done, layers = internals.metrics_about_to_reset(trainer), trainer.lightning_module.named_modules()
    metrics = ((name, layer) for name, layer in layers if isinstance(layer, Metric) and id(layer) not in done)
    states = {name: (metric.update_count, metric.metric_state) for name, metric in metrics if metric.update_count}
    return map_tensors(torch.Tensor.cpu, {name: state for name, state in states.items() if is_plain(state)})
