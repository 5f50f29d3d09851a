"""The notebooks can be read without being run."""

import re

import nbformat
import pytest

from tests.notebooks.kernel import NOTEBOOKS, code_cells, count_images, read, text_of

NAMES = ["1_three_ways.ipynb", "2_digits.ipynb", "3_blood_pressure.ipynb"]
ABSOLUTE_PATH = re.compile(r"(?<![\w.</])/[\w.-]+/|\b[A-Z]:\\|site-packages")


def test_no_notebook_is_left_out():
    assert sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_holds_the_outputs_of_one_clean_run(name):
    notebook = read(name)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert count_images(cells) >= 3
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"] == []
    assert not re.search(r"[\r\x1b]", text_of(cells)), "a progress bar or colour codes"
    assert (NOTEBOOKS / name).stat().st_size < 500_000


@pytest.mark.parametrize("name", NAMES)
def test_it_names_no_local_path_and_its_links_lead_somewhere(name):
    notebook = read(name)
    sources = "\n".join(cell.source for cell in notebook.cells)
    assert ABSOLUTE_PATH.findall("\n".join([sources, text_of(code_cells(notebook)), str(notebook.metadata)])) == []
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", prose)
    assert [link for link in links if not (NOTEBOOKS / link).exists()] == []
