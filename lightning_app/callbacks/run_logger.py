"""Claiming a run folder, ``ROOT/NAME/version_N``, and logging into it."""

import itertools
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard import SummaryWriter

from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.files import NoLocks, locked, write_atomically
from lightning_app.locations import as_os_errors, is_remote, location, make_folder
from lightning_app.processes import scratch

LOCK = ".lock"
_SECONDS_BETWEEN_UPLOADS = 60


def versions(job: Path) -> dict[int, Path]:
    """The run folders in ``job``, by number."""
    matches = {folder: re.fullmatch(r"version_(\d+)", folder.name) for folder in job.glob("version_*")}
    return {int(match[1]): folder for folder, match in matches.items() if match}


def claim_folder(job: Path) -> Path:
    """Create the next ``version_N`` in ``job``. Of several runs that try one number at once, only one succeeds."""
    try:
        with as_os_errors(job):
            make_folder(job)
            numbers = itertools.count(max(versions(job), default=-1) + 1)
            while True:
                folder = job / f"version_{next(numbers)}"
                with suppress(FileExistsError):
                    _create_remote(folder) if is_remote(folder) else folder.mkdir()
                    return folder
    except OSError as error:
        raise UserError(
            f"Cannot create a run folder in {job}: {error.strerror or error}. Choose another place with "
            "--trainer.default_root_dir."
        ) from error


def _create_remote(folder: Any) -> None:
    """An object store has no folders, but can refuse to write a file that exists."""
    make_folder(folder)
    folder.fs.pipe_file((folder / LOCK).path, b"", mode="create")


class RunLogger(TensorBoardLogger):
    """A TensorBoard logger that claims its run folder safely, or continues the curves of an existing one."""

    def __init__(
        self, job: Path, version: str | None = None, step: int = 0, training: bool = True, events: bool = True
    ) -> None:
        """Log into ``job/version``.

        Args:
            job: The folder of the job's runs.
            version: The run's folder within it. By default the first process claims a new one when it is first needed.
            step: The step of the checkpoint that the command starts from.
            training: Training replaces what an earlier command logged from ``step`` on. Evaluation logs at ``step``.
            events: Whether to write events at all.
        """
        # TensorBoard purges only from the second start that it sees, so a new run marks its start too.
        super().__init__(str(job.parent), job.name, default_hp_metric=False, purge_step=step if training else None)
        self.job = job
        self.folder_name = version
        self.is_new = version is None
        self.evaluation_step = None if training else step
        self.events = events
        self._lock: ExitStack | None = None
        self._purge_step = step if training else None
        self._staging: Any = None
        """The writer of a remote run's events. They are uploaded, since an object store cannot append to a file."""
        self._staging_folder, self._uploaded_at = ExitStack(), 0.0

    @property
    def version(self) -> str:
        if self.folder_name is None and getattr(rank_zero_only, "rank", 0) == 0:
            self.folder_name = claim_folder(self.job).name
        return self.folder_name or "unknown"  # The other ranks are told by RunFiles.setup.

    @property
    def experiment(self) -> Any:
        # Lightning asks for it before any callback runs, and opening it purges events.
        if not (self.events and self.hold_folder()):
            return DummyLogger().experiment
        if not is_remote(self.job) or getattr(rank_zero_only, "rank", 0) != 0:
            return super().experiment
        if self._staging is None:
            folder = self._staging_folder.enter_context(scratch.temporary_folder())
            self._staging = SummaryWriter(str(folder), purge_step=self._purge_step)
        return self._staging

    def flush(self) -> None:
        """Bring all events into the run folder."""
        self.experiment.flush()
        self._uploaded_at = time.monotonic()
        for path in Path(self._staging.log_dir).rglob("events.*") if self._staging else ():
            try:
                with write_atomically(location(self.log_dir) / str(path.relative_to(self._staging.log_dir))) as file:
                    file.write(path.read_bytes())
            except (OSError, UserError) as error:  # The next upload has these events too.
                say(f"The logs could not be uploaded to {self.log_dir}: {error}")

    def hold_folder(self) -> bool:
        """Keep other training runs out of the folder until ``finalize``. Returns False if one is in it already.

        Only the first process of a training run holds the lock. For any other the answer is True.
        """
        if self._lock is not None or self.evaluation_step is not None or getattr(rank_zero_only, "rank", 0) != 0:
            return True
        folder, lock = location(self.log_dir), ExitStack()
        make_folder(folder)
        try:
            if is_remote(folder):
                raise NoLocks("a URL has no locks")
            lock.enter_context(locked(folder / LOCK, wait=False))
        except BlockingIOError:
            return False
        except NoLocks as error:
            if not self.is_new:
                say(f"{folder} cannot be locked ({error}). Make sure that no other run is training in it.")
        self._lock = lock
        return True

    def finalize(self, status: str) -> None:
        try:
            super().finalize(status)
            if self._staging:
                self.flush()
                self._staging.close()
        finally:
            self._staging = None
            self._staging_folder.close()
            if self._lock is not None:
                self._lock.close()
                self._lock = None

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.evaluation_step is not None:
            metrics, step = {name: value for name, value in metrics.items() if name != "epoch"}, self.evaluation_step
        super().log_metrics(metrics, step)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        if self.events:
            super().log_hyperparams(*args, **kwargs)

    def save(self) -> None:
        """Write no hparams.yaml: config.yaml holds all that it would."""
        if self._staging and time.monotonic() - self._uploaded_at > _SECONDS_BETWEEN_UPLOADS:
            self.flush()
