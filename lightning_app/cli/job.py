"""The LightningCLI behind every command that takes a job's arguments."""

import os
import pkgutil
import re
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import yaml
from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import StrategyRegistry

from lightning_app.callbacks.last_checkpoint import LastCheckpoint
from lightning_app.callbacks.predictions import PredictionWriter
from lightning_app.callbacks.progress import Progress
from lightning_app.callbacks.rates import RateMonitor
from lightning_app.callbacks.run_files import RunFiles
from lightning_app.callbacks.run_logger import RunLogger
from lightning_app.checkpoints.io import SafeCheckpointIO
from lightning_app.checkpoints.reading import read_checkpoint, require_resumable
from lightning_app.checkpoints.restoring import restore_module
from lightning_app.checkpoints.sizes import size_limits
from lightning_app.cli import COMMANDS, config_versions, runs
from lightning_app.cli.arguments import STRATEGIES, given_options, without
from lightning_app.cli.devices import choose_devices
from lightning_app.cli.parsing import Parser
from lightning_app.cli.quiet import quieten
from lightning_app.cli.stored import StoreSettings, classes_in, defaults_from
from lightning_app.config.configuring import instantiate, limited_yaml
from lightning_app.config.limits import InvalidConfig, check_yaml
from lightning_app.console import SayOnce, say
from lightning_app.errors import UserError
from lightning_app.locations import is_remote, is_url, location
from lightning_app.parallel.sharding.spilling import spilling
from lightning_app.strategies import machines, requeuing
from lightning_app.tasks.base import Task

ROOT = "runs"
TRAINER_DEFAULTS = {
    "strategy": {"class_path": STRATEGIES["ddp"]},
    "default_root_dir": ROOT,
    "enable_model_summary": False,
}


@dataclass
class Job:
    """What one run needs, freshly built."""

    model: LightningModule
    datamodule: LightningDataModule | None
    trainer: Trainer
    files: RunFiles


class JobCLI(LightningCLI):
    """Parses a job's arguments once. ``build`` then makes a fresh model, data module and Trainer, any number of times.

    A subclass adds options in ``add_arguments_to_parser`` and finds their values in ``config``.

    Attributes:
        checkpoint: The checkpoint to start from, with ``last`` resolved, or None.
        trainer_can_load: False for a checkpoint that no Trainer wrote, of which only the weights can be used.
    """

    def __init__(self, command: str, arguments: list[str], needs: Collection[str] = ("model", "data")) -> None:
        """``needs`` are the sections for which the user is asked what a checkpoint has left out."""
        quieten(command)
        self.command = command
        self.arguments, self.needs = arguments, needs
        self.training = command not in ("validate", "test", "predict", "export")
        self.checkpoint: Path | None = None
        self.trainer_can_load = True
        self._step = 0
        self._nested: list[Any] = []
        self._say_once = SayOnce()
        super().__init__(
            run=False,
            save_config_callback=None,
            # Such an optimizer would be built before the strategy has sharded the parameters.
            auto_configure_optimizers=False,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lightning-app {command}",
                "usage": "%(prog)s [--config FILE]... [--OPTION VALUE]...",
                "description": COMMANDS[command][1] + " The strategy is ddp (the default), fsdp or pipeline.",
                "exit_on_error": False,
                "allow_abbrev": False,
                "parser_mode": limited_yaml(config_versions.upgraded),
                "dump_header": [f"lightning.pytorch=={lightning.__version__}", config_versions.HEADER],
            },
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument("--name", type=str | None, help="The name of the job's folder. Default: the model's class.")
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, which brings its model and data settings, or the newest run's 'last' or 'best'.",
        )
        parser.add_lightning_class_args(LastCheckpoint, "last_checkpoint")

    def parse_arguments(self, parser: Parser, args: Any) -> None:  # type: ignore[override]
        given = given_options(self.arguments)
        wanted = given.get("ckpt_path")
        names_model = "model" in given or "model.class_path" in given
        if not self.arguments:
            raise UserError("Name a job with --config FILE or --model CLASS, or a checkpoint with --ckpt_path.")
        root = location(given.get("trainer.default_root_dir") or ROOT)
        if self.command == "fit":
            wanted = requeuing.checkpoint_of_job(root) or wanted
        if wanted in ("last", "best"):
            self.checkpoint, place = self._find_last(parser, root, given.get("name"), names_model)
            if wanted == "best" and self.checkpoint:
                self.checkpoint = runs.best_checkpoint(self.checkpoint)
        elif wanted:
            self.checkpoint = location(str(wanted))
        if self.command not in ("plan", "export"):
            machines.compare_checkpoints_early(self.checkpoint is not None and self.checkpoint.exists())
        if wanted and self.checkpoint is None:
            if not (self.training and names_model and wanted == "last"):
                raise UserError(f"--ckpt_path {wanted}: there is no checkpoint in {place} yet. Run fit first.")
            say(f"There is no checkpoint in {place} yet: starting afresh.")

        defaults: dict[str, Any] = {}
        if self.checkpoint:
            checkpoint = read_checkpoint(self.checkpoint, check_tensors=False)  # ``build`` sees to the tensors.
            if self.command == "fit":
                require_resumable(checkpoint, self.checkpoint)
            defaults = defaults_from(checkpoint, self.checkpoint, given, self.training, self.needs)
            self.trainer_can_load = "pytorch-lightning_version" in checkpoint
            step = checkpoint.get("global_step")
            self._step = step if isinstance(step, int) else 0
        beneath = ["--config", _as_config(defaults, self.checkpoint)] if defaults else []
        self.config = parser.parse_command_line(beneath + self.arguments)
        self.config.ckpt_path = self.checkpoint and str(self.checkpoint)
        if is_url(self.config.trainer.default_root_dir or ""):  # Lightning takes file:// for the name of a folder.
            self.config.trainer.default_root_dir = str(location(self.config.trainer.default_root_dir))
        if self.config.seed_everything is True:
            self.config.seed_everything = defaults.get("seed_everything", True)
        if self.checkpoint and self.config.get("model.init_args.pretrained") and _is_task(self.config.model):
            self.config["model.init_args.pretrained"] = None  # The checkpoint's weights would replace them.
        if self.config.name is None:
            self.config.name = _default_name(self.config)

    def instantiate_classes(self) -> None:
        """Left to ``build``."""

    def build(self, settings: dict[str, Any] | None = None) -> Job:
        """Seed the generators and build the job. Its folder is the checkpoint's, or a new ``ROOT/NAME/version_N``.

        Args:
            settings: Changes to the config by dotted name, such as ``{"data.init_args.fold": 2}``. They stay in force.
        """
        model, datamodule = self.build_modules(settings)
        options = self.trainer_options()
        config = self.parser.dump(self.config, skip_none=False)
        stored = StoreSettings(yaml.safe_load(config), [model, datamodule, *self._nested])
        files = RunFiles(config, stored.public_config)
        callbacks = _as_list(options["callbacks"])
        if not (options["fast_dev_run"] or options["barebones"]):
            logger = self._logger(datamodule, events=options["logger"] is not False)
            options["logger"] = [logger, *(other for other in _as_list(options["logger"]) if isinstance(other, Logger))]
            ours = self._callbacks(options, files, stored)
            ours = [one for one in ours if not any(isinstance(given, _kind(one)) for given in callbacks)]
            # Lightning looks for the best checkpoint in the first checkpoint callback, so that must be the user's.
            options["callbacks"] = sorted(ours + callbacks, key=lambda one: isinstance(one, LastCheckpoint))
        try:
            trainer = Trainer(**options)
        except (ValueError, TypeError) as error:
            raise UserError(f"The trainer refused its settings: {error}") from error
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = SafeCheckpointIO()
        # The ranks share the check when they load. A process that has not started its ranks yet does it here, so that a
        # damaged checkpoint is refused before any other work.
        alone = not {"LOCAL_RANK", "SLURM_PROCID"} & os.environ.keys()
        if self.checkpoint and (alone or not isinstance(trainer.strategy.checkpoint_io, SafeCheckpointIO)):
            read_checkpoint(self.checkpoint)
        return Job(model, datamodule, trainer, files)

    def build_modules(
        self, settings: dict[str, Any] | None = None
    ) -> tuple[LightningModule, LightningDataModule | None]:
        """Seed the generators and build the model and the data module alone. ``settings`` is as for ``build``."""
        for key, value in (settings or {}).items():
            self.config[key] = value
        vars(self).pop("config_dump", None)  # LightningCLI keeps it, to give the modules their hyperparameters.
        others = self.config.clone()
        model, data = (Namespace(**{name: others.pop(name)} if name in others else {}) for name in ("model", "data"))

        has_weights = self.command != "plan"
        self._build_nested_plainly(model.get("model"), data.get("data"))
        if self.config.seed_everything is not False:
            seed_everything(self.config.seed_everything, workers=True, verbose=False)
        self.config_init = self._build_trainer_arguments(others)
        splits_model = getattr(self.config_init.trainer.strategy, "splits_model", False)
        with (
            size_limits(self.checkpoint) if self.checkpoint else nullcontext(),
            spilling() if has_weights and (splits_model or self.command == "export") else nullcontext(),
        ):
            built = instantiate(self.parser, model, instantiate_groups=False).model
        return built, instantiate(self.parser, data, instantiate_groups=False).get("data")

    def _build_trainer_arguments(self, config: Namespace) -> Namespace:
        """For an option such as ``str | Strategy``, the parser would keep only the text of a constructor's error."""
        errors: list[Exception] = []

        def build(target: type, *args: Any, **kwargs: Any) -> Any:
            try:
                return target(*args, **kwargs)
            except Exception as error:
                errors.append(error)
                raise

        self.parser.add_instantiator(build, object)
        try:
            return self.parser.instantiate(config)
        except ValueError:
            if not errors:
                raise
        raise errors[0]

    def _build_nested_plainly(self, *sections: Namespace | None) -> None:
        """LightningCLI would give a module that is the argument of another the hyperparameters of that other."""

        def build(target: type, *args: Any, **kwargs: Any) -> Any:
            self._nested.append(built := target(*args, **kwargs))
            return built

        self._nested.clear()
        specs = [section.as_dict() for section in sections if isinstance(section, Namespace)]
        outermost = {pkgutil.resolve_name(spec["class_path"]) for spec in specs}
        for target in set(classes_in(specs)) - outermost:
            if isinstance(target, type) and issubclass(target, LightningModule | LightningDataModule):
                self.parser.add_instantiator(build, target, subclasses=False, prepend=True)

    def configured_trainer_options(self) -> dict[str, Any]:
        """The Trainer's arguments as they were given, whatever this machine has."""
        return dict(vars(self._build_trainer_arguments(Namespace(trainer=self.config.trainer.clone())).trainer))

    def trainer_options(self) -> dict[str, Any]:
        """The Trainer's arguments that go with the modules built last, fitted to this machine."""
        options = dict(vars(self.config_init.trainer))
        strategy = options["strategy"]
        if isinstance(strategy, str) and strategy not in ("auto", *StrategyRegistry):
            raise UserError(
                f"--trainer.strategy {strategy} is unknown. Choose {', '.join(STRATEGIES)} or a class path."
            )
        # verify is to check the layout that was asked for.
        devices, notices = choose_devices(options, may_use_fewer=self.command != "verify")
        for notice in notices:
            self._say_once(notice)
        return options | devices

    def load_weights(self, model: LightningModule) -> None:
        """Give ``model`` the checkpoint's weights, if there is one. A Trainer does this itself."""
        if self.checkpoint is None:
            return
        with spilling(model):
            model.configure_model()
            restore_module(model, read_checkpoint(self.checkpoint), str(self.checkpoint))

    def job_folder(self, datamodule: LightningDataModule | None) -> Path:
        """``ROOT/NAME``, which holds the job's runs."""
        name = "_".join(filter(None, [self.config.name, getattr(datamodule, "run_name", None)]))
        if not re.fullmatch(r"[^/\\$~.][^/\\$]*", name):
            raise UserError(f"--name must be the plain name of a folder, not {name!r}.")
        return location(self.config.trainer.default_root_dir or ROOT) / name

    def _find_last(self, parser: Parser, root: Path, name: str | None, names_model: bool) -> tuple[Path | None, Path]:
        """The checkpoint, and where it was looked for."""
        if names_model:
            self.config = parser.parse_command_line(without(self.arguments, "--print_config"))
            self.config.name = self.config.name or _default_name(self.config)
            data = Namespace(data=self.config.get("data"))
            job = self.job_folder(instantiate(parser, data, instantiate_groups=False).get("data"))
            root, name = job.parent, job.name
        return runs.newest_checkpoint(root, name, final=not self.training), root / (name or "")

    def _logger(self, datamodule: LightningDataModule | None, events: bool) -> RunLogger:
        job = self.job_folder(datamodule)
        if self.checkpoint and (home := runs.folder_of(self.checkpoint)):
            # Another name or root than the checkpoint's asks for a run of its own.
            same_root = job.parent == Path(ROOT) or job.parent.resolve() == home.parent.parent.resolve()
            if same_root and home.parent.name == job.name and (is_remote(home) or os.access(home, os.W_OK)):
                if not (self.training and runs.has_later_state(home, self.checkpoint, self._step)):
                    return RunLogger(home.parent, home.name, self._step, self.training, events)
                say(f"The run in {home} went on beyond this checkpoint and stays as it is. This one gets a new folder.")
                job = home.parent
        return RunLogger(job, None, self._step, self.training, events)

    def _callbacks(self, options: dict[str, Any], files: RunFiles, stored: StoreSettings) -> list[Callback]:
        # RunFiles comes first, since it tells the ranks their folder.
        callbacks = [files, stored, RateMonitor()]
        if self.command == "predict":
            callbacks.append(PredictionWriter())
        if options["enable_progress_bar"] is not False:
            callbacks.append(Progress())
        if options["enable_checkpointing"] is not False:
            callbacks.append(self.config_init.last_checkpoint)
        return callbacks


def _as_config(settings: dict[str, Any], source: Path | None) -> str:
    try:
        text = yaml.safe_dump(settings, default_flow_style=None)
        check_yaml(text)
    except (InvalidConfig, yaml.YAMLError) as cause:
        reason = cause if isinstance(cause, InvalidConfig) else "they hold a value that no config can, such as a tensor"
        raise UserError(f"The settings in {source} were refused: {reason}. Use another checkpoint.") from None
    return text


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _kind(callback: Callback) -> type:
    """A callback of this type in the user's config takes the place of ``callback``."""
    return ProgressBar if isinstance(callback, ProgressBar) else type(callback)


def _is_task(model: Namespace) -> bool:
    return issubclass(pkgutil.resolve_name(model.class_path), Task)


def _default_name(config: Namespace) -> str:
    network = config.get("model.init_args.model")
    path = network.class_path if isinstance(network, Namespace) and "class_path" in network else config.model.class_path
    return str(path).rpartition(".")[2].lower()
