"""Checking the class paths in a checkpoint, which may come from a stranger, before anything is built from them.

A path may lead only to a network, task, data module, optimizer or scheduler. Importing a module runs it, so a module
outside the known packages is imported only if its source, read as text, defines a subclass of that name.
"""

import ast
import inspect
import os
import re
import reprlib
import sys
import typing
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_app.config.limits import InvalidConfig, check_settings, load_yaml
from lightning_app.errors import UserError

ALLOWED = (nn.Module, LightningDataModule, Optimizer, LRScheduler)
KNOWN_PACKAGES = (
    "lightning_app.",
    "lightning.pytorch.",
    "torch.nn.",
    "torch.optim.",
    "torchmetrics.",
    "torchvision.models.",
)
# The parser takes a string as it is for a parameter of these types. For any other it may import what the string names.
_TEXT_TYPES = {"str", "int", "float", "bool", "None", "NoneType", "Path", "PathLike", "Any", "Optional", "Union"}
_TEXT_TYPES |= {"list", "List", "tuple", "Tuple", "dict", "Dict", "set", "Sequence", "Mapping"}


class _Refused(Exception):
    """Holds the reason."""


def check_spec(spec: Any, source: str | os.PathLike[str]) -> Any:
    """Check a ``class_path`` with its arguments, to any depth, and return the class that it names.

    Raises:
        UserError: If the checkpoint ``source``, which ``spec`` came from, asks for anything else.
    """
    try:
        check_settings(spec)
        return _check_call(spec, Path(str(source)).resolve())
    except InvalidConfig as cause:
        raise UserError(
            f"The settings in {source} were refused: {cause}. Give the settings yourself, such as with --config and "
            "the run's config.yaml."
        ) from None
    except _Refused as refusal:
        raise UserError(
            f"The settings in {source} were refused: {refusal}. A checkpoint may name only models, tasks, data "
            "modules, optimizers and schedulers that can be imported from here. If you trust it, give the settings "
            "yourself, such as with --config and the run's config.yaml."
        ) from None


def _check_call(spec: Any, source: Path) -> Any:
    if not isinstance(spec, dict) or not set(spec) <= {"class_path", "init_args", "dict_kwargs"}:
        raise _Refused(f"{reprlib.repr(spec):.200} is not a class path with arguments")
    target = _resolve(spec.get("class_path"), source)
    for part in ("init_args", "dict_kwargs"):
        arguments = spec.get(part, {})
        if not isinstance(arguments, dict) or not all(str(name).isidentifier() for name in arguments):
            raise _Refused(f"{reprlib.repr(arguments):.200} are not arguments by name")
        for name, value in arguments.items():
            _check_value(value, _takes_text(target, name), source)
    return target


def _check_value(value: Any, is_text: bool, source: Path) -> None:
    if isinstance(value, dict) and any("class_path" in str(key) for key in value):
        _check_call(value, source)
    elif isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            _check_value(item, is_text, source)
    elif isinstance(value, str) and not is_text:
        # A bare word, such as an enum's member, imports nothing, unless it is read as the name of a config file.
        if not re.fullmatch(r"[\w-]*", value) or os.path.isfile(value):  # noqa: PTH113 (Path raises on long names)
            _resolve(value, source)
    elif isinstance(value, str):
        try:
            parsed = load_yaml(value, unique_keys=False)
        except InvalidConfig:
            raise
        except (yaml.YAMLError, ValueError):
            if "class_path" in value or "\\" in value.partition("{")[2]:
                raise _Refused(f"{value!r:.200} may hide a class path") from None
            return
        if parsed != value:  # The parser reads a string that holds YAML as that YAML.
            _check_value(parsed, is_text, source)


def _takes_text(target: Any, name: str) -> bool:
    """Whether the parameter ``name`` of ``target``, or of the base class that it is passed on to, holds plain data."""
    functions = [vars(base).get("__init__") for base in target.__mro__] if isinstance(target, type) else [target]
    for function in filter(inspect.isfunction, functions):
        parameter = inspect.signature(function).parameters.get(name)
        if parameter is None:
            continue
        if parameter.annotation is parameter.empty:
            return parameter.default is parameter.empty or isinstance(parameter.default, str | None)
        annotation = parameter.annotation
        text = annotation.__name__ if type(annotation) is type else str(annotation)
        words = re.findall(r"(\w+)(?![\w.])", re.sub(r"Literal\[.*?\]", "str", text))
        return set(words) <= _TEXT_TYPES
    return False


def _resolve(path: Any, source: Path) -> Any:
    parts = path.split(".") if isinstance(path, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise _Refused(f"{path!r:.200} is not a class path")
    module, name = path.rsplit(".", 1)
    refusal = _Refused(f"{path} is not a model, task, data module, optimizer or scheduler")
    if module not in sys.modules:
        if "__main__" in parts or parts[0] in sys.stdlib_module_names:
            raise refusal
        if not path.startswith(KNOWN_PACKAGES) and not _defines(_source_file(module, source), name):
            raise refusal
    try:
        target = getattr(import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise _Refused(f"{path} cannot be imported ({error})") from None
    if not _is_allowed(target):
        raise refusal
    return target


def _is_allowed(target: Any) -> bool:
    if isinstance(target, type):
        # Elsewhere in torch are modules that compile or unpickle their arguments.
        foreign = target.__module__.startswith("torch.") and not target.__module__.startswith(KNOWN_PACKAGES)
        return issubclass(target, ALLOWED) and not foreign
    if not inspect.isfunction(target):
        return False
    # A library's function that returns a network may fetch and run its code, so only torchvision's are let through.
    installed = "site-packages" in target.__code__.co_filename or "dist-packages" in target.__code__.co_filename
    if installed and not target.__module__.startswith("torchvision.models."):
        return False
    try:
        result = typing.get_type_hints(target).get("return")
    except NameError:
        return False
    return isinstance(result, type) and issubclass(result, nn.Module)


def _source_file(module: str, source: Path) -> Path:
    """Find the file of ``module`` without importing it or its packages."""
    first, *rest = module.split(".")
    spec = find_spec(first)
    for part in rest:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = PathFinder.find_spec(part, folders)
    if spec is None or not (spec.origin or "").endswith(".py"):
        raise _Refused(f"there is no module {module} here (run the command in the folder that holds it)")
    file = Path(str(spec.origin)).resolve()
    if file.is_relative_to(source):
        raise _Refused(f"the module {module} is a part of the checkpoint itself")
    return file


def _defines(file: Path, name: str) -> bool:
    """Whether ``file`` defines ``name`` as a subclass, or as a function with a return type that may be a network."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ClassDef) and node.name == name and node.bases:
            return True
        if isinstance(node, ast.FunctionDef) and node.name == name and node.returns:
            return ast.unparse(node.returns) not in _TEXT_TYPES
    return False
