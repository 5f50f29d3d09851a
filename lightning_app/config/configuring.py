"""What the command line and ``load_from_checkpoint`` share in their use of jsonargparse.

The parser tries each type of a union in turn and catches every exception on the way. So a refusal has to get past it,
and a constructor's error has to be found again beneath it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from traceback import walk_tb
from typing import Any

import jsonargparse
import yaml
from jsonargparse import ArgumentParser, Namespace

from lightning_app.config.limits import (
    MAX_CHARACTERS,
    RepeatedKey,
    Unacceptable,
    check_yaml,
    read_limited,
    refused,
)
from lightning_app.config.parser_internals import spare_copies
from lightning_app.errors import UserError


class _Refusal(BaseException):
    """Holds the refused text, the name of its file or None, and the cause."""


@cache
def limited_yaml(upgrade: Callable[[Any, str], Any] | None = None) -> str:
    """The name of a ``parser_mode`` that checks each option, file and nested file. Parse inside ``refusals()``.

    ``upgrade`` gets what was loaded, with its text, and returns what the parser is to see.
    """
    load: Callable[[str], Any] = jsonargparse.get_loader("yaml")

    def checked(text: str) -> Any:
        try:
            _check(text)
        except Unacceptable as cause:
            raise _Refusal(text, _file_holding(text), cause) from None
        try:
            return upgrade(load(text), text) if upgrade else load(text)
        except ValueError as error:  # such as for `!!int text`
            raise yaml.YAMLError(str(error)) from None

    jsonargparse.set_loader(name := f"limited_yaml_{id(upgrade)}", checked, exceptions=(yaml.YAMLError,))
    spare_copies()
    return name


def _check(text: str) -> None:
    try:
        check_yaml(text)
    except RepeatedKey:
        # The parser tries every text as YAML, also one that it then hands to a class as it is.
        if text.lstrip().startswith(("{", "[")) or "class_path" in text or _file_holding(text):
            raise
        check_yaml(text, unique_keys=False)


def _file_holding(text: str) -> Path | None:
    """The parser gives a loader only a file's text, but does so from within that file's folder."""
    start = text[: MAX_CHARACTERS + 1]
    with suppress(OSError):
        for path in sorted(Path.cwd().iterdir()):
            with suppress(OSError, UnicodeError):
                if (
                    path.is_file()
                    and 0 <= path.stat().st_size - len(text) <= 3 * len(text)
                    and read_limited(path) == start
                ):
                    return path
    return None


@contextmanager
def refusals(origins: Mapping[str | None, str], otherwise: str) -> Iterator[None]:
    """Turn what ``limited_yaml`` refuses into a UserError.

    Args:
        origins: For the text of each option's value, the option.
        otherwise: What to call a text that is neither one of those nor a file's.
    """
    try:
        yield
    except _Refusal as refusal:
        text, file, cause = refusal.args
        raise refused(origins.get(text) or file or otherwise, cause) from None
    except (RecursionError, MemoryError):
        raise UserError(f"{otherwise} names a config file that includes itself, or is far too large.") from None


def instantiate(parser: ArgumentParser, config: Namespace, **options: Any) -> Namespace:
    """Build the classes of ``config``. What a constructor raises is raised as it is."""
    build = getattr(parser, "instantiate", None) or parser.instantiate_classes  # renamed in jsonargparse 4.49
    try:
        return build(config, **options)
    except Exception as error:
        original = next(_from_constructors(error, set()), error)
    raise original


def _from_constructors(error: BaseException | None, seen: set[int]) -> Iterator[Exception]:
    if not isinstance(error, Exception) or id(error) in seen:
        return
    seen.add(id(error))
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if frames and not frames[-1].f_globals.get("__name__", "").startswith("jsonargparse"):
        yield error
    # Of a union's errors only the first becomes the cause, and the others stay in a list of the frame that raised.
    lists = [value for value in frames[-1].f_locals.values() if isinstance(value, list)] if frames else []
    for inner in (error.__cause__, *(item for value in lists for item in value)):
        yield from _from_constructors(inner, seen)
