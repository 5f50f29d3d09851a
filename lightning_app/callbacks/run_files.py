"""A run folder's config.yaml and metrics.json."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_app.errors import UserError
from lightning_app.files import write_atomically
from lightning_app.runs import RunLogger


class RunFiles(Callback):
    """Tells all ranks the run folder, and writes the command's config and its final metrics there."""

    def __init__(self, config: str | None = None) -> None:
        """Keep the config until the folder is known.

        Args:
            config: The text for config.yaml. A later command's goes beside it, as config_test.yaml for example.
        """
        self.config = config
        self.folder: Path | None = None
        self.metrics: dict[str, float] = {}
        self.started = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.folder_name = trainer.strategy.broadcast(trainer.logger.version)
        self.folder = Path(str(trainer.log_dir))
        resumes = trainer.ckpt_path is not None
        if not trainer.strategy.reduce_boolean_decision(resumes == trainer.strategy.broadcast(resumes)):
            raise UserError(
                "Only some of the nodes can see the checkpoint. Put --trainer.default_root_dir on a shared disk."
            )
        if trainer.is_global_zero and self.config is not None:
            _write_config(self.folder, self.config, getattr(stage, "value", stage))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Events that are still queued when the run is killed would leave a gap before the point where it resumes.
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.experiment.flush()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if not (trainer.is_global_zero and self.folder and self.metrics):
            return
        path = self.folder / "metrics.json"
        merged = (json.loads(path.read_text()) if path.exists() else {}) | self.metrics
        finite = {name: value for name, value in merged.items() if value is not None and math.isfinite(value)}
        with write_atomically(path) as file:
            file.write(json.dumps(finite, indent=2, sort_keys=True).encode() + b"\n")


def _write_config(folder: Path, text: str, command: str) -> None:
    later = (f"config_{command}{f'_{number}' if number > 1 else ''}.yaml" for number in itertools.count(1))
    paths = (folder / name for name in itertools.chain(["config.yaml"], later))
    path = next(path for path in paths if not path.exists() or path.read_text(encoding="utf-8") == text)
    with write_atomically(path) as file:
        file.write(text.encode())
