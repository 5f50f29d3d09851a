"""The settings in a checkpoint: classes and their arguments as plain data, in the form of a config file."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from lightning_app.checkpoints import KEY
from lightning_app.checkpoints.trust import check_spec
from lightning_app.errors import UserError

T = TypeVar("T")


class _Indescribable(Exception):
    """A value, such as a lambda, that no config file could name."""


def stored_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The settings of ``checkpoint``, unchecked. A stock LightningCLI's hyperparameters stand in for them."""
    stored = checkpoint.get(KEY, {}).get("settings")
    found = dict(stored) if isinstance(stored, dict) else {}
    for section, key in (("model", "hyper_parameters"), ("data", "datamodule_hyper_parameters")):
        values = checkpoint.get(key)
        if section not in found and isinstance(values, dict) and "_class_path" in values:
            arguments = {name: value for name, value in values.items() if name not in ("_class_path", "_instantiator")}
            found[section] = {"class_path": values["_class_path"], "init_args": arguments}
    return found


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


def builder(spec: Any, base: type[T], overrides: dict[str, Any], source: str | os.PathLike[str]) -> Callable[[], T]:
    """Check ``spec``, which came from the checkpoint ``source``, and return what builds the ``base`` it describes."""
    # Here, so that a task trains and saves without the parser.
    from jsonargparse import ArgumentError, ArgumentParser

    from lightning_app.checkpoints.configuring import instantiate, limited_yaml, refusals

    if isinstance(spec, dict) and isinstance(spec.get("init_args"), dict):
        spec = spec | {"init_args": {name: value for name, value in spec["init_args"].items() if name not in overrides}}
    target = check_spec(spec, source)
    if not (isinstance(target, type) and issubclass(target, base)):
        raise UserError(f"{source} holds a {spec['class_path']}, which is not a {base.__name__}.")
    parser = ArgumentParser(exit_on_error=False, parser_mode=limited_yaml())
    parser.add_class_arguments(target, "built", skip=set(overrides), fail_untyped=False, instantiate=False)
    try:
        with refusals({}, f"A setting in {source}"):
            parsed = parser.parse_object({"built": spec.get("init_args", {})})
    except ArgumentError as error:
        raise UserError(
            f"{source} does not say how to build its {target.__name__}: {error}\n"
            "Pass what is missing to load_from_checkpoint, such as model=MyNetwork()."
        ) from error

    def build() -> T:
        arguments = vars(instantiate(parser, parsed).get("built", parsed))
        return target(**(arguments | spec.get("dict_kwargs", {}) | overrides))

    return build
