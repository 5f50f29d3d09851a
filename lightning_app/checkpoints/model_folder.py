"""Writing a Hugging Face model as a folder that ``from_pretrained`` loads."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from lightning_app.checkpoints.hugging_face import models_in, stop_tokens, without_progress_bars
from lightning_app.console import say
from lightning_app.errors import UserError
from lightning_app.files import one_writer

_SHARD = "500MB"  # Older releases of safetensors copy all that goes into one file.
_CONFIGS = ("config.json", "adapter_config.json")
_STAGING = ".partial"
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# What from_pretrained would read of an earlier model, if it stayed beside the new one.
_MODEL_FILE = re.compile(
    rf"{_WEIGHTS.pattern}|generation_config\.json|merges\.txt|chat_template\.jinja"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.(json|model|txt)"
)


def choose_model(part: nn.Module, name: str) -> Any:
    """The Hugging Face model that holds all weights of ``part``, which is the module's attribute ``name``."""
    found = models_in(part)
    if len(found) == 1 and set((network := next(iter(found.values()))).parameters()) == set(part.parameters()):
        return network
    if not found:
        raise UserError(
            f"Only a Hugging Face model can be written as a folder, and {name or 'this module'} holds none. Give "
            "--output a name that ends in .pth, .safetensors or .onnx."
        )
    names = " or ".join(f"{name}.{inner}".lstrip(".") for inner in found)
    raise UserError(f"A folder holds one Hugging Face model and no other weights. Choose it: --submodule {names}.")


def check_destination(output: Path) -> None:
    """An export replaces an earlier model, and leaves the other files in its folder alone."""
    if output.exists() and not output.is_dir():
        raise UserError(f"--output {output} is a file. Name a folder, or a file that ends in .pth or .safetensors.")
    names = [path.name for path in output.glob("*") if not path.name.startswith(".")]
    has_model = any(map(_WEIGHTS.fullmatch, names)) and any(name in _CONFIGS for name in names)
    if names and not has_model and not (output / _STAGING).exists():
        raise UserError(f"--output {output} holds other files and no model. Name a new or empty folder.")


def write_model_folder(network: Any, tokenizer: Any, output: Path, merge: bool) -> None:
    """Write the weights, the config and ``tokenizer``, unless that is None.

    Of a model with adapters, only those are written. With ``merge``, they are added to its weights, in place.
    """
    check_destination(output)
    if network.name_or_path and Path(network.name_or_path).resolve() == output.resolve():
        raise UserError(f"--output {output} is the model that the checkpoint builds on. Choose another folder.")
    is_wrapped = hasattr(network, "get_base_model")
    if hasattr(network, "peft_config") and not is_wrapped:
        raise UserError(
            "Adapters can be exported only from the model that peft's get_peft_model returns. Name that one with "
            "--submodule, or export to .safetensors."
        )
    generates = tokenizer is not None and getattr(network, "generation_config", None) is not None
    if generates and not network.config.is_encoder_decoder and (stops := stop_tokens(network, tokenizer)):
        own = network.generation_config.eos_token_id
        if is_wrapped and not merge and not set(stops) <= set(own if isinstance(own, list) else [own]):
            say(
                f"peft takes the stop tokens from the base. Give generate eos_token_id={stops}, or export with --merge."
            )
        network.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
        if network.config.get_text_config().eos_token_id not in (stops, *stops):
            network.config.get_text_config().eos_token_id = stops[0]
    try:
        with _replacing_model(output) as folder, without_progress_bars():
            if is_wrapped and not merge:
                _write_adapter(network, folder)
            else:
                (_merged(network) if is_wrapped else network).save_pretrained(folder, max_shard_size=_SHARD)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {output}: {cause}. Name a writable folder with enough room.") from error


def _merged(network: Any) -> Any:
    """peft adds each adapter to its layer's weight in place, which must not reach a weight that is tied to that."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    if network.active_peft_config.is_prompt_learning:
        raise UserError("A learned prompt cannot be merged into the weights. Leave out --merge.")
    uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    adapted: list[Any] = [layer.get_base_layer() for layer in network.modules() if isinstance(layer, BaseTunerLayer)]
    for layer in adapted:
        if uses[getattr(layer, "weight", None)] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
            network.config.tie_word_embeddings = False
    return network.merge_and_unload()


def _write_adapter(network: Any, folder: Path) -> None:
    """An adapter is of use only if ``from_pretrained`` gives its base the weights that it was trained on."""
    inner = network.get_base_model()
    remedy = "so the adapter alone would not give the trained model. Add --merge to export all of it."
    if not inner.name_or_path:
        raise UserError(f"The adapter's base model was not loaded from a name or folder, {remedy}")
    network.save_pretrained(str(folder))
    if getattr(inner, "generation_config", None) is not None:
        inner.generation_config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # A model card with nothing filled in.
    saved: set[str] = set()
    for path in folder.rglob("adapter_model.safetensors"):
        with safe_open(path, "pt") as file:
            saved |= {_base_name(name.removeprefix("base_model.model.")) for name in file.keys()}  # noqa: SIM118
    own = {_base_name(name): tensor for name, tensor in inner.state_dict().items()}
    # In its stored dtype, a model stays mapped from its files.
    base = type(inner).from_pretrained(inner.name_or_path, dtype="auto").state_dict()
    for name in sorted((base.keys() & own.keys()) - saved):
        if not _is_same(own[name], base[name]):
            raise UserError(f"The checkpoint's {name} is not that of {inner.name_or_path}, {remedy}")


def _base_name(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module)\.", ".", name)


def _is_same(trained: Tensor, stored: Tensor) -> bool:
    """Training in 16 bits has rounded the frozen weights too."""
    dtypes = (trained.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(trained, stored.to(dtype).to(trained.dtype)) for dtype in dtypes)


@contextmanager
def _replacing_model(output: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files take the place of the model in ``output`` once all of them are written."""
    is_new, staging = not output.exists(), output / _STAGING
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(lambda: output.rmdir() if is_new and not any(output.iterdir()) else None)
        stack.enter_context(one_writer(output / ".lock"))
        try:
            shutil.rmtree(staging, ignore_errors=True)  # A killed export's.
            staging.mkdir()
            yield staging
            for path in staging.rglob("*.safetensors"):  # The library lets only their owner read them.
                with suppress(OSError):
                    path.chmod(staging.stat().st_mode & 0o666)
            # Nothing loads without a config, so a kill in the moment that this takes cannot leave a mixed model.
            for name in _CONFIGS:
                (output / name).unlink(missing_ok=True)
            new = sorted(staging.iterdir(), key=lambda path: path.name in _CONFIGS)
            for path in list(output.iterdir()):
                if _MODEL_FILE.fullmatch(path.name):
                    path.unlink()
            for path in new:
                if (output / path.name).is_dir():
                    shutil.rmtree(output / path.name)
                path.replace(output / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
