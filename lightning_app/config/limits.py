"""Limits on configs and stored settings, checked before they are built.

A few lines of YAML can stand for billions of values by aliases, and a pickle can do the same by sharing a list. So a
shared part counts as often as it is used, and the counting stops at the limit.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import yaml

MAX_CHARACTERS = 10_000_000
MAX_VALUES = 1_000_000  # There is room for a multilingual vocabulary of 250,000 tokens with their numbers.
MAX_DEPTH = 32

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class InvalidConfig(ValueError):
    """Holds the cause. The caller knows the file or option, and turns it into a UserError."""


class RepeatedKey(InvalidConfig):
    """A fault in a config, but not in a text that only looks like one, such as a prompt with several examples."""


def load_yaml(text: str, unique_keys: bool = True) -> Any:
    """``yaml.safe_load``, after ``check_yaml``."""
    check_yaml(text, unique_keys)
    try:
        return yaml.load(text, _LOADER)
    except (KeyError, AttributeError):  # PyYAML's constructors raise these for text such as "!!bool x".
        raise InvalidConfig("a value does not fit its tag") from None


def check_yaml(text: str, unique_keys: bool = True) -> None:
    """Raise ``InvalidConfig`` for a repeated key or a passed limit. Faults of syntax are left to whoever loads it."""
    _require(len(text), MAX_CHARACTERS, "characters")
    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # The composer recurses in C, and would overflow the stack.
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _require(depth, MAX_DEPTH, "levels of nesting")
        for node in check_settings(yaml.compose(text, _LOADER)):
            if unique_keys and isinstance(node, yaml.MappingNode):
                _check_keys(node)
    except (yaml.YAMLError, UnicodeError) as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and may meet a limit of its own first.
            _require(MAX_DEPTH + 1, MAX_DEPTH, "levels of nesting")


def check_settings(settings: Any) -> list[Any]:
    """All values in ``settings``, which are plain data or YAML nodes. Raises ``InvalidConfig`` past a limit."""
    values, start, characters = [settings], 0, 0
    for depth in range(MAX_DEPTH + 2):
        level, start = values[start:], len(values)
        for value in level:
            _require(depth, MAX_DEPTH, "levels of nesting")
            text = value.value if isinstance(value, yaml.ScalarNode) else value
            characters += len(text) if isinstance(text, str) else 0
            values += _parts_of(value)
            _require(characters, MAX_CHARACTERS, "characters")
            _require(len(values), MAX_VALUES, "values")
    return values


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, yaml.CollectionNode):
        return chain.from_iterable(value.value) if isinstance(value, yaml.MappingNode) else value.value
    if isinstance(value, Mapping):
        return chain(value.keys(), value.values())
    return value if isinstance(value, list | tuple | set | frozenset) else ()


def _require(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidConfig(f"it has more than {limit:,} {unit} (see Limits in docs/commands.md)")


def _check_keys(mapping: yaml.MappingNode) -> None:
    lines: dict[tuple[str, str], int] = {}  # The tag tells the number 1 from the text "1".
    for key in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
        line = key.start_mark.line + 1
        if earlier := lines.get((key.tag, key.value)):
            raise RepeatedKey(
                f"line {line} repeats the key {key.value[:80]!r} of line {earlier}, and only the last would count. "
                "Merge the two"
            )
        lines[key.tag, key.value] = line
