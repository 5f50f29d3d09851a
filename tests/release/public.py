"""Describes public names, signatures and command options as plain data, and finds what a later description breaks."""

import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from pkgutil import resolve_name

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def signature_of(path):
    """``[name, kind, default]`` for each parameter, or None for what is no function or has no constructor of ours."""
    target = resolve_name(path)
    function = target.__init__ if isinstance(target, type) else target
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, _default(each)] for each in parameters if each.name != "self"]


def _default(parameter):
    return None if parameter.default is parameter.empty else re.sub(r" at 0x\w+", "", repr(parameter.default))


def options_of(command):
    from lightning_app.cli import main

    with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
        main([*command.split(), "--help"])
    declarations = re.findall(r"^  (-\S+(?: \S+)*)", text.getvalue(), re.MULTILINE)
    return sorted({option for line in declarations for option in re.findall(r"(?:^|, )(--?[\w.+]+)", line)})


def breaks(released, today):
    """The ways in which a call that fitted the signature ``released`` fails, or means something else, ``today``."""
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(today)}
    kinds = {kind for _, kind, _ in today}
    found = []
    for place, (name, kind, default) in enumerate(released):
        if kind in VARIADIC:
            found += [f"{name} is gone"] if kind not in kinds else []
        elif name not in places:
            found.append(f"{name} is gone")
        else:
            new_place, new_kind, new_default = places[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and new_place != place):
                found.append(f"{name} has moved")
            if default not in (None, new_default):
                found.append(f"{name} defaults to {new_default}, not {default}")
    old = {name for name, _, _ in released}
    added = (name for name, kind, default in today if name not in old and kind not in VARIADIC and default is None)
    return found + [f"{name} is new and required" for name in added]
