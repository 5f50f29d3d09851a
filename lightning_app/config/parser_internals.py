"""Every private name of jsonargparse that the package relies on."""

from copy import deepcopy
from typing import Any

import jsonargparse


def spare_copies() -> None:
    """Keep the parser's time linear in the length of a typed list. It holds for the rest of the process."""
    if getattr(internals := getattr(jsonargparse, "_typehints", None), "deepcopy", None) is deepcopy:
        vars(internals)["deepcopy"] = _copy_sparingly


def _copy_sparingly(value: Any) -> Any:
    """``deepcopy`` for the parser, which copies a whole typed list for each of its items: hours, for a vocabulary.

    It only reads the value as given, and an earlier list of words or numbers, so these are not copied.
    """
    if not (isinstance(value, dict) and {"orig_val", "prev_val"} <= value.keys()):
        return deepcopy(value)
    given, earlier = value["orig_val"], value["prev_val"]
    is_plain = isinstance(earlier, list) and earlier and isinstance(earlier[0], str | int | float)
    kept = {"orig_val": given} | ({"prev_val": earlier} if is_plain else {})
    return deepcopy({name: item for name, item in value.items() if name not in kept}) | kept
