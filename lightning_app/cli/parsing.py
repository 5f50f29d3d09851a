"""The parser, which knows our strategies by their short names, and a first look at the arguments."""

import json
import re
from argparse import ArgumentError
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lightning_app.errors import UserError

STRATEGIES = {
    "ddp": "lightning_app.strategies.DDPStrategy",
    "fsdp": "lightning_app.strategies.FSDP2Strategy",
    "pipeline": "lightning_app.strategies.PipelineStrategy",
}
_STRATEGY = "trainer.strategy"
# The parser tells of every way in which it tried to read a value. These lines say nothing of what is wrong.
_ATTEMPTS = re.compile(
    r"Does not validate against|Subtypes: |Errors:$|Given value|Expected a <class 'NoneType'>|Expected a path but"
)


class Parser(LightningArgumentParser):
    """Turns a strategy's name into its class path as soon as it is read, so that options may follow the name."""

    def parse_command_line(self, arguments: list[str]) -> Namespace:
        """Parse ``arguments``, raising UserError for what is wrong with them."""
        expanded = []
        for option, value in _pairs(arguments):
            if option == f"--{_STRATEGY}.help":
                value = STRATEGIES.get(str(value), value)
            elif option == f"--{_STRATEGY}" and (path := _strategy_path(value)):
                value = json.dumps({"class_path": path})
            expanded.append(option if value is None else f"{option}={value}")
        try:
            return _expand(self.parse_args(expanded))
        except ArgumentError as error:
            raise UserError(f"{_shorten(error)}\nFor the options, see: {self.prog} --help") from error

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        try:
            return _expand(super().parse_path(path, *args, **kwargs))
        except (ArgumentError, UnicodeDecodeError, yaml.YAMLError) as error:
            raise UserError(f"{path} is not a valid config: {_shorten(error)}") from error


def _shorten(error: Exception) -> str:
    text = re.sub(r"Type typing\.Callable.*? a callable class: ", "", str(error))
    text = re.sub(r'Parser key "(.*?)"', r"In \1", text)
    lines = (line.strip().removeprefix("- ") for line in text.splitlines())
    kept = [re.sub(r"<class '(.*?)'>", r"\1", line) for line in lines if line and not _ATTEMPTS.match(line)]
    return "\n  ".join(kept)


def _expand(config: Namespace) -> Namespace:
    if path := _strategy_path(config.get(_STRATEGY)):
        config[_STRATEGY] = Namespace(class_path=path)
    return config


def _strategy_path(value: Any) -> str | None:
    """The class path that ``value`` stands for, unless it is one of Lightning's names or already says more."""
    if not isinstance(value, str):
        return None
    return value if re.fullmatch(r"(\w+\.)+[A-Z]\w*", value) else STRATEGIES.get(value)


def _pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each option with its value, whether they were given as one word or as two."""
    remaining = list(arguments)
    while remaining:
        word = remaining.pop(0)
        word = "--config" if word == "-c" else word
        option, equals, value = word.partition("=")
        if word.startswith("--") and equals:
            yield option, value
        elif word.startswith("--") and remaining and not remaining[0].startswith(("--", "-c", "-h")):
            yield word, remaining.pop(0)
        else:
            yield word, None


def without(arguments: list[str], option: str) -> list[str]:
    """``arguments`` less ``option`` and its value."""
    return [word for pair in _pairs(arguments) if pair[0] != option for word in pair if word is not None]


def glance(arguments: list[str]) -> dict[str, Any]:
    """What the user has set, in options and config files, by dotted name and unchecked.

    The full parser cannot tell: it takes ``--data.batch_size`` only once it knows the data module, which may be
    named by the checkpoint that these same arguments point to. Whatever is wrong here, it reports later.
    """
    given: dict[str, Any] = {}
    for option, value in _pairs(arguments):
        name = option.removeprefix("--")
        if name == "config":
            content = _read(value)
            if isinstance(content, str) and "://" not in content and not Path(str(value)).exists():
                hint = " `lightning-app init` writes the shipped ones." if content.startswith("configs") else ""
                raise UserError(f"The config file {value} does not exist.{hint}")
            given |= _flatten(content, "")
        elif name in ("model", "data", "trainer"):
            content = _read(value)
            given |= _flatten({"class_path": content} if isinstance(content, str) else content, name)
        else:
            given[name] = None if value == "null" else value
    return given


def _read(value: str | None) -> Any:
    try:
        is_file = value is not None and len(value) < 255 and Path(value).is_file()
        return yaml.safe_load(Path(str(value)).read_text() if is_file else value or "")
    except (OSError, ValueError, yaml.YAMLError):
        return None


def _flatten(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    parts = (_flatten(item, f"{name}.{key}".lstrip(".")) for key, item in value.items())
    return {key: item for part in parts for key, item in part.items()}
