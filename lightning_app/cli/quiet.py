"""Leaving out what the libraries print that asks nothing of the user."""

import logging
import warnings

from lightning.pytorch.utilities.warnings import PossibleUserWarning

from lightning_app.console import process_rank

_NOISE = (
    r".*LeafSpec",  # Lightning's use of torch
    r"(?s).*(v5\.0\.0|JsonargparseDeprecationWarning)",  # and of jsonargparse
    r"Checkpoint directory .* exists and is not empty",  # A continued run keeps its folder.
    r"GPU available but not used",  # The choice of device has its own notice.
    r"You defined a `validation_step` but have no `val_dataloader`",
)


def quieten(command: str) -> None:
    """Drop Lightning's banners and tips. Other warnings, such as those of the user's code, are shown once."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)  # That is how they print their reports.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    for pattern in _NOISE:
        warnings.filterwarnings("ignore", message=pattern)
    if command != "fit":
        warnings.filterwarnings("ignore", message="Be aware that when using `ckpt_path`, callbacks")
    if process_rank():
        warnings.simplefilter("ignore")
