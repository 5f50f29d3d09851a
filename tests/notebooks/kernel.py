"""Running a notebook's cells in a kernel of this interpreter, and reading its variables afterwards."""

import ast
import copy
import os
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def read(name):
    return nbformat.read(NOTEBOOKS / name, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def text_of(cells):
    """All that the cells show, but for images."""
    outputs = [output for cell in cells for output in cell.outputs]
    shown = [output.get("data", {"text/plain": output.get("text", "")}) for output in outputs]
    return "\n".join(value for data in shown for kind, value in data.items() if kind.startswith("text/"))


def count_images(cells):
    return sum("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)


class Kernel:
    def __init__(self, client, cells):
        self.client, self.cells = client, cells

    def run_notebook(self, **settings):
        """Run it from top to bottom, with other values for the ``settings`` of its first cell. Returns its text."""
        cells = copy.deepcopy(self.cells)
        for name, value in settings.items():
            assert cells[0].source.startswith(f"{name} = ")
            cells[0].source += f"\n{name} = {value!r}"
        for cell in cells:
            self._execute(cell)
        assert count_images(cells) == count_images(self.cells)
        return text_of(cells)

    def value(self, expression):
        """The value of an expression that gives numbers, text, or containers of those."""
        return ast.literal_eval(text_of([self._execute(nbformat.v4.new_code_cell(f"print(repr({expression}))"))]))

    def _execute(self, cell):
        self.client.nb.cells.append(cell)
        return self.client.execute_cell(cell, len(self.client.nb.cells) - 1)


@contextmanager
def kernel_for(name, folder):
    """A kernel for the notebook ``name``, which must leave nothing in its working, cache and temporary folders."""
    watched = current, cache, temporary = [folder / part for part in ("current", "cache", "temporary")]
    for each in watched:
        each.mkdir()
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",  # On a busy machine, threads that wait for each other cost minutes.
        "TMPDIR": str(temporary),
        "XDG_CACHE_HOME": str(cache),
        "IPYTHONDIR": str(folder / "ipython"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "MPLCONFIGDIR": matplotlib.get_cachedir(),  # Listing the fonts again would take seconds.
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    # With no folders to search, "python3" is this interpreter and not a kernel that the user has installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), ip="127.0.0.1")
    client = NotebookClient(nbformat.v4.new_notebook(), km=manager, timeout=300)
    with client.setup_kernel(cwd=str(current), env=environment, cleanup_kc=True):
        yield Kernel(client, code_cells(read(name)))
    assert [path for each in watched for path in each.iterdir()] == []
