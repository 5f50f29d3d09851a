"""``lightning-app crossval``."""

from contextlib import suppress

from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_app.callbacks.last_checkpoint import Interrupted
from lightning_app.callbacks.run_logger import RunLogger
from lightning_app.cli.job import JobCLI
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.tasks.blood_pressure import BloodPressureRegressor
from lightning_app.tasks.crossvalidation import Fold, cross_validate

FOLDS = 5


class CrossvalCLI(JobCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--folds", type=int | None, help=f"Number of folds. Default: data.folds, or else {FOLDS}.")


def main(argv: list[str]) -> None:
    """Cross-validate the job that ``argv`` describes. Each fold has a run folder, ``fold_N``, inside the run's."""
    cli = CrossvalCLI("crossval", argv)
    if cli.checkpoint:
        raise UserError("crossval trains each fold afresh. To start from weights, use --model.pretrained FILE.")
    if "data.init_args.fold" not in cli.config:
        raise UserError("crossval needs a data module with folds and fold, such as BloodPressureDataModule.")
    folds = next(n for n in (cli.config.folds, cli.config["data.init_args.folds"], FOLDS) if n is not None)
    first = cli.build({"folds": None, "data.init_args.folds": folds, "data.init_args.fold": 0})
    if not isinstance(first.model, BloodPressureRegressor):
        raise UserError(f"crossval is for BloodPressureRegressor, not for {type(first.model).__name__}.")
    if not isinstance(first.trainer.logger, RunLogger):
        raise UserError("crossval needs a run folder. Leave out --trainer.fast_dev_run and --trainer.barebones.")
    version = first.trainer.logger.version  # Only rank 0 knows it, and tells the others as each fold starts.
    folder = first.trainer.logger.job / version

    def build(fold: int) -> Fold:
        job = cli.build({"data.init_args.fold": fold}) if fold else first
        assert isinstance(job.trainer.logger, RunLogger) and job.datamodule is not None
        job.trainer.logger.folder_name = f"{version}/fold_{fold}"
        if isinstance(cluster := getattr(job.trainer.strategy, "cluster_environment", None), SLURMEnvironment):
            cluster.auto_requeue = False  # The next start would begin at the first fold again.
        return job.trainer, job.model, job.datamodule

    try:
        cross_validate(build, folds, folder)
    except Interrupted:
        say(f"Stopped. Cross-validation does not resume; the folds so far are in:\n{folder}")
        raise
    except Exception:
        with suppress(OSError):
            folder.rmdir()  # A run that failed before it began gives its number back.
        raise
    say(str(folder))
