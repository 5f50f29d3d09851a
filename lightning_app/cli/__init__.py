"""The ``lightning-app`` command. Importing torch takes seconds, so a subcommand is imported only once it is chosen."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

from lightning_app import aliasing
from lightning_app.cli.arguments import processes_wanted
from lightning_app.cli.reporting import reported
from lightning_app.processes import standby
from lightning_app.processes.tuning import quick_imports

__all__ = ["main"]

# Each name leads to a function of this package that takes the remaining arguments.
COMMANDS = {
    "fit": ("run:fit", "Train a model, or continue a run."),
    "validate": ("run:validate", "Evaluate a model on the validation data."),
    "test": ("run:test", "Evaluate a model on the test data."),
    "predict": ("run:predict", "Write a model's predictions."),
    "verify": ("verify:main", "Check that a layout trains as one plain process does."),
    "plan": ("plan:main", "Compare the layouts of a job for devices that you do not have yet."),
    "crossval": ("crossval:main", "Cross-validate a blood-pressure job by subject."),
    "export": ("export:main", "Write a checkpoint's network as .pth, .safetensors, .onnx or a Hugging Face folder."),
    "init": ("init:main", "Write the shipped configs into the current folder."),
}


def main(argv: list[str] | None = None) -> int:
    """Run the command line ``argv`` (default: this process's) and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    command = _parser().parse_args(arguments[:1] or ["--help"]).command
    module, function = COMMANDS[command][0].split(":")

    def run() -> int | None:
        if not aliasing.is_imported_as_itself():
            aliasing.alias_pytorch_lightning()
        if argv is None:
            _prepare_process(command, arguments[1:], module)
        return getattr(import_module(f"{__name__}.{module}"), function)(arguments[1:])

    return reported(run)


def _prepare_process(command: str, arguments: list[str], module: str) -> None:
    """Shorten the start-up of a process that runs nothing but this command."""
    if command not in ("init", "export", "plan"):
        standby.start(processes_wanted(arguments))
    with quick_imports():
        import_module(f"{__name__}.{module}")
    standby.await_call()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-app",
        description="Train one LightningModule under DDP, FSDP or a pipeline, with one checkpoint format.",
        epilog="For a command's options: lightning-app COMMAND --help",
    )
    parser.add_argument("--version", action="version", version=version("lightning-parallel"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser
