"""The parser, which knows our strategies by their short names."""

import json
import re
from argparse import ArgumentError
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lightning_app.cli.arguments import STRATEGIES, pairs
from lightning_app.config.limits import InvalidConfig
from lightning_app.errors import UserError

_STRATEGY = "trainer.strategy"
_SECTIONS = ("trainer", "last_checkpoint")
# The parser tells of every way in which it tried to read a value. These lines say nothing of what is wrong.
_ATTEMPTS = re.compile(
    r"Does not validate against|Subtypes: |Errors:$|Given value|Expected a <class 'NoneType'>|Expected a path but"
)


class Parser(LightningArgumentParser):
    """Turns a strategy's name into its class path as soon as it is read, so that options may follow the name."""

    def parse_command_line(self, arguments: list[str]) -> Namespace:
        """Parse ``arguments``, raising UserError for what is wrong with them."""
        expanded = []
        for option, value in pairs(arguments):
            if option == f"--{_STRATEGY}.help":
                value = STRATEGIES.get(str(value), value)
            elif option == f"--{_STRATEGY}" and (path := _strategy_path(value)):
                value = json.dumps({"class_path": path})
            elif option in ("--model", "--data") and str(value).endswith(".py"):
                raise UserError(f"{option} takes a class and not a file, as in {Path(str(value)).stem}.ClassName.")
            expanded.append(option if value is None else f"{option}={value}")
        try:
            return _expand(self.parse_args(expanded))
        except (ArgumentError, UnicodeDecodeError) as error:
            named = re.search(r'key "(model|data)".*?class_path \'([\w.]+)\'', str(error), re.DOTALL)
            option = "--{}.help {}".format(*named.groups()) if named else "--help"
            raise UserError(f"{_shorten(error)}\nFor the options, see: {self.prog} {option}") from error

    def parse_string(self, *args: Any, **kwargs: Any) -> Namespace:
        config = super().parse_string(*args, **kwargs)
        for section in _SECTIONS:
            if config.get(section) is None:  # With all its lines commented out, it would erase the defaults.
                config.pop(section)
        return config

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        try:
            return _expand(super().parse_path(path, *args, **kwargs))
        except (ArgumentError, InvalidConfig, UnicodeDecodeError, yaml.YAMLError) as error:
            raise UserError(f"{path} is not a valid config: {_shorten(error)}") from error


def _shorten(error: Exception) -> str:
    text = re.sub(r"Type typing\.Callable.*? a callable class: ", "", str(error))
    text = re.sub(r'Parser key "(.*?)"', r"In \1", text)
    lines = (line.strip().removeprefix("- ") for line in text.splitlines())
    kept = [re.sub(r"<class '(.*?)'>", r"\1", line) for line in lines if line and not _ATTEMPTS.match(line)]
    return "\n  ".join(line if len(line) <= 500 else f"{line[:500]}..." for line in kept[:30])


def _expand(config: Namespace) -> Namespace:
    for section in _SECTIONS:
        if not isinstance(value := config.get(section), Namespace | None):
            raise ArgumentError(None, f"{section} must hold options by name, but it is {value!r:.80}.")
    if path := _strategy_path(config.get(_STRATEGY)):
        config[_STRATEGY] = Namespace(class_path=path)
    return config


def _strategy_path(value: Any) -> str | None:
    """The class path that ``value`` stands for, unless it is one of Lightning's names or already says more."""
    if not isinstance(value, str):
        return None
    return value if re.fullmatch(r"(\w+\.)+[A-Z]\w*", value) else STRATEGIES.get(value)
