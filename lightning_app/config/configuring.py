"""What the command line and ``load_from_checkpoint`` share in their use of jsonargparse."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from lightning_app.config.limits import RepeatedKey, check_yaml
from lightning_app.config.parser_internals import spare_copies


@cache
def limited_yaml(upgrade: Callable[[Any, str], Any] | None = None) -> str:
    """The name of a ``parser_mode`` that checks each option, file and nested file against the limits.

    ``upgrade`` gets what was loaded, with its text, and returns what the parser is to see.
    """
    load: Callable[[str], Any] = jsonargparse.get_loader("yaml")

    def checked(text: str) -> Any:
        try:
            check_yaml(text)
        except RepeatedKey as error:
            if text.lstrip().startswith(("{", "[")) or "class_path" in text:
                raise
            raise yaml.YAMLError(str(error)) from None  # The parser then takes the text, such as a prompt, as it is.
        try:
            return upgrade(load(text), text) if upgrade else load(text)
        except ValueError as error:  # such as for `!!int text`
            raise yaml.YAMLError(str(error)) from None

    jsonargparse.set_loader(name := f"limited_yaml_{id(upgrade)}", checked, exceptions=(yaml.YAMLError,))
    spare_copies()
    return name


def instantiate(parser: ArgumentParser, config: Namespace, **options: Any) -> Namespace:
    """Build the classes of ``config``. For a union of types, the parser wraps the error of the first that it tried."""
    try:
        return parser.instantiate(config, **options)
    except ValueError as error:
        first: BaseException = error
        while str(first).startswith("Does not validate against") and first.__cause__:
            first = first.__cause__
    raise first
