"""A run folder's config.yaml and metrics.json."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.callbacks.run_logger import RunLogger
from lightning_app.errors import UserError
from lightning_app.files import set_aside, write_atomically
from lightning_app.locations import is_remote, location

_RESULTS = ("report.html", "predictions.csv", "predictions.pt", "predictions_[0-9].csv", "predictions_[0-9].pt")


class RunFiles(Callback):
    """Tells all ranks the run folder, and writes the command's config and its final metrics there."""

    def __init__(self, config: str | None = None, public_config: str | None = None) -> None:
        """Keep the config until the folder is known.

        Args:
            config: The text for config.yaml. A later command's goes beside it, as config_test.yaml for example.
            public_config: If ``config`` may hold secrets, the text without them. The file is then for its owner alone,
                and this text is written at a URL, where that cannot be arranged.
        """
        self.config, self.public_config = config, public_config
        self.config_path: Path | None = None
        self.folder: Path | None = None
        self.metrics: dict[str, float] = {}
        self.started = False
        self._outdated: dict[str, float | None] = {}
        """The results of the weights that training began with."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.folder_name = trainer.strategy.broadcast(trainer.logger.version)
        self.folder = location(str(trainer.log_dir))
        if problem := trainer.strategy.broadcast(
            self._why_unusable(trainer, self.folder) if trainer.is_global_zero else None
        ):
            raise UserError(problem)
        if trainer.is_global_zero and self.config is not None:
            text = self.public_config if self.public_config and is_remote(self.folder) else self.config
            command, is_private = getattr(stage, "value", stage), self.public_config is not None
            self.config_path = _write_config(self.folder, text, command, is_private)

    def _why_unusable(self, trainer: Trainer, folder: Path) -> str | None:
        """Why the command cannot use ``folder``. It is asked before any work is done or any file is written."""
        if isinstance(trainer.logger, RunLogger) and not trainer.logger.hold_folder():
            return (
                f"Another run is still training in {folder}, and the two would overwrite each other's checkpoints. "
                "Stop it or wait for it, or give this run a folder of its own with --name."
            )
        try:
            _read_metrics(folder / "metrics.json")
        except UserError as error:
            return str(error)
        return None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = True
        if trainer.is_global_zero and self.folder:
            self._outdated = _read_metrics(self.folder / "metrics.json")
            for pattern in _RESULTS:  # They would pass for those of the new weights.
                for path in sorted(self.folder.glob(pattern)):
                    set_aside(path)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Events that are still queued when the run is killed would leave a gap before the point where it resumes.
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.flush()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if not (trainer.is_global_zero and self.folder and self.metrics):
            return
        path = self.folder / "metrics.json"
        merged = dict(_read_metrics(path).items() - self._outdated.items()) | self.metrics
        finite = {name: value for name, value in merged.items() if value is not None and math.isfinite(value)}
        with write_atomically(path) as file:
            file.write(json.dumps(finite, indent=2, sort_keys=True).encode() + b"\n")


def _read_metrics(path: Path) -> dict[str, float | None]:
    try:
        raw = path.read_bytes() if path.exists() else b"{}"
        metrics = json.loads(raw)
        if isinstance(metrics, dict) and all(isinstance(value, int | float | None) for value in metrics.values()):
            return metrics
        cause = "does not hold numbers by name"
    except (ValueError, RecursionError) as error:
        cause = f"is not valid JSON ({error})" if raw.strip() else "is empty"
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    raise UserError(f"{path} {cause}, so this command's results cannot be added to it. Repair it, or delete it.")


def _write_config(folder: Path, text: str, command: str, is_private: bool) -> Path:
    later = (f"config_{command}{f'_{number}' if number > 1 else ''}.yaml" for number in itertools.count(1))
    paths = (folder / name for name in itertools.chain(["config.yaml"], later))
    path = next(path for path in paths if not path.exists() or _holds(path, text))
    with write_atomically(path, is_private) as file:
        file.write(text.encode())
    return path


def _holds(path: Path, text: str) -> bool:
    try:
        return path.read_bytes() == text.encode()
    except PermissionError:  # Another user's private config.
        return False
