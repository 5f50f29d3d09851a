"""Fitting the Trainer's device options to the machine and the launcher."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_app.errors import UserError
from lightning_app.processes.ranks import PROCESSES
from lightning_app.strategies import GlobalBatchStrategy


def choose_devices(options: dict[str, Any], may_use_fewer: bool = False) -> tuple[dict[str, Any], list[str]]:
    """Return ``accelerator``, ``devices`` and ``num_nodes`` for the Trainer's ``options``, and notices for the user.

    With ``may_use_fewer``, ``accelerator: auto`` prefers too few GPUs to CPU processes, if the layout allows that.
    """
    accelerator, devices, nodes = options["accelerator"], options["devices"], options["num_nodes"]
    notices = []
    wanted = _count(devices)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        started = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // started
        if wanted != started:
            if wanted is not None:
                notices.append(f"Using the {started} processes a node that torchrun started, not devices: {devices}.")
            devices = wanted = started

    gpus = torch.cuda.device_count() if accelerator != "cpu" else 0
    needed = max(devices) + 1 if isinstance(devices, list) else wanted or 1
    found = f"{gpus or 'no'} CUDA GPU{'' if gpus == 1 else 's'}"
    if accelerator in ("auto", "gpu", "cuda") and 0 < gpus < (tasks := _slurm_tasks_per_node()):
        raise UserError(
            f"SLURM has started {tasks} tasks on this machine, and this one sees {found}. Each must see the GPUs of "
            f"all: use --gpus-per-node={tasks} in place of --gpus-per-task or --gpu-bind. For CPU processes, set "
            "--trainer.accelerator cpu."
        )
    if accelerator == "auto" and may_use_fewer and 0 < gpus < needed and _can_run_on(gpus, options):
        notices.append(
            f"Running on the {found} that this machine has, and not on {needed} devices. The global batch stays the "
            f"same. For {needed} CPU processes, set --trainer.accelerator cpu."
        )
        accelerator, devices = "cuda", gpus
    elif accelerator == "auto":
        accelerator = "cuda" if gpus >= needed else "cpu"
        if accelerator == "cpu":
            notices.append(f"Running on the CPU: this machine has {found}{f', not {needed}' if gpus else ''}.")
    elif accelerator in ("gpu", "cuda") and gpus < needed:
        raise UserError(
            f"--trainer.accelerator {accelerator} needs {needed} GPU{'s' if needed > 1 else ''}, and this machine has "
            f"{found}. Lower --trainer.devices, or use --trainer.accelerator auto to fall back on CPU processes."
        )
    if accelerator == "cpu":
        devices = wanted or 1
    return {"accelerator": accelerator, "devices": devices, "num_nodes": nodes}, notices


def _slurm_tasks_per_node() -> int:
    """1 unless the ranks are SLURM's tasks. They are not under torchrun, or in an interactive job."""
    if "TORCHELASTIC_RUN_ID" in os.environ or not SLURMEnvironment.detect():
        return 1
    return int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_NNODES", 1))


def _can_run_on(gpus: int, options: dict[str, Any]) -> bool:
    """Whether the number of processes is ours to lower. Under Lightning's strategies that would change the batch."""
    strategy, devices = options["strategy"], options["devices"]
    is_launched = "LOCAL_WORLD_SIZE" in os.environ or int(os.environ.get("SLURM_NTASKS", 1)) > 1
    # A rank that we have started must choose as rank 0 did, and launch() has fixed their number.
    is_launched |= int(os.environ.get(PROCESSES, gpus)) != gpus
    names_gpus = isinstance(devices, list) or "," in str(devices)
    if is_launched or names_gpus or options["num_nodes"] > 1 or not isinstance(strategy, GlobalBatchStrategy):
        return False
    try:
        strategy.choose_layout().on(gpus)
    except UserError:
        return False
    return True


def _count(devices: list[int] | str | int) -> int | None:
    """How many devices ``devices`` asks for, or None for all that there are."""
    if devices in ("auto", -1, "-1"):
        return None
    if isinstance(devices, list):
        count = len(devices)
    elif "," in str(devices):
        count = len(str(devices).strip(",").split(","))
    else:
        count = int(devices) if str(devices).isdigit() else 0
    if count < 1:
        raise UserError(f"--trainer.devices must be a positive number, a list of GPUs or auto, not {devices}.")
    return count
