"""The settings that the command line keeps in a checkpoint, and lays beneath the arguments of a later command."""

import pkgutil
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.checkpoints import KEY
from lightning_app.checkpoints.settings import class_path, stored_in
from lightning_app.checkpoints.trust import check_spec
from lightning_app.cli.arguments import STRATEGIES
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.strategies.resuming import STOPPING_RULE

_LENGTH = ("max_epochs", "max_steps")
_RECIPE = (
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "reload_dataloaders_every_n_epochs",
    "overfit_batches",
    "min_epochs",
    "min_steps",
    "sync_batchnorm",
)


class StoreSettings(Callback):
    """Puts a job's settings into its checkpoints, so that a module need not save its hyperparameters.

    The layout is left out: it belongs to the machine, and a checkpoint loads under any other. Only the strategy's
    ``whole_batch`` is kept, because it decides what the step computes.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.settings = {key: _by_definition(config.get(key)) for key in ("name", "seed_everything", "model", "data")}
        self.settings["trainer"] = {key: config["trainer"][key] for key in ("precision", *_LENGTH, *_RECIPE)}
        strategy = config["trainer"]["strategy"]
        if isinstance(strategy, dict) and (strategy.get("init_args") or {}).get("whole_batch"):
            self.settings["whole_batch"] = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["settings"] = self.settings


def _by_definition(value: Any) -> Any:
    """``value`` with each class named by the module that defines it, where the check of a checkpoint looks."""
    if isinstance(value, list):
        return [_by_definition(item) for item in value]
    if not isinstance(value, dict):
        return value
    named = {key: _by_definition(item) for key, item in value.items()}
    if "class_path" in named:
        target = pkgutil.resolve_name(named["class_path"])
        if getattr(target, "__qualname__", "").isidentifier():
            named["class_path"] = class_path(target)
    return named


def defaults_from(checkpoint: dict[str, Any], path: Path, given: dict[str, Any], training: bool) -> dict[str, Any]:
    """The checked settings of ``checkpoint``, as a config.

    Args:
        checkpoint: What was read from ``path``.
        path: Names the checkpoint in errors.
        given: What the user has set, by dotted name.
        training: Whether the command goes on training.
    """
    stored = stored_in(checkpoint)
    defaults = _scalars(stored, ("name", "seed_everything"))
    if training and given.get("seed_everything", seed := defaults.get("seed_everything")) != seed and seed is not None:
        say(f"Notice: a resumed run keeps the order and noise of its own seed, {seed}, whatever seed_everything says.")
    named = {section: given.get(f"{section}.class_path") or given.get(section) for section in ("model", "data")}
    for section, chosen in named.items():
        if stored.get(section) is None:
            continue
        try:
            target = check_spec(stored[section], path)
        except UserError:
            if chosen:
                continue  # The user says what to build, so nothing of this section is needed.
            raise
        if not chosen or str(chosen).rpartition(".")[2] == target.__name__:
            defaults[section] = stored[section]
    if "model" not in defaults and not named["model"]:
        raise UserError(f"{path} does not say which model it holds. Name the job too, with --config or --model.")

    keys: tuple[str, ...] = ("precision",)
    # A user who states the job states its recipe too: a max_steps that is no longer given must not come back.
    if training and not named["model"]:
        keys += _RECIPE if any(f"trainer.{key}" in given for key in _LENGTH) else _RECIPE + _LENGTH
    trainer = _scalars(stored.get("trainer"), keys)
    if "max_epochs" in keys and not any(name.startswith("trainer.callbacks") for name in given):
        trainer |= _early_stopping(checkpoint)
    if stored.get("whole_batch") is True:  # The parser carries it over to another of our strategies.
        trainer["strategy"] = {"class_path": STRATEGIES["ddp"], "init_args": {"whole_batch": True}}
    return defaults | {"trainer": trainer}


def _early_stopping(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The callbacks that ended the run, if any did. A resume that changes nothing must not undo that."""
    progress = checkpoint.get(KEY, {}).get("progress")
    rules = progress.get("stopped_by") if isinstance(progress, dict) else None
    if not rules or not isinstance(rules, list):
        return {}
    path = "lightning.pytorch.callbacks.EarlyStopping"
    return {"callbacks": [{"class_path": path, "init_args": _scalars(rule, STOPPING_RULE)} for rule in rules]}


def _scalars(values: Any, keys: tuple[str, ...]) -> dict[str, Any]:
    found = values if isinstance(values, dict) else {}
    return {key: found[key] for key in keys if isinstance(found.get(key), bool | int | float | str)}
