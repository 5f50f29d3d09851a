"""Limits on configs and stored settings, checked before they are built or walked.

A few lines of YAML can stand for billions of values by aliases, and a pickle can do the same by sharing a list. So
each shared part is measured once, and counted as often as it is used.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from lightning_app.errors import UserError

MAX_CHARACTERS = 10_000_000
MAX_VALUES = 1_000_000  # There is room for a multilingual vocabulary of 250,000 tokens with their numbers.
MAX_ALIASED = 10_000
MAX_DEPTH = 32

_PartsOf = Callable[[Any], Iterable[Any] | None]
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_LONG = f"it is longer than the limit of {MAX_CHARACTERS:,} characters"
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_ENDLESS = "it contains itself"


class Unacceptable(Exception):
    """Holds the cause. The caller knows the file or option, and turns it into a UserError."""


class RepeatedKey(Unacceptable):
    """A fault in a config, but not in a text that only looks like one, such as a prompt with several examples."""


def refused(origin: str | Path, cause: Unacceptable) -> UserError:
    """The error for a config that came from the file or option ``origin``."""
    remedy = " Keep large values in a file that your class reads." if "limit of" in str(cause) else ""
    return UserError(f"{origin} is not a valid config: {cause}.{remedy}")


@dataclass
class _Size:
    """Of a value with all that it holds, once the shared parts are written out."""

    values: int = 1
    characters: int = 0
    depth: int = 0
    aliased: int = 0

    def again(self) -> "_Size":
        """The size of a further use, for which only one value is written."""
        return replace(self, aliased=self.values - 1)

    def add(self, part: "_Size") -> None:
        self.values += part.values
        self.aliased += part.aliased
        self.characters += part.characters
        self.depth = max(self.depth, part.depth + 1)

    def excess(self) -> str | None:
        if self.aliased > MAX_ALIASED:
            return f"its aliases add more than the limit of {MAX_ALIASED:,} values"
        if self.values > MAX_VALUES:
            return f"it holds more than the limit of {MAX_VALUES:,} values"
        if self.characters > MAX_CHARACTERS:
            return f"{_TOO_LONG}, counting each use of an alias"
        return _TOO_DEEP if self.depth > MAX_DEPTH else None


@dataclass
class _Open:
    """A YAML list or mapping whose end has not been read yet."""

    start: yaml.CollectionStartEvent
    size: _Size = field(default_factory=_Size)
    items: int = 0
    key_lines: dict[tuple[str, str], int] = field(default_factory=dict)

    def note_key(self, key: yaml.ScalarEvent, line: int) -> None:
        # The tag tells the number 1 from the text "1".
        identity = (key.tag or yaml.resolver.Resolver().resolve(yaml.ScalarNode, key.value, key.implicit), key.value)
        if identity in self.key_lines and key.value != "<<":
            raise RepeatedKey(
                f"line {line} repeats the key {key.value[:80]!r} of line {self.key_lines[identity]}, and only the "
                "last would count. Merge the two"
            )
        self.key_lines[identity] = line


def read_limited(path: Path) -> str:
    """The text of a config file, of which no more is read than ``check_yaml`` needs to refuse it."""
    with path.open() as file:
        return file.read(MAX_CHARACTERS + 1)


def load_yaml(text: str, unique_keys: bool = True) -> Any:
    """``yaml.safe_load``, after ``check_yaml``."""
    check_yaml(text, unique_keys)
    return yaml.load(text, _LOADER)


def check_yaml(text: str, unique_keys: bool = True) -> None:
    """Raise ``Unacceptable`` for a repeated key or a passed limit. Faults of syntax are left to whoever loads it."""
    if len(text) > MAX_CHARACTERS:
        raise Unacceptable(_TOO_LONG)
    _measure_yaml(text, 0, unique_keys)


def _measure_yaml(text: str, depth: int, unique_keys: bool) -> _Size:
    whole, anchors = _Size(values=0), dict[str | None, _Size | None]()
    stack: list[_Open] = []
    for event in _events(text):
        line = event.start_mark.line + 1
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event))
            anchors[event.anchor] = None
            if depth + len(stack) > MAX_DEPTH:
                raise Unacceptable(f"at line {line}, {_TOO_DEEP}")
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            size = anchors[closed.start.anchor] = closed.size
        elif isinstance(event, yaml.AliasEvent):
            if (named := anchors.get(event.anchor, _Size())) is None:
                raise Unacceptable(f"at line {line}, {_ENDLESS} through the alias *{event.anchor}")
            size = named.again()
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = _Size(characters=len(event.value))
            # The parser reads a quoted text that holds YAML as that YAML.
            if event.style and depth < MAX_DEPTH and any(mark in event.value for mark in "[{*-?"):
                inner = _measure_yaml(event.value, depth + len(stack) + 1, unique_keys=False)
                size.values, size.aliased = max(inner.values, 1), inner.aliased
        else:
            continue
        if stack:
            parent = stack[-1]
            is_key = isinstance(parent.start, yaml.MappingStartEvent) and parent.items % 2 == 0
            if unique_keys and is_key and isinstance(event, yaml.ScalarEvent):
                parent.note_key(event, line)
            parent.items += 1
        total = stack[-1].size if stack else whole
        total.add(size)
        if stack and (excess := total.excess()):
            raise Unacceptable(f"at line {line}, {excess}")
    return whole


def _events(text: str) -> Iterator[Any]:
    try:
        yield from yaml.parse(text, _LOADER)
    except (yaml.YAMLError, UnicodeError) as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, and newer versions meet a limit of their own first.
            raise Unacceptable(_TOO_DEEP) from None


def _items_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return [*value.keys(), *value.values()]
    return value if isinstance(value, list | tuple | set | frozenset) else None


def check_settings(settings: Any) -> None:
    """Raise ``Unacceptable`` if unpickled ``settings`` pass the limits of a config."""
    if excess := _Walk(_items_of, MAX_VALUES).measure(settings).excess():
        raise Unacceptable(excess)


def check_sharing(entries: Any, parts_of: _PartsOf = _items_of) -> None:
    """Raise ``Unacceptable`` if ``entries``, which may be of any size, are far more to walk through than to store.

    ``parts_of`` gives the values inside a value, or None for one that holds none.
    """
    walk = _Walk(parts_of)
    size = walk.measure(entries)
    if size.values > 100 * walk.stored + MAX_ALIASED:
        raise Unacceptable(f"{walk.stored:,} stored values stand for {size.values:,}")


class _Walk:
    def __init__(self, parts_of: _PartsOf, most_values: float = float("inf")) -> None:
        self.parts_of, self.most_values = parts_of, most_values
        self.stored = 0
        self._sizes: dict[int, _Size | None] = {}

    def measure(self, value: Any, depth: int = 0) -> _Size:
        self.stored += 1
        if not (seen := id(value) in self._sizes):
            if (parts := self.parts_of(value)) is None:
                return _Size(characters=len(value) if isinstance(value, str | bytes) else 0)
            if depth >= MAX_DEPTH:
                raise Unacceptable(_TOO_DEEP)
            self._sizes[id(value)], size = None, _Size()
            for item in parts:
                size.add(self.measure(item, depth + 1))
                if size.values > self.most_values:
                    break
            self._sizes[id(value)] = size
        if (known := self._sizes[id(value)]) is None:
            raise Unacceptable(_ENDLESS)
        if depth + known.depth > MAX_DEPTH:
            raise Unacceptable(_TOO_DEEP)
        return known.again() if seen else known
