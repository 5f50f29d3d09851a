"""Whatever is imported is declared, and is not there only because another package happens to need it."""

import ast
import json
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OURS = {"lightning_app", "benchmarks", "tests"}
distributions = cache(packages_distributions)


def normalised(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def declared(extras):
    lists = [PROJECT["dependencies"], *(PROJECT["optional-dependencies"][extra] for extra in extras)]
    return {normalised(requirement) for requirements in lists for requirement in requirements}


def imported(path):
    """Each package that a file imports, and whether it does so outside any function."""
    source = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = ("".join(cell["source"]) for cell in json.loads(source)["cells"] if cell["cell_type"] == "code")
        source = re.sub(r"(?m)^[%!].*", "", "\n".join(cells))
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0], node in tree.body


def undeclared(folder, extras, extras_in_functions=()):
    files = [path for pattern in ("*.py", "*.ipynb") for path in folder.rglob(pattern)]
    known = OURS | sys.stdlib_module_names | {path.stem for path in files if folder.name != "lightning_app"}
    allowed = {True: declared(extras), False: declared([*extras, *extras_in_functions])}
    return {
        f"{name} in {path.name}"
        for path in files
        for name, at_top in imported(path)
        if name not in known and not allowed[at_top] & set(map(normalised, distributions().get(name, [name])))
    }


def test_the_package_declares_what_it_imports_and_needs_no_extra_to_be_imported():
    for_users = set(PROJECT["optional-dependencies"]) - {"dev", "benchmarks", "notebooks", "libraries"}
    assert undeclared(ROOT / "lightning_app", [], for_users) == set()


@pytest.mark.parametrize(
    ("folder", "extras"),
    [("benchmarks", ["benchmarks"]), ("notebooks", ["notebooks"]), ("tests", list(PROJECT["optional-dependencies"]))],
)
def test_an_extra_declares_what_its_folder_imports(folder, extras):
    assert undeclared(ROOT / folder, extras) == set()


def test_a_package_that_only_comes_with_another_is_found(tmp_path):
    (tmp_path / "code.py").write_text("import os, yaml, sklearn.svm\nfrom sympy import S\ndef f():\n    import psutil")
    assert undeclared(tmp_path, []) == {"sympy in code.py", "psutil in code.py"}


def test_the_onnx_extra_leaves_out_the_onnxscript_versions_that_cannot_export_an_lstm():
    [requirement] = [one for one in PROJECT["optional-dependencies"]["onnx"] if normalised(one) == "onnxscript"]
    assert tuple(map(int, requirement.partition(">=")[2].split("."))) >= (0, 6, 2)
