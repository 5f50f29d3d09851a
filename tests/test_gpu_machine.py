"""What is run on a GPU machine, which may have no network and none of the optional packages."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ABSENT = "transformers peft onnx onnxscript onnxruntime jsonargparse edfio wfdb h5py openpyxl charset_normalizer"


@pytest.fixture
def bare_python(tmp_path):
    """A Python that has the packages of this one, less the ``ABSENT`` ones."""
    venv.create(tmp_path / "bare", symlinks=True)
    [packages] = tmp_path.glob("bare/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in ABSENT.split():
            (packages / entry.name).symlink_to(entry)
    return tmp_path / "bare" / "bin" / "python"


@pytest.mark.slow
def test_the_gpu_tests_are_collected_and_their_ranks_start(bare_python):
    code = "import pytest, tests.preload; raise SystemExit(pytest.main(['-m', 'gpu', '--collect-only', '-q']))"
    done = subprocess.run([bare_python, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_gpu.py::test_a_checkpoint_moves_between_layouts" in done.stdout


def test_the_gpu_tests_do_not_get_the_ranks_of_cpu_tests(run_on_ranks):
    assert run_on_ranks(os.getpid, 1) == run_on_ranks(os.getpid, 1) != run_on_ranks(os.getpid, 1, "cuda")
