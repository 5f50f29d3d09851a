"""What a run needs besides weights, optimizers and loop counters to go on as if it had never stopped."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import Tensor
from torchmetrics import Metric

from lightning_app.checkpoints.io import is_plain
from lightning_app.console import say
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.metric_internals import merge_metric_state, set_update_count
from lightning_app.parallel.patches import Patches
from lightning_app.parallel.trees import map_tensors
from lightning_app.strategies import internals
from lightning_app.strategies.epoch_hooks import EpochStartHooks
from lightning_app.strategies.hooks import has_users_hook

STOPPING_RULE = ("monitor", "mode", "patience", "min_delta", "stopping_threshold", "divergence_threshold")


class RunState:
    """Writes the checkpoint's entry ``progress``, and applies it as the resumed run reaches each part.

    A checkpoint without that entry, such as stock Lightning's, resumes from its loop counters alone.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, patches: Patches) -> None:
        self.trainer, self.mesh, self.patches = trainer, mesh, patches
        self.epoch_hooks = EpochStartHooks(trainer)
        self._stored: Mapping[str, Any] = {}
        self._resuming = False
        self._epoch_values: dict[str, Any] = {}
        self._loaded_in: dict[str, int] = {}
        self._rules = [_rule(stopper) for stopper in trainer.early_stopping_callbacks]  # As given, not as restored.

    def state(self) -> dict[str, Any]:
        """All ranks call it."""
        trainer = self.trainer
        stopped = [
            rule
            for rule, stopper in zip(self._rules, trainer.early_stopping_callbacks, strict=False)
            if trainer.should_stop and stopper.stopping_reason_message
        ]
        # During a validation or an epoch's end, metrics hold samples that they are about to forget.
        between_steps = internals.is_between_steps(trainer)
        metrics = _metric_states(trainer) if between_steps else {}
        ranks = self.mesh.world.meet("saving a checkpoint", metrics)
        state = {
            "batch_sizes": _batch_sizes(trainer),
            "batches": trainer.num_training_batches,
            "loaded_in": internals.epochs_of_loading(trainer) | self._loaded_in,
            "callback_metrics": {name: v for name, v in internals.last_metrics(trainer).items() if is_plain(v)},
            "epoch_values": self._epoch_values | internals.epoch_values(trainer),
            "metrics": [own for rank, own in enumerate(ranks) if self.mesh.counts(rank)],
            "epoch_hooks": self.epoch_hooks.state(between_steps),
            "stopped_by": stopped,
            "epoch_end": internals.end_of_epoch(trainer),
        }
        return map_tensors(lambda tensor: tensor.detach().cpu(), state)

    def load(self, state: Mapping[str, Any], source: str) -> None:
        """Called as the checkpoint is read, once the loop counters are set."""
        self._stored, self._resuming = state, True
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
        build()

    def start_training(self, source: str) -> None:
        if not self._resuming:
            return
        trainer, stored, device = self.trainer, self._stored, self.trainer.lightning_module.device
        self._stored, self._resuming = {}, False
        if stored:
            in_mid_epoch = internals.batches_begun(trainer) > 0
            self.epoch_hooks.resume(stored["epoch_hooks"], in_mid_epoch)
            internals.last_metrics(trainer).update(map_tensors(lambda t: t.to(device), stored["callback_metrics"]))
            self._restore_metrics(stored["metrics"])
            if in_mid_epoch:
                self._epoch_values = dict(stored["epoch_values"])
                self._follow_batch_size(stored, source)
            self._finish_epoch(stored["epoch_end"], in_mid_epoch, source)
        if trainer.current_epoch == 0:  # Lightning begins later epochs' passes by itself.
            internals.restart_training_data(trainer)

    def add_earlier_values(self) -> None:
        """Add the batches before the stop to each epoch mean, once the resumed run has logged that name."""
        if self._epoch_values and self.trainer.training:
            self._epoch_values = internals.add_epoch_values(self.trainer, self._epoch_values)

    def end_epoch(self) -> None:
        self._epoch_values = {}

    def _finish_epoch(self, done: str, in_mid_epoch: bool, source: str) -> None:
        """For checkpoints from other moments than ``LastCheckpoint`` chooses, and for runs that max_steps ended."""
        trainer: Any = self.trainer
        has_hooks = has_users_hook(trainer, ["on_train_epoch_end"])
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if in_mid_epoch and done != "nothing" and has_hooks:
            say(
                f"Notice: on_train_epoch_end ran when the run in {source} ended in the middle of an epoch, and runs "
                "again when that epoch is complete."
            )
        elif not in_mid_epoch and done == "hooks":
            internals.step_plateau_schedulers(trainer)
        elif not in_mid_epoch and done == "nothing" and trainer.current_epoch and (has_hooks or has_plateau):
            say(
                f"Notice: {source} was saved after an epoch's last batch but before its end, so that epoch's "
                "on_train_epoch_end and plateau schedulers do not run. LastCheckpoint's checkpoints resume exactly."
            )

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
    layers = trainer.lightning_module.named_modules()
    states = {name: (m.update_count, m.metric_state) for name, m in layers if isinstance(m, Metric) and m.update_count}
    return map_tensors(torch.Tensor.cpu, {name: state for name, state in states.items() if is_plain(state)})
