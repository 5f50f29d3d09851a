"""What is run on a GPU machine, which may have no network and none of the optional packages."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from benchmarks.check_gpu.rank import set_up
from benchmarks.check_gpu.rows import all_rows
from tests.pretend_device import build
from tests.strategies.harness import trainer_for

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


def test_ranks_share_a_single_gpu_as_separate_hosts(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    accelerator, device = set_up("cuda")
    trainer = trainer_for("ddp", 2, accelerator=accelerator)
    assert trainer.strategy.parallel_devices == [device, device] == [torch.device("cuda", 0)] * 2
    assert os.environ["NCCL_HOSTID"] == "rank-0"


@pytest.fixture
def check_gpu(tmp_path):
    """Runs ``make check-gpu`` with no GPU in sight. Each rank first runs the code ``fault``."""

    def run(arguments="", python=sys.executable, fault="pass"):
        build.library() or pytest.skip(build.NEEDS)
        (tmp_path / "sitecustomize.py").write_text(f"import os\nif 'LOCAL_RANK' in os.environ: {fault}")
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(tmp_path), "PIP_NO_INDEX": "1"}
        command = ["make", "check-gpu", f"PYTHON={python}", f"CHECK_ARGS=--seconds 3000 --row_seconds 300 {arguments}"]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        table = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")][2:]
        return done, table

    return run


@pytest.mark.slow
def test_check_gpu_passes_on_the_pretend_device_and_says_that_it_saw_no_gpu(check_gpu):
    done, table = check_gpu()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "finds no CUDA GPU" in done.stdout and "Passed on the tests' pretend device, and not on a GPU" in done.stdout
    assert len(table) == len(all_rows()) and table[-1][0].endswith("killed and resumed")
    for _, strategy, precision, _, *figures, result in table:
        if (strategy, precision) == ("pipeline", "16-mixed"):
            assert result == "ok: refused, as documented"
        else:
            assert result == "ok" and min(map(float, figures[1:])) > 0


HALVES_GRADIENTS = (
    "from lightning_app.parallel.group import Group; average = Group.average; "
    "Group.average = lambda group, vector: average(group, vector.div_(2))"
)


@pytest.mark.slow
def test_check_gpu_runs_with_few_packages_and_fails_for_halved_gradients(check_gpu, bare_python):
    done, table = check_gpu("--only dp bf16-true", bare_python, HALVES_GRADIENTS)
    assert done.returncode != 0 and "FAILED on" in done.stdout and len(table) == 8, done.stdout + done.stderr
    for job, strategy, *_, result in table:
        verdict = "ok" if strategy == "fsdp" else "FAILED: the weights differ"
        assert result.startswith("skipped: transformers is missing" if job == "language model" else verdict)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_check_gpu_goes_on_after_a_row_that_hangs_or_raises(check_gpu):
    fault = (
        "import time; from lightning_app.strategies import DDPStrategy, FSDP2Strategy; "
        "DDPStrategy.on_train_start = lambda _: time.sleep(600); FSDP2Strategy.on_train_start = lambda _: 1 / 0"
    )
    done, table = check_gpu("--only digits 32-true --row_seconds 20", fault=fault)
    assert done.returncode != 0
    assert re.fullmatch(
        r"FAILED: no answer in 20 s,FAILED: ZeroDivisionError on rank .,ok", ",".join(r[-1] for r in table)
    )
    assert re.search(r'sitecustomize.py", line 2 in <lambda>', done.stdout)  # Where it hung.


def test_check_gpu_says_once_why_its_ranks_do_not_start(check_gpu):
    done, table = check_gpu("--device cpu --only digits 32-true", fault="raise SystemExit('no driver')")
    assert done.returncode != 0 and done.stdout.count("## digits") == 1 and "no driver" in done.stdout
    assert [row[-1] for row in table[1:]] == ["FAILED: not run, since the ranks do not start"] * 2
