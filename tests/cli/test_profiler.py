import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_simple_profiler_prints_its_report(folder):
    command = [sys.executable, "-m", "lightning_app", "fit", "--config", "job.yaml", "--trainer.profiler", "simple"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Profiler Report" in done.stdout + done.stderr and "run_training_batch" in done.stdout + done.stderr
