"""``lightning-app fit``, ``validate``, ``test`` and ``predict``."""

import math
import os
import shlex
from functools import partial
from pathlib import Path

import torch
from lightning.pytorch import Trainer

from lightning_app.callbacks.last_checkpoint import Interrupted
from lightning_app.callbacks.progress import format_number
from lightning_app.callbacks.run_logger import LOCK, RunLogger
from lightning_app.cli.arguments import without
from lightning_app.cli.job import Job, JobCLI
from lightning_app.console import say
from lightning_app.errors import AS_WEIGHTS, UserError, is_out_of_device_memory, is_out_of_memory
from lightning_app.locations import is_remote, location, remove
from lightning_app.processes.machine import host_memory

_OPTIONS = {"validate": {"verbose": False}, "test": {"verbose": False}, "predict": {"return_predictions": False}}


def run(command: str, argv: list[str]) -> None:
    """Build the job that ``argv`` describes, call the Trainer's method ``command``, and print the results."""
    cli = JobCLI(command, argv)
    job = cli.build()
    if not cli.trainer_can_load:
        raise UserError(
            f"{cli.checkpoint} was not saved by a Trainer: it has no pytorch-lightning_version entry. {AS_WEIGHTS}"
        )
    if cli.checkpoint:
        say(f"{'Resuming from' if command == 'fit' else 'Using'} {cli.checkpoint}")
    elif command != "fit" and not cli.config.get("model.init_args.pretrained"):
        say("No --ckpt_path is given: the model has the weights that it was built with.")
    method = getattr(job.trainer, command)
    try:
        method(
            job.model,
            datamodule=job.datamodule,
            ckpt_path=cli.checkpoint and str(cli.checkpoint),
            weights_only=True,
            **_OPTIONS.get(command, {}),
        )
    except Interrupted as interrupted:
        say(f"Stopped and saved. To resume:\n  {_resume_command(_printable(argv, job), interrupted.path)}")
        _say_folder(job)
        raise
    except Exception as error:
        if command == "fit" and (is_out_of_memory(error) or is_out_of_device_memory(error)):
            error.add_note(
                f"To see which layout or batch would fit:\n  {_plan_command(_printable(argv, job), job.trainer)}"
            )
        _remove_unused_folder(job)
        raise
    if (
        command == "fit"
        and job.trainer.current_epoch == job.trainer.max_epochs
        and job.trainer.global_step < job.trainer.max_steps
    ):
        say(
            f"max_epochs ended the run after {job.trainer.global_step} steps. "
            "To reach max_steps, add --trainer.max_epochs -1."
        )
    width = max(map(len, job.files.metrics), default=0)
    for name, value in sorted(job.files.metrics.items()):
        say(f"  {name:<{width}}  {format_number(value)}")
    _say_folder(job)


def _say_folder(job: Job) -> None:
    if job.files.folder:
        say(str(job.files.folder))


def _printable(argv: list[str], job: Job) -> list[str]:
    """The job's arguments for a log that others may read. Where they hold a secret, its config stands for them."""
    if job.files.public_config is None:
        return argv
    config = job.files.config_path
    return ["OPTIONS_AS_BEFORE"] if config is None or is_remote(config) else ["--config", str(config)]


def _resume_command(argv: list[str], checkpoint: Path) -> str:
    program = ["lightning-app"]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        program = ["torchrun", "--nproc-per-node", os.environ["LOCAL_WORLD_SIZE"], "-m", "lightning_app"]
        if os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]:
            program[1:3] = ["OPTIONS_AS_BEFORE"]
    return shlex.join([*program, "fit", *without(argv, "--ckpt_path"), "--ckpt_path", str(checkpoint)])


def _plan_command(argv: list[str], trainer: Trainer) -> str:
    device, machines = trainer.strategy.root_device, trainer.num_nodes
    options = ["--trainer.num_nodes", str(machines)] if machines > 1 else []
    if device.type == "cuda":
        memory: float = torch.cuda.get_device_properties(device).total_memory
    else:
        memory, options = host_memory() / trainer.num_devices, [*options, "--trainer.accelerator", "cpu"]
    size = f"{memory / 1e9:.1f}GB" if math.isfinite(memory) else "MEMORY"
    return shlex.join(
        ["lightning-app", "plan", *argv, *options, "--devices", str(trainer.num_devices), "--memory", size]
    )


def _remove_unused_folder(job: Job) -> None:
    """A command that failed before it began gives its version number back."""
    logger = job.trainer.logger
    if not (job.trainer.is_global_zero and isinstance(logger, RunLogger) and logger.is_new and logger.folder_name):
        return
    folder = location(logger.log_dir)
    if not job.files.started and all(
        path.name.startswith(("config.yaml", "events.", LOCK)) for path in folder.glob("*")
    ):
        remove(folder)


fit = partial(run, "fit")
validate = partial(run, "validate")
test = partial(run, "test")
predict = partial(run, "predict")
