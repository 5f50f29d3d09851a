"""The settings that the command line keeps in a checkpoint, and lays beneath the arguments of a later command."""

import pkgutil
import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.checkpoints.hyperparameters import SECTIONS, LeftOut, still_needed, without_left_out
from lightning_app.checkpoints.reading import KEY
from lightning_app.checkpoints.settings import class_path, stored_in, with_hyperparameters
from lightning_app.cli.arguments import STRATEGIES
from lightning_app.config.trust import check_spec
from lightning_app.console import in_prose, say
from lightning_app.errors import UserError
from lightning_app.parallel.trees import children
from lightning_app.strategies import internals
from lightning_app.strategies.resuming import STOPPING_RULE

_LOCAL = re.compile(r"lightning_app\.|lightning\.pytorch\.(?!loggers\.(?!.*(TensorBoard|CSV)Logger))")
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

    def __init__(self, config: dict[str, Any], built: Iterable[Any] = ()) -> None:
        """``built`` are the job's modules and data modules, which may keep arguments out of checkpoints."""
        classes = {type(one): names for one in built if (names := internals.saved_arguments(one)) is not None}
        self._saved = {class_path(target): (target, names) for target, names in classes.items()}
        self.left_out: list[LeftOut] = []
        self.settings = {key: config.get(key) for key in ("name", "seed_everything")}
        for section in SECTIONS:
            self.settings[section] = self._storable(config.get(section), section, self.left_out)
        self.settings["trainer"] = {key: config["trainer"][key] for key in ("precision", *_LENGTH, *_RECIPE)}
        self.settings["left_out"] = {one.name: one.owner for one in self.left_out if not one.is_default}
        self.public_config: str | None = None
        """The config without the arguments that are left out, if any of them has a value."""
        secrets = sorted({one.name for one in self.left_out if not one.is_empty})
        trainer = _without_texts_of_services(config["trainer"], "trainer", secrets)
        if secrets:
            public = config | {section: self.settings[section] for section in SECTIONS if section in config}
            public["trainer"] = trainer
            self.public_config = f"# Left out: {', '.join(secrets)}\n{yaml.safe_dump(public, sort_keys=False)}"
        strategy = config["trainer"]["strategy"]
        if isinstance(strategy, dict) and (strategy.get("init_args") or {}).get("whole_batch") is False:
            self.settings["whole_batch"] = False

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["settings"] = self.settings

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The hyperparameters of a module hold the arguments of those that it was given, as the config has them."""
        for owner in (pl_module, trainer.datamodule) if self.left_out else ():  # type: ignore[attr-defined]
            for values in internals.all_hyperparameters(owner):
                for name, value in values.items():
                    found: list[LeftOut] = []
                    if (storable := self._storable(value, name, found)) is not None and found:
                        values[name] = storable

    def _storable(self, value: Any, name: str, found: list[LeftOut]) -> Any:
        return without_left_out(_by_definition(value), self._saved, name, found)


def _without_texts_of_services(value: Any, name: str, found: list[str], is_inside: bool = False) -> Any:
    """A logger or callback that may talk to a service may have been given a key. ``found`` gets the names."""
    if isinstance(value, list):
        return [_without_texts_of_services(item, name, found, is_inside) for item in value]
    if not isinstance(value, dict):
        found += [name] if is_inside and isinstance(value, str) and value else []
        return None if is_inside and isinstance(value, str) else value
    is_inside |= "class_path" in value and not _LOCAL.match(str(value["class_path"]))
    return {
        key: item if key == "class_path" else _without_texts_of_services(item, f"{name}.{key}", found, is_inside)
        for key, item in value.items()
    }


def classes_in(config: Any) -> Iterator[Any]:
    """What each ``class_path`` in a part of a config names."""
    contents = vars(config) if isinstance(config, Namespace) else children(config) or {}
    for key, value in contents.items():
        yield from [pkgutil.resolve_name(value)] if key == "class_path" else classes_in(value)


def _by_definition(value: Any) -> Any:
    """``value`` with each class named by the module that defines it, where the check of a checkpoint looks."""
    if type(value) is list:
        return [_by_definition(item) for item in value]
    if type(value) is not dict:
        return value
    named = {key: _by_definition(item) for key, item in value.items()}
    if "class_path" in named:
        target = pkgutil.resolve_name(named["class_path"])
        if getattr(target, "__qualname__", "").isidentifier():
            named["class_path"] = class_path(target)
    return named


def defaults_from(
    checkpoint: dict[str, Any], path: Path, given: dict[str, Any], training: bool, needs: Collection[str]
) -> dict[str, Any]:
    """The checked settings of ``checkpoint``, as a config.

    Args:
        checkpoint: What was read from ``path``.
        path: Names the checkpoint in errors.
        given: What the user has set, by dotted name.
        training: Whether the command goes on training.
        needs: The sections that the command cannot do without. Any other that lacks an argument is dropped.
    """
    stored = stored_in(checkpoint)
    defaults = _scalars(stored, ("name", "seed_everything"))
    if training and given.get("seed_everything", seed := defaults.get("seed_everything")) != seed and seed is not None:
        say(f"Notice: a resumed run keeps the order and noise of its own seed, {seed}, whatever seed_everything says.")
    named = {section: given.get(f"{section}.class_path") or given.get(section) for section in ("model", "data")}
    left_out = dict(stored["left_out"]) if isinstance(stored.get("left_out"), dict) else {}
    if "model" not in stored and named["model"]:
        with suppress(ValueError, ImportError, AttributeError):  # The parser reports a class that does not exist.
            stored["model"] = {"class_path": class_path(pkgutil.resolve_name(str(named["model"])))}
    for section, chosen in named.items():
        if stored.get(section) is None:
            continue
        try:
            target = check_spec(stored[section], path)
            if section == "model" and isinstance(target, type):
                stored[section], objects = with_hyperparameters(stored[section], target, checkpoint)
                left_out |= {f"model.{name}": target.__name__ for name in objects}
                check_spec(stored[section], path)
        except UserError:
            if chosen:
                continue  # The user says what to build, so nothing of this section is needed.
            raise
        if not chosen or str(chosen).rpartition(".")[2] == target.__name__:
            defaults[section] = stored[section]
    if "model" not in defaults and not named["model"]:
        raise UserError(f"{path} does not say which model it holds. Name the job too, with --config or --model.")
    needed = still_needed(left_out, given)
    if "data" not in needs and any(name.startswith("data.") for name in needed):
        defaults.pop("data", None)
    if needed := [f"--{name}" for name in needed if name.partition(".")[0] in needs]:
        raise UserError(
            f"{path} cannot give {in_prose(needed)}: a checkpoint holds no argument that is left out of "
            "save_hyperparameters, and no object in one is built. Give what the run was trained with, as options or "
            "with --config and the run's config.yaml."
        )

    keys: tuple[str, ...] = ("precision",)
    # A user who states the job states its recipe too: a max_steps that is no longer given must not come back.
    if training and not named["model"]:
        keys += _RECIPE if any(f"trainer.{key}" in given for key in _LENGTH) else _RECIPE + _LENGTH
    trainer = _scalars(stored.get("trainer"), keys)
    if "max_epochs" in keys and not any(name.startswith("trainer.callbacks") for name in given):
        trainer |= _early_stopping(checkpoint)
    if stored.get("whole_batch") is False:  # The parser carries it over to another of our strategies.
        trainer["strategy"] = {"class_path": STRATEGIES["ddp"], "init_args": {"whole_batch": False}}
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
