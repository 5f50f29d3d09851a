"""Reading test data that need not be laid out like the training files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_app.blood_pressure.cache import PreparedWindows
from lightning_app.blood_pressure.ingest import Request, load_files
from lightning_app.blood_pressure.readers.base import ReadOptions
from lightning_app.errors import UserError

_TEST_OPTIONS = {
    "--data.rate": "--data.test_rate",
    "--data.ppg_channel": "--data.test_channel",
    "--data.abp_channel": "--data.test_abp_channel",
}
_NOT_ABOUT_LAYOUT = ("labels", "subfolder", "labelled", "check_pulse", "screening")


def load_test_dir(
    path: Path, options: ReadOptions, own: dict[str, Any], request: Request, cache: Path
) -> PreparedWindows:
    """The windows of test_dir, read with data_dir's ``options`` except where it has its ``own``."""
    try:
        windows = load_files(path, replace(options, **own), request, cache)
    except UserError as error:
        raise UserError(_for_test_dir(str(error))) from error
    windows.skipped = [_for_test_dir(line) for line in windows.skipped]
    if "rate" in own:
        windows.notes.append(f"Files that give no sampling rate were read at {own['rate']:g} Hz.")
    return windows


def load_other_cohort(
    path: Path, options: ReadOptions, trained: ReadOptions, own: dict[str, Any], request: Request, cache: Path
) -> PreparedWindows:
    """The windows of a cohort that a checkpoint was not trained on.

    The ``options`` that still have their ``trained`` values describe the training files. They are tried first, and
    dropped if nothing can be read with them. The training files' label table is never applied, since unrelated data
    sets both have a subject "1".
    """
    options = replace(options, **own)
    if options.labels and options.labels == trained.labels and not _lies_in(path, options.labels):
        options = replace(options, labels=None)
    defaults = vars(ReadOptions())
    inherited = {
        name: value
        for name, value in vars(options).items()
        if name not in (*_NOT_ABOUT_LAYOUT, *own) and defaults[name] != value == getattr(trained, name)
    }
    try:
        windows = load_files(path, options, request, cache)
    except UserError as error:
        if not inherited:
            raise
        try:
            return load_files(path, replace(options, **{name: defaults[name] for name in inherited}), request, cache)
        except UserError:
            raise UserError(f"{error}\n{_remark(inherited)}") from error
    if inherited:
        windows.notes.append(_remark(inherited))
    if options.rate:
        windows.notes.append(f"Files that give no sampling rate were read at {options.rate:g} Hz.")
    return windows


def _lies_in(folder: Path, labels: str) -> bool:
    return any(
        path.is_file() and path.resolve().is_relative_to(folder.resolve()) for path in (Path(labels), folder / labels)
    )


def _remark(inherited: dict[str, Any]) -> str:
    listed = ", ".join(f"--data.{name} {value}" for name, value in inherited.items())
    return f"These options are as for the training files: {listed}. Where they do not fit, give another value or null."


def _for_test_dir(message: str) -> str:
    """The readers name the options of data_dir."""
    for general, own in _TEST_OPTIONS.items():
        message = message.replace(general, own)
    return message.replace("Drop the option", "Give that option the files' sampling rate")
