"""``lightning-app plan``."""

from pathlib import Path

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lightning_app.cli.job import JobCLI
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.files import write_atomically
from lightning_app.locations import location
from lightning_app.planner import Comparison, plan
from lightning_app.verification.sandbox import sandboxed

_HEADER = "# Written by lightning-app plan"


class PlanCLI(JobCLI):
    """The arguments of ``fit``, and three of its own."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--devices", type=int | None, help="Devices in each machine. Default: --trainer.devices.")
        parser.add_argument("--memory", type=str | None, help="The memory of one device, such as 80GB or 24GiB.")
        parser.add_argument("--output", type=str | None, help="Write the recommended layout to this YAML file.")


def main(argv: list[str]) -> int:
    """Print the comparison, and return 0 if a layout fits and 1 if none does."""
    with sandboxed():  # A callback's constructor may open its file.
        cli = PlanCLI("plan", argv)
        options = cli.configured_trainer_options()
    output = location(cli.config.output) if cli.config.output else None
    configured = options.pop("devices")
    if (devices := cli.config.devices) is None:
        if not (isinstance(configured, list) or str(configured).isdecimal()):
            raise UserError("Say how many devices each machine has, such as --devices 8.")
        devices = len(configured) if isinstance(configured, list) else int(configured)
    if cli.config.memory is None:
        raise UserError("Say how much memory one device has, such as --memory 80GB.")
    if output and output.exists() and not _may_replace(output):
        raise UserError(f"--output {output} exists, and plan did not write it. Name another file, or remove that one.")

    comparison = plan(cli.build_modules, devices, cli.config.memory, **options)
    say(str(comparison))
    if output and comparison.recommended:
        _write(output, comparison)
        say(f"To train in that layout, add to the fit command: --config {output}")
    elif output and output.exists():
        say(f"{output} is left as an earlier plan wrote it.")
    return int(comparison.recommended is None)


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) in (b"", _HEADER.encode())


def _write(path: Path, comparison: Comparison) -> None:
    text = f"{_HEADER} for {comparison.hardware.describe()}.\n# {comparison.reason}\n"
    with write_atomically(path) as file:
        file.write((text + yaml.safe_dump(comparison.overlay(), sort_keys=False)).encode())
