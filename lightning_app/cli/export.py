"""``lightning-app export``."""

import argparse
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import Tensor, nn

from lightning_app.checkpoints import exporting, hugging_face, model_folder
from lightning_app.checkpoints.reading import read_checkpoint
from lightning_app.cli import COMMANDS
from lightning_app.cli.job import JobCLI
from lightning_app.console import say
from lightning_app.data.text import TextDataModule
from lightning_app.errors import UserError
from lightning_app.locations import local_path, location
from lightning_app.tasks import blood_pressure_export
from lightning_app.tasks.blood_pressure import BloodPressureRegressor
from lightning_app.tasks.language_model import LanguageModel

_FORMATS = (".pth", ".pt", ".safetensors", ".onnx")
_FOLDER = "folder"


def main(argv: list[str]) -> None:
    """Write the network of a checkpoint in the format that the output's extension names, or as a folder."""
    options, job_arguments = _parser().parse_known_args(argv)
    kind = _kind_of(options.output)
    output = options.output = (
        local_path(options.output, "A folder as --output") if kind == _FOLDER else location(options.output)
    )
    if options.merge and kind != _FOLDER:
        raise UserError(f"--merge writes a Hugging Face folder, and --output {output} is a file. Name a folder.")
    if kind == _FOLDER:
        hugging_face.require("transformers", f"Exporting to the folder {output} (and not to {', '.join(_FORMATS)})")
        model_folder.check_destination(output)
    if kind == ".onnx":
        exporting.require_onnx()
    checkpoint = location(options.ckpt_path)
    # Weights alone need none of the model's code, so the job is parsed only where there is a reason to.
    if kind in (".onnx", _FOLDER) or options.ckpt_path in ("last", "best") or job_arguments:
        builds = ["model", "data"] if kind in (".onnx", _FOLDER) else []
        builds = builds[:1] if kind == ".onnx" and options.input_shape else builds
        cli = JobCLI("export", [*job_arguments, "--ckpt_path", options.ckpt_path], builds)
        checkpoint = cli.checkpoint or checkpoint
    if output.resolve() == checkpoint.resolve():
        raise UserError(f"--output {output} is the checkpoint itself. Choose another name.")

    if kind == _FOLDER:
        _write_folder(cli, checkpoint, options)
    elif kind == ".onnx":
        _write_onnx(cli, checkpoint, options)
    else:
        weights = exporting.network_weights(checkpoint, options.submodule)
        exporting.write_weights(weights, output, blood_pressure_export.stored_metadata(read_checkpoint(checkpoint)))
    say(str(output))


def _kind_of(output: str) -> str:
    """One of the extensions, or ``_FOLDER``. A model's name may have a dot, as in ``llama-3.2`` or ``qwen-0.5b``."""
    path = Path(output).expanduser()
    if output.endswith(("/", os.sep)):
        return _FOLDER
    if path.suffix in _FORMATS:
        return path.suffix
    if output and (path.is_dir() or not re.fullmatch(r"\.[a-zA-Z][a-zA-Z\d]*", path.suffix)):
        return _FOLDER
    raise UserError(f"--output {output} must end in one of {', '.join(_FORMATS)}, or in a slash for a folder.")


def _network(model: LightningModule, checkpoint: Path, submodule: str | None) -> tuple[nn.Module, str]:
    name = exporting.network_name(checkpoint) if submodule is None else submodule
    try:
        return model.get_submodule(name), name
    except AttributeError as error:
        raise UserError(f"--submodule {name}: {error}") from error


def _write_folder(cli: JobCLI, checkpoint: Path, options: argparse.Namespace) -> None:
    with hugging_face.without_progress_bars():
        model, datamodule = cli.build_modules()
        cli.load_weights(model)
    network = model_folder.choose_model(*_network(model, checkpoint, options.submodule))
    if isinstance(datamodule, TextDataModule):
        trained = read_checkpoint(checkpoint, check_tensors=False).get(type(datamodule).__qualname__, {})
        datamodule.chat_template = trained.get("chat_template", datamodule.chat_template)
        tokenizer = datamodule.load_tokenizer(model)
    else:
        tokenizer = hugging_face.tokenizer_for(None, datamodule, model, option="The job's tokenizer")
    if tokenizer is None:
        with suppress(UserError):  # A model of images has none.
            tokenizer = hugging_face.tokenizer_for(network, option="")
    model_folder.write_model_folder(network, tokenizer, options.output, options.merge)
    if tokenizer is None:
        say("The folder has no tokenizer: none comes with the model, and the module has no attribute tokenizer.")


def _write_onnx(cli: JobCLI, checkpoint: Path, options: argparse.Namespace) -> None:
    model, datamodule = cli.build_modules()
    if isinstance(model, LanguageModel) and not options.submodule:
        raise UserError("A language model is not written as ONNX. Export it to a folder, which converters can read.")
    cli.load_weights(model)
    network, name = _network(model, checkpoint, options.submodule)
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
    parser.add_argument("--ckpt_path", required=True, help="A checkpoint file or folder, or 'last' or 'best'.")
    parser.add_argument(
        "--output", required=True, help="A file, whose extension is the format, or a folder for a Hugging Face model."
    )
    parser.add_argument(
        "--merge", action="store_true", help="Write a LoRA model whole, with its adapters added to the weights."
    )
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
