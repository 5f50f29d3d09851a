"""What the command line and ``load_from_checkpoint`` share in their use of jsonargparse."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from lightning_app.config.limits import RepeatedKey, check_yaml
from lightning_app.config.parser_internals import spare_copies
from lightning_app.errors import UserError

_UNION_FAILED = "Does not validate against"
# The parser tells of every way in which it tried to read a value. These lines say nothing of what is wrong.
_ATTEMPTS = re.compile(
    rf"{_UNION_FAILED}|Subtypes: |Errors:$|Given value|Expected a <class 'NoneType'>|Expected a path but"
)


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
        while str(first).startswith(_UNION_FAILED) and first.__cause__:
            first = first.__cause__
        if first is not error and str(first).startswith("Expected a"):  # The constructor was that of a later type.
            raise UserError(shorten(error)) from None
    raise first


def shorten(error: Exception) -> str:
    """The lines of a parser's error that say what is wrong."""
    text = re.sub(r"Type typing\.Callable.*? a callable class: ", "", str(error))
    text = re.sub(r'Parser key "(.*?)"', r"In \1", text)
    lines = (line.strip().removeprefix("- ") for line in text.splitlines())
    kept = [re.sub(r"<class '(.*?)'>", r"\1", line) for line in lines if line and not _ATTEMPTS.match(line)]
    return "\n  ".join(line if len(line) <= 500 else f"{line[:500]}..." for line in kept[:30])
