"""The command as a user starts it, on two processes."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(line):
    command = [sys.executable, "-m", "lightning_app", *line.split(), "--trainer.devices", "2"]
    # The pipes stay open as long as any rank lives, so returning also shows that none is left.
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_two_processes_print_nothing_twice_and_predict_each_sample_once(folder):
    result = run("predict --config own.yaml")
    lines = result.stdout.splitlines()
    assert (result.returncode, result.stderr, lines[-1]) == (0, "", "runs/own/version_0")
    assert len(set(lines)) == len(lines)
    assert [path.name for path in Path("runs/own").iterdir()] == ["version_0"]
    rows = csv.DictReader(Path(lines[-1], "predictions.csv").read_text().splitlines())
    assert [float(row["first"]) for row in rows] == [3 * row / 32 for row in range(11)]


def test_an_error_on_the_second_rank_is_the_one_that_is_shown(folder):
    result = run("fit --config own.yaml --model.fail_on_rank 1")
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == result.stderr.count("ZeroDivisionError: a bug of my own") == 1
