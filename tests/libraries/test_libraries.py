"""Each job under each strategy, beside a stock Trainer. A job is skipped unless its library is installed."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.libraries.jobs import JOBS


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", JOBS)
def test_it_trains_saves_reloads_and_predicts_as_one_process(name, tmp_path):
    if missing := [package for package in JOBS[name][1] if not find_spec(package)]:
        pytest.skip(f"install {missing[0]}")
    command = [sys.executable, "-m", "tests.libraries.running", name, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
