"""The parser, which knows our strategies by their short names, and a first look at the arguments."""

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


class Parser(LightningArgumentParser):
    """Turns a strategy's name into its class path as soon as it is read, so that options may follow the name."""

    def parse_command_line(self, arguments: list[str]) -> Namespace:
        """Parse ``arguments``, raising UserError for what is wrong with them."""
        expanded = []
        for option, value in _pairs(arguments):
            if option in (f"--{_STRATEGY}", f"--{_STRATEGY}.help"):
                value = STRATEGIES.get(str(value), value)
            expanded.append(option if value is None else f"{option}={value}")
        try:
            return _expand(self.parse_args(expanded))
        except ArgumentError as error:
            raise UserError(f"{error}\nFor the options, see: {self.prog} --help") from error

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Namespace:
        try:
            return _expand(super().parse_path(path, *args, **kwargs))
        except (ArgumentError, UnicodeDecodeError, yaml.YAMLError) as error:
            raise UserError(f"{path} is not a valid config: {error}") from error


def _expand(config: Namespace) -> Namespace:
    strategy = config.get(_STRATEGY)
    if isinstance(strategy, str) and strategy in STRATEGIES:
        config[_STRATEGY] = Namespace(class_path=STRATEGIES[strategy])
    return config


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
