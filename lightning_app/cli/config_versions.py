"""The versions of a run's ``config.yaml``, which lists every option, and so also the defaults of its release."""

from typing import Any

from lightning_app.cli.arguments import STRATEGIES

HEADER = "lightning_app config, version 2"
_REMOVED = ("check_division", "find_unused_parameters")
_DEFAULTS_OF_VERSION_1 = {"whole_batch": False, "schedule": "1f1b"}


def upgraded(config: Any, text: str) -> Any:
    """``config``, which was read from ``text``. Version 1 has Lightning's header alone, or ``check_division``."""
    strategy = config
    for key in ("trainer", "strategy"):
        strategy = strategy.get(key) if isinstance(strategy, dict) else None
    if isinstance(strategy, dict) and strategy.get("class_path") in STRATEGIES.values():
        options = strategy["init_args"] if isinstance(strategy.get("init_args"), dict) else {}
        is_old = "check_division" in options or (text.startswith("# lightning.pytorch==") and HEADER not in text)
        defaults = [name for name, value in _DEFAULTS_OF_VERSION_1.items() if is_old and options.get(name) == value]
        for name in (*_REMOVED, *defaults):
            options.pop(name, None)
    return config
