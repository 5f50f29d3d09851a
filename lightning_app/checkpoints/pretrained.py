"""Starting from weights that were trained elsewhere, and keeping some of them fixed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_app.checkpoints import unpickling
from lightning_app.checkpoints.archives import Damaged, check_archive, check_once, local_copy, pinned_path
from lightning_app.checkpoints.filling import own_entries
from lightning_app.checkpoints.folder import INDEX
from lightning_app.checkpoints.reading import KEY, read_checkpoint
from lightning_app.checkpoints.restoring import load_weights
from lightning_app.checkpoints.safetensors_files import read_safetensors
from lightning_app.checkpoints.unpickling import Unbuilt
from lightning_app.console import listing, say
from lightning_app.errors import UserError
from lightning_app.locations import Location, location
from lightning_app.parallel.sharding.spilling import spilling
from lightning_app.parallel.torch_internals import pickled_children, pickled_weights

# Where training scripts keep the weights when they save the optimizer and the epoch too.
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")


def load_pretrained(model: nn.Module, path: Location, allow_partial: bool = False) -> dict[str, Any]:
    """Copy the weights in ``path`` into ``model``, and say which were loaded. No code in the file is run.

    Args:
        model: The network to fill. It may be on the meta device.
        path: A checkpoint of this package (file or folder) or of Lightning, a state dict, a safetensors file or a
            folder of them, or a whole module from ``torch.save(model)``. A wrapper's prefix, such as DDP's
            ``module.``, is dropped.
        allow_partial: Load the tensors that agree in name and shape, where a mismatch would be an error.

    Returns:
        What this package stored beside the weights, or an empty dict for other files.
    """
    weights, info = _read(location(path))
    wanted = own_entries(model)
    if "base_model" in info:  # The checkpoint has only the adapters.
        wanted = {name: one for name, one in wanted.items() if one.requires_grad or not isinstance(one, nn.Parameter)}
    weights = _match_names(weights, wanted)
    fitting = {name: weights[name] for name in wanted if name in weights and weights[name].shape == wanted[name].shape}
    # A tied weight has several names, and safetensors stores only one of them.
    filled = {id(wanted[name]) for name in fitting}
    mismatches = {
        "not in the file": [name for name in wanted if name not in weights and id(wanted[name]) not in filled],
        "not in the model": [name for name in weights if name not in wanted],
        "of another shape": [
            f"{name} {tuple(weights[name].shape)} for {tuple(wanted[name].shape)}"
            for name in wanted
            if name in weights and name not in fitting
        ],
    }
    details = "".join(f"\n  {kind}: {_listing(names)}" for kind, names in mismatches.items() if names)
    if not fitting:
        raise UserError(f"No tensor in {path} fits the model. Configure the network that it was saved from.{details}")
    if details and not allow_partial:
        raise UserError(
            f"{path} does not match the model. Configure the network that it was saved from, or pass "
            f"--model.allow_partial true to load the {len(fitting)} tensors that fit.{details}"
        )
    with spilling(model) if any(tensor.is_meta for tensor in model.parameters()) else nullcontext():
        load_weights(model, fitting, strict=False, source=str(path))
    loaded = fitting if details else _layers(fitting)
    say(f"Loaded {len(fitting)} of {len(wanted)} tensors from {path}: {_listing(loaded)}{details}")
    return info


def freeze(model: nn.Module, names: Iterable[str]) -> None:
    """Stop training the named layers or parameters. A name may hold wildcards, as in ``lstms.*.bias_*``."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen: dict[str, nn.Parameter] = {}
    for name in names:
        found = {key: value for key, value in parameters.items() if _is_within(key, name)}
        if not found:
            raise UserError(f"--model.freeze: the model has no {name!r}. Its layers: {_listing(_layers(parameters))}.")
        frozen |= found
    if not frozen:
        return
    if {id(value) for value in frozen.values()} == {id(value) for value in parameters.values()}:
        raise UserError("--model.freeze leaves nothing to train. Leave out at least one layer.")
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    say(f"Froze {len(frozen)} of {len(parameters)} parameter tensors, in {_listing(_layers(frozen))}")


def _is_within(parameter: str, name: str) -> bool:
    return fnmatchcase(parameter, name) or fnmatchcase(parameter, f"{name}.*")


def _layers(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))


def _listing(names: Iterable[str]) -> str:
    return listing(names, 16)


def _match_names(weights: dict[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop the prefix that wrappers (DDP, a LightningModule, torch.compile) put before the network's own names."""
    weights = {name.replace("_orig_mod.", ""): tensor for name, tensor in weights.items()}
    prefixes = {name[: end + 1] for name in weights for end, letter in enumerate(name) if letter == "."}
    # Of equally good prefixes, max() keeps the first, which is the shortest.
    candidates = ["", *sorted(prefixes, key=lambda prefix: (len(prefix), prefix))]
    prefix = max(candidates, key=lambda prefix: sum(prefix + name in weights for name in wanted))
    outside = {name: tensor for name, tensor in weights.items() if not name.startswith(prefix)}
    return outside | {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name not in outside}


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.exists():
        raise UserError(f"--model.pretrained: {path} does not exist.")
    if path.is_dir() and not (path / INDEX).exists() and any(path.glob("*.safetensors")):
        return _read_safetensors_folder(path), {}
    if path.is_dir():
        contents = read_checkpoint(path)
        return dict(contents["state_dict"]), dict(contents.get(KEY, {}))
    contents = _read_file(path)
    if isinstance(contents, Mapping) and KEY in contents:
        contents = read_checkpoint(path)  # which knows the format's versions
        return dict(contents["state_dict"]), dict(contents[KEY])
    weights = _find_weights(contents)
    if not weights:
        raise UserError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    return weights, {}


def _read_safetensors_folder(folder: Path) -> dict[str, Tensor]:
    """What ``save_pretrained`` writes. Its index counts, since an earlier save may have left other files."""
    files, index = sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if index.exists():
        try:
            files = [
                folder / Path(name).name for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            ]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged: it lists no files under weight_map. Copy the folder again.") from None
    weights: dict[str, Tensor] = {}
    for file in files:
        part = _read(file)[0]
        if twice := weights.keys() & part.keys():
            raise UserError(f"Several files in {folder} hold {min(twice)}. Name the one that you mean.")
        weights |= part
    return weights


def _read_file(path: Path) -> Any:
    try:
        with (local := local_copy(path)).open("rb") as file:
            start, same_file = file.read(9), pinned_path(file.fileno(), local)
            if start[8:] == b"{":  # the length of a safetensors header, and then its JSON
                return read_safetensors(same_file)
            if not start.startswith(b"PK"):  # torch's legacy format, which has no checksums
                return torch.load(same_file, map_location="cpu", weights_only=True)
            check_once(file, lambda: check_archive(file))
            return unpickling.load(same_file)
    except Damaged as cause:
        raise UserError(
            f"{path} cannot be read, and may be damaged: {cause}. Copy it again, or save it again with "
            "torch.save(model.state_dict(), FILE)."
        ) from None
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"{path} cannot be read: it is damaged, is not a file of weights, or cannot be opened without running "
            "its code. Where it was made, save it again with torch.save(model.state_dict(), FILE)."
        ) from error


def _as_mapping(value: Any) -> Any:
    """The items of an object whose class is derived from ``dict``."""
    is_mapping = isinstance(value, Unbuilt) and value.items and all(type(item) is tuple for item in value.items)
    return {item[0]: item[-1] for item in value.items if item and isinstance(item[0], str)} if is_mapping else value


def _find_weights(contents: Any) -> dict[str, Tensor]:
    if isinstance(contents := _as_mapping(contents), Unbuilt):
        return dict(_module_tensors(contents))
    if not isinstance(contents, Mapping):
        return {}
    for key in WEIGHT_KEYS:
        if weights := _find_weights(contents.get(key)):
            return weights
    return {str(name): value for name, value in contents.items() if isinstance(value, Tensor)}


def _module_tensors(module: Unbuilt, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """What ``state_dict()`` would have returned, from the attributes that a pickled module holds."""
    state = module.state if isinstance(module.state, dict) else {}
    for name, tensor in pickled_weights(state).items():
        if isinstance(tensor, Tensor):
            yield prefix + name, tensor
    for name, child in pickled_children(state).items():
        if isinstance(child, Unbuilt):
            yield from _module_tensors(child, f"{prefix}{name}.")
