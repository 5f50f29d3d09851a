"""A first look at the arguments, which needs neither the parser nor torch."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lightning_app.config.limits import MAX_CHARACTERS, InvalidConfig, load_yaml
from lightning_app.errors import UserError

STRATEGIES = {
    "ddp": "lightning_app.strategies.DDPStrategy",
    "fsdp": "lightning_app.strategies.FSDP2Strategy",
    "pipeline": "lightning_app.strategies.PipelineStrategy",
}


def pairs(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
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
    return [word for pair in pairs(arguments) if pair[0] != option for word in pair if word is not None]


def given_options(arguments: list[str]) -> dict[str, Any]:
    """What the user has set, in options and config files, by dotted name and unchecked.

    The full parser cannot tell: it takes ``--data.batch_size`` only once it knows the data module, which may be
    named by the checkpoint that these same arguments point to. Whatever is wrong here, it reports later.
    """
    given: dict[str, Any] = {}
    for option, value in pairs(arguments):
        name = option.removeprefix("--")
        if name == "config":
            content = _read(option, value)
            if isinstance(content, str) and "://" not in content and not Path(str(value)).exists():
                hint = " `lightning-app init` writes the shipped ones." if content.startswith("configs") else ""
                raise UserError(f"The config file {value} does not exist.{hint}")
            given |= _flatten(content, "")
        elif name in ("model", "data", "trainer"):
            content = _read(option, value)
            given |= _flatten({"class_path": content} if isinstance(content, str) else content, name)
        else:
            _read(option, value, is_config=str(value).endswith((".yaml", ".yml")))  # The parser would not name it.
            given[name] = None if value == "null" else value
    return given


def _read(option: str, value: str | None, is_config: bool = True) -> Any:
    """A config may be a file's name. Any other value may be a text that only looks like YAML, and repeat its keys."""
    is_file = False
    try:
        is_file = is_config and value is not None and len(value) < 255 and Path(value).is_file()
        with Path(str(value)).open() if is_file else io.StringIO(value) as file:
            text = file.read(MAX_CHARACTERS + 1)
        return load_yaml(text, unique_keys=is_config or text.startswith(("{", "[")))
    except InvalidConfig as cause:
        origin = value if is_file else f"The value of {option}"
        raise UserError(f"{origin} is not a valid config: {cause}.") from None
    except (OSError, ValueError, yaml.YAMLError):
        return None


def _flatten(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    parts = (_flatten(item, f"{name}.{key}".lstrip(".")) for key, item in value.items())
    return {key: item for part in parts for key, item in part.items()}


def processes_wanted(arguments: list[str]) -> int:
    """How many processes one of our strategies will probably start on this machine."""
    given = given_options(arguments)
    strategy = given.get("trainer.strategy.class_path") or given.get("trainer.strategy") or "ddp"
    devices = str(given.get("trainer.devices"))
    only_asks = any(word == "-h" or word.endswith("help") or word.startswith("--print_config") for word in arguments)
    ours = strategy in (*STRATEGIES, *STRATEGIES.values())
    return int(devices) if ours and devices.isdecimal() and not only_asks else 1
