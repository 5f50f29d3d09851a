"""Writing a checkpoint at once or in the background, and telling all ranks of a write that has failed."""

import errno
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger

from lightning_app.checkpoints.background import BackgroundWriter
from lightning_app.checkpoints.folder import write_folder
from lightning_app.checkpoints.io import SafeCheckpointIO
from lightning_app.errors import UserError
from lightning_app.locations import location
from lightning_app.parallel.group import Group
from lightning_app.parallel.mesh import Mesh
from lightning_app.parallel.patches import Patches
from lightning_app.processes.machine import host_memory
from lightning_app.strategies import hooks, internals

_SPARE_MEMORY = 1 / 4  # Of a machine, for its ranks' copies.
_UPLOAD_NOTHING = (Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint)
_MAY_READ_FILES = ["on_train_epoch_start", "on_train_epoch_end", "on_train_end", "on_fit_end", "on_validation_start"]
_MAY_READ_FILES += ["on_validation_epoch_start", "on_validation_epoch_end", "on_validation_end"]


class CheckpointWriter:
    """A save that the user's code calls is complete when it returns. Those of the checkpoint callbacks need not be.

    All ranks call each method together.
    """

    def __init__(self, trainer: Trainer, mesh: Mesh, is_stopping: Callable[[], bool]) -> None:
        self.trainer, self.mesh, self.is_stopping = trainer, mesh, is_stopping
        self.writer = BackgroundWriter()
        self._may_return_early = self._is_training = False

    def follow_callbacks(self, patches: Patches) -> None:
        trainer: Any = self.trainer
        self._is_training = True
        patches.on_undo(partial(setattr, self, "_is_training", False))
        uploads = any(type(logger).after_save_checkpoint not in _UPLOAD_NOTHING for logger in trainer.loggers)
        for callback in () if any(self.mesh.world.all_gather_checked("setting up", uploads)) else trainer.callbacks:
            if type(callback) is ModelCheckpoint and callback.save_last != "link":
                for name in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end"):
                    patches.wrap(callback, name, self.in_background)
                patches.wrap(callback, "file_exists", lambda ask, path, *args: ask(path, *args) or self._is_due(path))
        common = hooks.owners_on_all_ranks(trainer, self.mesh.world)
        for owner, name in hooks.users_hooks([trainer.lightning_module, *trainer.callbacks], _MAY_READ_FILES):
            patches.wrap(owner, name, partial(_after, self.finish if owner in common else self.writer.idle))

    def in_background(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._may_return_early = self._may_return_early, self._is_training
        try:
            return function(*args, **kwargs)
        finally:
            self._may_return_early = before

    def write(self, checkpoint: dict[str, Any], path: Any, order: list[str] | None, options: Any) -> None:
        """A folder has the ``order`` of its weights. A file has None, and only rank 0 has its contents."""
        trainer, world, plugin = self.trainer, self.mesh.world, self.trainer.strategy.checkpoint_io
        if self.writer.step != trainer.global_step or not self._may_return_early:
            self.finish()
        path, writes, copy = world.broadcast_object(str(path)), order is not None or world.rank == 0, None
        # After the last step there is nothing to overlap with.
        is_early = self._may_return_early and not (self.is_stopping() or internals.has_no_more_steps(trainer))
        if is_early := is_early and (order is not None or type(plugin) is SafeCheckpointIO):
            room = _SPARE_MEMORY * host_memory() / (1 if order is None else trainer.num_devices)
            copy = self.writer.copy(checkpoint, room) if writes else {}
        is_early = all(world.all_gather_checked("saving a checkpoint", is_early and copy is not None))

        def write(contents: dict[str, Any], ranks: Group) -> None:
            try:
                if order is not None:
                    write_folder(contents, location(path), order, ranks)
                elif writes:
                    plugin.save_checkpoint(contents, path, storage_options=options)
            except (OSError, RuntimeError) as error:
                raise UserError(_explain(error, path)) from None

        if is_early and copy is not None:
            self.writer.submit(partial(write, copy, world if order is None else self.mesh.background_world()))
            self.writer.paths.add(path)
            self.writer.step = trainer.global_step
            return
        self.finish()
        failure: Exception | None = None
        try:
            write(checkpoint, world)
        except Exception as error:
            failure = error
        message = UserError(str(failure)) if isinstance(failure, UserError) else RuntimeError(f"On rank 0: {failure!r}")
        of_first_rank = world.broadcast_object(failure and message)
        if failure := failure or of_first_rank:
            raise failure

    def remove(self, action: Callable[[], None]) -> None:
        """An older checkpoint goes only once its successor is whole."""
        self.writer.submit(action) if self.writer.paths else action()

    def finish(self) -> None:
        """Wait for the writes. Raises on all ranks if one has failed."""
        if self.writer.paths:
            error = self.writer.wait()
            text = error and (
                str(error) if isinstance(error, UserError) else f"A checkpoint was not written: {error!r}"
            )
            if problem := next(filter(None, self.mesh.world.all_gather_checked("ending a save", text)), None):
                raise UserError(problem)

    def _is_due(self, path: Any) -> bool:
        return str(path) in self.writer.paths


def _after(wait: Callable[[], None], hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    wait()
    return hook(*args, **kwargs)


def _explain(error: BaseException, filepath: Any) -> str:
    cause: Any = error
    while cause and not isinstance(cause, OSError):  # torch's writer wraps the error of the file.
        cause = cause.__context__
    if cause is None and "unexpected pos" not in str(error):
        raise error
    full = cause is None or cause.errno in (errno.ENOSPC, errno.EDQUOT)
    reason = "the disk is full" if cause is None or full else cause.strerror or cause
    remedy = "Free some space and resume" if full else "Choose another --trainer.default_root_dir"
    return f"The checkpoint {filepath} could not be written: {reason}. Earlier checkpoints are intact. {remedy}."
