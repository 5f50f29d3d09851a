"""Telling torch's operations apart, for the modes that watch the user's code."""

from typing import Any

VIEWS = frozenset(f"{name}__get__" for name in ("T", "mT", "H", "mH", "real", "imag"))
"""The properties of a tensor that give its values in another form."""


def name_of_operation(function: Any) -> str:
    """Reading and setting a property are called, for instance, ``grad__get__`` and ``grad__set__``."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") + name if name in ("__get__", "__set__") else name
