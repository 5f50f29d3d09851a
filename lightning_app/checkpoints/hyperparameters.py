"""Constructor arguments that a checkpoint's settings cannot hold: objects, and what a class keeps out of it."""

import inspect
import os
import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_app.checkpoints.unpickling import describes

SECTIONS = {"model": "hyper_parameters", "data": "datamodule_hyper_parameters"}
"""For each section of the settings, the entry in which Lightning stores its hyperparameters."""

_ARGUMENTS = ("init_args", "dict_kwargs")


def parameters_of(target: type) -> dict[str, inspect.Parameter]:
    """The named parameters of a constructor, with those of the base classes that it passes ``**kwargs`` on to."""
    found: dict[str, inspect.Parameter] = {}
    for constructor in filter(inspect.isfunction, (vars(base).get("__init__") for base in target.__mro__)):
        own = list(inspect.signature(constructor).parameters.values())[1:]
        found = {one.name: one for one in own if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)} | found
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            break
    return found


def stored_arguments(checkpoint: Mapping[str, Any], target: type) -> dict[str, Any]:
    """The module's hyperparameters that are arguments of ``target`` and differ from its defaults."""
    values, parameters = checkpoint.get(SECTIONS["model"]), parameters_of(target)
    if (name := checkpoint.get("hparams_name")) != "kwargs" and isinstance(name, str):  # All came in one argument.
        values = {name: values}
    items = values.items() if isinstance(values, Mapping) else ()
    return {n: value for n, value in items if n in parameters and not describes(value, parameters[n].default)}


class LeftOut(NamedTuple):
    """An argument that its class leaves out of ``save_hyperparameters``."""

    name: str
    """As an option, such as ``data.token``."""
    owner: str
    """The name of its class."""
    is_empty: bool
    is_default: bool


def without_left_out(
    value: Any, saved: Mapping[str, tuple[type, Collection[str]]], name: str, found: list[LeftOut]
) -> Any:
    """A part of a config, less the arguments that are left out. Those are added to ``found``.

    Args:
        value: The part.
        saved: By class path, each class that calls ``save_hyperparameters``, and the arguments that it saves.
        name: The part's option.
        found: Gets the arguments.
    """
    if type(value) not in (dict, list):
        return value
    if type(value) is list or not isinstance(value.get("class_path"), str):
        inner: list[LeftOut] = []
        items = value.items() if type(value) is dict else enumerate(value)
        kept = {key: without_left_out(item, saved, name, inner) for key, item in items}
        found += [one._replace(name=name, owner="") for one in inner]  # Only the whole container is an option.
        return kept if type(value) is dict else list(kept.values())
    target, names = saved.get(value["class_path"], (None, ()))
    result = dict(value)
    for part in filter(value.get, _ARGUMENTS):
        result[part] = {}
        for key, item in value[part].items():
            if target is None or key in names:
                result[part][key] = without_left_out(item, saved, f"{name}.{key}", found)
            else:
                default = getattr(parameters_of(target).get(key), "default", inspect.Parameter.empty)
                is_default = describes(item, list(default) if isinstance(default, tuple) else default)
                found.append(LeftOut(f"{name}.{key}", target.__name__, item in (None, ""), is_default))
    return result


def still_needed(left_out: Any, given: Mapping[str, Any]) -> list[str]:
    """Those options of a checkpoint's ``left_out`` that are not among the ``given`` ones, by dotted name."""
    plain = {".".join(w for w in key.rstrip("+").split(".") if w not in _ARGUMENTS): v for key, v in given.items()}
    needed = []
    for name, owner in left_out.items() if isinstance(left_out, dict) else ():
        parent = str(name).rpartition(".")[0]
        chosen = plain.get(f"{parent}.class_path") or plain.get(parent)
        is_of_another_class = owner and chosen and str(chosen).rpartition(".")[2] != owner
        if not is_of_another_class and not any(f"{key}.".startswith(f"{name}.") for key in plain):
            needed.append(f"{name!s:.80}")
    return needed


def refers_to(value: Any, objects: Iterable[Any]) -> bool:
    """Whether pickling ``value`` would reach one of ``objects``."""
    wanted, found = set(map(id, objects)), []

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if id(item) in wanted:
                found.append(item)
            return 0 if found or isinstance(item, Tensor) else None

    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        Finder(nowhere).dump(value)
    return bool(found)
