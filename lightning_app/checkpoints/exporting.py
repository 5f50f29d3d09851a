"""Writing a bare network in the formats that other programs read."""

import logging
import mmap
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.checkpoints.folder import InFolder, load_whole
from lightning_app.checkpoints.reading import KEY, read_checkpoint
from lightning_app.checkpoints.safetensors_files import bytes_of, write_safetensors
from lightning_app.errors import UserError
from lightning_app.files import write_atomically
from lightning_app.locations import is_remote
from lightning_app.parallel.trees import map_instances
from lightning_app.processes import scratch


def network_name(checkpoint: Path) -> str:
    """The attribute that holds a task's network. For any other module it is empty: the module is the network."""
    return str(read_checkpoint(checkpoint).get(KEY, {}).get("network", ""))


def network_weights(checkpoint: Path, submodule: str | None = None) -> dict[str, Any]:
    """The state dict of the network in a checkpoint file or folder, or of the module's part ``submodule``.

    Nothing is read yet: a file's tensors are mapped, and a folder's are ``InFolder`` handles.
    """
    name = network_name(checkpoint) if submodule is None else submodule
    prefix = f"{name}." if name else ""
    weights = read_checkpoint(checkpoint)["state_dict"]
    chosen = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    if not chosen:
        parts = ", ".join(sorted({key.partition(".")[0] for key in weights}))
        raise UserError(f"{checkpoint} has no weights under {name!r}. Its parts are: {parts}.")
    return chosen


def write_weights(weights: Mapping[str, Any], output: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write a state dict for ``torch.load``, or with its ``metadata`` as safetensors if ``output`` ends so.

    Only one tensor is in this process's own memory at a time.
    """
    with _writing(output), write_atomically(output) as file:
        if output.suffix == ".safetensors":
            write_safetensors(weights, {"format": "pt", **(metadata or {})}, file)
        else:
            torch.save(_mapped(dict(weights), scratch.location() if is_remote(output) else output.parent), file)


def _mapped(weights: dict[str, Any], folder: Path) -> dict[str, Any]:
    """``torch.save`` needs all tensors at once, so a folder checkpoint's go into a nameless file in ``folder``."""
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = {}

        def put(stored: InFolder) -> InFolder:
            starts[stored.key] = file.tell()
            file.write(bytes_of(stored))
            file.write(bytes(64 - file.tell() % 64))
            return stored

        map_instances(InFolder, put, weights)
        if not starts:
            return weights
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)

    def take(stored: InFolder) -> Tensor:
        if not (count := stored.shape.numel()):
            return load_whole(stored)
        return torch.frombuffer(memory, dtype=stored.dtype, count=count, offset=starts[stored.key]).view(stored.shape)

    return map_instances(InFolder, take, weights)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {output}: {error.strerror or error}. An earlier file of that name is intact. Name a "
            "writable place with enough room."
        ) from error


def require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise UserError("Exporting to ONNX needs two more packages: pip install onnx onnxscript")


def write_onnx(
    network: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Path,
    output_names: Sequence[str] = ("output",),
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write ``network``, in evaluation mode, with the shapes of ``inputs`` but any batch size."""
    require_onnx()
    from onnxscript import ir

    # The exporter takes a dimension of 1 for a constant.
    examples = tuple(tensor[:1].repeat_interleave(2, dim=0) for tensor in inputs)
    try:
        with torch.no_grad():
            network.eval()(*examples)
    except (RuntimeError, TypeError, NotImplementedError) as error:
        shapes = ", ".join(str(tuple(tensor.shape[1:])) for tensor in inputs)
        raise UserError(
            f"The network cannot run on samples of shape {shapes}: {error}\nGive the shape with --input_shape, or "
            "name the part of the module to export with --submodule."
        ) from error
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                network,
                examples,
                dynamo=True,
                verbose=False,
                input_names=["input"] if len(examples) == 1 else [f"input_{i}" for i in range(len(examples))],
                output_names=list(output_names),
                dynamic_shapes=_free_batch(network, examples),
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot express this network in ONNX: {reason}\nExport to .pth instead.") from error
    finally:
        logger.setLevel(level)
    assert program is not None
    for value in program.model.graph.inputs:
        if value.shape is None or isinstance(value.shape[0], int):
            raise UserError("The network's code fixes the batch size, so ONNX cannot leave it free. Export to .pth.")
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)  # Each node has a stack trace with local paths.
    program.model.metadata_props.update(metadata or {})
    with _writing(output), scratch.temporary_folder() as folder, ExitStack() as all_written:
        folder = folder / "onnx"
        folder.mkdir()
        program.save(folder / output.name)  # Weights beyond protobuf's 2 GB go into a second file beside it.
        for path in sorted(folder.glob("*")):
            with path.open("rb") as source:
                shutil.copyfileobj(
                    source, file := all_written.enter_context(write_atomically(output.parent / path.name))
                )
            file.flush()


def _free_batch(network: nn.Module, examples: tuple[Tensor, ...]) -> Any:
    shapes = torch.export.ShapesCollection()
    batch = torch.export.Dim("batch")
    for tensor in examples:
        shapes[tensor] = {0: batch}
    return shapes.dynamic_shapes(network, examples)
