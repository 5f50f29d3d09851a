"""``lightning-app export``."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor

from lightning_app.checkpoints import exporting, read_checkpoint
from lightning_app.cli import COMMANDS
from lightning_app.cli.job import JobCLI
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.tasks import blood_pressure_export
from lightning_app.tasks.blood_pressure import BloodPressureRegressor

_FORMATS = (".pth", ".pt", ".safetensors", ".onnx")


def main(argv: list[str]) -> None:
    """Write the network of a checkpoint in the format that the output's extension names."""
    options, job_arguments = _parser().parse_known_args(argv)
    output: Path = options.output
    if output.suffix not in _FORMATS:
        raise UserError(f"--output {output} must end in one of {', '.join(_FORMATS)}.")
    if output.suffix == ".onnx":
        exporting.require_onnx()
    checkpoint = Path(options.ckpt_path).expanduser()
    # Weights alone need none of the model's code, so the job is parsed only where there is a reason to.
    if output.suffix == ".onnx" or options.ckpt_path == "last" or job_arguments:
        cli = JobCLI("export", [*job_arguments, "--ckpt_path", options.ckpt_path])
        checkpoint = cli.checkpoint or checkpoint
    if output.resolve() == checkpoint.resolve():
        raise UserError(f"--output {output} is the checkpoint itself. Choose another name.")

    if output.suffix == ".onnx":
        _write_onnx(cli, checkpoint, options)
    else:
        weights = exporting.network_weights(checkpoint, options.submodule)
        exporting.write_weights(weights, output, blood_pressure_export.stored_metadata(read_checkpoint(checkpoint)))
    say(str(output))


def _write_onnx(cli: JobCLI, checkpoint: Path, options: argparse.Namespace) -> None:
    model, datamodule = cli.build_modules()
    cli.load_weights(model)
    name = exporting.network_name(checkpoint) if options.submodule is None else options.submodule
    try:
        network = model.get_submodule(name)
    except AttributeError as error:
        raise UserError(f"--submodule {name}: {error}") from error
    given = (torch.zeros(1, *options.input_shape),) if options.input_shape else None
    if not (isinstance(model, BloodPressureRegressor) and name == "model"):
        exporting.write_onnx(network, given or _example(model, datamodule), options.output)
        return
    pressures = blood_pressure_export.PressureNetwork(model, datamodule, read_checkpoint(checkpoint))
    inputs = given or (pressures.example(lambda: _example(model, datamodule)[0]),)
    exporting.write_onnx(pressures, inputs, options.output, pressures.OUTPUTS, pressures.metadata)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-app export",
        description=COMMANDS["export"][1],
        epilog="Options of the job, such as --config or --data.data_dir, may follow as for test.",
        allow_abbrev=False,
    )
    parser.add_argument("--ckpt_path", required=True, help="A checkpoint file or folder, or 'last'.")
    parser.add_argument("--output", required=True, type=Path, help="The file to write. Its extension is the format.")
    parser.add_argument(
        "--submodule", help="The attribute to export. Default: a task's network, or the whole of any other module."
    )
    parser.add_argument(
        "--input_shape",
        type=int,
        nargs="+",
        metavar="N",
        help="For ONNX, the shape of one sample. Default: the module's example_input_array's, or else a test sample's.",
    )
    return parser


def _example(model: LightningModule, datamodule: LightningDataModule | None) -> tuple[Tensor, ...]:
    example = model.example_input_array
    if isinstance(example, Tensor | tuple):
        return (example,) if isinstance(example, Tensor) else example
    source: Any = datamodule or model
    failure: Exception | None = None
    # Training comes last, because its samples may be crops of those that the network is used on.
    for stage, split in (("test", "test"), ("validate", "val"), ("predict", "predict"), ("fit", "train")):
        try:
            source.prepare_data()
            source.setup(stage)
            loader = getattr(source, f"{split}_dataloader")()
            batch = next(iter(loader[0] if isinstance(loader, list | tuple) else loader))
        except (MisconfigurationException, StopIteration):
            continue
        except (UserError, OSError, AttributeError) as error:  # The last if setup() does not serve this stage.
            failure = error
            continue
        while isinstance(batch, Mapping | list | tuple):
            batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(batch, Tensor):
            return (batch,)
    if failure is not None:
        raise UserError(f"{failure}\nONNX needs only the shape of a sample, which --input_shape can give.") from failure
    raise UserError("ONNX needs the shape of a sample, and the job's data gave none. Set --input_shape.")
