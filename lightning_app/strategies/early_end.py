"""The end of an epoch that ``max_steps`` or ``max_time`` has cut short.

Lightning runs ``on_train_epoch_end`` then, and a resumed run does so again once the epoch is complete. So a checkpoint
from after that early end also holds what those hooks have changed, as it was before them.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from lightning_app.checkpoints.io import plain_checkpoint
from lightning_app.checkpoints.reading import BEFORE_EARLY_END
from lightning_app.errors import AS_WEIGHTS, UserError
from lightning_app.strategies.epoch_hooks import EpochStartHooks
from lightning_app.strategies.hooks import defined_hooks, package_of_hook


class EarlyEnd:
    """All ranks make it just before the hooks run.

    Args:
        trainer: Its strategy is one of this package's.
        progress: The checkpoint's entry of that name at this moment.
        attributes: Finds the numbers and strings that hooks set.
    """

    def __init__(self, trainer: Trainer, progress: dict[str, Any], attributes: EpochStartHooks) -> None:
        self.progress, self._entries = progress, dict[str, Any]()
        self._changes: Callable[[], dict[str, Any]] = dict
        callbacks = [c for c in trainer.callbacks if not isinstance(c, Checkpoint | ProgressBar)]  # type: ignore[attr-defined]
        hooks = defined_hooks([trainer.lightning_module, *callbacks], ["on_train_epoch_end"])
        owners = [owner for owner, name in hooks if package_of_hook(owner, name) != "lightning_app"]
        strategy: Any = trainer.strategy
        if not any(strategy.world.all_gather_checked("ending an epoch early", bool(owners))):
            return
        groups = [
            [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ]
        entries = {
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "optimizer_states": [{"param_groups": one} for one in groups],
            "callbacks": {owner.state_key: owner.state_dict() for owner in owners if isinstance(owner, Callback)},
            "buffers": strategy.gather_named(strategy.saved_buffers()),
        }
        self._entries = copy.deepcopy(plain_checkpoint(entries))
        weights, former_values = strategy.fingerprint(buffers=False), attributes.remember()
        self._changes = lambda: {
            "attributes": former_values(),
            "has_other_weights": strategy.has_changed(weights, buffers=False),
        }

    def finish(self) -> None:
        """All ranks call it when the hooks have run. Later changes are not theirs."""
        self._entries |= self._changes()
        self._changes = dict

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """All ranks call it."""
        if self._entries:
            checkpoint[BEFORE_EARLY_END] = self._entries | self._changes()


def undo_early_end(checkpoint: dict[str, Any], source: str) -> Mapping[Any, Any]:
    """Give ``checkpoint`` the entries from before an early end, if it had one. Returns the attributes to restore."""
    if (before := checkpoint.pop(BEFORE_EARLY_END, None)) is None:
        return {}
    if before["has_other_weights"]:
        raise UserError(
            f"The run in {source} stopped in the middle of an epoch, and on_train_epoch_end then changed its weights, "
            "so it cannot go on as if it had never stopped. Resume from LastCheckpoint's last.ckpt, or from a "
            f"checkpoint of ModelCheckpoint(every_n_train_steps=N). {AS_WEIGHTS}"
        )
    checkpoint["lr_schedulers"] = before["lr_schedulers"]
    for stored, earlier in zip(checkpoint["optimizer_states"], before["optimizer_states"], strict=False):
        for group, settings in zip(stored.get("param_groups", ()), earlier["param_groups"], strict=False):
            group.update(settings)
    checkpoint["callbacks"] |= {key: state for key, state in before["callbacks"].items() if state}
    weights = checkpoint["state_dict"]
    weights.update({name: buffer for name, buffer in before["buffers"].items() if name in weights})
    return before["attributes"]
