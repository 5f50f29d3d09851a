"""The settings in a checkpoint: classes and their arguments as plain data, in the form of a config file."""

import inspect
import os
from collections.abc import Collection
from functools import partial
from typing import Any, TypeVar

import numpy as np

from lightning_app.checkpoints.hyperparameters import SECTIONS, still_needed, stored_arguments
from lightning_app.checkpoints.reading import KEY
from lightning_app.checkpoints.unpickling import first_unbuilt
from lightning_app.config.trust import check_spec
from lightning_app.console import in_prose
from lightning_app.errors import UserError

T = TypeVar("T")


class _Indescribable(Exception):
    """A value, such as a lambda, that no config file could name."""


def stored_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The settings of ``checkpoint``, unchecked. A stock LightningCLI's hyperparameters stand in for them."""
    stored = checkpoint.get(KEY, {}).get("settings")
    found = dict(stored) if isinstance(stored, dict) else {}
    for section, key in SECTIONS.items():
        values = checkpoint.get(key)
        if section not in found and isinstance(values, dict) and "_class_path" in values:
            arguments = {name: value for name, value in values.items() if name not in ("_class_path", "_instantiator")}
            found[section] = {"class_path": values["_class_path"], "init_args": arguments}
    return found


def with_hyperparameters(spec: Any, target: type, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Add to a model's ``spec`` what only the hyperparameters say, as after training in Python.

    Returns:
        The spec, and the arguments that no config can hold.
    """
    stated = {**spec.get("init_args", {}), **spec.get("dict_kwargs", {})}
    others = {name: value for name, value in stored_arguments(checkpoint, target).items() if name not in stated}
    described = describe_call(target, others)["init_args"]
    objects = {name: value for name, value in others.items() if name not in described}
    return {**spec, "init_args": described | spec.get("init_args", {})}, objects


def model_of(
    checkpoint: dict[str, Any], base: type, overrides: dict[str, Any], source: str | os.PathLike[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The spec of a checkpoint's model, and the arguments that go with it: ``overrides``, and any built objects."""
    stored = stored_in(checkpoint)
    spec = _without(stored.get("model") or describe_call(base, {}), overrides)
    if not isinstance(target := check_spec(spec, source), type):
        return {"init_args": {}, **spec}, overrides
    spec, objects = with_hyperparameters(spec, target, checkpoint)
    overrides = {name: value for name, value in objects.items() if not first_unbuilt(value)} | overrides
    left_out = [name for name in still_needed(stored.get("left_out"), {}) if name.startswith("model.")]
    if needed := sorted({*objects, *(name.split(".")[1] for name in left_out)} - overrides.keys()):
        raise UserError(
            f"{source} cannot give {in_prose(needed)}: a checkpoint holds no argument that is left out of "
            f"save_hyperparameters, and an object in one is built only with weights_only=False. Pass {needed[0]}= to "
            "load_from_checkpoint."
        )
    return spec, overrides


def _without(spec: Any, names: Collection[str]) -> Any:
    if isinstance(spec, dict) and isinstance(spec.get("init_args"), dict):
        return spec | {"init_args": {name: value for name, value in spec["init_args"].items() if name not in names}}
    return spec


def class_path(target: Any) -> str:
    """The import path of a class or function, by the module that defines it."""
    return f"{target.__module__}.{target.__qualname__}"


def describe_call(target: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Describe ``target(**arguments)``, less the arguments that plain data cannot hold or that it does not take."""
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    described = {}
    for name, value in arguments.items():
        if takes_any or name in parameters:
            try:
                described[name] = _describe(value)
            except _Indescribable:
                continue
    return {"class_path": class_path(target), "init_args": described}


def _describe(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return _describe(value.item())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if isinstance(value, dict):
        return {_describe(key): _describe(item) for key, item in value.items()}
    if isinstance(value, type):
        target, arguments = value, {}
    elif isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        target, arguments = value.func, value.keywords
    elif isinstance(getattr(value, "init_args", None), dict):
        target, arguments = type(value), value.init_args
    else:
        raise _Indescribable
    return {"class_path": class_path(target), "init_args": _describe(arguments)}


def build(spec: Any, base: type[T], overrides: dict[str, Any], source: str | os.PathLike[str]) -> T:
    """Check ``spec``, which came from the checkpoint ``source``, and build the ``base`` that it describes."""
    # Here, so that a task trains and saves without the parser.
    from jsonargparse import ArgumentError, ArgumentParser

    from lightning_app.config.configuring import instantiate, limited_yaml

    target = check_spec(spec := _without(spec, overrides), source)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise UserError(f"{source} holds a {spec['class_path']}, which is not a {base.__name__}.")
    parser = ArgumentParser(exit_on_error=False, parser_mode=limited_yaml())
    parser.add_class_arguments(target, "built", skip=set(overrides), fail_untyped=False, instantiate=False)
    try:
        parsed = parser.parse_object({"built": spec.get("init_args", {})})
    except ArgumentError as error:
        raise UserError(
            f"{source} does not say how to build its {target.__name__}: {error}\n"
            "Pass what is missing to load_from_checkpoint, such as model=MyNetwork()."
        ) from error
    arguments = vars(instantiate(parser, parsed).get("built", parsed))
    return target(**(arguments | spec.get("dict_kwargs", {}) | overrides))
