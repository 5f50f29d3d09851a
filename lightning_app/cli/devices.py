"""Fitting the Trainer's device options to the machine and the launcher."""

import os
from typing import Any

import torch

from lightning_app.errors import UserError


def choose_devices(options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return ``accelerator``, ``devices`` and ``num_nodes`` for the Trainer's ``options``, and notices for the user."""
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
    if accelerator == "auto":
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
