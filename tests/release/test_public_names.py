"""The names and options that the manual of release 0ed2699 shows keep working."""

import json
from pkgutil import resolve_name

import pytest

from tests.release.jobs import STORED
from tests.release.public import breaks, options_of, signature_of

NAMES, MODULES, OPTIONS = (
    json.loads((STORED / f"{name}.json").read_text()) for name in ("names", "modules", "options")
)

IN_CHANGELOG = {
    "DDPStrategy": [
        "find_unused_parameters is gone",
        *(f"{name} has moved" for name in ("sharded_checkpoints", "timeout", "compile")),
    ],
    "PipelineStrategy": ["schedule defaults to None, not '1f1b'"],
}


@pytest.mark.parametrize("path", NAMES)
def test_a_name_imports_and_takes_the_same_calls(path):
    today = signature_of(path)
    if NAMES[path] is not None:
        assert set(breaks(NAMES[path], today)) == set(IN_CHANGELOG.get(path.partition(":")[2], ()))


def test_each_package_still_exports_its_names():
    for module, name in (path.split(":") for path in NAMES):
        exported = getattr(resolve_name(module), "__all__", None)
        assert "." in name or exported is None or name in exported, f"{module}.__all__ lacks {name}"


def test_the_classes_that_checkpoints_name_stay_in_their_modules():
    assert {path: resolve_name(path).__module__ for path in MODULES} == MODULES


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_keeps_its_options(cli, command):
    assert set(OPTIONS[command]) - set(options_of(command)) == set()


def released(rows, size=2, *, mode="a", **more): ...
def extended(rows, size=2, extra=None, *, mode="a", other=1, **more): ...
def inserted(rows, extra=None, size=2, *, mode="a", **more): ...
def renamed(data, size=3, *, mode="a"): ...


@pytest.mark.parametrize(
    ("today", "found"),
    [
        ("extended", []),
        ("inserted", ["size has moved"]),
        ("renamed", ["rows is gone", "size defaults to 3, not 2", "more is gone", "data is new and required"]),
    ],
)
def test_a_break_is_told_from_an_addition(today, found):
    assert breaks(signature_of(f"{__name__}:released"), signature_of(f"{__name__}:{today}")) == found
